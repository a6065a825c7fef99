"""What the Models tab shows, and what its buttons do."""

import re
import threading
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body
from starlette.routing import BaseRoute, Mount

from core.engine.choice import default_model, remember_context, with_context
from core.engine.manager import ModelManager, is_server
from core.model_store.disk import (
    InstalledModel,
    add_folder,
    as_started,
    elsewhere,
    listed_as,
    on_disk,
    remove_folder,
    resolved,
)
from core.model_store.downloads import Downloads, can_be_deleted, delete_paused, deletion_of, paused
from core.request.errors import RequestError
from core.system.preferences import read_preferences
from core.system.settings import ModelSettings
from ui.common.service import service

MIN_CONTEXT = 16  # as for --context
_TOKENS = re.compile(r"(?P<kilo>\d{1,4}) ?k|\d{1,8}|\d{1,3}([,. ]\d{3}){1,2}")
Typed = Annotated[str, Body(embed=True, max_length=4096)]


@dataclass
class Rows:
    """The models to list: those on disk, and any other that has been named since Mull started."""

    manager: ModelManager
    named: dict[str, str] = field(default_factory=dict)
    """The names of the models that have run, by their sources."""

    def running(self) -> str | None:
        status = self.manager.status
        if status.model is None:
            return None
        source = resolved(status.source)
        self.named[source] = status.model.name
        return source

    def listed(self) -> tuple[list[InstalledModel], str | None]:
        """The rows, and the source of the one in use."""
        found = on_disk()
        running = self.running()
        others = []
        for source, name in list(self.named.items()):
            row = next((row for row in found if row.is_same(source, name)), None)
            if row is None and (source == running or is_server(source) or Path(source).exists()):
                others.append(elsewhere(source, name))
            elif row and source == running:
                running = row.source
        return [*others, *found], running

    def unused(self, source: str) -> InstalledModel:
        """Returns the model on disk, if nothing is reading its files."""
        model = listed_as(source)
        if self.manager.status.progress:
            raise RequestError(f"A model is loading: delete {model.name} when that is done.")
        if model.source == self.listed()[1]:
            raise RequestError(f"{model.name} is in use: switch to another model first.")
        self.manager.pool.unload(source)
        return model

    def forget(self, model: InstalledModel) -> None:
        self.named = {source: name for source, name in self.named.items() if not model.is_same(source, name)}


def _context(manager: ModelManager) -> dict[str, int | None]:
    settings = manager.settings
    return {
        "chosen": settings.context if "context" in settings.model_fields_set else None,
        "usual": ModelSettings.model_fields["context"].default,
        "in_effect": manager.status.model.context if manager.status.model else None,
    }


def _tokens(typed: str) -> int | None:
    """Reads `32768`, `32,768` or `32k`. An empty field means the default."""
    if not typed.strip():
        return None
    number = _TOKENS.fullmatch(typed.strip().lower())
    tokens = 0
    if number:
        tokens = 1024 * int(number["kilo"]) if number["kilo"] else int(re.sub(r"\D", "", number[0]))
    if tokens < MIN_CONTEXT:
        raise RequestError(f"The context length cannot be {typed}: write {MIN_CONTEXT} tokens or more, such as 32k.")
    return tokens


def model_routes(manager: ModelManager, downloads: Downloads) -> list[BaseRoute]:
    app = service()
    rows = Rows(manager)

    @app.get("/shelf")
    def listing() -> dict[str, Any]:
        found, running = rows.listed()
        return {
            "found": [asdict(model) | {"deletable": can_be_deleted(model)} for model in found],
            "running": running,
            "folders": read_preferences().folders,
        }

    @app.get("/offers")
    def offers() -> list[dict[str, Any]]:
        """Apart from the list of models, since this may first have to look for a GPU."""
        from core.model_store.catalogue import OFFERS, fits

        fit = fits(manager.settings)
        usual = default_model(manager.settings)
        return [asdict(offer) | {"fit": fit[offer.source], "usual": offer.source == usual} for offer in OFFERS]

    @app.post("/search")
    def search_hub(text: Typed) -> Any:
        from core.model_store.search import search

        return search(text)

    @app.post("/forms")
    def forms(text: Typed) -> Any:
        from core.model_store.search import listing_of

        return listing_of(text, manager.settings)

    @app.get("/choices")
    def choices() -> dict[str, Any]:
        found, running = rows.listed()
        return {"found": found, "running": running}

    @app.post("/traits")
    def traits(model: InstalledModel) -> Any:
        from core.model_store.catalogue import traits_of  # it imports Numba, which the page need not wait for

        if not (model.path and model.path.exists()):
            raise RequestError("Its files are no longer on this machine.")
        return traits_of(model, manager.settings_for(as_started(model.source, manager.settings)))

    @app.post("/frees")
    def frees(text: Typed) -> int:
        return deletion_of(rows.unused(text)).freed

    @app.post("/delete")
    def delete(text: Typed) -> None:
        model = rows.unused(text)
        if any(source.partition(":")[0] == model.repository for source in downloads.under_way):
            raise RequestError(f"{model.repository} is being downloaded: wait for that, or cancel it.")
        deletion_of(model).carry_out()
        rows.forget(model)

    @app.post("/context")
    def set_context(text: Typed) -> None:
        tokens = _tokens(text)
        status = manager.status
        if status.progress:
            raise RequestError("A model is loading: set the context length when it is ready.")
        remember_context(tokens)
        manager.settings = with_context(manager.settings, tokens)
        if status.model:
            threading.Thread(target=manager.restore, args=(status,), name="reloader", daemon=True).start()

    @app.get("/activity")
    def activity() -> dict[str, Any]:
        return {
            "running": rows.running(),
            "loading": bool(manager.status.progress),
            "context": _context(manager),
            "downloads": dict(downloads.open),
            "paused": {} if manager.status.progress else paused(),  # a model that loads may be downloading
        }

    @app.post("/delete-paused")
    def delete_part(text: Typed) -> None:
        if text in downloads.under_way or manager.status.progress:
            raise RequestError(f"{text} may be downloading: cancel that first.")
        downloads.cancel(text)
        delete_paused(text)

    @app.post("/use")
    def use(text: Typed) -> None:
        manager.load_in_background(name=as_started(resolved(text), manager.settings), remember=True)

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
