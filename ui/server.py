"""The page and the API on one port."""

import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from core.engine.host import Host
from core.errors import MullError
from core.paths import ASSETS
from core.settings import ServerSettings
from ui.api.routes import api_routes
from ui.bench.bench import Bench
from ui.bench.routes import bench_routes
from ui.chat.desk import Desk
from ui.chat.downloads import download_routes
from ui.common.manifest import manifest_routes
from ui.common.theme import appearance
from ui.models.routes import model_routes
from ui.shell import build_page

MAX_UPLOAD, LOOPBACK = "8gb", ("127.0.0.1", "::1", "localhost")
# Whatever slips into a reply, the browser fetches nothing from elsewhere.
POLICY = "img-src 'self' data: blob:; media-src 'self' data: blob:; font-src 'self' data:; object-src 'none'"


class ContentPolicy:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).append("Content-Security-Policy", POLICY)
            await send(message)

        await self._app(scope, receive, with_policy)


@contextmanager
def serving(host: Host, settings: ServerSettings) -> Iterator[str]:
    """Serve in a thread, and give the address. It is Gradio's `launch` that serves, since a Space expects that."""
    _check_port(settings)
    desk = Desk(host, keeps=settings.host in LOOPBACK)
    blocks = build_page(host, desk)
    bench = Bench(host, own_machine=True)
    models = [*model_routes(host), *bench_routes(bench)] if desk.keeps else []
    examples = Mount("/examples", StaticFiles(directory=ASSETS / "examples"))
    _, address, _ = blocks.launch(
        server_name=f"[{settings.host}]" if ":" in settings.host else settings.host,
        server_port=settings.port,
        inbrowser=not settings.no_browser,
        app_kwargs={
            "routes": [*api_routes(host, settings), *download_routes(desk), *manifest_routes(), *models, examples],
            "middleware": [Middleware(ContentPolicy)],
        },
        max_file_size=MAX_UPLOAD,
        prevent_thread_lock=True,
        quiet=True,
        share=False,
        ssr_mode=False,
        run_history=False,
        enable_monitoring=False,
        footer_links=[],
        **appearance(),
    )
    try:
        with closing(host), closing(desk), closing(bench):
            yield address
    finally:
        time.sleep(0.3)  # open pages get to show that their replies were stopped
        blocks.close(verbose=False)


def _check_port(settings: ServerSettings) -> None:
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        socket.create_server((settings.host, settings.port), family=family).close()
    except OSError as error:
        reason = str(error.strerror).split(" (")[0]
        raise MullError(
            f"Mull cannot listen on {settings.host}:{settings.port} ({reason}): choose another --port or --host."
        ) from error
