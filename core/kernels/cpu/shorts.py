"""Products in 16-bit integers, for float matrices that always meet many tokens: twice the arithmetic of float32.

Each row and each token is scaled to a length under the root of 2**31, so no dot product of two can overflow. What
rounding loses is then a few parts in ten thousand, as it would be in float16.
"""

import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from numba import float32, prange
from torch import Tensor

from core.kernels.cpu.jit import parallel
from core.kernels.cpu.packing import aligned_zeros
from core.kernels.cpu.scalars import inverse_root
from core.kernels.cpu.tiles import times_shorts
from core.kernels.cpu.vectors import LANES
from core.weights.stored import Stored

LENGTH, LARGEST = 46000, 32767
TOKEN_GROUP = 60


@parallel
def _shorten(x: np.ndarray, shorts: np.ndarray, steps: np.ndarray) -> None:
    for t in prange(len(x)):
        row, own, largest = x[t], shorts[t], 1
        for bits in row.view(np.int32):  # as integers, which order positive floats alike and make vector code
            largest = max(largest, bits & 0x7FFFFFFF)
        factor = float32(min(LENGTH * inverse_root(row, 1, 1e-30), LARGEST / np.int32(largest).view(np.float32)))
        steps[t] = 1 / factor
        for i in range(len(row)):
            own[i] = np.int32(np.rint(row[i] * factor))


@parallel
def _multiply(
    tiles: np.ndarray, scales: np.ndarray, bias: np.ndarray, x: np.ndarray, steps: np.ndarray, out: np.ndarray
) -> None:
    pairs, stride = x.shape[1] // 2, out.strides[0]
    for start in range(0, len(x), TOKEN_GROUP):
        count = min(TOKEN_GROUP, len(x) - start)
        for tile in prange(len(tiles)):
            row = LANES * np.int64(tile)
            times_shorts(
                tiles[tile], pairs, scales[row:], x[start], steps[start:], count, bias[row:], out[start, row:], stride
            )


def _shortened(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    shorts, steps = np.empty(x.shape, np.int16), np.empty(len(x), np.float32)
    _shorten(np.ascontiguousarray(x), shorts, steps)
    return shorts, steps


class ShortMatrix:
    """A tile is [pairs of columns, 16 rows, 2]."""

    @staticmethod
    def suits(stored: Stored) -> bool:
        return stored.kind in (Kind.F16, Kind.BF16) and stored.rows % LANES == 0 and stored.columns % 2 == 0

    def __init__(self, stored: Stored, bias: Tensor | None) -> None:
        self._columns, self._scales = stored.columns, np.empty(stored.rows, np.float32)
        self._bias = np.zeros(stored.rows, np.float32) if bias is None else bias.numpy()
        self._tiles = aligned_zeros(stored.rows // LANES, 2 * LANES * stored.columns)
        pairs = self._tiles.view(np.int32).reshape(len(self._tiles), -1, LANES)
        for start, stop in stored.spans(LANES):
            shorts, self._scales[start:stop] = _shortened(stored.floats(start, stop))
            pairs[start // LANES : stop // LANES] = shorts.view(np.int32).reshape(-1, LANES, pairs.shape[1]).mT

    def __call__(self, x: Tensor) -> Tensor:
        assert x.shape[1] == self._columns and x.dtype == torch.float32  # the kernels check no bounds
        out = np.empty((len(x), len(self._bias)), np.float32)
        _multiply(self._tiles, self._scales, self._bias, *_shortened(x.numpy()), out)
        return torch.from_numpy(out)
