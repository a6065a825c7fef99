"""The page and the API on one port. The API answers first: the page is built when it is first asked for."""

import asyncio
import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from core.chats.drafts import ABANDONED_SECONDS
from core.conversation.errands import Errands
from core.conversation.service import ChatService
from core.engine.base import STOPPING, Engine
from core.engine.manager import ModelManager
from core.engine.wrappers import Capped, Counted, Metrics, Quotas
from core.media.limits import PUBLIC, limited_to
from core.model_store.downloads import Downloads
from core.request.errors import MullError, UnavailableError
from core.sharing.accounts import RESTORABLE_DAYS
from core.sharing.policy import Policy, policy_for
from core.system.logs import without_messages
from core.system.paths import home, scratch
from core.system.running import taking_errands
from core.system.settings import ServerSettings
from core.tools.servers import IDLE_SECONDS, Servers
from ui.access import cleanup
from ui.access.authentication import ApiApp, Authentication
from ui.access.cleanup import expiring
from ui.access.origins import LOCAL_ORIGINS, check_mode
from ui.access.sign_in import Callers
from ui.api.routes import KEYLESS, TAKES_FORMS, api_app, paths_of
from ui.api.wire import refusal
from ui.bench.bench import Bench
from ui.common.gradio_insides import STARTUP_PATH
from ui.common.uploads import expire_uploads

if TYPE_CHECKING:
    from ui.page import OpenPage

STOPPING_SECONDS = 5  # that requests under way are given


class LatePage:
    """An application that has the page built when it is first needed."""

    def __init__(self, launch: Callable[[Callable[[ASGIApp], None]], "OpenPage"]) -> None:
        self._launch = launch
        self._lock = threading.Lock()
        self._app: ASGIApp | None = None
        self._open: OpenPage | None = None
        self._closed = False

    def build(self) -> None:
        with self._lock:
            if self._closed:
                raise UnavailableError(STOPPING)
            self._open = self._open or self._launch(lambda app: setattr(self, "_app", app))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        at_once = self._app if scope["path"] == STARTUP_PATH else None  # Gradio asks for that while it is launched
        await (at_once or await self.ready())(scope, receive, send)

    async def ready(self) -> ASGIApp:
        if not self._open:
            await asyncio.to_thread(self.build)
        assert self._app
        return self._app

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._open:
            self._open.changes.close()
            time.sleep(0.3)  # open pages get to show that their replies were stopped
            self._open.blocks.close(verbose=False)


class Served(NamedTuple):
    address: str
    page: LatePage


@contextmanager
def serving(manager: ModelManager, settings: ServerSettings) -> Iterator[Served]:
    """Serve in a thread."""
    check_server(settings)
    logging.getLogger("uvicorn.error").addFilter(without_messages)  # an exception's message may quote a prompt
    policy = policy_for(settings, zero_gpu=manager.zero_gpu is not None)
    metrics = Metrics()
    callers = Callers(settings, policy)
    manager.pool.wrap = _wrapper(policy, metrics)
    manager.names.is_shared = not policy.own_machine
    with ExitStack() as last, ExitStack() as parts:
        folder = home() if policy.uses_home else Path(last.enter_context(TemporaryDirectory(dir=scratch())))
        parts.enter_context(closing(manager))
        # What was set up in Settings was for one person, so a shared server has only those that --mcp names.
        servers = parts.enter_context(closing(Servers(settings, home() / "mcp.json" if policy.own_machine else None)))
        service = parts.enter_context(closing(ChatService(manager, folder, policy, servers)))
        service.projects.start()
        bench = parts.enter_context(closing(Bench(manager, folder, policy, servers)))
        if policy.quota:
            parts.enter_context(limited_to(PUBLIC))
        if policy.idle_seconds:
            parts.enter_context(expiring(policy.idle_seconds, [service.expire, bench.expire, expire_uploads]))
        else:
            parts.enter_context(expiring(ABANDONED_SECONDS, [service.drafts.expire]))
            parts.enter_context(expiring(RESTORABLE_DAYS * 24 * 3600, [cleanup.expire]))
        if policy.has_mcp:
            parts.enter_context(expiring(IDLE_SECONDS, [servers.close_idle]))
        downloads = Downloads(manager.settings_for)
        if policy.own_machine:  # `mull ask` is given no MCP server that it does not name
            parts.enter_context(taking_errands(lambda tell, model: Errands(manager, Servers(), tell, model, service)))

        def launch(serve: Callable[[ASGIApp], None]) -> "OpenPage":
            from ui.page import launch_page

            return launch_page(manager, service, bench, downloads, callers, settings, policy, serve)

        page = LatePage(launch)
        api = api_app(manager, settings, policy, metrics, downloads, service.projects)
        api_routes = ApiApp(api, paths_of(api), KEYLESS, TAKES_FORMS, refusal)
        app: ASGIApp = Authentication(page, api_routes, callers, settings, policy, metrics)
        if settings.api_keys:  # another site's page may send one
            origins = LOCAL_ORIGINS if policy.own_machine else ".*"
            app = CORSMiddleware(app, allow_origin_regex=origins, allow_methods=["*"], allow_headers=["*"])
        last.enter_context(_listening(app, settings))
        last.callback(page.close)
        if manager.zero_gpu:  # which takes the weights when Gradio is launched
            page.build()
        name = f"[{settings.host}]" if ":" in settings.host else settings.host
        address = f"http://{'localhost' if name in ('0.0.0.0', '[::]') else name}:{settings.port}{settings.root_path}/"
        yield Served(address, page)


@contextmanager
def _listening(app: ASGIApp, settings: ServerSettings) -> Iterator[None]:
    config = uvicorn.Config(app, settings.host, settings.port, log_level="warning", lifespan="off", ws="none")
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, name="server", daemon=True)
    thread.start()
    while not server.started:
        if not thread.is_alive():
            raise MullError(f"Mull cannot listen on {settings.host}:{settings.port}: choose another --port or --host.")
        time.sleep(0.002)
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(STOPPING_SECONDS)
        # Gradio never ends the stream of a page whose event was cut off, and that page would not turn to a new server.
        for connection in server.server_state.connections.copy():
            with contextlib.suppress(RuntimeError):  # the loop has ended meanwhile
                connection.loop.call_soon_threadsafe(connection.transport.close)


def check_server(settings: ServerSettings) -> None:
    check_mode(settings)
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        socket.create_server((settings.host, settings.port), family=family).close()
    except OSError as error:
        reason = str(error.strerror).split(" (")[0]
        raise MullError(
            f"Mull cannot listen on {settings.host}:{settings.port} ({reason}): choose another --port or --host."
        ) from error


def _wrapper(policy: Policy, metrics: Metrics) -> Callable[[Engine], Engine]:
    """Returns what puts the metrics, and any quota, around whichever engine runs."""
    if policy.quota is None:
        return lambda engine: Counted(engine, metrics)
    shares = Quotas(policy.quota.reply_tokens, policy.quota.replies_an_hour)
    return lambda engine: Counted(Capped(engine, shares), metrics)
