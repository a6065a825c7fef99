"""The one stream that an idle page holds open. On it, the server says when something has changed.

A message has a version for each topic. It holds nothing else: a page that sees a new version asks for what it shows.
"""

import asyncio
import hmac
import json
import secrets
from collections.abc import AsyncIterator, Callable, Mapping

from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from core.conversation.service import ChatService

LOOK_SECONDS = 0.4  # so a topic that changes all the time, as a download does, is told of only so often
Topic = Callable[[str], object]
"""For an owner, returns something whose `repr` differs once the topic has changed. It must not wait for anything.

It must differ even if the topic changed and changed back between two looks, since a page may have seen the middle.
"""


class Changes:
    def __init__(self, topics: Mapping[str, Topic], service: ChatService) -> None:
        self._topics = topics
        self._service = service
        self._key = secrets.token_bytes()  # so that a version gives away nothing, and a restart changes them all
        self._closed = False

    def close(self) -> None:
        """Ends the streams, which would keep the server from stopping."""
        self._closed = True

    def route(self) -> Route:
        return Route("/page/changes", self._stream)

    async def _stream(self, request: Request) -> Response:
        """A page that shows a temporary chat names it. That chat's time is renewed while the stream is open."""
        temporary_chat = request.query_params.get("temporary", "")
        return EventSourceResponse(self._messages(request.state.owner, temporary_chat), sep="\n")

    async def _messages(self, owner: str, temporary_chat: str) -> AsyncIterator[str]:
        told = None
        while not self._closed:
            self._service.renew_temporary(owner, temporary_chat)
            versions = {name: self._version(topic(owner)) for name, topic in self._topics.items()}
            if versions != told:
                yield json.dumps(versions)
                told = versions
            await asyncio.sleep(LOOK_SECONDS)

    def _version(self, state: object) -> str:
        return hmac.new(self._key, repr(state).encode(), "sha256").hexdigest()[:16]
