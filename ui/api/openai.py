"""OpenAI's protocol: chat completions and the list of models."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from sse_starlette import EventSourceResponse
from starlette.background import BackgroundTask

from core.engine.host import Host
from core.engine.stream import Stream
from core.errors import MullError
from core.events import Answer, Finished, Reasoning
from core.media.urls import UrlReader
from ui.api.chat_request import ChatRequest
from ui.api.errors import error_body

Json = dict[str, Any]


@dataclass(frozen=True)
class OpenAiApi:
    host: Host
    urls: UrlReader

    def router(self) -> APIRouter:
        router = APIRouter(prefix="/v1")
        router.add_api_route("/models", self.models)
        router.add_api_route("/models/{name:path}", self.model)
        router.add_api_route("/chat/completions", self.chat, methods=["POST"])
        return router

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model("")]}

    async def model(self, name: str) -> Json:
        return {"id": self.host.engine.info.name, "object": "model", "created": 0, "owned_by": "mull"}

    async def chat(self, body: ChatRequest, connection: Request) -> Response:
        engine = self.host.engine
        stream = await run_in_threadpool(lambda: engine.stream(body.read(self.urls)))
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": engine.info.name}
        if body.stream:
            return EventSourceResponse(_chunks(stream, body, head), sep="\n", background=BackgroundTask(stream.cancel))
        await _wait_unless_abandoned(stream, connection)
        reply = stream.result()
        message = {"role": "assistant", "content": reply.answer or None, "reasoning_content": reply.reasoning or None}
        choice = {"index": 0, "message": message, "finish_reason": _reason(reply.finished), "logprobs": None}
        extras = {"usage": _usage(reply.finished), **_report(reply.finished, body)}
        return JSONResponse({**head, "object": "chat.completion", "choices": [choice], **extras})


async def _wait_unless_abandoned(stream: Stream, connection: Request) -> None:
    async def watch() -> None:
        while (await connection.receive())["type"] != "http.disconnect":
            pass
        stream.cancel()

    watcher = asyncio.create_task(watch())
    try:
        with stream:
            await stream.waited()
    finally:
        watcher.cancel()


async def _chunks(stream: Stream, body: ChatRequest, head: Json) -> AsyncIterator[str]:
    def chunk(**fields: Any) -> str:
        return json.dumps({**head, "object": "chat.completion.chunk", **fields}, ensure_ascii=False)

    def delta(change: Json, reason: str | None = None, **fields: Any) -> str:
        return chunk(choices=[{"index": 0, "delta": change, "finish_reason": reason}], **fields)

    try:
        with stream:
            yield delta({"role": "assistant"})
            async for event in stream:
                match event:
                    case Reasoning(text):
                        yield delta({"reasoning_content": text})
                    case Answer(text):
                        yield delta({"content": text})
                    case Finished():
                        yield delta({}, _reason(event), **_report(event, body))
                        if body.stream_options and body.stream_options.include_usage:
                            yield chunk(choices=[], usage=_usage(event))
    except MullError as error:
        yield json.dumps(error_body(error))
    yield "[DONE]"


def _reason(finished: Finished) -> str:
    """The protocol has no word for a reply that the server cut off as it shut down."""
    return "stop" if finished.reason == "stop" else "length"


def _usage(finished: Finished) -> Json:
    usage = finished.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _report(finished: Finished, body: ChatRequest) -> Json:
    """Timings under llama.cpp's names, and the notes if there are any."""
    usage, timings = finished.usage, finished.timings
    read = usage.prompt_tokens - usage.cached_tokens
    report: Json = {
        "cache_n": usage.cached_tokens,
        "draft_n": usage.drafted_tokens,
        "draft_n_accepted": usage.accepted_tokens,
    }
    for name, count, speed, seconds in (
        ("prompt", read, read / timings.prompt if timings.prompt else 0, timings.prompt),
        ("predicted", usage.completion_tokens, finished.tokens_per_second, timings.writing),
    ):
        report |= {f"{name}_n": count, f"{name}_ms": 1000 * seconds}
        report |= {f"{name}_per_token_ms": 1000 / speed if speed else 0, f"{name}_per_second": speed}
    notes = [*body.notes, *finished.notes]
    return {"timings": report} | ({"notes": notes} if notes else {})
