"""Find out what a server runs: its kind, its model's context and sight, and how that thinks."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PureWindowsPath

from core.engine.remote.dialects import DIALECTS, LM_STUDIO, OLLAMA, UNKNOWN, Dialect, Switch
from core.engine.remote.server import Json, Server, reasoning_in
from core.request.errors import MullError, RequestError

OLLAMA_CONTEXT = 4096  # on most machines, for an Ollama that does not say
LARGER_CONTEXT = "Or raise OLLAMA_CONTEXT_LENGTH, and restart both."  # its OpenAI routes take no context length


@dataclass(frozen=True)
class Served:
    """The model behind an address."""

    id: str
    dialect: Dialect
    context: int | None
    sees: bool
    switch: Switch | None
    thinks_unasked: bool
    thinks_inline: bool  # its thought comes in the content, where a stream may lack the opening tag

    @property
    def name(self) -> str:
        """Without the folders, for a server whose ids are paths of any system."""
        return PureWindowsPath(self.id).name.removesuffix(".gguf")

    @property
    def ends_thoughts(self) -> bool:
        """Whether an answer can be had, with no new thought before it, once Mull has cut a thought off."""
        return self.switch is not None or self.dialect.continues_thought


@dataclass(frozen=True)
class _Probe:
    """What a tiny reply shows."""

    prompt_tokens: int | None
    has_thought_field: bool
    has_content: bool

    def same_mode(self, other: "_Probe") -> bool:
        return (self.prompt_tokens, self.has_thought_field) == (other.prompt_tokens, other.has_thought_field)


def chat_models(models: list[Json]) -> list[Json]:
    """Ollama and LM Studio list their embedding models too."""
    return [model for model in models if "embed" not in model["id"].lower()] or models


def chosen(models: list[Json], wanted: str) -> Json:
    """The model with that id, or with no id the first."""
    for model in models if wanted else chat_models(models):
        if wanted in ("", model["id"]):
            return model
    if not models:
        raise MullError("It has no model: load one there.")
    names = ", ".join(model["id"] for model in models[:20])
    raise MullError(f"It has no model {wanted}: put one of its own ({names}) after the #.")


async def discover(server: Server, model: Json) -> Served:
    """Tiny replies tell how it thinks, since no route does. They also make a server load the model."""
    with server.explained():
        dialect = await _dialect(server, model)
        unasked = await _probe(server, model["id"])
        switch = None
        thinks_unasked = False
        thinks_inline = False
        for candidate in dialect.switches:
            on, off = await asyncio.gather(
                *(_switched(server, model["id"], candidate, thinking=thinking) for thinking in (True, False))
            )
            if on and off and not on.same_mode(off):
                switch = candidate
                thinks_unasked = not unasked.same_mode(off)
                thinks_inline = on.has_content and not on.has_thought_field
                break
        context, sees = await _context_and_sight(server, model, dialect)
        return Served(model["id"], dialect, context, sees, switch, thinks_unasked, thinks_inline)


async def _dialect(server: Server, model: Json) -> Dialect:
    """Ollama's `owned_by` is whoever published the model, so it is known by a route of its own."""
    if dialect := DIALECTS.get(model.get("owned_by", "")):
        return dialect
    return OLLAMA if "models" in await server.optional("api/ps") else UNKNOWN


async def _probe(server: Server, model: str, fields: Json | None = None) -> _Probe:
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "temperature": 0}
    reply = await server.json("chat/completions", body | (fields or {}))
    message = reply["choices"][0]["message"]
    return _Probe(
        prompt_tokens=(reply.get("usage") or {}).get("prompt_tokens"),
        has_thought_field=bool(reasoning_in(message)),
        has_content=bool((message.get("content") or "").strip()),
    )


async def _switched(server: Server, model: str, switch: Switch, *, thinking: bool) -> _Probe | None:
    """None if the server refuses the switch."""
    with suppress(RequestError):
        return await _probe(server, model, switch.applied({}, thinking=thinking))
    return None


async def _context_and_sight(server: Server, model: Json, dialect: Dialect) -> tuple[int | None, bool]:
    """A server that does not say is taken to see."""
    if dialect is OLLAMA:
        loaded = _entry((await server.optional("api/ps")).get("models"), "name", model["id"])
        shown = await server.optional("api/show", {"model": model["id"]})
        return loaded.get("context_length", OLLAMA_CONTEXT), "vision" in shown.get("capabilities", ["vision"])
    if dialect is LM_STUDIO:
        loaded = _entry((await server.optional("api/v0/models")).get("data"), "id", model["id"])
        return loaded.get("loaded_context_length"), loaded.get("type", "vlm") == "vlm"
    props = await server.optional("props")  # llama.cpp's route
    context = model.get("max_model_len") or props.get("default_generation_settings", {}).get("n_ctx")
    return context, props.get("modalities", {}).get("vision", True)


def _entry(entries: list[Json] | None, key: str, value: str) -> Json:
    return next((entry for entry in entries or () if entry.get(key) == value), {})
