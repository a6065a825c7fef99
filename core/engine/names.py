"""The models that a request may name. Each is on this machine, so a name never starts a download."""

import contextlib
import hashlib
import threading
from pathlib import Path

from cachetools import TTLCache, cachedmethod

from core.model_store.disk import InstalledModel, all_on_disk, elsewhere, resolved
from core.request.errors import MullError
from core.system.settings import ModelSettings

FRESH_SECONDS = 5


def plain_name(name: str) -> str:
    """Without what Ollama's clients add to it."""
    return name.casefold().removesuffix(":latest").removeprefix("hf.co/").removeprefix("huggingface.co/")


class ModelNames:
    def __init__(self, settings: ModelSettings) -> None:
        self.is_shared = False  # then only those that --allow-model names are offered
        self._allowed = settings.allow_model
        self._cache: TTLCache[object, list[InstalledModel]] = TTLCache(1, FRESH_SECONDS)
        self._lock = threading.Condition()

    def refresh(self) -> None:
        with self._lock:
            self._cache.clear()

    @cachedmethod(lambda self: self._cache, condition=lambda self: self._lock)
    def _offered(self) -> list[InstalledModel]:
        if not self._allowed:
            return [] if self.is_shared else all_on_disk()
        found, rows = all_on_disk(), []
        for name in self._allowed:
            with contextlib.suppress(MullError):
                source = resolved(name)
                listed = [row for row in found if source == row.source or plain_name(name) == plain_name(row.name)]
                is_path = Path(source).is_absolute() and Path(source).exists()
                rows += listed or [elsewhere(source, Path(source).name.removesuffix(".gguf"))][:is_path]
        return rows

    def others(self, source: str, name: str) -> dict[str, InstalledModel]:
        """The chat models by their ids, beside the default model of that source and name."""
        found: dict[str, InstalledModel] = {}
        source = resolved(source) if source else ""
        for row in self._offered():
            if not row.is_encoder and not row.is_same(source, name):
                is_taken = plain_name(row.name) in map(plain_name, [name, *found])
                found[row.name + is_taken * f"-{hashlib.sha256(row.source.encode()).hexdigest()[:4]}"] = row
        return found

    def encoder(self, name: str) -> InstalledModel | None:
        encoders = (row for row in self._offered() if row.is_encoder)
        return next((row for row in encoders if plain_name(name) in map(plain_name, _names_of(row))), None)


def _names_of(row: InstalledModel) -> list[str]:
    return [row.name, row.source] if row.repository else [row.name]
