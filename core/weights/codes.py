"""The few forms in which the kernels multiply quantized weights."""

from typing import NamedTuple

import numpy as np


class Form(NamedTuple):
    """A weight is `scale * (code - zero) + offset`, with one scale and offset for each `group` of weights."""

    bits: int
    group: int
    offsets: bool = False
    table: tuple[int, ...] = ()
    """If there is one, a code stands for its entry here, plus 128."""

    @property
    def value_bits(self) -> int:
        return 8 if self.table else self.bits

    @property
    def zero(self) -> int:
        return 0 if self.offsets else 1 << (self.value_bits - 1)

    @property
    def compiled(self) -> "Form":
        """A table's entries are data, so forms that differ only in those share their machine code."""
        return self._replace(table=(0,) * len(self.table))


class Codes(NamedTuple):
    """Unsigned codes, one to a byte, with their scales and offsets."""

    codes: np.ndarray
    scales: np.ndarray
    offsets: np.ndarray | None = None


def fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Split bytes into fields: each `run` bytes give all their lowest fields first, then the next higher."""
    whole = np.ascontiguousarray(data)
    mask = (1 << bits) - 1
    runs = np.empty((whole.size // run, 8 // bits), f"V{run}")  # NumPy is slow over many short rows, but not over these
    for place in range(8 // bits):
        runs[:, place] = (whole >> (place * bits) & mask).view(runs.dtype).ravel()
    return runs.view(np.uint8).reshape(len(data), -1)


def half(blocks: np.ndarray, at: int) -> np.ndarray:
    """The float16 at this byte of each block."""
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)
