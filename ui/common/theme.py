"""The page's look. It uses the system's fonts, so that nothing is fetched."""

from typing import Any

import gradio as gr

from ui.common.widgets import PAGE

_STYLES = ("colours", "layout", "parts", "marks", "messages", "composer", "tray", "chats", "models", "results", "bench")
_SCRIPTS = ("common.js", "composer.js", "transcript.js")


def appearance() -> dict[str, Any]:
    """Arguments for `launch`."""
    theme = gr.themes.Base(
        primary_hue="teal",
        neutral_hue="stone",
        radius_size="lg",
        font=[gr.themes.Font(name) for name in ("Inter", "system-ui", "Segoe UI", "sans-serif")],
        font_mono=[
            gr.themes.Font(name) for name in ("ui-monospace", "SF Mono", "Consolas", "DejaVu Sans Mono", "monospace")
        ],
    )
    return {
        "theme": theme,
        "css_paths": [PAGE / f"{name}.css" for name in _STYLES],
        "head": "".join(f"<script>{(PAGE / name).read_text(encoding='utf-8')}</script>" for name in _SCRIPTS),
        "favicon_path": PAGE / "icon.svg",
    }
