"""`--pack`: quantize a model's float matrices, once. The result is kept on disk for later starts."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock, Timeout
from gguf import GGMLQuantizationType as Kind

from core.kernels.threads import available_cores
from core.models.weights import stays_on_disk
from core.request.events import Progress, Report
from core.system.logs import log
from core.system.paths import CACHE_RESERVE, home, replacing, spare_bytes
from core.weights.forms import FLOAT_KINDS
from core.weights.stored import Stored

VERSION = 1  # raise it when the same weights would be quantized to other bytes
KEPT_FILES = 3


def quantized_kind(name: str, tensor: Stored, bits: int | None) -> Kind:
    """The embedding and the output head, which suffer most, get 8 bits either way.

    Small matrices, such as routers and the delta rule's gates, stay as they are. The vision tower, whose activations
    have the worst outliers, keeps 16 bits.
    """
    small = tensor.rows < 64 or tensor.columns % 32 or name.endswith(".gate.weight")
    if not bits or small or tensor.kind not in FLOAT_KINDS or stays_on_disk(name):
        return tensor.kind
    if name.startswith("visual."):
        return Kind.F16 if tensor.kind == Kind.F32 else tensor.kind
    return Kind.Q8_0 if bits == 8 or name in ("embed_tokens.weight", "lm_head.weight") else Kind.Q4_1


def quantized(tensors: Mapping[str, Stored], bits: int | None) -> dict[str, Stored]:
    """Each is quantized whenever it is read."""
    return {name: tensor.converted(quantized_kind(name, tensor, bits)) for name, tensor in tensors.items()}


def kept_on_disk(tensors: Mapping[str, Stored], identity: object, stage: str, report: Report) -> dict[str, Stored]:
    """The same tensors, read from one file that is written at first need; or as they are, without room for it."""
    layout = [(name, tensor.kind.name, tensor.nbytes) for name, tensor in tensors.items()]
    path = home() / "packed" / hashlib.sha256(repr((VERSION, identity, layout)).encode()).hexdigest()[:32]
    size = sum(tensor.nbytes for tensor in tensors.values())
    try:
        if not _is_whole(path, size) or spare_bytes(path.parent, CACHE_RESERVE) < 0:
            with _quantizing_alone(report):
                missing = not _is_whole(path, size)  # another Mull may have written it meanwhile
                _make_room(path, size if missing else 0)
                if missing:
                    _write(tensors, path, stage, report)
    except OSError as error:
        log.warning("The quantized weights cannot be kept (%s), so they are made anew at each start.", error)
        return dict(tensors)
    with contextlib.suppress(OSError):
        os.utime(path)
    kept = {}
    offset = 0
    for name, tensor in tensors.items():
        kept[name] = Stored.in_file(path, offset, tensor.rows, tensor.columns, tensor.kind)
        offset += tensor.nbytes
    return kept


def _is_whole(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


@contextlib.contextmanager
def _quantizing_alone(report: Report) -> Iterator[None]:
    lock = FileLock(home() / "locks" / "packing")
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.5)
        except Timeout:
            report(Progress("Waiting for another Mull that is quantizing a model"))
    try:
        yield
    finally:
        lock.release()


def _make_room(path: Path, size: int) -> None:
    """What an interrupted start left goes. So do other models' files, oldest first, while there is too little room."""
    folder = path.parent
    folder.mkdir(parents=True, exist_ok=True)
    for unfinished in folder.glob(".*"):
        unfinished.unlink()
    others = sorted((other for other in folder.iterdir() if other != path), key=lambda other: other.stat().st_mtime)
    while others and (len(others) >= KEPT_FILES or spare_bytes(folder, CACHE_RESERVE) < size):
        others.pop(0).unlink()
    if size and spare_bytes(folder, CACHE_RESERVE) < size:
        raise OSError("the disk is nearly full")


def _write(tensors: Mapping[str, Stored], path: Path, stage: str, report: Report) -> None:
    total = sum(tensor.nbytes for tensor in tensors.values())
    with replacing(path) as partial, partial.open("wb") as file, ThreadPoolExecutor(available_cores()) as workers:
        for tensor in tensors.values():
            report(Progress(stage, file.tell() / total))
            starts, stops = zip(*tensor.spans(), strict=True)
            file.writelines(rows.tobytes() for rows in workers.map(tensor.read, starts, stops))
        file.flush()
        os.fsync(file.fileno())
