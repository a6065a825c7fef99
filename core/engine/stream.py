"""A reply under way. The engine owns it; any number of readers may follow it, and leave."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from core.request.errors import MullError, UnavailableError
from core.request.events import Answer, Event, Finished, Reasoning, Token, ToolCall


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
        self.written = 0  # tokens so far, if the engine counts them as it goes
        self.model = ""  # the name of the one that writes, if that turned out not to be the engine's at the start
        self.events: list[Event] = []
        self.error: MullError | None = None
        self.done = False
        self.cancelled = False
        self.answer_forced = False  # whether `answer_now` has been called
        self.interruption = ""  # why the server cancelled it, if it did
        self._lock = threading.Lock()
        self._thought_began: float | None = None
        self._thought_ended: float | None = None
        # Each waiter is woken when the number of events exceeds its threshold, or when the reply ends.
        self._waiters: dict[Callable[[], object], float] = {}
        self._done_callbacks: list[Callable[[Stream], object]] = []

    def cancel(self) -> None:
        """End the work at its next step. What was written stays, and `Finished` follows."""
        self.cancelled = True

    def interrupt(self, reason: str) -> None:
        """Cancel it for a reason of the server's, which its caller did not ask for."""
        self.interruption = reason
        self.cancel()

    def raise_if_interrupted(self) -> None:
        """Raises if the server cut the reply off. It is for callers that need a whole reply."""
        if self.interruption and self.finished and self.finished.reason == "cancelled":
            raise UnavailableError(self.interruption)

    def answer_now(self) -> None:
        """Close the thought, and go on to the answer."""
        self.answer_forced = True

    @property
    def finished(self) -> Finished | None:
        """The last event, once the reply has ended without a failure."""
        last = self.events[-1] if self.events else None
        return last if isinstance(last, Finished) else None

    @property
    def thinking(self) -> bool:
        return self._thought_began is not None and self._thought_ended is None

    @property
    def thought_seconds(self) -> float:
        if self._thought_began is None:
            return 0.0
        ended = self._thought_ended or time.monotonic()
        return ended - self._thought_began

    def put(self, event: Event) -> None:
        """The engine adds the reply's next event."""
        with self._lock:
            if isinstance(event, Reasoning):
                self._thought_began = self._thought_began or time.monotonic()
            elif self.thinking and not isinstance(event, Token):
                # Any other event ends the thought, except a `Token`: that is only metadata, such as logprobs.
                self._thought_ended = time.monotonic()
            self.events.append(event)
            self.done = isinstance(event, Finished)
            self._wake()

    def fail(self, error: MullError) -> None:
        """The engine ends the reply with an error, which readers get after the events so far."""
        with self._lock:
            if self.thinking:
                self._thought_ended = time.monotonic()
            self.error = error
            self.done = True
            self._wake()

    def when_done(self, act: Callable[["Stream"], object]) -> None:
        """Calls `act` once when the reply ends, or at once if it has ended.

        It runs under the stream's lock, so it must not block or raise.
        """
        with self._lock:
            self._done_callbacks.append(act)
            self._wake()

    def _wake(self) -> None:
        """Runs the callbacks if the reply has ended, and wakes the waiters that are due. The caller holds the lock."""
        while self.done and self._done_callbacks:
            callback = self._done_callbacks.pop()
            callback(self)
        for wake, threshold in self._waiters.items():
            if self.done or len(self.events) > threshold:
                wake()

    @contextlib.contextmanager
    def _watching(self, seen: float, wake: Callable[[], object]) -> Iterator[None]:
        """Inside the block, calls `wake` whenever there are more than `seen` events or the reply has ended."""
        with self._lock:
            self._waiters[wake] = seen
            self._wake()
        try:
            yield
        finally:
            with self._lock:
                del self._waiters[wake]

    def wait(self, seen: float = math.inf) -> None:
        """Blocks until the reply ends or has more than `seen` events. By default, only the end wakes it."""
        woken = threading.Event()
        with self._watching(seen, woken.set):
            woken.wait()

    async def wait_async(self, seen: float = math.inf) -> None:
        """The same as `wait`, for a coroutine."""
        loop = asyncio.get_running_loop()
        woken = asyncio.Event()

        def wake() -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(woken.set)

        with self._watching(seen, wake):
            await woken.wait()

    def _may_have_more(self, seen: int) -> bool:
        return not self.done or seen < len(self.events)

    def __iter__(self) -> Iterator[Event]:
        seen = 0
        while self._may_have_more(seen):
            self.wait(seen)
            for event in self.events[seen:]:
                seen += 1
                yield event
        if self.error:
            raise self.error

    async def __aiter__(self) -> AsyncIterator[Event]:
        seen = 0
        while self._may_have_more(seen):
            await self.wait_async(seen)
            for event in self.events[seen:]:
                seen += 1
                yield event
        if self.error:
            raise self.error

    def text(self, kind: type[Reasoning | Answer]) -> str:
        """The thought or the answer so far."""
        events = self.events.copy()  # the engine's thread may be adding to them
        return "".join(event.text for event in events if isinstance(event, kind))

    def result(self) -> Reply:
        """Wait for the whole reply."""
        self.wait()
        if self.error:
            raise self.error
        assert self.finished
        return Reply(
            reasoning=self.text(Reasoning),
            answer=self.text(Answer),
            finished=self.finished,
            tool_calls=[event for event in self.events if isinstance(event, ToolCall)],
            tokens=[event for event in self.events if isinstance(event, Token)],
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()
