"""Matmuls over tiled weights: out = start + x W^T. Threads share the tiles; tokens pass in groups that fit the cache.

Activations are float32 rows with any stride. `start` is the residual, or a bias with a stride of 0. `tiles` is
[experts, tiles, bytes]: with no `routes`, one expert takes every token. `picked` lists the tiles to take, or -1.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as Kind
from numba import float32

from core.kernels.cpu.jit import EMITTER, dense, helper, kernel, share
from core.kernels.cpu.pointwise import EXPERT, highest, inverse_root
from core.kernels.cpu.tiles import quantize, times_codes, times_floats, times_shorts
from core.kernels.layout import BLOCK, LANES, Tiles, aligned
from core.weights.stored import Stored

TOKEN_GROUP = 96
FLOAT_TOKEN_GROUP = 48
SHORT_BATCH = EMITTER.short_batch
SHORT_LENGTH = 46000  # under the root of 2**31
MAX_SHORT = 32767
SHORT_GROUP_BYTES = 200_000  # of tokens that pass each tile together, and so should stay in the second cache


@dataclass(frozen=True)
class TiledMatrix:
    """Stacked rows, in as few runs of one layout as the file's mix of types allows."""

    runs: list[Tiles]
    bias: np.ndarray  # zeros if it has none, and with space for the last tile's padding
    biased: bool
    picked: np.ndarray | None = None  # the tiles that stand for it, which may change between steps

    @classmethod
    def of(cls, parts: Sequence[Stored], bias: np.ndarray | None) -> "TiledMatrix":
        runs = Tiles.runs(parts, signed=EMITTER.signed_codes)
        padded = aligned((sum(run.rows for run in runs) + LANES,), np.float32)
        if bias is not None:
            padded[: len(bias)] = bias
        return cls(runs, padded, bias is not None)

    def lookup(self, rows: Sequence[int]) -> np.ndarray:
        (run,) = self.runs
        return run.floats(rows)


class ShortMatrix:
    """In 16-bit integers, for a float matrix that always meets many tokens: twice the arithmetic of float32.

    Each row and each token is scaled to `SHORT_LENGTH`, so no dot product of two can overflow. What rounding loses is
    then a few parts in ten thousand, as it would be in float16. A tile is [pairs of columns, 16 rows, 2].
    """

    biased = True

    @staticmethod
    def suits(stored: Stored) -> bool:
        fills_tiles = stored.rows % LANES == 0 and stored.columns % 2 == 0
        return SHORT_BATCH > 0 and stored.kind in (Kind.F16, Kind.BF16) and fills_tiles

    def __init__(self, stored: Stored, bias: np.ndarray | None) -> None:
        self.scales = np.empty((stored.rows, 1), np.float32)
        self.bias = np.zeros(stored.rows, np.float32) if bias is None else bias
        self.tiles = aligned((stored.rows, stored.columns // 2), np.int32)
        for start, stop in stored.spans(LANES):
            shorten(0, 1, stored.floats(start, stop), LANES, self.tiles[start:stop], self.scales[start:stop])

    def lookup(self, rows: Sequence[int]) -> np.ndarray:
        raise AssertionError("an embedding is never made for bulk")


@helper
def _group(routes: np.ndarray, first: int, left: int) -> tuple[int, int]:
    """The expert of the token at `first`, and how many of the next `left` go to it."""
    if not len(routes):
        return 0, left
    count = 1
    while count < left and routes[first + count, EXPERT] == routes[first, EXPERT]:
        count += 1
    return int(routes[first, EXPERT]), count


@kernel
def quantize_rows(thread: int, threads: int, form: int, x: np.ndarray, codes: np.ndarray, steps: np.ndarray) -> None:
    for t in range(*share(len(x), thread, threads)):
        quantize(form, x[t], x.shape[1] // BLOCK, codes[t], steps[t])


@kernel
def multiply_codes(
    thread: int,
    threads: int,
    form: int,
    table: np.ndarray,
    tiles: np.ndarray,
    picked: np.ndarray,
    routes: np.ndarray,
    codes: np.ndarray,
    steps: np.ndarray,
    start: np.ndarray,
    out: np.ndarray,
) -> None:
    blocks = codes.shape[1] * codes.itemsize // BLOCK
    start_stride, stride = start.strides[0], out.strides[0]
    t = 0
    while t < len(out):
        expert, count = _group(routes, t, min(len(out) - t, TOKEN_GROUP))
        for place in range(*share(len(picked), thread, threads)):
            tile, row = picked[place], LANES * place
            if tile < 0:
                continue
            weights, own, target = tiles[expert, tile], start[t, row:], out[t, row:]
            times_codes(form, table, weights, blocks, codes[t], steps[t], count, own, start_stride, target, stride)
        t += count


@kernel
def multiply_floats(
    thread: int,
    threads: int,
    kind: int,
    tiles: np.ndarray,
    picked: np.ndarray,
    routes: np.ndarray,
    x: np.ndarray,
    start: np.ndarray,
    out: np.ndarray,
) -> None:
    start_stride, stride = start.strides[0], out.strides[0]
    t = 0
    while t < len(out):
        expert, count = _group(routes, t, min(len(out) - t, FLOAT_TOKEN_GROUP))
        for place in range(*share(len(picked), thread, threads)):
            tile, row = picked[place], LANES * place
            if tile < 0:
                continue
            weights, own, target = tiles[expert, tile], start[t, row:], out[t, row:]
            times_floats(kind, weights, x.shape[1], x[t], x.strides[0], count, own, start_stride, target, stride)
        t += count


@kernel
def two_terms(thread: int, threads: int, x: np.ndarray, out: np.ndarray) -> None:
    """Splits each token into what rounding to bytes keeps of it, and the rest. `out` is [tokens, 2, width]."""
    for t in range(*share(len(x), thread, threads)):
        row, rounded, rest = dense(x[t]), dense(out[t, 0]), dense(out[t, 1])
        for first in range(0, len(row), BLOCK):
            largest = float32(1e-20)
            for i in range(first, first + BLOCK):
                largest = max(largest, abs(row[i]))
            step = largest / float32(127)
            for i in range(first, first + BLOCK):
                rounded[i] = np.rint(row[i] / step) * step
                rest[i] = row[i] - rounded[i]


@kernel
def shorten(thread: int, threads: int, x: np.ndarray, size: int, pairs: np.ndarray, steps: np.ndarray) -> None:
    """Each `size` rows of `pairs` become [pairs of columns, size]. The last row stands for any that are missing."""
    shorts, sizes = np.empty(x.shape[1], np.int16), np.empty(x.shape[1], np.float32)
    words = shorts.view(np.int32)
    flat = pairs.reshape(-1)
    for group in range(*share((len(x) + size - 1) // size, thread, threads)):
        target = flat[group * size * len(words) :]
        for place in range(size):
            t = group * size + place
            row = dense(x[min(t, len(x) - 1)])
            for i in range(len(row)):
                sizes[i] = abs(row[i])
            factor = float32(min(SHORT_LENGTH * inverse_root(row, 1, 1e-30), MAX_SHORT / highest(sizes, 1e-30)))
            steps[t, 0] = 1 / factor
            for i in range(len(row)):
                shorts[i] = np.int32(np.rint(row[i] * factor))
            for i in range(len(words)):
                target[i * size + place] = words[i]


@kernel
def multiply_shorts(
    thread: int,
    threads: int,
    tiles: np.ndarray,
    scales: np.ndarray,
    bias: np.ndarray,
    x: np.ndarray,
    steps: np.ndarray,
    out: np.ndarray,
) -> None:
    """It writes whole batches, so `out` needs spare rows."""
    span = max(SHORT_GROUP_BYTES // (x.strides[0] * SHORT_BATCH), 1) * SHORT_BATCH
    for first in range(0, len(out), span):
        for tile in range(*share(len(tiles) // LANES, thread, threads)):
            row = LANES * tile
            for t in range(first, min(first + span, len(out)), SHORT_BATCH):
                target = out[t, row:]
                times_shorts(tiles[row], x.shape[1], scales[row], x[t], steps[t], bias[row:], target, out.strides[0])
