"""The sign-in page, and the routes by which the chat page learns who is there and signs out."""

import html
from contextlib import suppress
from string import Template
from urllib.parse import parse_qsl

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from core.request.errors import MullError
from core.sharing.accounts import end_session, folded, signed_in, start_session
from core.sharing.policy import Identity, Policy
from core.system.damage import damage_notices
from core.system.preferences import read_preferences
from ui.access.bodies import read_body
from ui.access.callers import Callers, address_of
from ui.access.rates import Rate
from ui.common.widgets import PAGE

MAX_FORM_BYTES = 10_000


class SignIn:
    def __init__(self, callers: Callers) -> None:
        self._callers = callers
        self._page = Template((PAGE / "sign-in.html").read_text("utf-8"))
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
