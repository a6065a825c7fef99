"""The routes of the Responses API."""

import itertools
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

import core
from core.engine.base import Engine
from core.request.errors import ContextError
from core.request.events import Answer, Finished, Said, Token, ToolCall
from core.request.request import Message
from ui.api import reports
from ui.api.agents import Transcript, events_of, extras, run_through, sealed
from ui.api.media import Api, MediaReader
from ui.api.naming import Named
from ui.api.replies import ApiReplies, ReplyPiece, count_tokens, named_event
from ui.api.responses.body import Item, ResponsesRequest, read_items
from ui.api.responses.store import NotStoredError, ResponseStore
from ui.api.wire import RESPONSES_PATH, Json, encoded, failure, is_advised, respond

_ECHOED = {"instructions", "max_output_tokens", "metadata", "previous_response_id", "reasoning", "text", "truncation"}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


class ResponseObject:
    """The response so far, and the numbering of its events."""

    def __init__(self, body: ResponsesRequest, model: str) -> None:
        given = body.model_dump(include={*_ECHOED, "tools", "tool_choice"}, exclude_unset=True, by_alias=True)
        self._numbers = itertools.count()
        self.fields: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **{name: given.get(name) for name in sorted(_ECHOED)},
            "tools": given.get("tools") or [],
            "tool_choice": given.get("tool_choice") or "auto",
            "parallel_tool_calls": body.settings.structure.parallel_tool_calls is not False,
            "temperature": body.settings.sampling.temperature,
            "top_p": body.settings.sampling.top_p,
            "store": body.store is not False,
        }

    def event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def state(self, kind: str) -> Json:
        return self.event(f"response.{kind}", response=self.fields)

    def failing(self, error: Json) -> list[Json]:
        """`error` is that of an error's body."""
        problem = {"code": error["code"] or error["type"], "message": error["message"]}
        self.fields = self.fields | {"status": "failed", "error": problem}
        return [self.event("error", **problem, param=error["param"], error=error), self.state("failed")]


class ResponseEvents:
    """A reply as the Responses API's events, and as its one response."""

    def __init__(
        self,
        body: ResponsesRequest,
        response: ResponseObject,
        replies: ApiReplies,
        engine: Engine,
        keep: Callable[[Json], bool],
        *,
        always_completes: bool,
    ) -> None:
        """`keep` stores the whole response. With `always_completes`, even one that is cut off ends in that event."""
        self._body = body
        self._response = response
        self._replies = replies
        self._engine = engine
        self._keep = keep
        self._always_completes = always_completes
        self._summarises = bool(body.reasoning and body.reasoning.summary)
        self._items: list[Json] = []
        self._open = ""  # the type of the item that is being written
        self._texts: list[str] = []  # its pieces

    def opening(self) -> Iterator[Json]:
        yield self._response.state("created")
        yield self._response.state("in_progress")

    def waiting(self, step: ReplyPiece) -> Iterator[Json]:
        yield self._response.state("in_progress") | reports.watched(self._body, step)

    def piece(self, said: Said, step: ReplyPiece) -> Iterator[Json]:
        if isinstance(said, ToolCall):
            yield from self._close("completed")
            yield from self._call(said)
            return
        kind = "message" if isinstance(said, Answer) else "reasoning"
        if kind != self._open:
            yield from self._close("completed")
            yield from self._begin(kind)
        self._texts.append(said.text)
        more = reports.watched(self._body, step)
        if kind == "message":
            more["logprobs"] = self._logprobs([step.token] if step.token and said is step.said[-1] else [])
        yield self._about_part(f"{self._text_event}.delta", delta=said.text, **more)

    def closing(self, step: ReplyPiece) -> Iterator[Json]:
        finished = step.finished
        assert finished
        status = "incomplete" if finished.reason == "length" else "completed"
        yield from self._close(status)
        response = self._response
        response.fields = response.fields | extras(self._body, self._replies)
        response.fields |= {"status": status, "output": self._items, "usage": _usage(finished)}
        if status == "incomplete":
            response.fields["incomplete_details"] = {"reason": "max_output_tokens"}
        if response.fields["store"] and finished.reason != "cancelled":
            response.fields["store"] = self._keep(response.fields)
        yield response.state("completed" if self._always_completes else status) | {"timings": reports.timings(finished)}

    @property
    def _is_summary(self) -> bool:
        return self._open == "reasoning" and self._summarises

    @property
    def _text_event(self) -> str:
        if self._open == "message":
            return "output_text"
        return "reasoning_summary_text" if self._summarises else "reasoning_text"

    @property
    def _part_event(self) -> str:
        return "reasoning_summary_part" if self._is_summary else "content_part"

    def _part(self, text: str) -> Json:
        if self._open == "message":
            tokens = [event for event in self._replies.streams[0].events if isinstance(event, Token)] if text else []
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs(tokens)}
        return {"type": "summary_text" if self._summarises else "reasoning_text", "text": text}

    def _logprobs(self, tokens: list[Token]) -> list[Json]:
        scored = [token for token in tokens if token.in_answer and token.logprob is not None]
        return [reports.logprob_entry(token, self._engine) for token in scored]

    def _begin(self, kind: str) -> Iterator[Json]:
        self._open = kind
        if kind == "message":
            yield self._add({"id": _new_id("msg"), "type": kind, "role": "assistant", "content": []})
        else:
            yield self._add({"id": _new_id("rs"), "type": kind, "summary": [], "content": []})
        yield self._about_part(f"{self._part_event}.added", part=self._part(""))

    def _close(self, status: str) -> Iterator[Json]:
        if not self._open:
            return
        text = "".join(self._texts)
        part = self._part(text)
        logprobs = {"logprobs": part["logprobs"]} if self._open == "message" else {}
        yield self._about_part(f"{self._text_event}.done", text=text, **logprobs)
        yield self._about_part(f"{self._part_event}.done", part=part)
        fields: Json = {"summary" if self._is_summary else "content": [part]}
        if self._open == "reasoning" and "reasoning.encrypted_content" in (self._body.include or ()):
            fields["encrypted_content"] = sealed(text)
        yield self._done(fields, status)
        self._open = ""
        self._texts = []

    def _call(self, call: ToolCall) -> Iterator[Json]:
        namespace, tool = self._body.callable_tools.get(call.name, (None, None))
        item = {"call_id": _new_id("call"), "name": tool.name if tool else call.name}
        item |= {"namespace": namespace} if namespace else {}
        if tool and tool.type == "custom":
            kind, key, text = "custom_tool_call", "input", str(call.arguments.get("input", ""))
        else:
            kind, key, text = "function_call", "arguments", encoded(call.arguments).decode()
        yield self._add({"id": _new_id("fc"), "type": kind, **item, key: ""})
        yield self._about_item(f"{kind}_{key}.delta", delta=text)
        yield self._about_item(f"{kind}_{key}.done", name=item["name"], **{key: text})
        yield self._done({key: text}, "completed")

    def _add(self, item: Json) -> Json:
        self._items.append(item | {"status": "in_progress"})
        return self._about_whole_item("added")

    def _done(self, fields: Json, status: str) -> Json:
        self._items[-1] = self._items[-1] | fields | {"status": status}
        return self._about_whole_item("done")

    def _about_whole_item(self, kind: str) -> Json:
        place = len(self._items) - 1
        return self._response.event(f"response.output_item.{kind}", output_index=place, item=self._items[place])

    def _about_item(self, kind: str, **fields: object) -> Json:
        place = len(self._items) - 1
        return self._response.event(f"response.{kind}", item_id=self._items[place]["id"], output_index=place, **fields)

    def _about_part(self, kind: str, **fields: object) -> Json:
        return self._about_item(kind, **{"summary_index" if self._is_summary else "content_index": 0}, **fields)


def _usage(finished: Finished) -> Json:
    counts = finished.usage
    return {
        "input_tokens": counts.prompt_tokens,
        "input_tokens_details": {"cached_tokens": counts.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": counts.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": counts.reasoning_tokens},
        "total_tokens": counts.prompt_tokens + counts.completion_tokens,
    }


LLAMA_PATH = "/responses"  # llama.cpp's name for it. Its clients wait for `response.completed`, whatever the status.


@dataclass(frozen=True)
class ResponsesApi(Api):
    store: ResponseStore

    def router(self) -> APIRouter:
        router = APIRouter()
        for path in (RESPONSES_PATH, LLAMA_PATH):
            router.post(path)(self.create)
            router.post(f"{path}/input_tokens")(self.count)
        router.get(f"{RESPONSES_PATH}/{{response_id}}")(self.retrieve)
        router.delete(f"{RESPONSES_PATH}/{{response_id}}")(self.delete)
        return router

    async def create(self, body: ResponsesRequest, connection: Request, engine: Named) -> Response:
        media = MediaReader.of(self.manager, self.urls(), connection, body)
        stored = self.store.of(connection.state.owner)
        response = ResponseObject(body, engine.info.name)
        asked: list[Message] = []

        def requests() -> list[core.Request]:
            request, messages = body.read(engine, media, stored)
            asked.extend(messages)
            return [request]

        def keep(whole: Json) -> bool:
            transcript = Transcript(asked)
            read_items([Item.model_validate(item) for item in whole["output"]], transcript, media, stored.item)
            return stored.keep(whole, transcript.messages)

        def failing(error: Exception) -> list[Json]:
            return response.failing(failure(error, RESPONSES_PATH, advised=is_advised(connection))[0]["error"])

        try:
            replies = await ApiReplies.start(engine, body, connection, requests)
        except ContextError as error:
            if not body.stream:
                raise
            # Clients that stream know to compact only when they are told so in the stream.
            told = [response.state("created"), *failing(error)]
            return Response(b"".join(map(named_event, told)), media_type="text/event-stream")
        is_llamas = connection.scope["path"] == LLAMA_PATH
        translator = ResponseEvents(body, response, replies, engine, keep, always_completes=is_llamas)
        if body.stream:
            stream = events_of(translator, replies, with_progress=bool(body.return_progress))
            return replies.streamed_events(stream, failing)
        await run_through(translator, replies)
        return respond(response.fields)

    def count(self, body: ResponsesRequest, connection: Request, engine: Named) -> Response:
        media = MediaReader.of(self.manager, self.urls(), connection, body)
        request, _ = body.read(engine, media, self.store.of(connection.state.owner))
        return respond({"object": "response.input_tokens", "input_tokens": count_tokens(engine, request, connection)})

    async def retrieve(self, response_id: str, connection: Request) -> Response:
        try:
            return respond(self.store.of(connection.state.owner).response(response_id).response)
        except NotStoredError as error:
            raise HTTPException(404, "There is no such response: it has expired, or was not stored.") from error

    async def delete(self, response_id: str, connection: Request) -> Json:
        await self.retrieve(response_id, connection)
        self.store.of(connection.state.owner).delete(response_id)
        return {"id": response_id, "object": "response", "deleted": True}
