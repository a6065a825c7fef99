"""The sign-in page, and the routes by which the chat page learns who is there and signs out."""

import html
from string import Template
from urllib.parse import parse_qsl

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from core.accounts import folded, verified
from core.settings import ServerSettings
from ui.access.bodies import read_body
from ui.access.callers import USER, Callers, address_of
from ui.access.rates import Rate
from ui.common.widgets import PAGE

MOST_FORM_BYTES = 10_000


class SignIn:
    def __init__(self, callers: Callers) -> None:
        self._callers, self._page = callers, Template((PAGE / "sign-in.html").read_text("utf-8"))
        self._tries, self._guesses = Rate("60 per minute", "sign-ins"), Rate("10 per 10 minutes", "wrong passwords")

    async def answer(self, request: Request) -> Response:
        """The form is shown at the page's own address, and sent there, so a link to a chat still leads to it."""
        if request.method != "POST":
            return self._form(401)
        form = dict(parse_qsl((await read_body(request, MOST_FORM_BYTES)).decode(errors="replace")))
        typed, address = form.get("name", ""), address_of(request)
        try:
            self._tries.take(address)
            self._guesses.take(guesser := f"{address}/{folded(typed)}")
        except HTTPException as error:
            return self._form(429, typed, error.detail)
        if not (name := await run_in_threadpool(verified, typed, form.get("password", ""))):
            return self._form(401, typed, "The name or the password is wrong: try again.")
        self._guesses.clear(guesser)
        onward = f"./?{request.url.query}".removesuffix("?")
        return RedirectResponse(onward, 303, {"Set-Cookie": self._callers.user_cookie(request, name)})

    def _form(self, status: int, name: str = "", problem: str = "") -> Response:
        return HTMLResponse(self._page.substitute(name=html.escape(name), problem=html.escape(problem)), status)


def account_routes(callers: Callers, settings: ServerSettings) -> list[Route]:
    async def who(request: Request) -> Response:
        note = f"Only this browser sees your chats. They are erased after {settings.public_minutes:g} idle minutes."
        name = request.state.owner.removeprefix(USER) if settings.sign_in else ""
        return JSONResponse({"name": name, "note": note if settings.public else ""})

    async def sign_out(request: Request) -> Response:
        return JSONResponse(None, headers={"Set-Cookie": callers.user_cookie(request, None)})

    return [Route("/page/who", who), Route("/page/sign-out", sign_out, methods=["POST"])]
