"""Components of our own. Gradio runs a template as JavaScript, so each has a fixed one and is filled by script."""

from typing import Any

import gradio as gr

from core.paths import ASSETS

PAGE = ASSETS / "page"
QUIET: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden", "concurrency_limit": None}
"""Options for every event."""


def widget(name: str, value: Any = None) -> gr.HTML:
    """The component made of `NAME.html` and `NAME.js`."""
    template, script = ((PAGE / f"{name}.{kind}").read_text(encoding="utf-8") for kind in ("html", "js"))
    return gr.HTML(value, html_template=template, js_on_load=script, elem_id=name, apply_default_css=False)
