"""The middleware in front of the page and the API."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from core.engine.metrics import Metrics
from core.errors import MullError
from core.paths import tag_of
from core.settings import ServerSettings
from ui.access.bodies import api_bytes, event_bytes, limited, read_body, replaying, upload_bytes
from ui.access.callers import Callers, address_of
from ui.access.fence import OPEN, UPLOAD, fence_address, fence_event
from ui.access.rates import Rate
from ui.access.sign_in import SignIn
from ui.access.sites import check_host, check_origin

# Whatever slips into a reply, the browser fetches nothing from elsewhere.
POLICY = "img-src 'self' data: blob:; media-src 'self' data: blob:; font-src 'self' data:; object-src 'none'"
PUBLIC_REQUESTS, PUBLIC_MEGABYTES, PUBLIC_EXPORTS = "600 per minute", "1000 per hour", "60 per hour"
ACCOUNT_HEADER = "Mull-Account"  # a page sends back the first value that it got, so it belongs to one account
START_HEADER = "Mull-Start"  # differs with each start of the server, which erases the uploads of the last
_SIGNED_OUT = "You are signed out: reload the page to sign in."
_OTHER_ACCOUNT = "This page was opened by another account or visit: reload it."
_NO_COOKIE = "This visit has ended, or the browser blocks Mull's cookie: reload, or open the page in a tab of its own."


@dataclass(frozen=True)
class Api:
    app: ASGIApp
    has: Callable[[str], bool]
    keyless: tuple[str, ...]
    refusal: Callable[[Exception, str], Response]  # for a path


class Gate:
    """A request that passes has its owner in `request.state.owner`."""

    def __init__(self, app: ASGIApp, api: Api, callers: Callers, settings: ServerSettings, metrics: Metrics) -> None:
        self._page, self._api, self._callers, self._settings, self._metrics = app, api, callers, settings, metrics
        self._sign_in = SignIn(callers)
        self._start = secrets.token_hex(8)
        self._requests, self._exports = Rate(PUBLIC_REQUESTS, "requests"), Rate(PUBLIC_EXPORTS, "exports")
        self._bytes = Rate(PUBLIC_MEGABYTES, "MB of uploads", 10**6)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._page(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        root, added = self._settings.root_path, {}
        added["Content-Security-Policy"] = POLICY + "; frame-ancestors 'self'" * (not self._settings.public)
        if root and scope["path"].startswith(f"{root}/"):  # a proxy may or may not have taken it off
            scope["path"] = scope["path"].removeprefix(root)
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
        return await app(scope, receive, marked)

    async def _admit(self, request: Request, added: dict[str, str]) -> tuple[ASGIApp, Receive]:
        settings, path = self._settings, request.scope["path"]
        to_api = self._api.has(path)
        if not (to_api and self._callers.by_key(request)):
            check_origin(request)
            if not (settings.sign_in or settings.public):
                check_host(request, settings)
        if settings.public and request.method not in ("GET", "HEAD"):
            self._requests.take(address_of(request))
        if settings.public and "export" in path.split("/"):
            self._exports.take(address_of(request))
        if to_api and path in self._api.keyless:
            return self._api.app, replaying(request, b"")
        if to_api:
            request.state.owner = self._callers.of_api(request)
            return self._api.app, replaying(request, await self._body(request, api_bytes(settings)))
        if path == settings.root_path:
            return RedirectResponse(f"{path}/"), request.receive
        if OPEN.fullmatch(path):
            return self._page, replaying(request, b"")
        if settings.sign_in and path == "/" and (request.method == "POST" or not self._callers.of_page(request)):
            return await self._sign_in.answer(request), request.receive
        if path.rstrip("/") in ("", "/config"):
            request.scope["query_string"] = b""  # it is for the page's scripts; Gradio would look up pages and links
        if (owner := self._callers.of_page(request)) is not None:
            added |= {ACCOUNT_HEADER: tag_of(owner), START_HEADER: self._start}
            if request.headers.get(ACCOUNT_HEADER, tag_of(owner)) != tag_of(owner):
                raise HTTPException(409, _OTHER_ACCOUNT)
            return self._page, await self._as_owner(request, owner)
        if settings.public and path in ("/", "/config"):
            added |= {"Set-Cookie": self._callers.visitor_cookie(request), "Cache-Control": "no-store"}
            return self._page, replaying(request, b"")
        raise HTTPException(401, _NO_COOKIE if settings.public else _SIGNED_OUT)

    async def _as_owner(self, request: Request, owner: str) -> Receive:
        settings, request.state.owner = self._settings, owner
        fence_address(request, owner)
        if not UPLOAD.fullmatch(request.scope["path"]):
            return replaying(request, fence_event(request, owner, await self._body(request, event_bytes(settings))))
        receive = limited(request, most := upload_bytes(settings))
        if settings.public:
            size = most if "transfer-encoding" in request.headers else int(request.headers.get("content-length", 0))
            self._bytes.take(address_of(request), size)
        return receive

    async def _body(self, request: Request, most: int) -> bytes:
        body = await read_body(request, most)
        if self._settings.public and body:
            self._bytes.take(address_of(request), len(body))
        return body

    def _refusal(self, error: HTTPException | MullError, path: str) -> Response:
        """In the shape that whoever asks at this path shows."""
        if isinstance(error, MullError):
            error = HTTPException(503, str(error))
        if self._api.has(path):
            response = self._api.refusal(error, path)
        elif path.startswith(("/page/", "/gradio_api/queue/")):
            response = JSONResponse({"problem": error.detail, "detail": error.detail}, error.status_code)
        else:
            response = PlainTextResponse(error.detail, error.status_code)
        response.headers.update(error.headers or {})
        return response
