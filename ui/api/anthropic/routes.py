"""The routes of the Messages API."""

import time
import uuid
from collections.abc import Iterator

from fastapi import APIRouter, Request, Response

from core.engine.base import ModelInfo
from core.request.events import Answer, Finished, Said, ToolCall
from ui.api.agents import HEARTBEAT_SECONDS, events_of, extras, run_through, sealed
from ui.api.anthropic.body import MessagesRequest
from ui.api.media import Api, MediaReader
from ui.api.naming import Named
from ui.api.replies import ApiReplies, ReplyPiece, count_tokens
from ui.api.wire import MESSAGES_PATH, Json, encoded, failure, is_advised, respond


class MessageEvents:
    """A reply as the Messages API's events, and as its one message."""

    def __init__(self, body: MessagesRequest, replies: ApiReplies, model: ModelInfo) -> None:
        self._body = body
        self._replies = replies
        self._context = model.context
        self._blocks: list[Json] = []
        self._open = ""  # the type of the block that is being written
        self._texts: list[str] = []  # its pieces
        self._sent_at = time.monotonic()
        self.message: Json = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(replies.streams[0].prompt_tokens, cached=0, written=0),
        }

    def opening(self) -> Iterator[Json]:
        """How much of the prompt is cached is not known yet. `message_delta` has the true counts."""
        yield {"type": "message_start", "message": self.message}

    def waiting(self, step: ReplyPiece) -> Iterator[Json]:
        self._sent_at = time.monotonic()
        yield {"type": "ping"}

    def piece(self, said: Said, step: ReplyPiece) -> Iterator[Json]:
        if isinstance(said, ToolCall):
            yield from self._call(said)
            return
        kind = "text" if isinstance(said, Answer) else "thinking"
        if kind != self._open:
            yield from self._close()
            yield self._start({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
            self._open = kind
        self._texts.append(said.text)
        if kind == "text" or not self._body.hides_thoughts:
            yield self._delta({"type": f"{kind}_delta", kind: said.text})
        elif time.monotonic() > self._sent_at + HEARTBEAT_SECONDS:
            yield from self.waiting(step)

    def closing(self, step: ReplyPiece) -> Iterator[Json]:
        finished = step.finished
        assert finished
        yield from self._close()
        counts = finished.usage
        usage = _usage(counts.prompt_tokens, counts.cached_tokens, counts.completion_tokens)
        ending = {"stop_reason": self._stop_reason(finished), "stop_sequence": finished.stop}
        more = extras(self._body, self._replies)
        self.message = self.message | ending | more | {"content": self._blocks, "usage": usage}
        yield {"type": "message_delta", "delta": ending, "usage": usage, **more}
        yield {"type": "message_stop"}

    def _stop_reason(self, finished: Finished) -> str:
        if finished.reason == "length":
            is_full = finished.usage.prompt_tokens + finished.usage.completion_tokens >= self._context
            return "model_context_window_exceeded" if is_full else "max_tokens"
        if finished.reason == "tool_calls":
            return "tool_use"
        return "stop_sequence" if finished.stop else "end_turn"

    def _call(self, call: ToolCall) -> Iterator[Json]:
        yield from self._close()
        yield self._start({"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex[:24]}", "name": call.name, "input": {}})
        yield self._delta({"type": "input_json_delta", "partial_json": encoded(call.arguments).decode()})
        self._blocks[-1]["input"] = call.arguments
        yield self._stop()

    def _close(self) -> Iterator[Json]:
        text = "".join(self._texts)
        if self._open == "thinking":
            # A thought that is not shown travels in its signature, so that it returns with the call's result.
            hidden = self._body.hides_thoughts
            signature = sealed(text if hidden else "")
            self._blocks[-1] |= {"thinking": "" if hidden else text, "signature": signature}
            yield self._delta({"type": "signature_delta", "signature": signature})
        elif self._open == "text":
            self._blocks[-1]["text"] = text
        if self._open:
            yield self._stop()
        self._open = ""
        self._texts = []

    def _start(self, block: Json) -> Json:
        self._blocks.append(dict(block))
        return {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": block}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def _stop(self) -> Json:
        return {"type": "content_block_stop", "index": len(self._blocks) - 1}


def _usage(prompt_tokens: int, cached: int, written: int) -> Json:
    """Here, `input_tokens` leaves out those from the cache."""
    return {
        "input_tokens": prompt_tokens - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": written,
    }


class AnthropicApi(Api):
    def router(self) -> APIRouter:
        router = APIRouter()
        router.post(MESSAGES_PATH)(self.create)
        router.post(f"{MESSAGES_PATH}/count_tokens")(self.count)
        return router

    async def create(self, body: MessagesRequest, connection: Request, engine: Named) -> Response:
        media = MediaReader.of(self.manager, self.urls(), connection, body)
        replies = await ApiReplies.start(engine, body, connection, lambda: [body.read(engine, media)])
        events = MessageEvents(body, replies, engine.info)
        if body.stream:
            advised = is_advised(connection)
            return replies.streamed_events(
                events_of(events, replies), lambda error: [failure(error, MESSAGES_PATH, advised=advised)[0]]
            )
        await run_through(events, replies)
        return respond(events.message)

    def count(self, body: MessagesRequest, connection: Request, engine: Named) -> Response:
        media = MediaReader.of(self.manager, self.urls(), connection, body)
        return respond({"input_tokens": count_tokens(engine, body.read(engine, media), connection)})
