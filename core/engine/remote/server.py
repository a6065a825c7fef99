"""Talk to the server: ask it things, stream a chat from it, and put its failures into words."""

import json
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx2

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
