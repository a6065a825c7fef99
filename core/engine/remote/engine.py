"""Callers' threads prepare media and requests; one thread of the engine's own follows all replies."""

import asyncio
import json
import math
import threading
import time
from collections.abc import Coroutine
from typing import Any, NoReturn, TypeVar

from core.attachment import Attachment
from core.engine.base import ModelInfo
from core.engine.remote.body import body_for, unhonoured
from core.engine.remote.messages import Messages, estimated_tokens, shielded
from core.engine.remote.relay import Relay
from core.engine.remote.server import Server
from core.engine.stream import Stream, the_only
from core.errors import ContextError, SettingError, UnavailableError, UnsupportedError
from core.logs import log
from core.media.sizing import CPU_DETAIL, GPU_DETAIL
from core.media.timeline import time_label
from core.prompt.chat import check_answerable
from core.prompt.segments import Preview, Shot, Sight
from core.reply.tools import check_choice, functions_of
from core.request import Detail, Request
from core.sampling.defaults import OTHER, QWEN, for_each_reply
from core.settings import ModelSettings

T = TypeVar("T")
PLACES, MOST_REPLIES, TURN_TOKENS = 8, 512, 5
PREVIEW_NOTE = "This is what the model's server is sent. It applies its own template, so the count is an estimate."


class RemoteEngine:
    def __init__(self, address: str, settings: ModelSettings) -> None:
        """Returns once the server has answered."""
        self._server = Server(address, settings.remote_key, settings.remote_timeout)
        self._loop, self._lock, self._closed = asyncio.new_event_loop(), threading.Lock(), False
        self._checking, self._checked, self._trouble = threading.Lock(), -math.inf, ""
        self._open: set[Stream] = set()
        self._thread = threading.Thread(target=self._loop.run_forever, name="remote", daemon=True)
        self._thread.start()
        try:
            self._served = served = self._wait(self._server.served())
        except BaseException:
            self.close()
            raise
        chosen = "context" in settings.model_fields_set or not served.context
        qwen = served.switches_thinking or "qwen3" in served.name.lower()
        self.info = ModelInfo(
            served.name.rpartition("/")[2].removesuffix(".gguf"), served.dialect.name,
            min(filter(None, [served.context, settings.context * chosen])), served.sees, served.switches_thinking,
            (QWEN if qwen else OTHER).under(settings.sampling),
            settings.detail.over(GPU_DETAIL if served.dialect.on_gpu else CPU_DETAIL),
            notes=tuple(f"--{name} has no effect: the model runs on another server." for name in settings.local_only),
            shows_tools=True, places=PLACES,
        )  # fmt: skip
        self._messages = Messages(sees=served.sees)

    @property
    def tokenizer(self) -> NoReturn:
        raise _only_chats()

    def stream(self, request: Request) -> Stream:
        return the_only(self.streams, request)

    def streams(self, request: Request) -> list[Stream]:
        """Each of several replies is a request of its own, which every server takes."""
        arrived, served = time.perf_counter(), self._served
        tokens = self.count(request)
        if request.stopping.max_tokens == 0:
            raise SettingError("max_tokens", "the model's server only writes replies: ask for at least 1.")
        check_choice(request.structure.tool_choice, functions_of(request.offered_tools))
        messages = self._messages.written(request.messages, request.detail.over(self.info.detail))
        latest = (self.sight(own, request.detail) for own in request.messages[-1].attachments)
        notes = [*request.notes, *dict.fromkeys(note for sight in latest for note in sight.notes)]
        notes += sorted(unhonoured(request, served))
        wanted = request.thinking.enable_thinking
        defaults = self.info.sampling.of_mode(thinking=served.thinks_unasked if wanted is None else wanted)
        relays = [
            Relay(
                self._server,
                served,
                request,
                body_for(request, own, served, messages),
                Stream(tokens),
                notes,
                arrived=arrived,
            )
            for own in for_each_reply(request, request.sampling.over(defaults))
        ]
        with self._lock:
            if self._closed or len(self._open) >= MOST_REPLIES:
                raise UnavailableError("The model cannot take another request just now: try again shortly.")
            for relay in relays:
                self._open.add(relay.stream)
                relay.stream.when_done(self._open.discard)
                asyncio.run_coroutine_threadsafe(relay.run(), self._loop)
        return [relay.stream for relay in relays]

    def prompt_text(self, request: Request, marker: str) -> str:
        raise _only_chats()

    def count(self, request: Request) -> int:
        """An estimate, so only what is far too long is refused here."""
        if request.raw is not None:
            raise _only_chats()
        check_answerable(request.messages)
        texts = [*(message.text for message in request.messages), *map(json.dumps, request.offered_tools)]
        context, seen = self.info.context, 0
        for attachment in request.attachments:
            if (seen := seen + self.sight(attachment, request.detail).tokens) >= context:
                break
        tokens = seen + sum(estimated_tokens(text) + TURN_TOKENS for text in texts)
        if seen >= context or tokens > 2 * context:
            problem = f"The prompt has about {tokens:,} tokens, and the context holds {context:,}: shorten it."
            raise ContextError(problem, tokens, context)
        return tokens

    def text_tokens(self, text: str) -> int:
        return estimated_tokens(text)

    def preview(self, request: Request) -> Preview:
        tokens, parts = self.count(request), list[str | Shot]()
        for message in request.messages:
            parts.append(f"{message.role}:\n")
            for part in message.parts:
                if isinstance(part, str):
                    parts.append(shielded(part) + "\n")
                    continue
                for shot in self.sight(part, request.detail).shots:
                    parts += [*map(time_label, shot.times), shot]
        return Preview(parts, tokens, [PREVIEW_NOTE])

    def sight(self, attachment: Attachment, detail: Detail) -> Sight:
        return self._messages.seen(attachment, detail.over(self.info.detail)).sight

    def check(self) -> None:
        """Anyone may ask, so the server is asked at most once a second."""
        with self._checking:
            if time.monotonic() > self._checked + 1:
                before, self._trouble = self._trouble, self._wait(self._server.trouble())
                self._checked = time.monotonic()
                if self._trouble != before:
                    log.warning(self._trouble or "The model's server answers again.")
        if self._trouble:
            raise UnavailableError(self._trouble)

    def forget(self, chat: str) -> None:
        """The server's cache is its own."""

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed, streams = True, list(self._open)
        for stream in streams:
            stream.cancel()
        for stream in streams:
            stream.wait()
        self._wait(self._server.close())
        self._wait(self._loop.shutdown_asyncgens())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def _only_chats() -> UnsupportedError:
    return UnsupportedError(
        "The model runs on another server, and Mull passes on only chats: send this to that server."
    )
