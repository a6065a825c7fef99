"""A reply under way. The engine owns it; any number of readers may follow it, and leave."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from core.errors import MullError, SettingError, UnavailableError
from core.events import Answer, Event, Finished, Reasoning, Token, ToolCall
from core.request import Request


@dataclass(frozen=True)
class Reply:
    reasoning: str
    answer: str
    finished: Finished
    tool_calls: Sequence[ToolCall] = ()
    tokens: Sequence[Token] = ()  # if `Returns` asked for any


class Stream:
    """Iterate, with `for` or `async for`, to get every event from the first; a failure is raised after them.

    As a context manager, it cancels the reply on the way out.
    """

    def __init__(self, prompt_tokens: int = 0) -> None:
        self.prompt_tokens = prompt_tokens
        self.events: list[Event] = []
        self.error: MullError | None = None
        self.done = self.cancelled = self.hurried = False
        self.interruption = ""  # why the server cancelled it, if it did
        self._lock = threading.Lock()
        self._thought_began: float | None = None
        self._thought_ended: float | None = None
        self._waiting: dict[Callable[[], object], float] = {}
        self._at_end: list[Callable[[Stream], object]] = []

    def cancel(self) -> None:
        """End the work at its next step. What was written stays, and `Finished` follows."""
        self.cancelled = True

    def interrupt(self, reason: str) -> None:
        """Cancel it for a reason of the server's, which its caller did not ask for."""
        self.interruption = reason
        self.cancel()

    def check_whole(self) -> None:
        """For a caller that has no use for part of a reply: raise if the server cut this one off."""
        last = self.events[-1] if self.events else None
        if self.interruption and isinstance(last, Finished) and last.reason == "cancelled":
            raise UnavailableError(self.interruption)

    def answer_now(self) -> None:
        """Close the thought, and go on to the answer."""
        self.hurried = True

    @property
    def thinking(self) -> bool:
        return self._thought_began is not None and self._thought_ended is None

    @property
    def thought_seconds(self) -> float:
        if self._thought_began is None:
            return 0.0
        return (self._thought_ended or time.monotonic()) - self._thought_began

    def put(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, Reasoning):
                self._thought_began = self._thought_began or time.monotonic()
            elif self.thinking and not isinstance(event, Token):
                self._thought_ended = time.monotonic()
            self.events.append(event)
            self.done = isinstance(event, Finished)
            self._wake()

    def fail(self, error: MullError) -> None:
        with self._lock:
            if self.thinking:
                self._thought_ended = time.monotonic()
            self.error, self.done = error, True
            self._wake()

    def when_done(self, act: Callable[["Stream"], object]) -> None:
        """`act` is called once, on whichever thread ends the reply, and must not wait for anything."""
        with self._lock:
            self._at_end.append(act)
            self._wake()

    def _wake(self) -> None:
        while self.done and self._at_end:
            self._at_end.pop()(self)
        for wake, seen in self._waiting.items():
            if self.done or len(self.events) > seen:
                wake()

    @contextlib.contextmanager
    def _watching(self, seen: float, wake: Callable[[], object]) -> Iterator[None]:
        """Call `wake` once there are more than `seen` events, or the reply has ended."""
        with self._lock:
            self._waiting[wake] = seen
            self._wake()
        try:
            yield
        finally:
            with self._lock:
                del self._waiting[wake]

    def wait(self, seen: float = float("inf")) -> None:
        woken = threading.Event()
        with self._watching(seen, woken.set):
            woken.wait()

    async def waited(self, seen: float = float("inf")) -> None:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        with self._watching(seen, lambda: loop.is_closed() or loop.call_soon_threadsafe(woken.set)):
            await woken.wait()

    def _has_more(self, seen: int) -> bool:
        if self.done and seen == len(self.events):
            if self.error:
                raise self.error
            return False
        return True

    def __iter__(self) -> Iterator[Event]:
        seen = 0
        while self._has_more(seen):
            self.wait(seen)
            fresh = self.events[seen:]
            seen += len(fresh)
            yield from fresh

    async def __aiter__(self) -> AsyncIterator[Event]:
        seen = 0
        while self._has_more(seen):
            await self.waited(seen)
            for event in self.events[seen:]:
                seen += 1
                yield event

    def text(self, kind: type[Reasoning | Answer]) -> str:
        """The thought or the answer so far."""
        return "".join(event.text for event in self.events[:] if isinstance(event, kind))

    def result(self) -> Reply:
        """Wait for the whole reply."""
        self.wait()
        if self.error:
            raise self.error
        finished = self.events[-1]
        assert isinstance(finished, Finished)
        calls = [event for event in self.events if isinstance(event, ToolCall)]
        tokens = [event for event in self.events if isinstance(event, Token)]
        return Reply(self.text(Reasoning), self.text(Answer), finished, calls, tokens)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


def the_only(streams: Callable[[Request], list[Stream]], request: Request) -> Stream:
    if request.choices.count > 1:
        raise SettingError("n", "`stream` gives one reply: call `streams` for several.")
    return streams(request)[0]
