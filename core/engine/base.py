"""The `Engine` protocol, and the stream of events that it gives for each reply."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Self

from core.prompt.segments import Preview, View
from core.reply.format import COMMON_FORMAT, ReplyFormat
from core.request.errors import MullError, SettingError, UnavailableError
from core.request.events import Answer, Event, Finished, Reasoning, Token, ToolCall
from core.request.groups import Detail
from core.request.request import Attachment, Request
from core.sampling.defaults import Defaults

if TYPE_CHECKING:
    from core.prompt.tokenizer import Tokenizer

STOPPING = "The server is stopping: send this again once it is back."
SWITCHING = "The server is switching to another model: send this again in a moment."


@dataclass(frozen=True)
class Reply:
    reasoning: str
    answer: str
    finished: Finished
    tool_calls: Sequence[ToolCall] = ()
    tokens: Sequence[Token] = ()  # if `Returns` asked for any


class Stream:
    """A reply under way. The engine owns it; any number of readers may follow it, and leave.

    Iterate, with `for` or `async for`, to get every event from the first; a failure is raised after them. As a context
    manager, it cancels the reply on the way out.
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

    def wait(self, seen: float = math.inf, timeout: float | None = None) -> None:
        """Blocks until the reply ends or has more than `seen` events. By default, only the end wakes it."""
        woken = threading.Event()
        with self._watching(seen, woken.set):
            woken.wait(timeout)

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
        return self.follow()

    def follow(self, timeout: float | None = None, idle: Callable[[], object] = lambda: None) -> Iterator[Event]:
        """The events as they come. `idle` is called whenever `timeout` has passed without one."""
        seen = 0
        while self._may_have_more(seen):
            self.wait(seen, timeout)
            if seen == len(self.events) and not self.done:
                idle()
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


@dataclass(frozen=True)
class ModelInfo:
    name: str
    device: str
    context: int
    sees: bool
    switches_thinking: bool
    sampling: Defaults
    detail: Detail
    notes: tuple[str, ...] = ()
    template: str = ""  # its source
    shows_tools: bool = False
    adapters: tuple[str, ...] = ()
    places: int = 1  # sequences that are written at once
    end_token: str = ""
    files: tuple[tuple[str, int, int], ...] = ()  # path, bytes, and nanoseconds of the last change
    reply_format: ReplyFormat = COMMON_FORMAT
    backend: str = "remote"  # or cpu, gpu, mlx, pytorch or transformers
    runtime: str = ""  # what does the arithmetic, if that is on this machine
    bytes_per_token: int = 0  # the weights that decoding reads, if they all lie in one device's memory
    end_ids: tuple[int, ...] = ()
    reserved_bytes: int = 0  # that its replies may yet take, and so another model may not


class Engine(Protocol):
    """The seam between front ends and whatever answers."""

    @property
    def info(self) -> ModelInfo: ...

    @property
    def tokenizer(self) -> "Tokenizer": ...

    def stream(self, request: Request) -> Stream:
        """Start a reply. A request that is wrong raises `RequestError` here, before there is any event."""

    def streams(self, request: Request) -> list[Stream]:
        """The same for `choices.n` replies. Beams come best first."""

    def prompt_text(self, request: Request, marker: str) -> str:
        """A chat as its template writes it, with the marker for each attachment."""

    def count(self, request: Request, *, past_context: bool = False) -> int:
        """The tokens in its prompt. Past the context, it raises `ContextError` unless told to count on."""

    def text_tokens(self, text: str) -> int:
        """What a text in a message takes. Counting may end once that is more than the context."""

    def preview(self, request: Request) -> Preview:
        """Its prompt, read back from the tokens and pixels that the model is fed."""

    def sight(self, attachment: Attachment, detail: Detail) -> View:
        """What a picture or a clip becomes in a prompt."""

    def check(self) -> None:
        """Raises `UnavailableError` if no reply could be had now."""

    def forget(self, chat: str) -> None:
        """Erase what is cached for a chat, as soon as the step at hand is done."""

    def close(self, reason: str = STOPPING) -> None:
        """Interrupt every reply, and let go of the model."""


class Wrapped:
    """An engine that passes each call on to another. A subclass overrides those that it changes."""

    def __init__(self, engine: Engine) -> None:
        self.inner = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def stream(self, request: Request) -> Stream:
        check_single(request)
        return self.streams(request)[0]


def check_single(request: Request) -> None:
    if request.choices.count > 1:
        raise SettingError("n", "`stream` gives one reply: call `streams` for several.")


@dataclass(frozen=True)
class ZeroGpu:
    """Hugging Face's ZeroGPU, which gives a GPU to one call at a time."""

    on_gpu: Callable[[Callable[..., Any]], Callable[..., Any]]  # decorates a generator
    seconds: int
