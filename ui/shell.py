"""The whole page: the header, the tabs and the settings panel."""

from collections.abc import Sequence

import gradio as gr

from core.engine.host import Host
from ui.chat.controls import Controls
from ui.chat.desk import Desk, Visit
from ui.chat.page import ChatTab
from ui.chat.panel import Panel
from ui.common.status import StatusView
from ui.common.widgets import QUIET, widget


def build_page(host: Host, desk: Desk, tabs: Sequence[str]) -> gr.Blocks:
    with gr.Blocks(title="Mull", fill_height=True, fill_width=True, analytics_enabled=False) as blocks:
        visit = gr.State(Visit())
        controls, status = Controls(), StatusView(host, may_load="models" in tabs)
        with gr.Column(elem_id="page"):
            header = widget("header", status.value(host.status))
            chat = ChatTab(host, desk, visit, controls)
            for tab in tabs:
                widget(tab)
        panel = Panel(host, desk, visit, controls)
        starts = [
            panel.on_load(blocks),
            header.apply(status.try_again, **QUIET),
            header.select(status.use_thinker, **QUIET),
            header.input(lambda: None, **QUIET),
        ]
        model_changes = [event.then(status.follow, None, header, **QUIET) for event in starts]
        panel.connect(model_changes)
        chat.connect(blocks, model_changes)
    blocks.space_id = None  # or the page would fetch the hub's bar, and its fonts
    return blocks
