"""The whole page: the header, the tabs and the settings panel."""

import gradio as gr

from core.conversation.service import ChatService
from core.engine.manager import ModelManager
from core.sharing.policy import Policy
from ui.chat.controls import Controls
from ui.chat.page import ChatTab
from ui.chat.panel import Panel
from ui.chat.state import PageState
from ui.common.gradio_insides import Page
from ui.common.status import StatusView
from ui.common.widgets import QUIET, widget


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
