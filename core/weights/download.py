"""Download into the hub's shared cache, with progress, resuming where an earlier run stopped.

`hf_hub_download` starts each file afresh in each process, so the bytes are fetched here and it only links them in.
"""

import errno
import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import httpx2
import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import WeakFileLock, build_hf_headers

from core.errors import HubError, LoadError
from core.progress import Progress, Report, gigabytes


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
        self._repository, self._total, self._report, self._done = repository, total, report, 0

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
        self._report(Progress(stage, self._done / max(self._total, 1)))


def download(repository: str, commit: str, names: Sequence[str], report: Report) -> list[Path]:
    """The files' paths in the cache. Those already there cost no request."""
    cache = repository_cache(repository)
    snapshot = cache / "snapshots" / commit
    urls = {
        name: hub.hf_hub_url(repository, name, revision=commit) for name in names if not (snapshot / name).is_file()
    }
    wanted = {name: hub.get_hf_file_metadata(url) for name, url in urls.items()}
    sizes = {cache / "blobs" / str(file.etag): file.size or 0 for file in wanted.values()}
    _check_room(repository, cache, sum(size - _have(blob) for blob, size in sizes.items() if not blob.exists()))
    meter = _Meter(repository, sum(size for blob, size in sizes.items() if not blob.exists()), report)
    for name, file in wanted.items():
        blob = cache / "blobs" / str(file.etag)
        if (file.size or 0) <= hub.constants.MAX_HTTP_DOWNLOAD_SIZE:  # larger ones come only by the hub's own protocol
            _fetch_blob(urls[name], blob, file.size, meter)
        if not Path(hub.hf_hub_download(repository, name, revision=commit)).is_symlink():
            blob.unlink(missing_ok=True)  # where there are no links it was copied
    return [snapshot / name for name in names]


def _partial(blob: Path) -> Path:
    return blob.with_suffix(".incomplete")


def _have(blob: Path) -> int:
    return _partial(blob).stat().st_size if _partial(blob).exists() else 0


def _check_room(repository: str, cache: Path, needed: int) -> None:
    (cache / "blobs").mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(cache).free):
        raise LoadError(
            f"{repository} needs {gigabytes(needed)} on disk and {gigabytes(free)} is free: make room, or set HF_HOME."
        )


def _fetch_blob(url: str, blob: Path, size: int | None, meter: Any) -> None:
    lock = blob.parents[2] / ".locks" / blob.parents[1].name / f"{blob.name}.lock"  # the one the hub's client takes
    lock.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        if blob.exists():
            return
        with _partial(blob).open("ab") as file:
            have = file.tell()
            http_get(url, file, resume_size=have, headers=build_hf_headers(), expected_size=size, tqdm_class=meter)
        if len(blob.name) == 64:  # a large file is named by its SHA-256
            with _partial(blob).open("rb") as file:
                whole = hashlib.file_digest(file, "sha256").hexdigest() == blob.name
            if not whole:
                _partial(blob).unlink()
                raise HubError(f"{url.rsplit('/', 1)[1]} was damaged on its way here: try again.")
        _partial(blob).replace(blob)
