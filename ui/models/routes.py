"""What the Models tab shows, and what its buttons do."""

from dataclasses import asdict
from typing import Annotated, Any

from fastapi import Body
from starlette.routing import BaseRoute, Mount

from core.engine.host import Host
from core.preferences import read_preferences
from core.shelf.disk import add_folder, on_disk, remove_folder, resolved
from core.shelf.downloads import Downloads
from ui.common.service import service

Typed = Annotated[str, Body(embed=True, max_length=4096)]


def model_routes(host: Host) -> list[BaseRoute]:
    app, downloads = service(), Downloads(host.settings)

    @app.get("/shelf")
    def shelf() -> dict[str, Any]:
        from core.shelf.catalogue import OFFERS, fits  # it imports PyTorch

        fit, usual = fits(host.settings.device), host.default_model()
        return {
            "offers": [asdict(offer) | {"fit": fit[offer.source], "usual": offer.source == usual} for offer in OFFERS],
            "found": on_disk(),
            "folders": read_preferences().folders,
        }

    @app.get("/activity")
    def activity() -> dict[str, Any]:
        status = host.status
        return {
            "running": status.model and status.source,
            "loading": bool(status.progress),
            "downloads": dict(downloads.open),
        }

    @app.post("/use")
    def use(text: Typed) -> None:
        host.load_in_background(name=resolved(text), remember=True)

    @app.post("/download")
    def download(text: Typed) -> None:
        downloads.start(resolved(text))

    @app.post("/cancel")
    def cancel(text: Typed) -> None:
        downloads.cancel(text)

    @app.post("/add-folder")
    def add(text: Typed) -> None:
        add_folder(text)

    @app.post("/remove-folder")
    def remove(text: Typed) -> None:
        remove_folder(text)

    return [Mount("/page/models", app)]
