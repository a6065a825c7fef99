"""Cache entries as files. They are disposable: one that cannot be written is skipped, and a bad one is a miss."""

import contextlib
import hashlib
import os
import time
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from core.kernels.state import Array, to_numpy
from core.system.logs import log
from core.system.paths import CACHE_RESERVE, home, spare_bytes


def cache_folder() -> Path:
    return home() / "cache"


def ending(chat: str) -> str:
    """A key ends in the names of its project and its chat, so that it can be erased even while no model is loaded."""
    return f"-{hashlib.sha256(chat.encode()).hexdigest()[:32]}" if chat else ""


def erase_files(chat: str) -> None:
    for path in cache_folder().glob(f"*{ending(chat)}*.state") if chat else ():
        with contextlib.suppress(OSError):
            path.unlink()


class DiskCache:
    """A file is a CRC-32, then safetensors. Its time of change is when it was last used.

    The files stay within a budget, and out of the disk's reserve.
    """

    def __init__(self, folder: Path, budget: int) -> None:
        self._folder = folder
        self._budget = budget
        self.keys: set[str] = set()
        self._room = 0  # bytes that may be written before the folder is read again
        self._looked = time.monotonic()  # at the disk
        self._trim()

    def get(self, key: str) -> dict[str, Array] | None:
        if key not in self.keys:
            return None
        with contextlib.suppress(OSError, SafetensorError), self._path(key).open("rb") as file:
            checksum, data = file.read(4), file.read()
            if checksum == _checksum(data):
                return load(data)
            log.warning("A file of the prompt cache was damaged. It is erased, and its prompt is read again.")
        self._remove(self._path(key))
        return None

    def put(self, key: str, tensors: Mapping[str, Array]) -> None:
        size = sum(tensor.nbytes for tensor in tensors.values())
        if key in self.keys or size > self._budget:
            return
        if self._spare() < size:
            self._trim(wanted=size)
        if self._spare() < size:
            return
        try:
            data = save({name: np.ascontiguousarray(to_numpy(tensor)) for name, tensor in tensors.items()})
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._path(key).open("wb") as file:
                file.writelines([_checksum(data), data])
        except (OSError, MemoryError, RuntimeError):
            self._remove(self._path(key))
            return
        self.keys.add(key)
        self._room -= len(data) + 4
        if self._room < 0:
            self._trim()

    def give_way(self, *, every: float) -> None:
        """Erase files if something else has taken from the reserve. It looks only every so many seconds."""
        if self.keys and time.monotonic() >= self._looked + every:
            self._looked = time.monotonic()
            if self._spare() < 0:
                self._trim()

    def touch(self, key: str) -> None:
        if key in self.keys:
            with contextlib.suppress(OSError):
                os.utime(self._path(key))

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.state"

    def _remove(self, path: Path) -> None:
        self.keys.discard(path.stem)
        with contextlib.suppress(OSError):
            path.unlink()

    def _spare(self) -> int:
        try:
            return spare_bytes(self._folder, CACHE_RESERVE)
        except OSError:
            return 0

    def _trim(self, wanted: int = 0) -> None:
        """Read the folder afresh, since another Mull may share it, and keep the latest files that leave some room.

        `wanted` bytes are about to be written.
        """
        files = []
        for path in self._folder.glob("*.state") if self._budget else ():
            with contextlib.suppress(OSError):
                files.append((path.stat(), path))
        self.keys = {path.stem for _, path in files}
        self._room = self._budget // 20
        held = sum(status.st_size for status, _ in files)
        most = min(self._budget - self._room, held + self._spare() - wanted)
        for status, path in sorted(files, key=lambda file: file[0].st_mtime_ns):
            if held > most:
                self._remove(path)
                held -= status.st_size


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)
