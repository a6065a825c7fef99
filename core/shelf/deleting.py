"""Delete a model that Mull downloaded. Other programs share the hub's cache, so what they fetched is left alone."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from core.request.errors import MullError, RequestError
from core.shelf.disk import Found
from core.system.preferences import changing_preferences
from core.weights.download import downloaded_by_mull, mark_of, repository_cache
from core.weights.gguf_file import SPLIT_SUFFIX


@dataclass(frozen=True)
class Deletion:
    model: Found
    names: frozenset[str]  # in the repository
    paths: frozenset[Path]  # those names in every snapshot, and the blobs that nothing else links to

    @property
    def freed(self) -> int:
        """In bytes. Hard links to one file count once."""
        stats = [path.stat() for path in self.paths if not path.is_symlink()]
        return sum({stat.st_ino: stat.st_size for stat in stats}.values())

    def carry_out(self) -> None:
        cache = repository_cache(self.model.repository)
        try:
            for path in (*self.paths, *(mark_of(self.model.repository, name) for name in self.names)):
                path.unlink(missing_ok=True)
            if not _snapshot_files(cache) and not any(cache.glob("blobs/*")):
                shutil.rmtree(cache)
        except OSError as error:
            raise MullError(f"{error.filename} cannot be deleted ({error.strerror}): close what uses it.") from error
        with changing_preferences() as preferences:  # or the next start would download it again
            if preferences.model in (self.model.source, self.model.repository):
                preferences.model = None


def can_be_deleted(model: Found) -> bool:
    if not model.repository:
        return False
    weights = _weights_of(model, set(_snapshot_files(repository_cache(model.repository)).values()))
    return bool(weights) and weights <= downloaded_by_mull(model.repository)


def deletion_of(model: Found) -> Deletion:
    """An mmproj goes with the last GGUF that could use it, and a tokenizer with its safetensors."""
    if not can_be_deleted(model):
        raise RequestError(f"Mull has no record of downloading {model.name}: delete it where it came from.")
    files = _snapshot_files(repository_cache(model.repository))
    present = set(files.values())
    names = _weights_of(model, present)
    ours = downloaded_by_mull(model.repository) & present
    if model.path and model.path.is_dir():
        names |= {name for name in ours if not _is_gguf(name)}
    elif all(_is_mmproj(name) for name in present - names if _is_gguf(name)):
        names |= {name for name in ours if _is_mmproj(name)}
    links = {path for path, name in files.items() if name in names}
    still_linked = {path.resolve() for path in files.keys() - links}
    blobs = (repository_cache(model.repository) / "blobs").resolve()
    unused = {blob for link in links if (blob := link.resolve()).parent == blobs and blob not in still_linked}
    return Deletion(model, frozenset(names), frozenset(links | unused))


def _snapshot_files(cache: Path) -> dict[Path, str]:
    """Returns each file of each snapshot, with its name in the repository."""
    return {
        path: path.relative_to(snapshot).as_posix()
        for snapshot in cache.glob("snapshots/*")
        for path in snapshot.rglob("*")
        if path.is_file()
    }


def _weights_of(model: Found, names: set[str]) -> set[str]:
    assert model.path
    if model.path.is_dir():
        return {name for name in names if name.endswith(".safetensors")}
    _commit, *inside = model.path.relative_to(repository_cache(model.repository) / "snapshots").parts
    whole = SPLIT_SUFFIX.sub("", "/".join(inside))
    return {name for name in names if SPLIT_SUFFIX.sub("", name) == whole}


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _is_mmproj(name: str) -> bool:
    return _is_gguf(name) and "mmproj" in name.lower()
