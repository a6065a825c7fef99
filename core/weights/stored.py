"""A tensor that is still on disk, seen the same way in safetensors and in GGUF."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import accumulate
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from core.weights.affine import Affine

SLICE_WEIGHTS = 1 << 20  # a slice and its temporaries stay in the processor's cache


@dataclass(frozen=True)
class Stored:
    """A matrix whose rows are read on demand, so that loading never holds a second copy of it."""

    rows: int
    columns: int
    kind: Kind | Affine
    read: Callable[[int, int], np.ndarray]
    """The bytes of the rows from start to stop, as uint8 [rows, bytes]."""
    kept: Callable[[str, Callable[[], np.ndarray]], np.ndarray] = lambda label, make: make()
    """An array that is made from it, which may lie on disk under that label from an earlier start."""

    @classmethod
    def of(cls, values: np.ndarray) -> "Stored":
        """Wrap a float matrix that is already in memory."""
        data = np.ascontiguousarray(values, np.float32).view(np.uint8)
        return cls(len(values), values.shape[1], Kind.F32, lambda start, stop: data[start:stop])

    @classmethod
    def in_file(cls, path: Path, offset: int, rows: int, columns: int, kind: Kind) -> "Stored":
        """The file is read and never mapped, so its pages count against neither this process nor a paging file."""
        row_bytes = bytes_of(columns, kind)

        def read(start: int, stop: int) -> np.ndarray:
            data = np.fromfile(path, np.uint8, (stop - start) * row_bytes, offset=offset + start * row_bytes)
            return data.reshape(stop - start, row_bytes)

        return cls(rows, columns, kind, read)

    @classmethod
    def stacked(cls, parts: Sequence["Stored"]) -> "Stored":
        """The parts' rows, one after the other. Parts of different types all become float16."""
        kind = parts[0].kind if len({part.kind for part in parts}) == 1 else Kind.F16

        starts = list(accumulate((part.rows for part in parts), initial=0))

        def read(start: int, stop: int) -> np.ndarray:
            pieces = []
            for at in range(bisect_right(starts, start) - 1, bisect_left(starts, stop)):
                own = max(start - starts[at], 0), min(stop, starts[at + 1]) - starts[at]
                pieces.append(parts[at].converted(kind).read(*own))
            return np.concatenate(pieces)

        return cls(starts[-1], parts[0].columns, kind, read)

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def nbytes(self) -> int:
        return bytes_of(self.size, self.kind)

    @property
    def readable(self) -> bool:
        return isinstance(self.kind, Affine) or _can_dequantize(self.kind)

    def reshaped(self, columns: int) -> "Stored":
        """With neighbouring rows joined into longer ones. It stays as it is if they do not come out even."""
        joined, rest = divmod(columns, max(self.columns, 1))
        if rest or not joined or self.rows % joined:
            return self

        def read(start: int, stop: int) -> np.ndarray:
            return self.read(start * joined, stop * joined).reshape(stop - start, -1)

        return Stored(self.rows // joined, columns, self.kind, read)

    def reordered(self, order: np.ndarray) -> "Stored":
        """With the rows of each run of `len(order)` in that order."""
        run = len(order)

        def read(start: int, stop: int) -> np.ndarray:
            first = start // run * run
            last = math.ceil(stop / run) * run
            runs = self.read(first, last).reshape((last - first) // run, run, -1)
            return runs[:, order].reshape(last - first, -1)[start - first : stop - first]

        return replace(self, read=read)

    def part(self, index: int, count: int) -> "Stored":
        """One of `count` equal runs of rows: an expert, or a half of a fused projection."""
        rows = self.rows // count
        first = index * rows
        return replace(self, rows=rows, read=lambda start, stop: self.read(first + start, first + stop))

    def every_other(self, first: int) -> "Stored":
        """The even rows, or the odd ones."""
        return replace(self, rows=self.rows // 2, read=lambda start, stop: self.read(2 * start, 2 * stop)[first::2])

    def transposed(self, count: int) -> "Stored":
        """Each of `count` equal runs of rows is transposed on its own, as a stack of experts needs."""
        rows = self.rows // count

        def turned(index: int) -> Stored:
            return Stored(
                self.columns, rows, self.kind, lambda start, stop: _transposed(self, index, count)[start:stop]
            )

        return Stored.stacked([turned(index) for index in range(count)])

    def converted(self, kind: Kind | Affine) -> "Stored":
        """The same matrix in another number type, converted as it is read."""
        if kind == self.kind:
            return self
        return replace(self, kind=kind, read=lambda *span: _quantized(self.floats(*span), kind))

    def spans(self, multiple: int = 1) -> Iterator[tuple[int, int]]:
        """Row ranges that cover the matrix in small slices, each starting at a multiple of `multiple`."""
        step = multiple * math.ceil(SLICE_WEIGHTS / self.columns / multiple)
        return ((start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def floats(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The rows as float32, in an array that the caller owns."""
        return self._floats(self.read(start, self.rows if stop is None else stop))

    def lookup(self, rows: Sequence[int]) -> np.ndarray:
        return self._floats(np.concatenate([self.read(row, row + 1) for row in rows]))

    def _floats(self, data: np.ndarray) -> np.ndarray:
        return self.kind.floats(data) if isinstance(self.kind, Affine) else np.array(gguf.dequantize(data, self.kind))


def _quantized(floats: np.ndarray, kind: Kind | Affine) -> np.ndarray:
    return (
        kind.blocks(kind.quantized(floats)) if isinstance(kind, Affine) else gguf.quantize(floats, kind).view(np.uint8)
    )


@lru_cache(maxsize=1)  # its slices are read one after another
def _transposed(stack: Stored, index: int, count: int) -> np.ndarray:
    return _quantized(np.ascontiguousarray(stack.part(index, count).floats().T), stack.kind)


def bytes_of(weights: int, kind: Kind | Affine) -> int:
    block, size = (kind.group, kind.block_bytes) if isinstance(kind, Affine) else gguf.GGML_QUANT_SIZES[kind]
    return weights // block * size


@cache
def _can_dequantize(kind: Kind) -> bool:
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
