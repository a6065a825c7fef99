"""Callers' threads prepare media and requests; one thread of the engine's own follows all replies."""

import asyncio
import json
import math
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

from core.engine.base import STOPPING, ModelInfo, Stream, check_single
from core.engine.remote.body import body_for, unhonoured
from core.engine.remote.messages import Messages, escaped, estimated_tokens
from core.engine.remote.relay import Relay
from core.engine.remote.server import (
    CHECK_IT_RUNS,
    CONNECT_SECONDS,
    LARGER_CONTEXT,
    Served,
    Server,
    chat_models,
    chosen,
    discover,
)
from core.media.sizing import CPU_DETAIL, GPU_DETAIL
from core.media.timeline import time_label
from core.prompt.chat import check_answerable
from core.prompt.segments import Preview, Shot, View
from core.reply.tools import check_choice, functions_of
from core.request.errors import ContextError, LoadError, MullError, SettingError, UnavailableError, UnsupportedError
from core.request.groups import Detail
from core.request.request import Attachment, Request
from core.sampling.defaults import OTHER, QWEN, for_each_reply
from core.system.logs import log
from core.system.settings import ModelSettings

T = TypeVar("T")
PLACES = 8
MAX_REPLIES = 512
TURN_TOKENS = 5
PREVIEW_NOTE = "This is what the model's server is sent. It applies its own template, so the count is an estimate."
SURE_TO_FIT = 0.9  # of the context, for an estimate


class _ModelGoneError(UnavailableError):
    """The server answers, and has neither our model nor just one other."""


class RemoteEngine:
    info: ModelInfo

    def __init__(self, address: str, settings: ModelSettings, changed: Callable[[], object] = lambda: None) -> None:
        """Returns once the server has answered. `changed` is called whenever `info` has become another model's."""
        self._settings = settings
        self._changed = changed
        self._server = Server(address, settings.remote_key, settings.remote_timeout)
        self._lock = threading.Lock()
        self._closed = ""  # why
        self._open: set[Stream] = set()
        self._checking = threading.Lock()
        self._checked = -math.inf
        self._trouble: MullError | None = None
        self._following = asyncio.Lock()
        self._name_in_replies = ""
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="remote", daemon=True)
        self._thread.start()
        try:
            model = chosen(self._wait(self._server.models()), self._server.wanted)
            self._adopt(self._wait(discover(self._server, model)))
        except BaseException as error:
            self.close()
            if isinstance(error, MullError):
                raise LoadError(f"{self._server.url} cannot be used. {error.with_advice}") from error
            raise

    @property
    def tokenizer(self) -> NoReturn:
        raise _only_chats()

    def stream(self, request: Request) -> Stream:
        check_single(request)
        return self.streams(request)[0]

    def streams(self, request: Request) -> list[Stream]:
        """Each of several replies is a request of its own, which every server takes."""
        arrived = time.perf_counter()
        served = self._served
        tokens = self.count(request)
        if request.stopping.max_tokens == 0:
            raise SettingError("max_tokens", "the model's server only writes replies: ask for at least 1.")
        check_choice(request.structure.tool_choice, functions_of(request.offered_tools))
        messages = self._messages.written(request.messages, request.detail.over(self.info.detail))
        latest = (self.sight(attachment, request.detail) for attachment in request.messages[-1].attachments)
        notes = [*request.notes, *dict.fromkeys(note for sight in latest for note in sight.notes)]
        notes += sorted(unhonoured(request, served))
        wanted = request.thinking.enable_thinking
        thinking = served.thinks_unasked if wanted is None else wanted
        defaults = self.info.sampling.of_mode(thinking=thinking, tools=bool(request.offered_tools))
        relays = [
            Relay(
                self._server,
                served,
                request,
                body_for(request, reply_sampling, served, messages),
                Stream(tokens),
                notes,
                arrived=arrived,
                on_model=self._model_behind,
            )
            for reply_sampling in for_each_reply(request, request.sampling.over(defaults))
        ]
        with self._lock:
            if self._closed:
                raise UnavailableError(self._closed)
            if len(self._open) >= MAX_REPLIES:
                raise UnavailableError("The model cannot take another request just now: try again shortly.")
            for relay in relays:
                self._open.add(relay.stream)
                relay.stream.when_done(self._open.discard)
                asyncio.run_coroutine_threadsafe(relay.run(partial(self._explain, served)), self._loop)
        return [relay.stream for relay in relays]

    def prompt_text(self, request: Request, marker: str) -> str:
        raise _only_chats()

    def count(self, request: Request, *, past_context: bool = False) -> int:
        """An estimate, so only what is far too long is refused here, unless the server would cut it in silence."""
        if request.raw is not None:
            raise _only_chats()
        check_answerable(request.messages)
        texts = [*(message.text for message in request.messages), *map(json.dumps, request.offered_tools)]
        context = self.info.context
        seen = 0
        for attachment in request.attachments:
            if (seen := seen + self.sight(attachment, request.detail).tokens) >= context and not past_context:
                break
        tokens = seen + sum(estimated_tokens(text) + TURN_TOKENS for text in texts)
        truncates = self._served.dialect.truncates
        if not past_context and (seen >= context or tokens > (SURE_TO_FIT if truncates else 2) * context):
            problem = f"The prompt has about {tokens:,} tokens, and the context holds {context:,} with the reply"
            raise ContextError(f"{problem}: shorten it.", tokens, context, advice=LARGER_CONTEXT * truncates)
        return tokens

    def text_tokens(self, text: str) -> int:
        return estimated_tokens(text)

    def preview(self, request: Request) -> Preview:
        tokens = self.count(request)
        parts = list[str | Shot]()
        for message in request.messages:
            parts.append(f"{message.role}:\n")
            for part in message.parts:
                if isinstance(part, str):
                    parts.append(escaped(part) + "\n")
                    continue
                for shot in self.sight(part, request.detail).shots:
                    parts += [*map(time_label, shot.times), shot]
        return Preview(parts, tokens, [PREVIEW_NOTE])

    def sight(self, attachment: Attachment, detail: Detail) -> View:
        return self._messages.view(attachment, detail.over(self.info.detail))

    def check(self) -> None:
        """Anyone may ask, so the server is asked at most once a second."""
        with self._checking:
            if time.monotonic() > self._checked + 1:
                before = self._trouble
                self._trouble = self._wait(self._current_trouble())
                self._checked = time.monotonic()
                if str(self._trouble) != str(before):
                    log.warning(self._trouble.with_advice if self._trouble else "The model's server answers again.")
        if trouble := self._trouble:
            raise UnavailableError(str(trouble), advice=trouble.advice)

    def forget(self, chat: str) -> None:
        """The server's cache is its own."""

    def close(self, reason: str = STOPPING) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = reason
            streams = list(self._open)
        for stream in streams:
            stream.interrupt(reason)
        for stream in streams:
            stream.wait()
        self._wait(self._server.close())
        self._wait(self._loop.shutdown_asyncgens())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _adopt(self, served: Served) -> None:
        settings = self._settings
        context = served.context or settings.context
        if "context" in settings.model_fields_set:
            context = min(context, settings.context)
        notes = [f"--{name} has no effect: the model runs on another server." for name in settings.local_only]
        qwen = served.switch is not None or "qwen3" in served.name.lower()
        self._served = served
        self._messages = Messages(served)
        self.info = ModelInfo(
            name=served.name,
            device=served.dialect.name,
            context=context,
            sees=served.sees,
            switches_thinking=served.switch is not None,
            sampling=(QWEN if qwen else OTHER).under(settings.sampling),
            detail=settings.detail.over(GPU_DETAIL if served.dialect.on_gpu else CPU_DETAIL),
            notes=tuple(notes),
            shows_tools=True,
            places=PLACES,
        )

    async def _follow_model(self, answering: str = "") -> None:
        """If the server has put another model in the place of ours, use that. If ours is just gone, raise."""
        async with self._following:
            models = await self._server.models()
            candidates = [model for model in models if model["id"] == answering]
            if any(model["id"] == self._served.id for model in candidates or models):
                return
            if not candidates and (self._server.wanted or len(candidates := chat_models(models)) != 1):
                problem = f"The model's server no longer has {self._served.name}."
                raise _ModelGoneError(problem, advice="Load it there again, or name another after a # in the address.")
            self._adopt(await discover(self._server, candidates[0]))
            log.warning("The model's server now runs %s, and Mull has followed.", self._served.name)
            self._changed()

    async def _model_behind(self, name: str) -> Served:
        """A server's replies may spell a name otherwise than its list, so a new name is only a cause to look."""
        if name not in (self._served.id, self._name_in_replies):
            with suppress(MullError, TimeoutError):
                await asyncio.wait_for(self._follow_model(name), CONNECT_SECONDS)
                self._name_in_replies = name
        return self._served

    async def _explain(self, served: Served, failure: MullError) -> MullError:
        """A request that got no word back may have named a model that the server has since given up."""
        try:
            await asyncio.wait_for(self._follow_model(), CONNECT_SECONDS)
        except _ModelGoneError as error:
            return error
        except (MullError, TimeoutError):
            return failure
        if self._served is not served:
            return UnavailableError(f"The model's server has changed to {self._served.name}: send this again.")
        return failure

    async def _current_trouble(self) -> MullError | None:
        try:
            await asyncio.wait_for(self._follow_model(), CONNECT_SECONDS)
        except MullError as error:
            return error
        except TimeoutError:
            return UnavailableError("The model's server does not answer: try again later.", advice=CHECK_IT_RUNS)
        return None

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def _only_chats() -> UnsupportedError:
    return UnsupportedError(
        "The model runs on another server, and Mull passes on only chats: send this to that server."
    )
