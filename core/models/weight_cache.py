"""Keep a model's weights on disk as a backend has laid them out, so that later starts only map them.

A file holds the arrays, then an index in JSON, then the index's length. It counts only once that is written.
"""

import contextlib
import hashlib
import json
import mmap
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock, Timeout

from core.kernels.cpu.jit import cache_folder
from core.request.events import Progress, Report
from core.system.logs import log
from core.system.paths import CACHE_RESERVE, home, spare_bytes
from core.weights.stored import Stored

KEPT_FILES = 5
PAGE = 4096
Sources = Sequence[tuple[str, int, int]]
"""A model's files: path, bytes, and the time of the last change."""


def _folder() -> Path:
    return home() / "packed"


class WeightCache:
    def __init__(self, sources: Sources, variant: object, size: int, *, resident: bool) -> None:
        """`size` is the most that the arrays take. A `resident` model is read at once, and another as it is used."""
        self._path = _folder() / hashlib.sha256(repr((sources, variant)).encode()).hexdigest()[:32]
        self._size = size
        self._resident = resident
        # The same weights are laid out otherwise by other code.
        self._index: dict[str, Any] = {"code": _code_version(), "sources": sources, "arrays": {}}
        self._mapped: mmap.mmap | None = None
        self._file: BinaryIO | None = None  # while it is being written
        self._end = 0

    @property
    def is_writing(self) -> bool:
        return self._file is not None

    @property
    def is_mapped(self) -> bool:
        return self._mapped is not None

    def keeping(self, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
        return {name: replace(tensor, kept=partial(self._array, name)) for name, tensor in tensors.items()}

    @contextlib.contextmanager
    def opened(self, report: Report, *, needed: bool) -> Iterator[None]:
        """What is laid out inside the block is kept. One that is not `needed` leaves half of the disk's spare room."""
        with contextlib.ExitStack() as held:
            try:
                if not self._map() or spare_bytes(_folder(), CACHE_RESERVE) < 0:
                    held.enter_context(_writing_alone(report))
                    is_there = self._map()  # another Mull may have written it meanwhile
                    _make_room(self._path, 0 if is_there else self._size * (1 if needed else 2))
                    if not is_there:
                        held.enter_context(self._writing())
            except OSError as error:
                log.warning("The prepared weights cannot be kept (%s), so they are made anew at each start.", error)
            yield

    def _map(self) -> bool:
        if not (index := _index_of(self._path)):
            return False
        self._index = index
        with self._path.open("rb") as file:
            self._mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with contextlib.suppress(OSError):
            os.utime(self._path)
        return True

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        self._path.unlink(missing_ok=True)  # another Mull may have it mapped, so it is never overwritten
        with self._path.open("x+b", buffering=0) as file:
            try:
                file.truncate(self._size)
                self._mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._file = file
                yield
                with contextlib.suppress(OSError):  # then it is written again at the next start
                    if self._file:
                        os.fsync(file.fileno())
                        index = json.dumps(self._index).encode()
                        _write(file, self._size, index + len(index).to_bytes(8))
            finally:
                self._file = None
                if not _index_of(self._path):
                    with contextlib.suppress(OSError):
                        self._path.unlink()

    def _array(self, name: str, label: str, make: Callable[[], np.ndarray]) -> np.ndarray:
        key = f"{name} {label}"
        if key not in self._index["arrays"]:
            made = make()
            if not self._file or self._end + made.nbytes > self._size:
                return made
            try:
                _write(self._file, self._end, made.reshape(-1).view(np.uint8).data)
            except OSError as error:
                log.warning("The prepared weights cannot be kept (%s), so they are made anew at each start.", error)
                self._file = None
                return made
            self._index["arrays"][key] = self._end, made.dtype.str, made.shape
            self._end += made.nbytes + -made.nbytes % PAGE
        offset, dtype, shape = self._index["arrays"][key]
        array = np.ndarray(shape, dtype, self._mapped, offset)
        if self._resident:
            array.reshape(-1)[:: PAGE // array.itemsize].max()
        return array


def _write(file: BinaryIO, offset: int, data: bytes | memoryview) -> None:
    file.seek(offset)
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest[: 2**30]) :]


@cache
def _code_version() -> str:
    core = Path(__file__).parents[1]
    sources = sorted(path for package in ("models", "weights") for path in (core / package).rglob("*.py"))
    return hashlib.sha256(b"".join([cache_folder().name.encode(), *map(Path.read_bytes, sources)])).hexdigest()


def _index_of(path: Path) -> dict[str, Any] | None:
    """None if the file is not whole, is of other code, or its model has changed or gone."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, OverflowError), path.open("rb") as file:
        file.seek(-8, os.SEEK_END)
        length = int.from_bytes(file.read(8))
        file.seek(-8 - length, os.SEEK_END)
        index: dict[str, Any] = json.loads(file.read(length))
        stats = [(Path(source).stat(), size, changed) for source, size, changed in index["sources"]]
        if index["code"] == _code_version() and all((s.st_size, s.st_mtime_ns) == (*own,) for s, *own in stats):
            return index
    return None


@contextlib.contextmanager
def _writing_alone(report: Report) -> Iterator[None]:
    lock = FileLock(home() / "locks" / "packing")
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.5)
        except Timeout:
            report(Progress("Waiting for another model's weights to be prepared"))
    try:
        yield
    finally:
        lock.release()


def erase_stale() -> None:
    """Erases the files of models that have been deleted, unless one is being written."""
    with contextlib.suppress(OSError), FileLock(home() / "locks" / "packing", blocking=False):
        _erase_stale()


def _erase_stale() -> None:
    for path in _folder().glob("*"):
        if not _index_of(path):
            with contextlib.suppress(PermissionError):  # on Windows, while it is mapped
                path.unlink()


def _make_room(path: Path, size: int) -> None:
    """Other models' files go, oldest first, while there are too many or there is too little room."""
    _folder().mkdir(parents=True, exist_ok=True)
    _erase_stale()
    others = sorted((other for other in _folder().iterdir() if other != path), key=lambda other: other.stat().st_mtime)
    if size and spare_bytes(_folder(), CACHE_RESERVE) + sum(other.stat().st_size for other in others) < size:
        raise OSError("the disk is nearly full")
    while others and (len(others) >= KEPT_FILES or spare_bytes(_folder(), CACHE_RESERVE) < size):
        with contextlib.suppress(PermissionError):
            others.pop(0).unlink()
