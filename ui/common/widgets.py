"""Components of our own. Gradio runs a template as JavaScript, so each has a fixed one and is filled by script."""

import html
import json
from collections.abc import Mapping
from typing import Any

import gradio as gr

from core.system.paths import ASSETS

PAGE = ASSETS / "page"
QUIET: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden", "concurrency_limit": None}
"""Options for every event."""
_PART = "const part = (name) => element.querySelector(name);\n"  # for every widget's script


def widget(name: str, value: Any = None) -> gr.HTML:
    """The component made of `NAME.html` and any `NAME.js`, which may have parts named `NAME-….js` before it."""
    template = (PAGE / f"{name}.html").read_text("utf-8")
    parts = (*sorted(PAGE.glob(f"{name}-*.js")), *PAGE.glob(f"{name}.js"))
    script = "\n".join(path.read_text("utf-8") for path in parts)
    return gr.HTML(value, html_template=template, js_on_load=_PART + script, elem_id=name, apply_default_css=False)


def button(action: str, label_html: str, data: Mapping[str, object], *, title: str = "", look: str = "") -> str:
    """Buttons in a transcript. `assets/page/modules/transcript.js` acts on them.

    Its `name` is the action, and its `value` the data as JSON. A Chatbot would drop `data-` attributes.
    """
    attributes = {"class": f"{action} {look}".strip(), "name": action, "value": json.dumps(data)}
    if title:
        attributes["title"] = title
    written = " ".join(f'{name}="{html.escape(value)}"' for name, value in attributes.items())
    return f"<button {written}>{label_html}</button>"
