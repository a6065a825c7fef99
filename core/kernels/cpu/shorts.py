"""Products in 16-bit integers, for float matrices that always meet many tokens: twice the arithmetic of float32.

Each row and each token is scaled to a length under the root of 2**31, so no dot product of two can overflow. What
rounding loses is then a few parts in ten thousand, as it would be in float16.
"""

import math

import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from numba import float32, prange
from torch import Tensor

from core.kernels.cpu.jit import parallel
from core.kernels.cpu.routines import EMITTER
from core.kernels.cpu.scalars import highest, inverse_root
from core.kernels.cpu.tiles import times_shorts
from core.kernels.cpu.vectors import LANES
from core.kernels.packing import aligned_zeros
from core.weights.stored import Stored

SHORT_BATCH = EMITTER.short_batch
LENGTH = 46000
LARGEST = 32767
GROUP_BYTES = 200_000  # of tokens that pass each tile together, and so should stay in the second cache


@parallel
def _shorten(x: np.ndarray, pairs: np.ndarray, steps: np.ndarray) -> None:
    """Fills `pairs`, [groups, pairs of columns, rows of a group]. The last row also stands for any that are missing."""
    size = pairs.shape[2]
    for group in prange(len(pairs)):
        shorts, sizes = np.empty(x.shape[1], np.int16), np.empty(x.shape[1], np.float32)
        group_pairs = pairs[group]
        words = shorts.view(np.int32)
        for place in range(size):
            t = np.int64(group) * size + place
            row = x[min(t, len(x) - 1)]
            for i in range(len(row)):
                sizes[i] = abs(row[i])
            factor = float32(min(LENGTH * inverse_root(row, 1, 1e-30), LARGEST / highest(sizes, 1e-30)))
            steps[t] = 1 / factor
            for i in range(len(row)):
                shorts[i] = np.int32(np.rint(row[i] * factor))
            for i in range(len(words)):
                group_pairs[i, place] = words[i]


@parallel
def _multiply(
    tiles: np.ndarray, scales: np.ndarray, bias: np.ndarray, x: np.ndarray, steps: np.ndarray, out: np.ndarray
) -> None:
    pairs = x.shape[1]
    stride = out.strides[0]
    span = max(GROUP_BYTES // x.strides[0], 1)
    for first in range(0, len(x), span):
        for tile in prange(len(tiles)):
            row = LANES * np.int64(tile)
            for batch in range(first, min(first + span, len(x))):
                t = batch * SHORT_BATCH
                times_shorts(tiles[tile], pairs, scales[row:], x[batch], steps[t:], bias[row:], out[t, row:], stride)


def _shortened(x: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows as integers in groups of `size`, and each row's step."""
    groups = math.ceil(len(x) / size)
    pairs = np.empty((groups, x.shape[1] // 2, size), np.int32)
    steps = np.empty(groups * size, np.float32)
    _shorten(np.ascontiguousarray(x), pairs, steps)
    return pairs, steps


class ShortMatrix:
    """A tile is [pairs of columns, 16 rows, 2]."""

    @staticmethod
    def suits(stored: Stored) -> bool:
        fills_tiles = stored.rows % LANES == 0 and stored.columns % 2 == 0
        return SHORT_BATCH > 0 and stored.kind in (Kind.F16, Kind.BF16) and fills_tiles

    def __init__(self, stored: Stored, bias: Tensor | None) -> None:
        self._columns = stored.columns
        self._scales = np.empty(stored.rows, np.float32)
        self._bias = np.zeros(stored.rows, np.float32) if bias is None else bias.numpy()
        self._tiles = aligned_zeros(stored.rows // LANES, 2 * LANES * stored.columns)
        for start, stop in stored.spans(LANES):
            pairs, self._scales[start:stop] = _shortened(stored.floats(start, stop), LANES)
            self._tiles[start // LANES : stop // LANES] = pairs.reshape(len(pairs), -1).view(np.uint8)

    def __call__(self, x: Tensor) -> Tensor:
        assert x.shape[1] == self._columns and x.dtype == torch.float32  # the kernels check no bounds
        pairs, steps = _shortened(x.numpy(), SHORT_BATCH)
        out = np.empty((len(steps), len(self._bias)), np.float32)
        _multiply(self._tiles, self._scales, self._bias, pairs, steps, out)
        return torch.from_numpy(out[: len(x)])
