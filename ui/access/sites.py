"""Refuse what another site's page has a browser send."""

import contextlib
import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

from core.sharing.policy import Policy
from core.system.settings import ServerSettings
from ui.access.modes import CHOICES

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
