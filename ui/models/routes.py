"""What the Models tab shows, and what its buttons do."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body
from starlette.routing import BaseRoute, Mount

from core.engine.choice import default_model
from core.engine.host import Host
from core.shelf.disk import Found, add_folder, elsewhere, on_disk, remove_folder, resolved
from core.shelf.downloads import Downloads
from core.system.preferences import read_preferences
from ui.common.service import service

Typed = Annotated[str, Body(embed=True, max_length=4096)]


@dataclass
class Rows:
    """The models to list: those on disk, and any other that has been named since Mull started."""

    host: Host
    named: dict[str, str] = field(default_factory=dict)
    """The names of the models that have run, by their sources."""

    def running(self) -> str | None:
        status = self.host.status
        if status.model is None:
            return None
        source = resolved(status.source)
        self.named[source] = status.model.name
        return source

    def listed(self) -> tuple[list[Found], str | None]:
        """The rows, and the source of the one in use."""
        found = on_disk()
        running = self.running()
        others = []
        for source, name in list(self.named.items()):
            row = next((row for row in found if _is_same(row, source, name)), None)
            if row is None:
                others.append(elsewhere(source, name))
            elif source == running:
                running = row.source
        return [*others, *found], running

    def as_started(self, source: str) -> str:
        """The model of `--model` is loaded under the name that it was given, so that it gets its flags again."""
        started = self.host.settings.model
        return started if started and resolved(started) == source else source


def _is_same(row: Found, source: str, name: str) -> bool:
    """A repository may have been named without its tag."""
    same_repository = row.source.partition(":")[0] == source.partition(":")[0]
    return row.source == source or (same_repository and row.name == name and not Path(source).is_absolute())


def model_routes(host: Host, downloads: Downloads) -> list[BaseRoute]:
    app = service()
    rows = Rows(host)

    @app.get("/shelf")
    def shelf() -> dict[str, Any]:
        from core.shelf.catalogue import OFFERS, fits  # it imports PyTorch

        fit = fits(host.settings)
        usual = default_model(host.settings)
        found, running = rows.listed()
        return {
            "offers": [asdict(offer) | {"fit": fit[offer.source], "usual": offer.source == usual} for offer in OFFERS],
            "found": found,
            "running": running,
            "folders": read_preferences().folders,
        }

    @app.get("/activity")
    def activity() -> dict[str, Any]:
        return {"running": rows.running(), "loading": bool(host.status.progress), "downloads": dict(downloads.open)}

    @app.post("/use")
    def use(text: Typed) -> None:
        host.load_in_background(name=rows.as_started(resolved(text)), remember=True)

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
