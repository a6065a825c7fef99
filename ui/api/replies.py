"""Start the replies of one HTTP request, and wait for them or stream them. A client that leaves cancels them all."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from fastapi import Request as Connection
from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from sse_starlette import EventSourceResponse
from starlette.background import BackgroundTask

from core.engine.base import Engine, Reply, Stream
from core.request.errors import MullError, SettingError
from core.request.events import Answer, Finished, PromptProgress, Reasoning, Said, Timings, Token, ToolCall, Usage
from core.request.request import Request
from ui.api.bodies import Generation
from ui.api.wire import Json, encoded, failure, is_advised

MAX_REPLIES = 256
MAX_WITH_VECTORS = 16


@dataclass
class Pace:
    """How one reply has gone so far, for a client that watches."""

    stream: Stream
    prefill: PromptProgress = field(default_factory=lambda: PromptProgress(""))
    first_piece_at: float = 0

    def so_far(self) -> Finished:
        """Returns the counts and times as they would be if the reply ended now."""
        stream = self.stream
        self.first_piece_at = self.first_piece_at or time.perf_counter()
        usage = Usage(stream.prompt_tokens, self.prefill.cached, stream.written or len(stream.events), 0)
        timings = Timings(0, self.prefill.seconds, time.perf_counter() - self.first_piece_at)
        return stream.finished or Finished("length", usage, timings)


@dataclass
class ReplyPiece:
    """What one reply has added."""

    index: int
    said: list[Said] = field(default_factory=list)
    token: Token | None = None
    finished: Finished | None = None
    progress: PromptProgress | None = None  # in a step that has nothing else
    pace: "Pace | None" = None

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.said if isinstance(event, Answer))


@dataclass(frozen=True)
class ApiReplies:
    streams: Sequence[Stream]  # each prompt's together
    per_prompt: int
    by_token: bool
    connection: Connection

    @classmethod
    async def start(
        cls, engine: Engine, body: Generation, connection: Connection, requests: Callable[[], Iterable[Request]]
    ) -> "ApiReplies":
        """All of them, or none. Media is fetched and decoded here, so it is done on a thread."""

        def start_all() -> ApiReplies:
            party = uuid.uuid4().hex
            made = [replace(request, party=party, owner=connection.state.owner) for request in requests()]
            _check_size(made)
            with ExitStack() as started:
                streams = [started.enter_context(stream) for request in made for stream in engine.streams(request)]
                started.pop_all()
            return cls(streams, made[0].choices.count, made[0].returns.tokens, connection)

        try:
            return await run_in_threadpool(start_all)
        except SettingError as error:
            raise type(error)(body.sent_as(error.name), error.problem, advice=error.advice) from error

    def cancel(self) -> None:
        for stream in self.streams:
            stream.cancel()

    async def whole(self) -> list[Reply]:
        async def watch() -> None:
            while (await self.connection.receive())["type"] != "http.disconnect":
                pass
            self.cancel()

        watcher = asyncio.create_task(watch())
        replies = []
        try:
            for stream in self.streams:
                await stream.wait_async()
                stream.raise_if_interrupted()
                replies.append(stream.result())
        finally:
            watcher.cancel()
            self.cancel()
        return replies

    async def steps(self, *, with_progress: bool = False, heartbeat: float | None = None) -> AsyncIterator[ReplyPiece]:
        """Of all the replies, as they come. After `heartbeat` seconds without one, there is an empty one."""
        queue = asyncio.Queue[ReplyPiece | MullError](len(self.streams))
        followers = [
            asyncio.create_task(self._follow(index, queue, with_progress)) for index in range(len(self.streams))
        ]
        try:
            unfinished = len(followers)
            while unfinished:
                try:
                    async with asyncio.timeout(heartbeat):
                        step = await queue.get()
                except TimeoutError:
                    step = ReplyPiece(0)
                if isinstance(step, MullError):
                    raise step
                unfinished -= bool(step.finished)
                yield step
        finally:
            for follower in followers:
                follower.cancel()

    async def _follow(self, index: int, queue: asyncio.Queue[ReplyPiece | MullError], with_progress: bool) -> None:
        pace = Pace(self.streams[index])
        step = ReplyPiece(index, pace=pace)
        try:
            async for event in self.streams[index]:
                if isinstance(event, Reasoning | Answer | ToolCall):
                    step.said.append(event)
                elif isinstance(event, Token):
                    step.token = event
                elif isinstance(event, PromptProgress):
                    if with_progress and (event.processed > pace.prefill.processed or not pace.prefill.total):
                        await queue.put(ReplyPiece(index, progress=event))
                    pace.prefill = event
                elif isinstance(event, Finished):
                    self.streams[index].raise_if_interrupted()
                    step.finished = event
                if step.token or step.finished or (step.said and not self.by_token):
                    await queue.put(step)
                    step = ReplyPiece(index, pace=pace)
        except MullError as error:
            await queue.put(error)

    def streamed(self, chunks: AsyncIterator[object], *, end: bytes = b"", frame: bytes = b"data: %s\n\n") -> Response:
        def failing(error: MullError) -> list[Json]:
            return [failure(error, self.connection.url.path, advised=is_advised(self.connection))[0]]

        return self._sent(chunks, lambda chunk: frame % encoded(chunk), failing, frame % end if end else b"")

    def streamed_events(self, events: AsyncIterator[Json], failing: Callable[[MullError], list[Json]]) -> Response:
        """For a protocol that names each event by its type. `failing` gives the events that tell of an error."""
        return self._sent(events, named_event, failing)

    def _sent(
        self,
        chunks: AsyncIterator[Any],
        framed: Callable[[Any], bytes],
        failing: Callable[[MullError], list[Json]],
        end: bytes = b"",
    ) -> Response:
        async def events() -> AsyncIterator[bytes]:
            try:
                async for chunk in chunks:
                    yield framed(chunk)
                    await asyncio.sleep(0)  # a backlog must not keep the server from other requests
            except MullError as error:
                yield b"".join(map(framed, failing(error)))
            finally:
                self.cancel()
            if end:
                yield end

        return EventSourceResponse(events(), sep="\n", background=BackgroundTask(self.cancel))


def named_event(event: Json) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), encoded(event))


def count_tokens(engine: Engine, request: Request, connection: Connection) -> int:
    """A prompt that is too long has its true count too, since agents decide by it when to compact."""
    return engine.count(replace(request, owner=connection.state.owner), past_context=True)


def _check_size(requests: Sequence[Request]) -> None:
    returns = requests[0].returns
    count = sum(request.choices.count for request in requests)
    vectors = returns.return_all_probs or (
        returns.return_logits and not (returns.select_tokens_id or returns.select_tokens_str)
    )
    if count > (most := MAX_WITH_VECTORS if vectors else MAX_REPLIES):
        kind = "replies with all their logits or probabilities" if vectors else "replies"
        raise SettingError("n", f"over all prompts this asks for {count:,} {kind}: ask for at most {most}.")
