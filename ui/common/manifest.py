"""What lets a browser install the page as an app."""

from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from ui.common.widgets import PAGE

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
    def manifest(_: Request) -> Response:
        return JSONResponse(_MANIFEST, media_type="application/manifest+json")

    return [
        Route("/manifest.json", manifest),
        *(Route(f"/icon-{side}.png", FileResponse(PAGE / f"icon-{side}.png")) for side in SIDES),
    ]
