"""The page: Gradio's Blocks, and the routes that its scripts use. Importing Gradio takes seconds."""

from collections.abc import Callable
from typing import NamedTuple

import gradio as gr
from starlette.middleware import Middleware
from starlette.routing import BaseRoute, Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from core.conversation.service import ChatService
from core.engine.manager import ModelManager
from core.model_store.downloads import Downloads
from core.sharing.policy import Policy
from core.system.logs import log
from core.system.paths import ASSETS
from core.system.settings import ServerSettings
from ui.access.sign_in import Callers, account_routes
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
from ui.common.gradio_insides import launch_within, new_page, report_failures_with, slow_down_polling
from ui.common.status import StatusView
from ui.common.theme import appearance, manifest_routes
from ui.common.uploads import UPLOAD_ROUTE
from ui.common.widgets import QUIET, widget
from ui.models import model_routes
from ui.projects.routes import project_routes
from ui.projects.sources import source_routes

MAX_EVENTS = 1000  # of all pages, waiting at once; on ZeroGPU, Gradio's own default is 1


class OpenPage(NamedTuple):
    blocks: gr.Blocks
    changes: Changes


def build_page(manager: ModelManager, service: ChatService, policy: Policy) -> gr.Blocks:
    with new_page(title="Mull", fill_height=True, fill_width=True, analytics_enabled=False) as blocks:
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
            if policy.has_projects:
                widget("projects")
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


def _from_the_root(app: ASGIApp) -> ASGIApp:
    """Paths arrive without --root-path. FastAPI marks them as having it, and mounted folders would then be missed."""
    return lambda scope, receive, send: app({**scope, "root_path": ""}, receive, send)


def launch_page(
    manager: ModelManager,
    service: ChatService,
    bench: Bench,
    downloads: Downloads,
    callers: Callers,
    settings: ServerSettings,
    policy: Policy,
    serve: Callable[[ASGIApp], None],
) -> OpenPage:
    """`serve` is handed the page's application, and must answer with it from then on."""
    report_failures_with(lambda: log.exception("An event of the page failed"))
    servers = service.servers
    routes: list[BaseRoute] = [
        UPLOAD_ROUTE,
        *account_routes(callers, policy),
        *download_routes(service),
        draft_routes(service.drafts),
        upload_routes(manager),
        sent_routes(manager, service),
        source_routes(service),
        *manifest_routes(),
        Mount("/examples", StaticFiles(directory=ASSETS / "examples")),
        Mount("/modules", StaticFiles(directory=ASSETS / "page" / "modules")),
        Mount("/vendor", StaticFiles(directory=ASSETS / "page" / "vendor")),
    ]
    topics: dict[str, Topic] = {"model": lambda _: (manager.loads, manager.status.summary)}
    if policy.has_bench:
        routes += bench_routes(bench)
        topics["run"] = bench.activity
    if policy.has_projects:
        routes.append(project_routes(service))
        topics["projects"] = service.projects.indexer.activity
    if policy.has_mcp:
        routes.append(tool_routes(servers, manager, policy))
        topics["tools"] = lambda owner: servers.of(owner).summary
    if policy.own_machine:
        routes += model_routes(manager, downloads)
        topics["downloads"] = lambda _: (downloads.ended, downloads.open.copy())
    changes = Changes(topics, service)
    blocks = build_page(manager, service, policy).queue(max_size=MAX_EVENTS)
    slow_down_polling(blocks)
    launch_within(
        blocks,
        serve,
        server_name=f"[{settings.host}]" if ":" in settings.host else settings.host,
        server_port=settings.port,
        root_path=settings.root_path,
        app_kwargs={"routes": [*routes, changes.route()], "middleware": [Middleware(_from_the_root)]},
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
    return OpenPage(blocks, changes)
