"""Where Mull reads its own files, and where it may write."""

import atexit
import filecmp
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path, PurePosixPath

import platformdirs
from filelock import FileLock

from core.request.errors import RequestError

ASSETS = Path(__file__).resolve().parents[2] / "assets"
DEMO = ASSETS / "demo"
MAX_LEVELS = 32  # of folders, in an upload's path


def home() -> Path:
    """The folder for everything that Mull keeps: `MULL_HOME`, or the system's place for application data."""
    return Path(os.environ.get("MULL_HOME") or platformdirs.user_data_path("mull", appauthor=False)).expanduser()


def tag_of(owner: str) -> str:
    """Stands for an owner in a folder's name or an address."""
    return hashlib.sha256(owner.encode()).hexdigest()[:32]


@cache
def scratch() -> Path:
    """This process's folder for what must not outlive it. Those that killed processes left are erased here."""
    for mark in Path(tempfile.gettempdir()).glob("mull-*/locked"):
        with suppress(OSError):  # it is in use, or another user's
            with FileLock(mark.with_name("lock"), blocking=False):
                pass
            shutil.rmtree(mark.parent)
    folder = Path(tempfile.mkdtemp(prefix="mull-"))
    (lock := FileLock(folder / "lock", thread_local=False)).acquire()
    (folder / "locked").touch()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    atexit.register(lock.release)
    return folder


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Gives a hidden file to write in the target's place, so that the target is whole whenever the process dies."""
    partial = target.with_name(f".{uuid.uuid4().hex}{target.suffix[:10]}")
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def link_or_copy(source: Path, target: Path) -> None:
    """On one file system, a second name for the same file costs neither time nor space."""
    with replacing(target) as partial:
        try:
            partial.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, partial)


def moved_into(folder: Path, path: str, arrived: Path) -> str:
    """Puts a file at the path that a page names, and returns that. If other bytes have it, the name gets a number."""
    parts = PurePosixPath(path.replace("\\", "/").lstrip("/")).parts
    wanted = target = folder.joinpath(*parts)
    if (
        not 0 < len(parts) <= MAX_LEVELS
        or any(part.startswith(".") or "\0" in part for part in parts)
        or not wanted.is_relative_to(folder)
    ):
        raise RequestError(f"{path} is not a name that Mull can keep: rename it.")
    wanted.parent.mkdir(parents=True, exist_ok=True)
    numbers = count(2)
    with FileLock(folder / ".lock"):
        while target.exists() and not filecmp.cmp(target, arrived, shallow=False):
            target = wanted.with_stem(f"{wanted.stem} ({next(numbers)})")
        if not target.exists():
            arrived.rename(target)
    return target.relative_to(folder).as_posix()


def erase_idle(folder: Path, pattern: str, before: float) -> None:
    """Erase each match in which nothing has changed since then, and the folders that this leaves empty."""
    for path in list(folder.glob(pattern)):
        with suppress(OSError):  # it is changing, or its parent holds more
            if all(inner.stat().st_mtime < before for inner in (path, *path.rglob("*"))):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
                for parent in path.relative_to(folder).parents[:-1]:
                    (folder / parent).rmdir()


DOWNLOAD_RESERVE = 250_000_000  # bytes that a download leaves free, for chats
CACHE_RESERVE = 2_000_000_000  # bytes that a cache leaves free, for chats and downloads


def spare_bytes(folder: Path, reserve: int) -> int:
    """How much of a disk Mull may take. Chats come first, then downloads, and caches last.

    What is free beyond the reserve, or below zero what is missing from it. The folder need not exist yet.
    """
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    return shutil.disk_usage(existing).free - reserve
