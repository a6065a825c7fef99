"""Whose request it is: the sign-in page, cookies and keys, and the routes that tell the chat page who is there."""

import html
import ipaddress
import secrets
from contextlib import suppress
from string import Template
from urllib.parse import parse_qsl

from itsdangerous import BadData, URLSafeTimedSerializer
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from core.request.errors import MullError
from core.request.request import LOCAL, Owner
from core.sharing.accounts import SESSION_SECONDS, end_session, folded, signed_in, start_session
from core.sharing.policy import Identity, Policy
from core.system.files import damage_notices
from core.system.paths import ASSETS
from core.system.preferences import read_preferences
from core.system.settings import ServerSettings
from ui.access.limits import Rate, read_body


def address_of(request: Request) -> str:
    """One home has a whole /64 of IPv6. Behind a trusted proxy, uvicorn has put the visitor's address here."""
    host = request.client.host if request.client else ""
    with suppress(ValueError):
        address = ipaddress.IPv6Address(host)
        return str(address.ipv4_mapped or ipaddress.IPv6Address(int(address) >> 64 << 64))
    return host


class Callers:
    def __init__(self, settings: ServerSettings, policy: Policy) -> None:
        self._settings = settings
        self._identity = policy.identity
        self._visitors = URLSafeTimedSerializer(secrets.token_hex())
        self._cookie = f"mull-{settings.port}"  # a browser sends a host's cookies to all its ports

    def by_key(self, request: Request) -> Owner | None:
        bearer = request.headers.get("authorization", "").partition(" ")[2]
        for header in (bearer, request.headers.get("x-api-key", "")):
            sent = header.strip().encode("latin-1")
            if any(secrets.compare_digest(sent, key.encode()) for key in self._settings.api_keys):
                return Owner.of_api_key(sent)
        return None

    def of_api(self, request: Request) -> Owner:
        if owner := self.by_key(request):
            return owner
        if self._settings.api_keys:
            raise HTTPException(401, "The API key is missing or wrong: send it as `Authorization: Bearer KEY`.")
        if self._identity is Identity.ACCOUNT:
            raise HTTPException(401, "With --sign-in the API is closed until Mull is started with --api-key too.")
        if self._identity is Identity.VISITOR:
            return Owner.of_address(address_of(request))
        return LOCAL

    def token(self, request: Request) -> str:
        return request.cookies.get(self._cookie, "")

    def of_page(self, request: Request) -> Owner | None:
        """None for a stranger."""
        if self._identity is Identity.NOBODY:
            return LOCAL
        if self._identity is Identity.VISITOR:
            with suppress(BadData):
                address, visitor_id = self._visitors.loads(self.token(request))
                return Owner.of_visitor(address, visitor_id)
        elif user := signed_in(self.token(request)):
            _, account = user
            return Owner.of_user(account.id)
        return None

    def visitor_cookie(self, request: Request) -> str:
        """A Space is shown in a frame of another site, where only a partitioned cookie is kept."""
        value = self._visitors.dumps([address_of(request), secrets.token_hex(16)])
        return self._header(request, value, "None; Partitioned" if _secure(request) else "Lax")

    def user_cookie(self, request: Request, token: str) -> str:
        """An empty token has the browser drop the cookie."""
        return self._header(request, token, f"Lax; Max-Age={SESSION_SECONDS if token else 0}")

    def _header(self, request: Request, value: str, same_site: str) -> str:
        """Starlette writes `Partitioned` only from Python 3.14."""
        secure = "; Secure" if _secure(request) else ""
        return f"{self._cookie}={value}; Path={self._settings.root_path}/; HttpOnly{secure}; SameSite={same_site}"


def _secure(request: Request) -> bool:
    return request.headers.get("x-forwarded-proto", request.scope["scheme"]).startswith("https")


MAX_FORM_BYTES = 10_000


class SignIn:
    def __init__(self, callers: Callers) -> None:
        self._callers = callers
        self._page = Template((ASSETS / "page" / "sign-in.html").read_text("utf-8"))
        self._tries = Rate("60 per minute", "sign-ins")
        self._guesses = Rate("10 per 10 minutes", "wrong passwords")

    async def answer(self, request: Request) -> Response:
        """The form is shown at the page's own address, and sent there, so a link to a chat still leads to it."""
        if request.method != "POST":
            return self._form(401)
        form = dict(parse_qsl((await read_body(request, MAX_FORM_BYTES)).decode(errors="replace")))
        typed = form.get("name", "")
        address = address_of(request)
        try:
            self._tries.take(address)
            self._guesses.take(guesser := f"{address}/{folded(typed)}")
        except HTTPException as error:
            return self._form(429, typed, error.detail)
        if not (token := await run_in_threadpool(start_session, typed, form.get("password", ""))):
            return self._form(401, typed, "The name or the password is wrong: try again.")
        self._guesses.clear(guesser)
        onward = f"./?{request.url.query}".removesuffix("?")
        return RedirectResponse(onward, 303, {"Set-Cookie": self._callers.user_cookie(request, token)})

    def _form(self, status: int, name: str = "", problem: str = "") -> Response:
        focus = "" if name else "autofocus"  # with a name, the password has it
        page = self._page.substitute(name=html.escape(name), name_focus=focus, problem=html.escape(problem))
        return HTMLResponse(page, status)


def account_routes(callers: Callers, policy: Policy) -> list[Route]:
    has_accounts = policy.identity is Identity.ACCOUNT

    def who(request: Request) -> Response:
        user = signed_in(callers.token(request)) if has_accounts else None
        note = ""
        if seconds := policy.idle_seconds:
            note = f"Only this browser sees your chats. They are erased after {seconds / 60:g} idle minutes."
        with suppress(MullError):
            read_preferences()  # which sets a damaged file aside, in time for its notice
        return JSONResponse(
            {
                "name": user[0] if user else "",
                "note": note,
                "notices": damage_notices() if policy.uses_home else [],
                "upload_bytes": policy.upload_bytes,
            }
        )

    def sign_out(request: Request) -> Response:
        try:
            if has_accounts:
                end_session(callers.token(request), everywhere="everywhere" in request.query_params)
        except MullError as error:
            return JSONResponse({"problem": f"You are still signed in. {error}"}, 503)
        return JSONResponse(None, headers={"Set-Cookie": callers.user_cookie(request, "")})

    return [Route("/page/who", who), Route("/page/sign-out", sign_out, methods=["POST"])]
