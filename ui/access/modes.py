"""Whom the server is for: by default one person at this machine, or else those that one flag names."""

from core.request.errors import MullError
from core.sharing.accounts import read_accounts
from core.system.settings import ServerSettings

LOOPBACK = ("127.0.0.1", "::1", "localhost")
CHOICES = "--sign-in (for a team), --public (for anyone, with caps) or --no-sign-in (all share your chats)"


def check_mode(settings: ServerSettings) -> None:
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
