"""The middleware in front of the page and the API."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import anyio
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from core.engine.wrappers import Metrics
from core.request.errors import MullError
from core.sharing.policy import Identity, Policy
from core.system.paths import tag_of
from core.system.settings import ServerSettings
from ui.access.limits import Rate, limited, read_body, replaying
from ui.access.origins import check_host, check_origin
from ui.access.route_allowlist import allow_address, allow_event, is_static, takes_uploads
from ui.access.sign_in import Callers, SignIn, address_of
from ui.common.gradio_insides import EVENT_PATH, UPDATES_PATH

# Whatever slips into a reply, the browser fetches nothing from elsewhere.
CONTENT_POLICY = (
    "img-src 'self' data: blob:; media-src 'self' data: blob:; font-src 'self' data:; "
    "object-src 'none'; frame-src 'none'"
)
PUBLIC_REQUESTS = "600 per minute"
PUBLIC_MEGABYTES = "1000 per hour"
PUBLIC_EXPORTS = "60 per hour"
ACCOUNT_HEADER = "Mull-Account"  # a page sends back the first value that it got, so it belongs to one account
START_HEADER = "Mull-Start"  # differs with each start of the server, which erases the uploads of the last
SESSION_LOOK_SECONDS = 0.5
_STREAMS = (UPDATES_PATH, "/page/changes")
_SIGNED_OUT = "You are signed out: reload the page to sign in."
_OTHER_ACCOUNT = "This page was opened by another account or visit: reload it."
_NO_COOKIE = "This visit has ended, or the browser blocks Mull's cookie: reload, or open the page in a tab of its own."


@dataclass(frozen=True)
class ApiApp:
    app: ASGIApp
    has: Callable[[str], bool]
    keyless: tuple[str, ...]
    takes_forms: tuple[str, ...]
    refusal: Callable[[Exception, str], Response]  # for a path


class Page(Protocol):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None: ...

    async def ready(self) -> Any:
        """Gradio's application, once it has been built."""


class Authentication:
    """A request that passes has its owner in `request.state.owner`."""

    def __init__(
        self,
        page: Page,
        api: ApiApp,
        callers: Callers,
        settings: ServerSettings,
        policy: Policy,
        metrics: Metrics,
    ) -> None:
        self._page = page
        self._api = api
        self._callers = callers
        self._settings = settings
        self._policy = policy
        self._metrics = metrics
        self._sign_in = SignIn(callers)
        self._start = secrets.token_hex(8)
        self._requests = Rate(PUBLIC_REQUESTS, "requests")
        self._exports = Rate(PUBLIC_EXPORTS, "exports")
        self._bytes = Rate(PUBLIC_MEGABYTES, "MB of uploads", 10**6)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        framing = "" if self._policy.may_be_framed else "; frame-ancestors 'self'"
        added = {"Content-Security-Policy": CONTENT_POLICY + framing}
        root = self._settings.root_path
        if root and scope["path"].startswith(f"{root}/"):  # a proxy may or may not have taken it off
            scope["path"] = scope["path"].removeprefix(root)
        if self._policy.own_machine:  # compressing the page's scripts takes longer than sending them to this machine
            scope["headers"] = [header for header in scope["headers"] if header[0] != b"accept-encoding"]
        scope["root_path"], request = "", Request(scope, receive)

        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
                for name, value in added.items():
                    MutableHeaders(scope=message).append(name, value)
            await send(message)

        try:
            app, receive = await self._admit(request, added)
        except ClientDisconnect:
            return None
        except (HTTPException, MullError) as error:
            app = self._refusal(error, scope["path"])
        if self._policy.identity is Identity.ACCOUNT and app is self._page and scope["path"] in _STREAMS:
            return await self._while_signed_in(request, receive, marked)
        return await app(scope, receive, marked)

    async def _while_signed_in(self, request: Request, receive: Receive, send: Send) -> None:
        """Answers with a stream that ends when the session does. The page then asks again, and is refused."""
        signed_out = False

        async def watch() -> None:
            nonlocal signed_out
            while not signed_out:
                await anyio.sleep(SESSION_LOOK_SECONDS)
                with suppress(MullError):
                    signed_out = self._callers.of_page(request) is None
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            await self._page(request.scope, receive, send)
            tasks.cancel_scope.cancel()
        if signed_out:
            with suppress(RuntimeError):  # the response had ended by itself
                await send({"type": "http.response.body"})

    async def _admit(self, request: Request, added: dict[str, str]) -> tuple[ASGIApp, Receive]:
        settings = self._settings
        policy = self._policy
        path = request.scope["path"]
        to_api = self._api.has(path)
        if not (to_api and self._callers.by_key(request)):
            check_origin(request)
            if policy.identity is Identity.NOBODY:
                check_host(request, settings, policy)
        if policy.quota and request.method not in ("GET", "HEAD"):
            self._requests.take(address_of(request))
        if policy.quota and "export" in path.split("/"):
            self._exports.take(address_of(request))
        if to_api and path in self._api.keyless:
            return self._api.app, replaying(request, b"")
        if to_api:
            request.state.owner = self._callers.of_api(request)
            if path in self._api.takes_forms:  # a form's file goes to disk as it arrives
                return self._api.app, limited(request, policy.api_bytes)
            return self._api.app, replaying(request, await self._body(request, policy.api_bytes))
        if path == settings.root_path:
            return RedirectResponse(f"{path}/"), request.receive
        if is_static(path):
            return self._page, replaying(request, b"")
        owner = self._callers.of_page(request)
        if policy.identity is Identity.ACCOUNT and path == "/" and (request.method == "POST" or owner is None):
            return await self._sign_in.answer(request), request.receive
        if path.rstrip("/") in ("", "/config"):
            request.scope["query_string"] = b""  # it is for the page's scripts; Gradio would look up pages and links
        if owner is not None:
            added |= {ACCOUNT_HEADER: tag_of(owner), START_HEADER: self._start}
            if request.headers.get(ACCOUNT_HEADER, tag_of(owner)) != tag_of(owner):
                raise HTTPException(409, _OTHER_ACCOUNT)
            return self._page, await self._as_owner(request, owner)
        if policy.identity is Identity.VISITOR and path in ("/", "/config"):
            added |= {"Set-Cookie": self._callers.visitor_cookie(request), "Cache-Control": "no-store"}
            return self._page, replaying(request, b"")
        raise HTTPException(401, _NO_COOKIE if policy.identity is Identity.VISITOR else _SIGNED_OUT)

    async def _as_owner(self, request: Request, owner: str) -> Receive:
        request.state.owner = owner
        allow_address(request, owner)
        if not takes_uploads(request.scope["path"]):
            body = await self._body(request, self._policy.event_bytes)
            return replaying(request, allow_event(request, owner, body, await self._page.ready()))
        most = self._policy.upload_bytes
        receive = limited(request, most)
        if self._policy.quota:
            size = most if "transfer-encoding" in request.headers else int(request.headers.get("content-length", 0))
            self._bytes.take(address_of(request), size)
        return receive

    async def _body(self, request: Request, most: int) -> bytes:
        body = await read_body(request, most)
        if self._policy.quota and body:
            self._bytes.take(address_of(request), len(body))
        return body

    def _refusal(self, error: HTTPException | MullError, path: str) -> Response:
        """In the shape that whoever asks at this path shows."""
        if isinstance(error, MullError):
            error = HTTPException(503, str(error))
        if self._api.has(path):
            response = self._api.refusal(error, path)
        elif path.startswith("/page/") or path in (EVENT_PATH, UPDATES_PATH):
            response = JSONResponse({"problem": error.detail, "detail": error.detail}, error.status_code)
        else:
            response = PlainTextResponse(error.detail, error.status_code)
        response.headers.update(error.headers or {})
        return response
