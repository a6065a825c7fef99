"""Buttons in a transcript. `assets/page/modules/transcript.js` acts on them."""

import html
import json
from collections.abc import Mapping


def button(action: str, label_html: str, data: Mapping[str, object], *, title: str = "", look: str = "") -> str:
    """Its `name` is the action, and its `value` the data as JSON. A Chatbot would drop `data-` attributes."""
    attributes = {"class": f"{action} {look}".strip(), "name": action, "value": json.dumps(data)}
    if title:
        attributes["title"] = title
    written = " ".join(f'{name}="{html.escape(value)}"' for name, value in attributes.items())
    return f"<button {written}>{label_html}</button>"
