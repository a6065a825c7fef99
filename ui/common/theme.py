"""The page's look. It uses the system's fonts, so that nothing is fetched."""

from typing import Any

import gradio as gr
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from ui.common.gradio_insides import mermaid_address
from ui.common.widgets import PAGE

_STYLES = (
    "colours",
    "layout",
    "parts",
    "marks",
    "messages",
    "code",
    "composer",
    "tray",
    "chooser",
    "tools",
    "chats",
    "models",
    "projects",
    "results",
    "bench",
    "grid",
)
_MODULES = (
    "connection.js",
    "changes.js",
    "composer.js",
    "connect.js",
    "correcting.js",
    "dictation.js",
    "draft.js",
    "grid/grid.js",
    "hub.js",
    "listening.js",
    "pages.js",
    "picker.js",
    "place.js",
    "projects.js",
    "region.js",
    "stretch.js",
    "morph.js",
    "sliders.js",
    "theme.js",
    "tools.js",
    "transcript.js",
)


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
    common = f"<script>{(PAGE / 'common.js').read_text(encoding='utf-8')}</script>"
    mermaid = f'<meta name="mermaid" content="{mermaid_address()}">'
    modules = [f'<script type="module" src="modules/{name}"></script>' for name in _MODULES]
    return {
        "theme": theme,
        "css_paths": [PAGE / f"{name}.css" for name in _STYLES],
        "head": "".join([common, mermaid, *modules]),
        "favicon_path": PAGE / "icon.svg",
    }


SIDES = (192, 512)
_MANIFEST = {
    "name": "Mull",
    "short_name": "Mull",
    "description": "Chat with Qwen3.5 about pictures and videos, on this machine.",
    "start_url": "./",
    "display": "standalone",
    "background_color": "#faf9f7",
    "theme_color": "#0f766e",
    "icons": [{"src": f"icon-{side}.png", "sizes": f"{side}x{side}", "type": "image/png"} for side in SIDES],
}


def manifest_routes() -> list[Route]:
    """What lets a browser install the page as an app."""

    def manifest(_: Request) -> Response:
        return JSONResponse(_MANIFEST, media_type="application/manifest+json")

    return [
        Route("/manifest.json", manifest),
        *(Route(f"/icon-{side}.png", FileResponse(PAGE / f"icon-{side}.png")) for side in SIDES),
    ]
