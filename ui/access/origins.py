"""Whom the server answers: which machines, and the pages of which sites."""

import contextlib
import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

from core.request.errors import MullError
from core.sharing.accounts import read_accounts
from core.sharing.policy import Policy
from core.system.settings import ServerSettings

LOOPBACK = ("127.0.0.1", "::1", "localhost")
LOCAL_ORIGINS = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"
CHOICES = "--sign-in (for a team), --public (for anyone, with caps) or --no-sign-in (all share your chats)"


def check_mode(settings: ServerSettings) -> None:
    """Whom the server is for: by default one person at this machine, or else those that one flag names."""
    if settings.sign_in + settings.public + settings.no_sign_in > 1:
        raise MullError(f"Give only one of {CHOICES}.")
    reaching = {
        f"--host {settings.host}": settings.host not in LOOPBACK,
        "--allow-host": settings.allow_host,
        "--root-path": settings.root_path,
    }
    if settings.own_machine and (flag := next((flag for flag, given in reaching.items() if given), None)):
        raise MullError(f"With {flag}, others can reach Mull: add {CHOICES}.")
    if settings.allow_host and not settings.no_sign_in:
        raise MullError("--sign-in and --public answer under any name: leave --allow-host out.")
    if settings.public and (settings.media_folder or settings.allow_private_urls):
        raise MullError("--public reads no path and follows no URL: leave out --media-folder and --allow-private-urls.")
    if settings.public and (settings.mcp or settings.allow_tool):
        raise MullError("--public has no MCP servers: leave out --mcp and --allow-tool.")
    if settings.sign_in and not read_accounts().users:
        raise MullError("Nobody could sign in yet: first run `mull users add NAME`.")


_PROXIED = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


def check_origin(request: Request) -> None:
    """A link may lead here from anywhere. Browsers send `Sec-Fetch-Site` only to localhost and over https."""
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        linked = request.method == "GET" and headers.get("sec-fetch-mode") == "navigate"
        allowed = site in ("same-origin", "none") or linked
    else:
        allowed = "origin" not in headers or headers["origin"].partition("://")[2] == headers.get("host")
    if not allowed:
        raise HTTPException(403, "Mull refuses other sites' pages, unless they send the key given as --api-key.")


def check_host(request: Request, settings: ServerSettings, policy: Policy) -> None:
    """Without a sign-in, a site could point a name of its own at this machine, and then be the same origin."""
    if policy.own_machine and any(name in request.headers for name in _PROXIED):
        raise HTTPException(403, f"This came through a proxy, so others can reach Mull: start it with {CHOICES}.")
    name = ""
    with contextlib.suppress(ValueError):
        name = (urlsplit(f"//{request.headers.get('host', '')}").hostname or "").rstrip(".")
        ipaddress.ip_address(name)
        return
    machine = socket.gethostname()
    known = ("localhost", settings.host, machine, f"{machine}.local", *settings.allow_host)
    if name not in map(str.lower, known) and not name.endswith(".localhost"):
        raise HTTPException(403, f"Mull is not known as {name}: start it with --no-sign-in --allow-host {name}.")
