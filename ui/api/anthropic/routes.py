"""The routes of the Messages API."""

from collections.abc import Callable
from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from core.engine.manager import ModelManager
from core.media.urls import UrlReader
from ui.api.agents import events_of, run_through
from ui.api.anthropic.body import MessagesRequest
from ui.api.anthropic.events import MessageEvents
from ui.api.errors import MESSAGES_PATH, failure, is_advised
from ui.api.media import MediaReader
from ui.api.replies import ApiReplies, count_tokens
from ui.api.wire import respond


@dataclass(frozen=True)
class AnthropicApi:
    manager: ModelManager
    urls: Callable[[], UrlReader]

    def router(self) -> APIRouter:
        router = APIRouter()
        router.add_api_route(MESSAGES_PATH, self.create, methods=["POST"])
        router.add_api_route(f"{MESSAGES_PATH}/count_tokens", self.count, methods=["POST"])
        return router

    async def create(self, body: MessagesRequest, connection: Request) -> Response:
        engine = self.manager.engine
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

    def count(self, body: MessagesRequest, connection: Request) -> Response:
        engine = self.manager.engine
        media = MediaReader.of(self.manager, self.urls(), connection, body)
        return respond({"input_tokens": count_tokens(engine, body.read(engine, media), connection)})
