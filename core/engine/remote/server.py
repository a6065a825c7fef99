"""Talk to the server: ask it things, stream a chat from it, and put its failures into words."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any

import httpx2

from core.reply.format import COMMON_FORMAT, ReplyFormat
from core.reply.formats import format_of
from core.request.errors import ContextError, LoadError, MullError, RequestError, ServerFailedError, UnavailableError

Json = dict[str, Any]
CONNECT_SECONDS = 10
MALFORMED = (ValueError, LookupError, TypeError, AttributeError)
CHECK_IT_RUNS = "Or check that it runs."
_FOLDERS = re.compile(r"""https?://[^\s/]+|(?<![\w./])(?:/|[A-Za-z]:\\)(?:[^\s/\\'"`]+[/\\])+""")


def reasoning_in(message: Json) -> str:
    return message.get("reasoning_content") or message.get("reasoning") or ""


class Server:
    def __init__(self, address: str, key: str | None, patience: float) -> None:
        """The address may end in `#NAME`, to choose among the server's models."""
        try:
            url = httpx2.URL(address)
        except httpx2.InvalidURL as error:
            raise LoadError(f"This is not a server's address ({error}): write it as http://HOST:PORT/v1.") from error
        if url.userinfo or url.query:
            raise LoadError("A server's address is shown and recorded, so give its key as --remote-key, not in it.")
        path = url.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/models") or "/v1"
        self.url = url.copy_with(path=f"{path}/", fragment=None)
        self.wanted = url.fragment
        self._patience = patience
        self._client = httpx2.AsyncClient(
            base_url=self.url,
            headers={b"Authorization": f"Bearer {key}".encode()} if key else {},
            timeout=httpx2.Timeout(patience, connect=CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),  # an idle one may have died
        )

    async def close(self) -> None:
        await self._client.aclose()

    async def models(self) -> list[Json]:
        with self.explained():
            listed = (await self.json("models"))["data"] or []  # Ollama has null for none
            return [model for model in listed if model["id"].strip()]

    async def optional(self, path: str, body: Json | None = None) -> Json:
        """The answer of a route beside `/v1` that only some servers have; or else nothing."""
        with suppress(MullError, ValueError, TypeError):
            return dict(await self.json(str(self.url.join(f"../{path}")), body))
        return {}

    async def json(self, path: str, body: Json | None = None) -> Json:
        response = await self._client.request("GET" if body is None else "POST", path, json=body)
        if not response.is_success:
            raise _refusal(response.status_code, response.text)
        return response.json()

    async def chunks(self, body: Json) -> AsyncGenerator[Json]:
        """Closing this closes the connection, which is how every such server is told to stop."""
        with self.explained():
            async with self._client.stream("POST", "chat/completions", json=body) as response:
                if not response.is_success:
                    await response.aread()
                    raise _refusal(response.status_code, response.text)
                async for event in httpx2.EventSource(response):
                    if event.data == "[DONE]":
                        return
                    chunk = json.loads(event.data or "{}")
                    if chunk.get("error") or chunk.get("object") == "error":
                        raise _refusal(500, event.data)
                    yield chunk

    @contextmanager
    def explained(self) -> Iterator[None]:
        """No message names the address, since visitors read them."""
        try:
            yield
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            advice = f"Check its certificate ({error})." if "SSL" in str(error) else CHECK_IT_RUNS
            raise UnavailableError("The model's server cannot be reached: try again later.", advice=advice) from error
        except httpx2.TimeoutException as error:
            raise UnavailableError(
                f"The model's server sent nothing for {self._patience:g} seconds: try again.",
                advice="If it is only slow, raise --remote-timeout.",
            ) from error
        except (httpx2.SSEError, *MALFORMED) as error:
            raise not_understood() from error
        except httpx2.HTTPError as error:
            raise cut_off() from error


def not_understood() -> MullError:
    problem = "The model's server does not answer in OpenAI's protocol."
    return UnavailableError(problem, advice="Its address should end in /v1.")


def cut_off() -> MullError:
    return UnavailableError("The model's server broke off before the reply ended: try again.", advice=CHECK_IT_RUNS)


def _refusal(status: int, text: str) -> MullError:
    """The server's own words are passed on, without the addresses and folders in them."""
    said = f"HTTP {status}"
    with suppress(*MALFORMED):  # a proxy's page says nothing more
        error = (body := json.loads(text)).get("error") or body
        said = str(error if isinstance(error, str) else error.get("message") or error["detail"])
        said = _FOLDERS.sub("", said[:500]).rstrip(". ")
    if status in (401, 403):
        advice = "Start Mull with the right --remote-key."
        return UnavailableError("The model's server refuses Mull's key.", advice=advice)
    if status in (404, 405):
        return UnavailableError(f"The model's server has no such route or model ({said}).", advice="Check its address.")
    if status in (400, 413, 422):
        if any(words in said.lower() for words in ("context size", "context length", "context holds")):
            return ContextError(f"The prompt is too long for the model's server ({said}): shorten it.")
        return RequestError(f"The model's server refused this ({said}): change it, and try again.")
    failure = ServerFailedError if status == 500 else UnavailableError
    return failure(f"The model's server failed ({said}): try again in a moment.")


_OPENAI = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias", "seed", "max_tokens")


def _fields(*same: str, **renamed: str) -> dict[str, str]:
    return {name: name for name in (*_OPENAI, "tool_choice", "parallel_tool_calls", *same)} | renamed


@dataclass(frozen=True)
class Switch:
    """The fields of a request that turn thinking on, and those that turn it off."""

    on: Mapping[str, Any]
    off: Mapping[str, Any]

    def applied(self, body: Mapping[str, Any], *, thinking: bool) -> dict[str, Any]:
        """The body with the switch set. An object that the body has already keeps its other keys."""
        changed = dict(body)
        for name, value in (self.on if thinking else self.off).items():
            changed[name] = body.get(name, {}) | value if isinstance(value, dict) else value
        return changed


BY_TEMPLATE = Switch(
    on={"chat_template_kwargs": {"enable_thinking": True}}, off={"chat_template_kwargs": {"enable_thinking": False}}
)
BY_EFFORT = Switch(on={"reasoning_effort": "medium"}, off={"reasoning_effort": "none"})


@dataclass(frozen=True)
class Dialect:
    """What each kind of server takes beyond OpenAI's protocol, by its own documentation."""

    name: str
    fields: Mapping[str, str]
    """Our settings under the server's names. A dot leads into an object."""
    counting: Mapping[str, Any] = field(default_factory=dict)
    """Has every chunk carry the token counts, so that a reply that we end ourselves has them too."""
    top_k_off: int = 0
    on_gpu: bool = False
    salts: bool = False
    """It can keep each owner's prompt cache apart."""
    continues_thought: bool = False
    echoes: bool = False
    """A reply that is continued may be sent again from its start."""
    switches: Sequence[Switch] = (BY_TEMPLATE,)
    """Those that it may have, in the order in which they are tried."""
    thought_field: str = "reasoning_content"
    """Where it reads the thought of an earlier reply."""
    truncates: bool = False
    """It drops the start of a prompt that is too long, and does not say so."""


_EACH_CHUNK = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
_COMMON = ("top_k", "min_p", "ignore_eos")
_VLLM = _fields(
    *_COMMON,
    "repetition_penalty",
    min_new_tokens="min_tokens",
    grammar="structured_outputs.grammar",
    reasoning_budget_tokens="thinking_token_budget",
)
_SGLANG = _fields(*_COMMON, "repetition_penalty", min_new_tokens="min_tokens", grammar="ebnf")
_LLAMA = _fields(*_COMMON, "repeat_penalty", "repeat_last_n", "grammar", "cache_prompt")

OLLAMA = Dialect(
    "Ollama",
    {name: name for name in _OPENAI if name != "logit_bias"},
    switches=(BY_EFFORT,),
    thought_field="reasoning",
    truncates=True,
)
LM_STUDIO = Dialect("LM Studio", _fields("top_k", "repeat_penalty"), switches=(BY_EFFORT,))
DIALECTS = {  # by the `owned_by` of their models
    "vllm": Dialect("vLLM", _VLLM, _EACH_CHUNK, on_gpu=True, salts=True),
    "sglang": Dialect("SGLang", _SGLANG, _EACH_CHUNK, top_k_off=-1, on_gpu=True, salts=True),
    "llamacpp": Dialect("llama-server", _LLAMA, {"timings_per_token": True}, continues_thought=True, echoes=True),
    "mull": Dialect("Mull", _LLAMA | _fields("repetition_penalty", "min_new_tokens"), continues_thought=True),
    "organization_owner": LM_STUDIO,
}
UNKNOWN = Dialect("server", _fields(), switches=(BY_TEMPLATE, BY_EFFORT))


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
    reply_format: ReplyFormat = COMMON_FORMAT  # of whatever it leaves unparsed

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
    content: str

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
                thinks_inline = bool(on.content) and not on.has_thought_field
                break
        context, sees, template = await _description(server, model, dialect)
        reply_format = format_of(template or unasked.content)  # a reply's own tags tell as much
        return Served(model["id"], dialect, context, sees, switch, thinks_unasked, thinks_inline, reply_format)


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
        content=(message.get("content") or "").strip(),
    )


async def _switched(server: Server, model: str, switch: Switch, *, thinking: bool) -> _Probe | None:
    """None if the server refuses the switch."""
    with suppress(RequestError):
        return await _probe(server, model, switch.applied({}, thinking=thinking))
    return None


async def _description(server: Server, model: Json, dialect: Dialect) -> tuple[int | None, bool, str]:
    """Its context, whether it sees, and any chat template. A server that does not say is taken to see."""
    if dialect is OLLAMA:
        loaded = _entry((await server.optional("api/ps")).get("models"), "name", model["id"])
        shown = await server.optional("api/show", {"model": model["id"]})
        return loaded.get("context_length", OLLAMA_CONTEXT), "vision" in shown.get("capabilities", ["vision"]), ""
    if dialect is LM_STUDIO:
        loaded = _entry((await server.optional("api/v0/models")).get("data"), "id", model["id"])
        return loaded.get("loaded_context_length"), loaded.get("type", "vlm") == "vlm", ""
    props = await server.optional("props")  # llama.cpp's route
    context = model.get("max_model_len") or props.get("default_generation_settings", {}).get("n_ctx")
    return context, props.get("modalities", {}).get("vision", True), str(props.get("chat_template") or "")


def _entry(entries: list[Json] | None, key: str, value: str) -> Json:
    return next((entry for entry in entries or () if entry.get(key) == value), {})
