"""Download models in the background, and delete them."""

import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from core.model_store.disk import InstalledModel, gguf_parts
from core.request.errors import LoadError, MullError, RequestError
from core.request.events import Progress, Report, gigabytes
from core.system.in_use import files_in_use
from core.system.preferences import changing_preferences
from core.system.settings import ModelSettings
from core.weights.download import mark_of, repository_cache, unfinished_downloads
from core.weights.hub import HUB_NAME


class _Cancelled(BaseException):
    """It passes through whatever retries or explains failures."""


@dataclass
class Download:
    progress: Progress = field(default_factory=lambda: Progress("Starting"))
    error: str = ""
    warning: str = ""


def fetch(source: str, settings: ModelSettings, report: Report, warn: Callable[[str], object]) -> str:
    """Download a model, and give its name.

    One that cannot chat or cannot run is refused, unless the settings have another use for it. One that would run
    slowly, or is too large to run here, is warned of first, and still fetched.
    """
    from core.models.chat_files import check_chats  # these import the kernels
    from core.models.locate import Expected, locate
    from core.models.planning import shortage
    from core.models.verdict import verdict_on

    is_encoder = source in (settings.embedding_model, settings.rerank_model)

    def judge(expected: Expected) -> None:
        runs, remark = ("transformers", "") if is_encoder else verdict_on(expected)
        if runs == "no":
            raise LoadError(f"{remark} It was not downloaded.")
        if remarks := list(filter(None, [remark, shortage(replace(expected, native=runs == "kernels"), settings)])):
            warn(" ".join(remarks))

    wanted = is_encoder or settings.template is not None
    return locate(source, report=report, before_download=judge, vet=None if wanted else check_chats).name


def paused() -> dict[str, Progress]:
    """Returns how far each unfinished download has come, by source. Those under way are among them."""
    found = {}
    for cache, download in unfinished_downloads():
        here = download.bytes_here(cache)
        found[download.source] = Progress(f"{gigabytes(here)} of {gigabytes(download.total)}", here / download.total)
    return found


def delete_paused(source: str) -> None:
    for cache, download in unfinished_downloads():
        if download.source == source:
            download.delete(cache)


class Downloads:
    """Downloads that go on in the background. One that is cancelled keeps what it has, and resumes from there."""

    def __init__(self, settings_for: Callable[[str], ModelSettings]) -> None:
        self._settings_for = settings_for
        self.open: dict[str, Download] = {}
        """By source: those under way, and those that failed."""
        self.ended = 0  # counts them all, so that one which ended at once is still seen as a change

    @property
    def under_way(self) -> list[str]:
        return [source for source, download in list(self.open.items()) if not download.error]

    def start(self, source: str) -> None:
        if not HUB_NAME.fullmatch(source):
            raise RequestError(f"{source} is not a name on the hub: write it as owner/name or owner/name:Q4_K_M.")
        if source not in self.open or self.open[source].error:
            self.open[source] = download = Download()
            threading.Thread(target=self._fetch, args=(source, download), name="download", daemon=True).start()

    def cancel(self, source: str) -> None:
        self.open.pop(source, None)

    def _fetch(self, source: str, download: Download) -> None:
        def report(progress: Progress) -> None:
            if self.open.get(source) is not download:
                raise _Cancelled
            download.progress = progress

        def warn(reason: str) -> None:
            download.warning = reason

        try:
            fetch(source, self._settings_for(source), report, warn)
            report(Progress("Done"))
            self.cancel(source)
        except (MullError, OSError) as error:
            download.error = str(error)
        except _Cancelled:
            pass
        finally:
            self.ended += 1


@dataclass(frozen=True)
class Deletion:
    """Delete a model that Mull downloaded. Other programs share the hub's cache, so what they fetched is left alone."""

    model: InstalledModel
    files: frozenset[Path]  # in the snapshots
    blobs: frozenset[Path]  # to which only those files link

    @property
    def freed(self) -> int:
        """In bytes. Hard links to one file count once."""
        stats = [path.stat() for path in self.files | self.blobs if not path.is_symlink()]
        return sum({stat.st_ino: stat.st_size for stat in stats}.values())

    def carry_out(self) -> None:
        from core.models.weight_cache import erase_stale  # it imports the kernels

        cache = repository_cache(self.model.repository)
        try:
            for path in (*self.files, *self.blobs, *(mark_of(self.model.repository, file) for file in self.files)):
                path.unlink(missing_ok=True)
            if not _snapshot_files(cache) and not any(cache.glob("blobs/*")):
                shutil.rmtree(cache)
        except OSError as error:
            raise MullError(f"{error.filename} cannot be deleted ({error.strerror}): close what uses it.") from error
        erase_stale()
        with changing_preferences() as preferences:  # or the next start would download it again
            if preferences.model in (self.model.source, self.model.repository):
                preferences.model = None


def can_be_deleted(model: InstalledModel) -> bool:
    if not model.repository:
        return False
    return set(_weights_of(model)) <= _downloaded_by_mull(model.repository).keys()


def deletion_of(model: InstalledModel) -> Deletion:
    """An mmproj goes with the last GGUF that could use it, and a tokenizer with the last safetensors."""
    if not can_be_deleted(model):
        raise RequestError(f"Mull has no record of downloading {model.name}: delete it where it came from.")
    if files_in_use() & {path.resolve() for path in _weights_of(model)}:
        raise RequestError(f"{model.name} is in use by a Mull that is running: switch that to another model first.")
    cache = repository_cache(model.repository)
    present = _snapshot_files(cache)
    ours = _downloaded_by_mull(model.repository)
    names = {present[path] for path in _weights_of(model)}
    doomed = {path for path, name in ours.items() if name in names}
    remaining = [name for path, name in present.items() if path not in doomed]
    if not any(_is_gguf(name) and not _is_mmproj(name) for name in remaining):
        doomed |= {path for path, name in ours.items() if _is_mmproj(name)}
    if not any(name.endswith(".safetensors") for name in remaining):
        doomed |= {path for path, name in ours.items() if not _is_gguf(name)}
    still_linked = {path.resolve() for path in present.keys() - doomed}
    targets = {path.resolve() for path in doomed} - still_linked
    blobs = {target for target in targets if target.parent == (cache / "blobs").resolve()}
    return Deletion(model, frozenset(doomed), frozenset(blobs))


def _downloaded_by_mull(repository: str) -> dict[Path, str]:
    """Returns those of the snapshots' files that Mull fetched, or that are links to one that it fetched."""
    files = _snapshot_files(repository_cache(repository))
    inodes = {path.stat().st_ino for path in files if mark_of(repository, path).exists()}
    return {path: name for path, name in files.items() if path.stat().st_ino in inodes}


def _snapshot_files(cache: Path) -> dict[Path, str]:
    """Returns each file of each snapshot, with its name in the repository."""
    return {
        path: path.relative_to(snapshot).as_posix()
        for snapshot in cache.glob("snapshots/*")
        for path in snapshot.rglob("*")
        if path.is_file()
    }


def _weights_of(model: InstalledModel) -> list[Path]:
    """Returns its shards, or its GGUF with any other parts."""
    assert model.path
    if model.path.is_dir():
        return list(model.path.rglob("*.safetensors"))
    return gguf_parts(model.path)


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _is_mmproj(name: str) -> bool:
    return _is_gguf(name) and "mmproj" in name.lower()
