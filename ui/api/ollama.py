"""Ollama's protocol. Its requests are translated into those of `openai.py`, and its streams are lines of JSON."""

import asyncio
import hashlib
import math
import re
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, StrictBool, ValidationError
from starlette.background import BackgroundTask
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException

import core
from core.engine.base import Engine
from core.engine.names import plain_name
from core.model_store.disk import InstalledModel, on_disk
from core.model_store.downloads import Downloads
from core.request.errors import MullError, RequestError, SettingError
from core.request.events import DownloadProgress, Finished, Reasoning, Said, ToolCall
from core.weights.hub import HUB_NAME, QUANTIZATION
from ui.api import reports
from ui.api.bodies import Body
from ui.api.media import Api, MediaReader
from ui.api.messages import MAX_MESSAGES, ChatRequest
from ui.api.naming import Named
from ui.api.openai import CompletionRequest
from ui.api.relevance import MAX_INPUTS, Embed, embedded
from ui.api.replies import ApiReplies
from ui.api.wire import OLLAMA_PATH, Json, Many, body_error, encoded, failure, is_advised, respond

VERSION = "0.24.0"  # of the Ollama whose API this is, which clients check
NEVER = 2**33  # seconds since 1970, for a model that stays
PULL_SECONDS = 0.2
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_AMOUNT = r"(\d{1,12}(?:\.\d*)?)(ns|us|µs|ms|s|m|h)"


def seconds_in(given: object) -> object:
    """A number, or a duration as Go writes it, such as `1h30m`. A negative one is for ever."""
    if isinstance(given, str) and re.fullmatch(rf"-?({_AMOUNT})+", given):
        seconds = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_AMOUNT, given))
        return -seconds if given.startswith("-") else seconds
    return given


class Kept(Body):
    keep_alive: Annotated[Annotated[float, Field(allow_inf_nan=False)] | None, BeforeValidator(seconds_in)] = None
    options: dict[str, Any] | None = None


class OllamaMessage(BaseModel, extra="allow"):
    role: str
    content: str | None = None
    images: Many[str] | None = None

    def for_openai(self) -> Json:
        parts = [{"type": "image_url", "image_url": image} for image in self.images or ()]
        content = [*parts, {"type": "text", "text": self.content or ""}] if parts else self.content or ""
        return (self.model_extra or {}) | {"role": self.role.lower(), "content": content}


class Asked(Kept):
    stream: bool | None = None
    think: StrictBool | Literal["low", "medium", "high"] | None = None
    format: Literal["", "json"] | dict[str, Any] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def settings(self) -> Json:
        """An option that Mull lacks is named in `notes`, as any unknown field is."""
        found = {**(self.options or {}), "stream": self.stream is not False}
        with suppress(TypeError):
            found["max_tokens"] = most if (most := found.pop("num_predict", -1)) > 0 else None
        found |= {"enable_thinking" if isinstance(self.think, bool) else "reasoning_effort": self.think}
        found |= {"json_schema": {"type": "object"} if self.format == "json" else self.format or None}
        return found | {"top_logprobs": (self.top_logprobs or 0) if self.logprobs else None}


class OllamaChat(Asked):
    messages: Many[OllamaMessage] | None = Field(default=None, max_length=MAX_MESSAGES)
    tools: Many[dict[str, Any]] | None = None

    def translated(self) -> ChatRequest | None:
        messages = [message.for_openai() for message in self.messages or ()]
        return _validated(ChatRequest, self.settings(), messages=messages, tools=self.tools) if messages else None


class OllamaGenerate(Asked):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    images: Many[str] | None = None
    raw: bool | None = None

    def translated(self) -> ChatRequest | CompletionRequest | None:
        if not self.prompt and not self.images:
            return None
        if (self.raw or self.suffix) and self.images:
            raise SettingError("images", "they go with neither raw nor suffix: leave one out.")
        if self.raw or self.suffix:
            return _validated(CompletionRequest, self.settings(), prompt=self.prompt, suffix=self.suffix)
        messages = [OllamaMessage(role="system", content=self.system)] if self.system else []
        messages.append(OllamaMessage(role="user", content=self.prompt, images=self.images))
        return _validated(ChatRequest, self.settings(), messages=[message.for_openai() for message in messages])


def _validated(kind: Any, settings: Json, **fields: Any) -> Any:
    try:
        return kind.model_validate(settings | fields)
    except ValidationError as error:
        raise body_error(error.errors()) from error


class OllamaEmbed(Kept):
    input: str | Many[str] = Field(default=[], validation_alias=AliasChoices("input", "prompt"))
    truncate: bool | None = None
    dimensions: int | None = Field(default=None, ge=1)


class OfModel(Body):
    model: str = Field(validation_alias=AliasChoices("model", "name"))
    stream: bool | None = None
    verbose: bool | None = None
    insecure: bool | None = None


class _AnyTypeIsJson(APIRoute):
    """Ollama's own examples are sent with `curl -d`, which calls them a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def as_json(connection: Request) -> Response:
            MutableHeaders(scope=connection.scope)["content-type"] = "application/json"
            return await handle(Request(connection.scope, connection.receive))

        return as_json


@dataclass(frozen=True)
class OllamaApi(Api):
    downloads: Downloads | None  # None on a shared server

    def router(self) -> APIRouter:
        router = APIRouter(prefix=OLLAMA_PATH, route_class=_AnyTypeIsJson)
        for name in ("version", "tags", "ps"):
            router.get(f"/{name}")(getattr(self, name))
        for name in ("show", "chat", "generate", "pull"):
            router.post(f"/{name}")(getattr(self, name))
        return router

    def embedding_router(self) -> APIRouter:
        router = APIRouter(prefix=OLLAMA_PATH, route_class=_AnyTypeIsJson)
        for name in ("embed", "embeddings"):
            router.post(f"/{name}", name=name)(self.embed)
        return router

    async def version(self) -> Json:
        return {"version": VERSION, "mull": core.VERSION}

    def _rows(self) -> dict[str, InstalledModel]:
        info, source = self.manager.info, self.manager.status.source
        size = sum(size for _, size, _ in info.files)
        path = Path(info.files[0][0]) if info.files else None
        return {info.name: InstalledModel(source, info.name, "", size, path), **self.manager.others()}

    def tags(self) -> Json:
        return {"models": [_entry(name, row) for name, row in self._rows().items()]}

    def ps(self) -> Json:
        slots = {slot.source: slot for slot in self.manager.pool.slots}
        models = []
        for name, row in self._rows().items() if self.manager.status.model else ():
            if slot := slots.get(row.source):
                info, expires = slot.engine.info, min(time.time() + slot.seconds_left, NEVER)
                on_gpu = 0 if info.backend == "remote" or info.device == "cpu" else row.size
                state = {"expires_at": _time(expires), "size_vram": on_gpu, "context_length": info.context}
                models.append(_entry(name, row) | state)
        return {"models": models}

    def show(self, body: OfModel) -> Json:
        """It loads nothing."""
        from core.model_store.catalogue import traits_of  # it imports the kernels

        source, rows = self.manager.source_named(body.model), self._rows()
        name, row = next((own for own in rows.items() if own[1].source == source), next(iter(rows.items())))
        engine = self.manager.pool.loaded(source)
        if info := engine.info if engine else None if source else self.manager.info:
            thinks = info.switches_thinking or info.reply_format.tags.thought_start in info.template
            sees, calls, template, context = info.sees, info.shows_tools, info.template, info.context
        else:
            own = traits_of(row, self.manager.settings_for(source))
            sees, thinks, calls, template, context = own.sees, own.thinks, own.calls_tools, "", own.context
        able = {"completion": True, "tools": calls, "thinking": thinks, "vision": sees or self.manager.eyes.source()}
        return {key: _entry(name, row)[key] for key in ("details", "modified_at")} | {
            "template": template,
            "capabilities": [ability for ability, has in able.items() if has],
            "model_info": {"general.architecture": "mull", "general.basename": name, "mull.context_length": context},
        }

    async def chat(self, body: OllamaChat, connection: Request, engine: Named) -> Response:
        def shaped(text: str, others: Json) -> Json:
            return {"message": {"role": "assistant", "content": text, **others}}

        return await self._answer(body, connection, engine, shaped)

    async def generate(self, body: OllamaGenerate, connection: Request, engine: Named) -> Response:
        return await self._answer(body, connection, engine, lambda text, others: {"response": text, **others})

    async def _answer(
        self,
        sent: OllamaChat | OllamaGenerate,
        connection: Request,
        engine: Engine,
        shaped: Callable[[str, Json], Json],
    ) -> Response:
        began = time.perf_counter()
        if sent.keep_alive is not None:
            self.manager.pool.keep(connection.state.lease.source, math.inf if sent.keep_alive < 0 else sent.keep_alive)

        def chunk(said: list[Said], tokens: Any = (), **others: Any) -> Json:
            thought = "".join(event.text for event in said if isinstance(event, Reasoning))
            calls = [_call(event) for event in said if isinstance(event, ToolCall)]
            text = "".join(event.text for event in said if isinstance(event, core.Answer))
            extras = {key: value for key, value in (("thinking", thought), ("tool_calls", calls)) if value}
            logprobs = [reports.logprob_entry(token, engine) for token in tokens if token and sent.logprobs]
            head = {"model": engine.info.name, "created_at": _time(time.time()), **shaped(text, extras), "done": False}
            return head | ({"logprobs": logprobs} if logprobs else {}) | others

        if (body := sent.translated()) is None:  # it only asks for the model to be loaded, or unloaded
            return respond(chunk([], done=True, done_reason="unload" if sent.keep_alive == 0 else "load"))

        def ending(finished: Finished) -> Json:
            seconds, usage = finished.timings, finished.usage
            taken = {
                "total": time.perf_counter() - began,
                "load": 0,
                "prompt_eval": seconds.prompt,
                "eval": seconds.decode,
            }
            notes = [*sent.notes, *reports.notes(body, [finished]).get("notes", ())]
            return {
                "done": True,
                "done_reason": "length" if finished.reason == "length" else "stop",
                "prompt_eval_count": usage.prompt_tokens,
                "eval_count": usage.completion_tokens,
                **{f"{name}_duration": round(1e9 * own) for name, own in taken.items()},
                **({"notes": notes} if notes else {}),
            }

        def requests() -> list[core.Request]:
            if isinstance(body, CompletionRequest):
                return list(body.read(engine, self.urls()))
            return [body.read(engine, MediaReader.of(self.manager, self.urls(), connection, body))]

        if body.settings.choices.count > 1:
            raise SettingError("options.n", "this route gives one reply: leave it out.")
        replies = await ApiReplies.start(engine, body, connection, requests)
        if not body.stream:
            (reply,) = await replies.whole()
            said = [event for event in replies.streams[0].events if isinstance(event, Said)]
            return respond(chunk(said, reply.tokens, **ending(reply.finished)))

        async def chunks() -> AsyncIterator[Json]:
            async for step in replies.steps():
                if step.said or step.token:
                    yield chunk(step.said, [step.token])
                if step.finished:
                    yield chunk([], **ending(step.finished))

        return _lines(chunks(), connection, replies.cancel)

    async def embed(self, body: OllamaEmbed, connection: Request) -> Response:
        began = time.perf_counter()
        texts = [body.input] if isinstance(body.input, str) else body.input
        if len(texts) > MAX_INPUTS:
            raise SettingError("input", f"there are {len(texts):,}: send at most {MAX_INPUTS:,} at once.")
        name = body.model
        found: list[Any] = []
        if texts and body.input:
            asked = Embed(model=body.model, input=[text or " " for text in texts], dimensions=body.dimensions)
            name, found = await embedded(self, asked, connection, pooled=True, cut=body.truncate is not False)
        vectors = [rows[0] for rows, _ in found]
        if connection.scope["path"].endswith("/embeddings"):
            return respond({"embedding": vectors[0] if vectors else []})
        taken = {"total_duration": round(1e9 * (time.perf_counter() - began)), "load_duration": 0}
        return respond({"model": name, "embeddings": vectors, "prompt_eval_count": sum(n for _, n in found), **taken})

    async def pull(self, body: OfModel, connection: Request) -> Response:
        downloads, manager = self.downloads, self.manager
        source = re.sub(r"(?i)^(hf|huggingface)\.co/|:latest$", "", body.model)
        is_here = await asyncio.to_thread(manager.has, body.model)
        if not is_here and not downloads:
            raise HTTPException(403, "On a shared server, only whoever runs it can download a model.")
        if not is_here and not HUB_NAME.fullmatch(source):
            raise HTTPException(
                404, f"Mull pulls from Hugging Face, and not {body.model}: name hf.co/OWNER/NAME:Q4_K_M."
            )

        async def steps() -> AsyncIterator[Json]:
            if downloads and not is_here:
                yield {"status": "pulling manifest"}
                downloads.start(source)
                while (download := downloads.open.get(source)) and not download.error:
                    if isinstance(progress := download.progress, DownloadProgress):
                        done = {"digest": _digest(source), "total": progress.total, "completed": progress.done}
                        yield {"status": f"pulling {source}", **done}
                    await asyncio.sleep(PULL_SECONDS)
                manager.names.refresh()
                if download or not await asyncio.to_thread(_is_on_disk, source):
                    raise RequestError(download.error if download else f"The download of {source} was cancelled.")
            yield {"status": "success"}

        if body.stream is False:
            return respond([step async for step in steps()][-1])
        return _lines(steps(), connection, lambda: None)


def _is_on_disk(source: str) -> bool:
    return any(plain_name(row.repository) == plain_name(source.partition(":")[0]) for row in on_disk())


def _lines(chunks: AsyncIterator[Json], connection: Request, end: Callable[[], None]) -> Response:
    async def lines() -> AsyncIterator[bytes]:
        try:
            async for chunk in chunks:
                yield encoded(chunk) + b"\n"
                await asyncio.sleep(0)  # a backlog must not keep the server from other requests
        except MullError as error:
            yield encoded(failure(error, connection.url.path, advised=is_advised(connection))[0]) + b"\n"
        finally:
            end()

    return StreamingResponse(lines(), media_type="application/x-ndjson", background=BackgroundTask(end))


def _call(call: ToolCall) -> Json:
    return {"id": reports.call_entry(call)["id"], "function": {"name": call.name, "arguments": call.arguments}}


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def _digest(source: str) -> str:
    """It tells models apart, and is no hash of their files."""
    return hashlib.sha256(source.encode()).hexdigest()


def _entry(name: str, row: InstalledModel) -> Json:
    changed = 0.0
    with suppress(OSError):
        changed = row.path.stat().st_mtime if row.path else 0
    level = QUANTIZATION.search(name)
    is_gguf = level or (row.path and row.path.is_file() and row.path.suffix not in (".json", ".safetensors"))
    details = {"format": "gguf" if is_gguf else "safetensors", "quantization_level": level[0] if level else ""}
    details |= {"parent_model": "", "family": "", "parameter_size": ""}
    head = {"name": name, "model": name, "modified_at": _time(changed), "size": row.size or 0}
    return head | {"digest": _digest(row.source), "details": details | {"families": []}}
