"""Read a GGUF's header. The gguf library's own reader takes half a minute over a vocabulary of 248,000 tokens."""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFReader, GGUFValueType

from core.request.errors import LoadError
from core.weights.ollama import ollama_model_of
from core.weights.stored import Stored

SPLIT_SUFFIX = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$|$)", re.IGNORECASE)
BLOB_PREFIX = "sha256-"
MIN_TENSORS_PER_BLOCK = 5
_DRAFT_ARCHITECTURES = ("dflash", "eagle3")
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class GgufFile:
    """Every tensor is seen as a matrix: its last axis in PyTorch's order gives the columns."""

    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Stored]
    later_parts: tuple[Path, ...] = ()
    tensor_count: int = 0  # as the header declares it, so a glance has it too

    @property
    def files(self) -> list[Path]:
        return [self.path, *self.later_parts]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def is_encoder(self) -> bool:
        """Whether it is made to embed or to rank."""
        return "bert" in self.architecture or bool(self.metadata.get(f"{self.architecture}.pooling_type"))

    @property
    def has_vision_tower(self) -> bool:
        """Ollama keeps it in the model's own file, where llama.cpp has an mmproj."""
        return any(name.startswith("v.blk.") for name in self.tensors)

    @property
    def blob_name(self) -> str | None:
        """For a file that Ollama has named by its hash: the name in its manifest, or else one from the metadata."""
        if not self.path.name.startswith(BLOB_PREFIX):
            return None
        if listed := ollama_model_of(self.path):
            return listed.name
        return f"{self.metadata.get('general.name') or self.architecture} ({self.path.name[len(BLOB_PREFIX) :][:8]})"

    def under(self, prefix: str) -> dict[str, Any]:
        """The settings whose keys begin so, without that beginning."""
        return {key.removeprefix(prefix): value for key, value in self.metadata.items() if key.startswith(prefix)}

    def need(self, key: str) -> Any:
        if key not in self.metadata:
            raise LoadError(f"{self.path.name} lacks the setting {key}: convert or download the model again.")
        return self.metadata[key]


class _Cursor:
    def __init__(self, data: mmap.mmap | bytes) -> None:
        self.data = data
        self.at = 0

    def numbers(self, kind: Any, count: int) -> list[Any]:
        size = np.dtype(kind).itemsize * count
        if size > len(self.data) - self.at:
            raise EOFError
        self.at += size
        return list(np.frombuffer(self.data[self.at - size : self.at], kind).tolist())

    def number(self, kind: Any) -> Any:
        return self.numbers(kind, 1)[0]

    def strings(self, count: int) -> list[str]:
        data = self.data
        at = self.at
        found = []
        for _ in range(count):
            start = at + 8
            at = start + _LENGTH.unpack_from(data, at)[0]
            if at > len(data):
                raise EOFError
            found.append(data[start:at].decode(errors="replace"))
        self.at = at
        return found

    def value(self) -> Any:
        kind = GGUFValueType(self.number(np.uint32))
        count = None
        if kind == GGUFValueType.ARRAY:
            kind = GGUFValueType(self.number(np.uint32))
            count = self.number(np.uint64)
        read = (
            self.strings if kind == GGUFValueType.STRING else partial(self.numbers, GGUFReader.gguf_scalar_to_np[kind])
        )
        return read(1)[0] if count is None else read(count)


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def read_gguf(path: Path, *, glance: bool = False) -> GgufFile:
    """One file's metadata and tensors. A `glance` stops at the vocabulary, which is enough to tell what the file is."""
    if not is_gguf(path):
        raise LoadError(f"{path.name} is not a GGUF file: download it again, or name another file.")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return read_header(path, data, len(data), glance=glance)


def read_header(path: Path, start: mmap.mmap | bytes, file_size: int, *, glance: bool = False) -> GgufFile:
    """From the first bytes of a file, which need not be here yet."""
    try:
        return _parse(path, _Cursor(start), file_size, glance)
    except (EOFError, struct.error, OverflowError, ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        raise LoadError(f"{path.name} is cut off or damaged: download it again.") from error


def _parse(path: Path, cursor: _Cursor, file_size: int, glance: bool) -> GgufFile:
    _, version = cursor.numbers(np.uint32, 2)
    if version not in (2, 3):
        raise LoadError(f"{path.name} is in GGUF version {version}, which Mull cannot read: use a file in version 3.")
    tensor_count, key_count = cursor.numbers(np.uint64, 2)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        (key,) = cursor.strings(1)
        if glance and key.startswith("tokenizer.") and "general.architecture" in metadata:
            return GgufFile(path, metadata, {}, tensor_count=tensor_count)
        metadata[key] = cursor.value()
    entries: list[Any] = [
        (
            *cursor.strings(1),
            cursor.numbers(np.uint64, cursor.number(np.uint32)),
            cursor.number(np.uint32),
            cursor.number(np.uint64),
        )
        for _ in range(tensor_count)
    ]
    start = cursor.at + -cursor.at % metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    tensors = {}
    for name, (columns, *others), kind, offset in entries:
        if kind not in gguf.GGML_QUANT_SIZES:
            raise LoadError(f"{path.name} uses tensor type {kind}, which Mull cannot read: use another quantization.")
        tensor = tensors[name] = Stored.in_file(path, start + offset, math.prod(others), columns, Kind(kind))
        if columns % gguf.GGML_QUANT_SIZES[kind][0] or start + offset + tensor.nbytes > file_size:
            raise EOFError
    return GgufFile(path, metadata, tensors, tensor_count=tensor_count)


def read_model(path: Path) -> GgufFile:
    """A whole model, given any one of the files that it may be split into."""
    named = read_gguf(path)
    count = named.metadata.get("split.count", 1)
    if count <= 1:
        return named
    if not SPLIT_SUFFIX.search(path.name):
        raise LoadError(f"{path.name} is one of {count} parts: end their names in -00001-of-{count:05}.gguf and so on.")
    parts = []
    for number in range(1, count + 1):
        part = path.with_name(SPLIT_SUFFIX.sub(f"-{number:05}-of-{count:05}", path.name))
        if not part.is_file():
            raise LoadError(f"{part.name} is missing: put all {count} parts of the model in {path.parent}.")
        parts.append(named if part == path else read_gguf(part))
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    return GgufFile(parts[0].path, parts[0].metadata, tensors, tuple(part.path for part in parts[1:]), len(tensors))


def role_of(file: GgufFile) -> str:
    """`model`, `mmproj`, `imatrix`, `adapter` or `draft`; or `part` for the later files of a split."""
    if file.architecture == "clip":
        return "mmproj"
    role = str(file.metadata.get("general.type", "model" if file.architecture else "part"))
    # A draft head's side file has a whole model's settings, and the tensors of one block.
    blocks = file.metadata.get(f"{file.architecture}.block_count")
    split = SPLIT_SUFFIX.search(file.path.name)  # a glance may end before `split.count`
    hollow = isinstance(blocks, int) and not split and file.tensor_count < MIN_TENSORS_PER_BLOCK * blocks
    return "draft" if role == "model" and (hollow or file.architecture in _DRAFT_ARCHITECTURES) else role
