"""The page and the API on one port."""

import logging
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import gradio as gr
from starlette.middleware import Middleware
from starlette.routing import BaseRoute, Mount
from starlette.staticfiles import StaticFiles

from core.chats.drafts import ABANDONED_SECONDS
from core.conversation.service import ChatService
from core.engine.base import Engine
from core.engine.manager import ModelManager
from core.engine.wrappers import Capped, Counted, Metrics, Quotas
from core.media.limits import PUBLIC, limited_to
from core.model_store.downloads import Downloads
from core.request.errors import MullError
from core.sharing.accounts import RESTORABLE_DAYS
from core.sharing.policy import Policy, policy_for
from core.system.logs import log, without_messages
from core.system.paths import ASSETS, home, scratch
from core.system.settings import ServerSettings
from core.tools.servers import IDLE_SECONDS, Servers
from ui.access import cleanup
from ui.access.authentication import ApiApp, Authentication
from ui.access.cleanup import expiring
from ui.access.origins import check_mode
from ui.access.sign_in import Callers, account_routes
from ui.api.routes import KEYLESS, TAKES_FORMS, api_app, paths_of
from ui.api.wire import refusal
from ui.bench.bench import Bench
from ui.bench.routes import bench_routes
from ui.changes import Changes, Topic
from ui.chat.controls import Controls
from ui.chat.draft import draft_routes
from ui.chat.file_routes import sent_routes, upload_routes
from ui.chat.page import ChatTab
from ui.chat.panel import Panel
from ui.chat.previews import download_routes
from ui.chat.state import PageState
from ui.chat.tool_routes import tool_routes
from ui.common.gradio_insides import Page, report_failures_with, slow_down_polling, stop_server
from ui.common.status import StatusView
from ui.common.theme import appearance, manifest_routes
from ui.common.uploads import UPLOAD_ROUTE, expire_uploads
from ui.common.widgets import QUIET, widget
from ui.models import model_routes


def build_page(manager: ModelManager, service: ChatService, policy: Policy) -> gr.Blocks:
    with Page(title="Mull", fill_height=True, fill_width=True, analytics_enabled=False) as blocks:
        state = gr.State(PageState())
        controls = Controls(
            listens=not manager.settings.no_listening,
            looks_again=service.servers.settings.look_again,
            has_mcp=policy.has_mcp,
        )
        status = StatusView(manager, policy)
        with gr.Column(elem_id="page"):
            header = widget("header", status.value(manager.status))
            chat = ChatTab(manager, service, policy, state, controls)
            if policy.has_bench:
                widget("bench")
            if policy.own_machine:
                widget("models")
        panel = Panel(manager, chat.kept_settings, state, chat.chats, controls)
        starts = [
            panel.on_load(blocks),
            header.apply(status.try_again, **QUIET),
            header.select(status.use_thinker, **QUIET),
            header.input(lambda: None, **QUIET),
        ]
        model_changes = [event.then(status.follow, None, header, **QUIET) for event in starts]
        panel.connect(model_changes)
        chat.connect(blocks, model_changes)
    return blocks


MAX_EVENTS = 1000  # of all pages, waiting at once; on ZeroGPU, Gradio's own default is 1


@contextmanager
def serving(manager: ModelManager, settings: ServerSettings) -> Iterator[str]:
    """Serve in a thread, and give the address. It is Gradio's `launch` that serves, since a Space expects that."""
    check_server(settings)
    _keep_prompts_out_of_logs()
    policy = policy_for(settings, zero_gpu=manager.zero_gpu is not None)
    metrics = Metrics()
    callers = Callers(settings, policy)
    manager.wrap = _wrapper(policy, metrics)
    with ExitStack() as last, ExitStack() as parts:
        folder = home() if policy.uses_home else Path(last.enter_context(TemporaryDirectory(dir=scratch())))
        parts.enter_context(closing(manager))
        # What was set up in Settings was for one person, so a shared server has only those that --mcp names.
        servers = parts.enter_context(closing(Servers(settings, home() / "mcp.json" if policy.own_machine else None)))
        service = parts.enter_context(closing(ChatService(manager, folder, policy, servers)))
        bench = parts.enter_context(closing(Bench(manager, folder, policy, servers)))
        if policy.quota:
            parts.enter_context(limited_to(PUBLIC))
        if policy.idle_seconds:
            parts.enter_context(expiring(policy.idle_seconds, [service.expire, bench.expire, expire_uploads]))

        else:
            parts.enter_context(expiring(ABANDONED_SECONDS, [service.drafts.expire]))
            parts.enter_context(expiring(RESTORABLE_DAYS * 24 * 3600, [cleanup.expire]))
        routes: list[BaseRoute] = [
            UPLOAD_ROUTE,
            *account_routes(callers, policy),
            *download_routes(service),
            draft_routes(service.drafts),
            upload_routes(manager),
            sent_routes(manager, service),
            *manifest_routes(),
            Mount("/examples", StaticFiles(directory=ASSETS / "examples")),
            Mount("/modules", StaticFiles(directory=ASSETS / "page" / "modules")),
            Mount("/vendor", StaticFiles(directory=ASSETS / "page" / "vendor")),
        ]
        topics: dict[str, Topic] = {"model": lambda _: (manager.loads, manager.status.summary)}
        if policy.has_bench:
            routes += bench_routes(bench)
            topics["run"] = bench.activity
        if policy.has_mcp:
            routes.append(tool_routes(servers, manager, policy))
            topics["tools"] = lambda owner: servers.of(owner).summary
            parts.enter_context(expiring(IDLE_SECONDS, [servers.close_idle]))
        if policy.own_machine:
            downloads = Downloads(manager.settings_for)
            routes += model_routes(manager, downloads)
            topics["downloads"] = lambda _: (downloads.ended, downloads.open.copy())
        changes = parts.enter_context(closing(Changes(topics, service)))
        routes.append(changes.route())

        api = api_app(manager, settings, policy, metrics)
        api_routes = ApiApp(api, paths_of(api), KEYLESS, TAKES_FORMS, refusal)
        authentication = Middleware(Authentication, api_routes, callers, settings, policy, metrics)
        blocks = build_page(manager, service, policy).queue(max_size=MAX_EVENTS)
        slow_down_polling(blocks)
        name = f"[{settings.host}]" if ":" in settings.host else settings.host
        blocks.launch(
            server_name=name,
            server_port=settings.port,
            root_path=settings.root_path,
            inbrowser=policy.own_machine and not settings.no_browser,
            app_kwargs={"routes": routes, "middleware": [authentication]},
            max_threads=MAX_EVENTS,  # a page that follows a reply counts as one
            state_session_capacity=policy.open_pages,
            prevent_thread_lock=True,
            quiet=True,
            share=False,
            ssr_mode=False,
            run_history=False,
            enable_monitoring=False,
            footer_links=[],
            **appearance(),
        )
        last.callback(stop_server, blocks)
        last.callback(time.sleep, 0.3)  # open pages get to show that their replies were stopped
        yield f"http://{'localhost' if name in ('0.0.0.0', '[::]') else name}:{settings.port}{settings.root_path}/"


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


def _keep_prompts_out_of_logs() -> None:
    """Uvicorn and Gradio would print an exception's message."""
    logging.getLogger("uvicorn.error").addFilter(without_messages)
    report_failures_with(lambda: log.exception("An event of the page failed"))
