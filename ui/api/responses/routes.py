"""The routes of the Responses API."""

from collections.abc import Callable
from dataclasses import dataclass

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

import core
from core.engine.manager import ModelManager
from core.media.urls import UrlReader
from core.request.errors import ContextError
from core.request.messages import Message
from ui.api.agents import Transcript, events_of, run_through
from ui.api.errors import RESPONSES_PATH, failure, is_advised
from ui.api.media import MediaReader
from ui.api.replies import ApiReplies, count_tokens, named_event
from ui.api.responses import events
from ui.api.responses.body import ResponsesRequest
from ui.api.responses.items import Item, read_items
from ui.api.responses.store import NotStoredError, ResponseStore
from ui.api.wire import Json, respond

LLAMA_PATH = "/responses"  # llama.cpp's name for it. Its clients wait for `response.completed`, whatever the status.


@dataclass(frozen=True)
class ResponsesApi:
    manager: ModelManager
    urls: Callable[[], UrlReader]
    store: ResponseStore

    def router(self) -> APIRouter:
        router = APIRouter()
        for path in (RESPONSES_PATH, LLAMA_PATH):
            router.add_api_route(path, self.create, methods=["POST"])
            router.add_api_route(f"{path}/input_tokens", self.count, methods=["POST"])
        router.add_api_route(f"{RESPONSES_PATH}/{{response_id}}", self.retrieve)
        router.add_api_route(f"{RESPONSES_PATH}/{{response_id}}", self.delete, methods=["DELETE"])
        return router

    async def create(self, body: ResponsesRequest, connection: Request) -> Response:
        engine = self.manager.engine
        media = MediaReader.of(self.manager, self.urls(), connection, body)
        stored = self.store.of(connection.state.owner)
        response = events.ResponseEvents(body, engine.info.name)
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
        translator = events.ResponseEvents(body, response, replies, engine, keep, always_completes=is_llamas)
        if body.stream:
            stream = events_of(translator, replies, with_progress=bool(body.return_progress))
            return replies.streamed_events(stream, failing)
        await run_through(translator, replies)
        return respond(response.fields)

    def count(self, body: ResponsesRequest, connection: Request) -> Response:
        engine = self.manager.engine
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
