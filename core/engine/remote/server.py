"""Talk to the server: find out what it runs, stream a chat from it, and put its failures into words."""

import asyncio
import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx2

from core.engine.remote.dialects import DIALECTS, UNKNOWN, Dialect
from core.errors import ContextError, LoadError, MullError, RequestError, UnavailableError

Json = dict[str, Any]
CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Served:
    """The model behind an address."""

    name: str
    dialect: Dialect
    context: int | None
    sees: bool
    switches_thinking: bool
    thinks_unasked: bool
    thinks_inline: bool  # its thought comes in the content, where a stream may lack the opening tag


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
        self.url, self._wanted, self._patience = url.copy_with(path=f"{path}/", fragment=None), url.fragment, patience
        self._client = httpx2.AsyncClient(
            base_url=self.url,
            headers={b"Authorization": f"Bearer {key}".encode()} if key else {},
            timeout=httpx2.Timeout(patience, connect=CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),  # an idle one may have died
        )

    async def close(self) -> None:
        await self._client.aclose()

    async def served(self) -> Served:
        """Three tiny replies tell how it thinks, since no route does: the prompt's length shows the switch."""
        try:
            with self._explained():
                model = self._chosen((await self._json("GET", "models"))["data"])
                dialect = DIALECTS.get(model.get("owned_by", ""), UNKNOWN)
                on, off, unasked = await asyncio.gather(*(self._probe(model["id"], own) for own in (True, False, None)))
                lengths = [(own.get("usage") or {}).get("prompt_tokens") for own in (on, off, unasked)]
                said, props = on["choices"][0]["message"], await self._props()
                inline, switches = (said.get("content") or "").strip(), lengths[0] != lengths[1]
                context = model.get("max_model_len") or props.get("default_generation_settings", {}).get("n_ctx")
                return Served(
                    model["id"], dialect, context, props.get("modalities", {}).get("vision", True), switches,
                    thinks_unasked=switches and lengths[2] == lengths[0],
                    thinks_inline=switches and bool(inline) and not reasoning_in(said),
                )  # fmt: skip
        except MullError as error:
            raise LoadError(f"{self.url} cannot be used. {error}") from error

    async def trouble(self) -> str:
        """Why it does not answer, if it does not."""
        try:
            with self._explained():
                await asyncio.wait_for(self._json("GET", "models"), CONNECT_SECONDS)
        except (MullError, TimeoutError) as error:
            return str(error) or "The model's server does not answer: check that it runs."
        return ""

    def _chosen(self, models: list[Json]) -> Json:
        for model in models:
            if self._wanted in ("", model["id"]):
                return model
        names = ", ".join(model["id"] for model in models[:20]) or "none"
        raise MullError(f"It has no model {self._wanted}: put one of its own ({names}) after the #.")

    async def _probe(self, model: str, thinking: bool | None) -> Json:
        body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "temperature": 0}
        if thinking is not None:
            with suppress(RequestError):  # a server may know of no such switch
                switch = {"chat_template_kwargs": {"enable_thinking": thinking}}
                return await self._json("POST", "chat/completions", body | switch)
        return await self._json("POST", "chat/completions", body)

    async def _props(self) -> Json:
        """llama.cpp's route, which others lack."""
        with suppress(MullError, ValueError):
            return await self._json("GET", str(self.url.join("../props")))
        return {}

    async def _json(self, method: str, path: str, body: Json | None = None) -> Json:
        response = await self._client.request(method, path, json=body)
        if not response.is_success:
            raise _refusal(response.status_code, response.text)
        return response.json()

    async def chunks(self, body: Json) -> AsyncGenerator[Json]:
        """Closing this closes the connection, which is how every such server is told to stop."""
        with self._explained():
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
    def _explained(self) -> Iterator[None]:
        """No message names the address, since visitors read them."""
        try:
            yield
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            reason = f" ({error})" * ("SSL" in str(error))
            raise UnavailableError(
                f"The model's server cannot be reached{reason}: check that it runs, and try again."
            ) from error
        except httpx2.TimeoutException as error:
            raise UnavailableError(
                f"The model's server sent nothing for {self._patience:g} seconds: try again, or raise --remote-timeout."
            ) from error
        except (httpx2.SSEError, *MALFORMED) as error:
            raise not_understood() from error
        except httpx2.HTTPError as error:
            raise cut_off() from error


MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


def not_understood() -> MullError:
    return UnavailableError("The model's server does not answer in OpenAI's protocol: its address should end in /v1.")


def cut_off() -> MullError:
    return UnavailableError("The model's server broke off before the reply ended: check that it runs, and try again.")


def _refusal(status: int, text: str) -> MullError:
    said = f"HTTP {status}"
    with suppress(*MALFORMED):  # a proxy's page says nothing more
        error = (body := json.loads(text)).get("error") or body
        said = str(error if isinstance(error, str) else error.get("message") or error["detail"])[:500].rstrip(". ")
    if status in (401, 403):
        return UnavailableError("The model's server refuses Mull's key: start Mull with the right --remote-key.")
    if status in (404, 405):
        return UnavailableError(f"The model's server has no such route or model ({said}): check its address.")
    if status in (400, 413, 422):
        if any(words in said.lower() for words in ("context size", "context length", "context holds")):
            return ContextError(f"The prompt is too long for the model's server ({said}): shorten it.")
        return RequestError(f"The model's server refused this ({said}): change it, and try again.")
    return UnavailableError(f"The model's server failed ({said}): try again in a moment.")
