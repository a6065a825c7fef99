"""A tensor that is still on disk, seen the same way in safetensors and in GGUF."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

SLICE_WEIGHTS = 1 << 19  # a slice and its temporaries stay in the processor's cache


@dataclass(frozen=True)
class Stored:
    """A matrix whose rows are read on demand, so that loading never holds a second copy of it."""

    rows: int
    columns: int
    kind: Kind
    read: Callable[[int, int], np.ndarray]
    """The bytes of the rows from start to stop, as uint8 [rows, bytes]."""

    @classmethod
    def of(cls, values: np.ndarray) -> "Stored":
        """Wrap a float matrix that is already in memory."""
        data = np.ascontiguousarray(values, np.float32).view(np.uint8)
        return cls(len(values), values.shape[1], Kind.F32, lambda start, stop: data[start:stop])

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def part(self, index: int, count: int) -> "Stored":
        """One of `count` equal runs of rows: an expert, or a half of a fused projection."""
        rows = self.rows // count
        first = index * rows
        return replace(self, rows=rows, read=lambda start, stop: self.read(first + start, first + stop))

    def converted(self, kind: Kind) -> "Stored":
        """The same matrix in another number type, converted as it is read."""
        if kind == self.kind:
            return self
        return replace(self, kind=kind, read=lambda *span: gguf.quantize(self.floats(*span), kind).view(np.uint8))

    def spans(self, multiple: int = 1) -> Iterator[tuple[int, int]]:
        """Row ranges that cover the matrix in small slices, each starting at a multiple of `multiple`."""
        step = multiple * math.ceil(SLICE_WEIGHTS / self.columns / multiple)
        return ((start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def floats(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The rows as float32, in an array that the caller owns."""
        return np.array(gguf.dequantize(self.read(start, self.rows if stop is None else stop), self.kind))
