"""Downloads that were cancelled or cut off. Each has a record in its repository's cache until it is whole."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import huggingface_hub as hub
from pydantic import BaseModel, ValidationError

from core.system.paths import tag_of


class Unfinished(BaseModel):
    source: str  # as `--model` takes it
    total: int  # bytes
    files: list[str]  # wherever its bytes may lie, below the repository's cache

    def _paths(self, cache: Path) -> list[Path]:
        return [cache / name for name in self.files if (cache / name).resolve().is_relative_to(cache.resolve())]

    def bytes_here(self, cache: Path) -> int:
        return sum(path.stat().st_size for path in self._paths(cache) if path.is_file() and not path.is_symlink())

    def delete(self, cache: Path) -> None:
        for path in self._paths(cache):
            path.unlink(missing_ok=True)
        note_finished(cache, self.source)


def _record(cache: Path, source: str) -> Path:
    return cache / ".mull" / f"{tag_of(source)}.unfinished"


def note_begun(cache: Path, source: str, total: int, paths: Iterable[Path]) -> None:
    """A download that is resumed keeps its record, which also has the files that were completed the first time."""
    begun = Unfinished(source=source, total=total, files=[path.relative_to(cache).as_posix() for path in paths])
    record = _record(cache, source)
    with contextlib.suppress(OSError, ValidationError):
        if set(begun.files) <= set(Unfinished.model_validate_json(record.read_bytes()).files):
            return
    record.parent.mkdir(parents=True, exist_ok=True)
    record.write_text(begun.model_dump_json(), "utf-8")


def note_finished(cache: Path, source: str) -> None:
    _record(cache, source).unlink(missing_ok=True)


def unfinished_downloads() -> list[tuple[Path, Unfinished]]:
    """Returns each that takes space, with its repository's cache."""
    found = []
    for record in sorted(Path(hub.constants.HF_HUB_CACHE).glob("models--*/.mull/*.unfinished")):
        with contextlib.suppress(OSError, ValidationError):
            download = Unfinished.model_validate_json(record.read_bytes())
            if 0 < download.bytes_here(cache := record.parents[1]) < download.total:
                found.append((cache, download))
    return found
