"""Whose request it is."""

import ipaddress
import secrets
from contextlib import suppress

from itsdangerous import BadData, URLSafeTimedSerializer
from starlette.exceptions import HTTPException
from starlette.requests import Request

from core.request.owner import LOCAL, Owner
from core.sharing.accounts import SESSION_SECONDS, signed_in
from core.sharing.policy import Identity, Policy
from core.system.settings import ServerSettings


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
