"""Download into the hub's shared cache, with progress, resuming where an earlier run stopped.

`hf_hub_download` starts each file afresh in each process, and copies it where there are no links. So the bytes are
fetched and linked in here.
"""

import contextlib
import errno
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import httpx2
import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import WeakFileLock, build_hf_headers
from pydantic import BaseModel, ValidationError

from core.request.errors import HubError, LoadError
from core.request.events import DownloadProgress, Report, gigabytes
from core.system.paths import DOWNLOAD_RESERVE, replacing, spare_bytes, tag_of


class Unfinished(BaseModel):
    """Downloads that were cancelled or cut off. Each has a record in its repository's cache until it is whole."""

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


_SAFE_NAME = re.compile(r"(?!.*\.\.[/\\])\w[^:]*")


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn whatever goes wrong between here and the hub into one sentence."""
    try:
        yield
    except GatedRepoError as error:
        raise HubError(f"{name} is gated: accept its terms on the hub, then sign in with `hf auth login`.") from error
    except RepositoryNotFoundError as error:
        raise HubError(
            f"The hub has no model {name}: check the name, or run `hf auth login` if it is private."
        ) from error
    except HfHubHTTPError as error:
        status = error.response.status_code
        raise HubError(
            f"The hub would not supply {name} (HTTP {status}): try later, or name a model on disk."
        ) from error
    except (httpx2.HTTPError, OSError, ValueError, KeyError, TypeError) as error:  # a proxy may answer with any page
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise LoadError(
                f"{name} cannot be saved ({error}): make room, or set HF_HOME to another folder."
            ) from error
        raise HubError(
            f"The hub cannot be reached for {name}: check the connection, or name a model on disk."
        ) from error


def repository_cache(repository: str) -> Path:
    return Path(hub.constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repository, repo_type="model")


class _Meter:
    """Counts bytes over several files. It has as much of tqdm's interface as the hub's client uses."""

    def __init__(self, repository: str, total: int, report: Report) -> None:
        self._repository = repository
        self._total = total
        self._report = report
        self._done = 0

    def __call__(self, *, initial: int = 0, **_: Any) -> Self:
        self.update(initial)
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return None

    def update(self, size: int) -> None:
        self._done += size
        stage = f"Downloading {self._repository}: {gigabytes(self._done)} of {gigabytes(self._total)}"
        self._report(DownloadProgress(stage, self._done / max(self._total, 1), self._done, self._total))


@dataclass(frozen=True)
class RemoteFile:
    """A file that is about to be downloaded."""

    name: str
    url: str
    size: int
    blob: Path  # where it will lie, under its hash

    def start(self, count: int) -> bytes:
        """Its first bytes, where a header is."""
        headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
        data = bytearray()
        with hub.get_session().stream("GET", self.url, headers=headers, follow_redirects=True, timeout=60) as response:
            for chunk in response.raise_for_status().iter_bytes():
                data += chunk
                if len(data) >= count:  # a mirror may send the whole file
                    break
        return bytes(data)


Preview = Callable[[Sequence[RemoteFile]], None]
"""Is shown what is missing before any of it is downloaded, and may raise to stop that."""


def download(
    repository: str, commit: str, names: Sequence[str], report: Report, preview: Preview | None = None, source: str = ""
) -> list[Path]:
    """The files' paths in the cache. Those already there cost no request. `source` is the model's name."""
    cache = repository_cache(repository)
    snapshot = cache / "snapshots" / commit
    missing = []
    for name in names:
        if not (snapshot / name).is_file():
            file = remote_file(repository, commit, name)
            if not _take_from_cache(file, snapshot):
                missing.append(file)
    if missing:
        if preview:
            preview(missing)
        _check_room(repository, cache, sum(file.size - _have(file.blob) for file in missing))
        places = (path for file in missing for path in (snapshot / file.name, file.blob, _partial(file.blob)))
        note_begun(cache, source or repository, sum(file.size for file in missing), places)
    meter = _Meter(repository, sum(file.size for file in missing), report)
    for file in missing:
        if file.size > hub.constants.MAX_HTTP_DOWNLOAD_SIZE:  # these come only by the hub's own protocol
            hub.hf_hub_download(repository, file.name, revision=commit)
        else:
            _fetch(file, snapshot / file.name, meter)
        mark = mark_of(repository, snapshot / file.name)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
    if missing:
        note_finished(cache, source or repository)
    return [snapshot / name for name in names]


def mark_of(repository: str, file: Path) -> Path:
    """Returns the empty file which, if it exists, says that it was Mull that downloaded this file of a snapshot."""
    cache = repository_cache(repository)
    return cache / ".mull" / f"{file.relative_to(cache / 'snapshots')}.downloaded"


def remote_file(repository: str, commit: str, name: str) -> RemoteFile:
    url = hub.hf_hub_url(repository, name, revision=commit)
    metadata = hub.get_hf_file_metadata(url)
    if not re.fullmatch(r"[\w-]+", metadata.etag or "") or not _SAFE_NAME.fullmatch(f"{commit}/{name}"):
        raise ValueError("no name for a file")  # each becomes part of a path
    return RemoteFile(name, url, metadata.size or 0, repository_cache(repository) / "blobs" / str(metadata.etag))


def _take_from_cache(file: RemoteFile, snapshot: Path) -> bool:
    """Put a file that an earlier commit had too into this snapshot, and say whether there was one.

    Where there are no symbolic links, as is usual on Windows, it lies in the earlier snapshot and not among the blobs.
    """
    target = snapshot / file.name
    if file.blob.exists():
        _link(file.blob, target)
        return True
    for earlier in snapshot.parent.glob("*"):
        old = earlier / file.name
        if (
            old.is_file()
            and not old.is_symlink()
            and old.stat().st_size == file.size
            and _sha256(old) == file.blob.name
        ):
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                target.hardlink_to(old)
            except OSError:  # nor has this file system hard links
                old.replace(target)
            return True
    return False


def _link(blob: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with replacing(target) as link:
            link.symlink_to(os.path.relpath(blob, target.parent))
    except OSError:
        blob.replace(target)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _partial(blob: Path) -> Path:
    return blob.with_suffix(".incomplete")


def _have(blob: Path) -> int:
    return _partial(blob).stat().st_size if _partial(blob).exists() else 0


def _check_room(repository: str, cache: Path, needed: int) -> None:
    (cache / "blobs").mkdir(parents=True, exist_ok=True)
    spare = max(spare_bytes(cache, DOWNLOAD_RESERVE), 0)
    if needed > spare:
        raise LoadError(
            f"{repository} needs {gigabytes(max(needed, 1e6))} on disk, and {gigabytes(spare)} is free beside the "
            f"{gigabytes(DOWNLOAD_RESERVE)} that are kept for chats: make room, or set HF_HOME."
        )


def _fetch(file: RemoteFile, target: Path, meter: Any) -> None:
    blob = file.blob
    partial = _partial(file.blob)
    lock = blob.parents[2] / ".locks" / blob.parents[1].name / f"{blob.name}.lock"  # the one the hub's client takes
    lock.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        if target.is_file():  # another process was quicker
            return
        if not blob.exists():
            with partial.open("ab") as out:
                http_get(
                    file.url,
                    out,
                    resume_size=out.tell(),
                    headers=build_hf_headers(),
                    expected_size=file.size or None,
                    tqdm_class=meter,
                )
            if len(blob.name) == 64 and _sha256(partial) != blob.name:  # a large file is named by its SHA-256
                partial.unlink()
                raise HubError(f"{file.name} was damaged on its way here: try again.")
            partial.replace(blob)
        _link(blob, target)
