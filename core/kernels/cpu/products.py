"""Matrix products over packed weights. Threads share the tiles; tokens pass in groups that fit the cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate

import numpy as np
import torch
from numba import prange
from torch import Tensor

from core.kernels.backend import Linear
from core.kernels.cpu.jit import parallel
from core.kernels.cpu.routines import EMITTER
from core.kernels.cpu.tiles import STEP_WORDS, quantise, times_codes, times_floats
from core.kernels.cpu.vectors import LANES
from core.kernels.packing import BLOCK, Layout, Packed
from core.weights.codes import Form
from core.weights.forms import EIGHT_BITS, FLOAT_KINDS, FORMS
from core.weights.stored import Stored

TOKEN_GROUP = 96
FLOAT_TOKEN_GROUP = 48


_ONLY, _ALL = np.array([0]), np.array([2**62])  # a plain matrix is one expert, which takes every token


@parallel
def _multiply_codes(
    form: int,
    table: np.ndarray,
    tiles: np.ndarray,
    used: np.ndarray,
    ends: np.ndarray,
    bias: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
    at: int,
) -> None:
    """`tiles` is [experts, tiles, bytes]. Expert `used[i]` takes the tokens up to `ends[i]`; `at` is a column."""
    blocks = x.shape[1] // BLOCK
    stride = out.strides[0]
    first = 0
    codes = np.empty((min(len(x), TOKEN_GROUP), blocks, BLOCK), np.int8)
    steps = np.empty((len(codes), blocks, STEP_WORDS), np.float32)
    for turn in range(len(used)):
        matrix = tiles[used[turn]]
        end = min(ends[turn], len(x))
        for start in range(first, end, TOKEN_GROUP):
            count = min(TOKEN_GROUP, end - start)
            if count == 1:
                quantise(form, x[start], blocks, codes[0], steps[0])
            else:
                for t in prange(count):
                    quantise(form, x[start + t], blocks, codes[t], steps[t])
            for tile in prange(len(matrix)):
                row = at + LANES * np.int64(tile)
                times_codes(
                    form, table, matrix[tile], blocks, codes, steps, count, bias[row:], out[start, row:], stride
                )
        first = end


@parallel
def _multiply_floats(
    kind: int,
    tiles: np.ndarray,
    used: np.ndarray,
    ends: np.ndarray,
    bias: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
    at: int,
) -> None:
    columns = x.shape[1]
    stride = out.strides[0]
    first = 0
    # Tokens that lie a multiple of 4 KB apart would push each other out of the nearest cache.
    staggered = np.empty((min(len(x), FLOAT_TOKEN_GROUP), columns + LANES), np.float32)
    spacing = staggered.strides[0]
    for turn in range(len(used)):
        matrix = tiles[used[turn]]
        end = min(ends[turn], len(x))
        for start in range(first, end, FLOAT_TOKEN_GROUP):
            count = min(FLOAT_TOKEN_GROUP, end - start)
            for t in range(count):
                for i in range(columns):
                    staggered[t, i] = x[start + t, i]
            for tile in prange(len(matrix)):
                row = at + LANES * np.int64(tile)
                target = out[start, row:]
                times_floats(kind, matrix[tile], columns, staggered, spacing, count, bias[row:], 0, target, stride)
        first = end


def _kernel(layout: Layout) -> Callable[..., None]:
    if not isinstance(layout, Form):
        return partial(_multiply_floats, FLOAT_KINDS.index(layout))
    table = (np.array(layout.table or [0] * 16) + (0 if EMITTER.signed_codes else 128)).astype(np.uint8)
    return partial(_multiply_codes, FORMS.index(layout.compiled), table)


@dataclass(frozen=True)
class PackedMatrix:
    """Stacked rows, in as few runs of one layout as the file's mix of types allows."""

    runs: list[Packed]
    rows: int
    columns: int
    bias: np.ndarray  # with room for the last tile's padding

    @classmethod
    def of(cls, parts: Sequence[Stored], bias: Tensor | None) -> "PackedMatrix":
        runs = Packed.runs(parts, signed=EMITTER.signed_codes)
        rows = sum(run.rows for run in runs)
        padded = np.zeros(rows + LANES * any(run.rows % LANES for run in runs), np.float32)
        if bias is not None:
            padded[:rows] = bias.numpy()
        return cls(runs, rows, parts[0].columns, padded)

    @cached_property
    def _steps(self) -> list[tuple[Callable[..., None], np.ndarray, int]]:
        """For each run: its kernel, its tiles as one expert's, and its first row."""
        firsts = accumulate((run.rows for run in self.runs), initial=0)
        return [(_kernel(run.layout), run.tiles[None], first) for run, first in zip(self.runs, firsts, strict=False)]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self.times(np.ascontiguousarray(x.numpy())))

    def times(self, x: np.ndarray) -> np.ndarray:
        """The product for C-ordered rows, as C-ordered rows."""
        assert x.shape[1] == self.columns and x.dtype == np.float32  # the kernels check no bounds
        out = np.empty((len(x), len(self.bias)), np.float32)
        for kernel, tiles, first in self._steps:  # in order, so that each overwrites the padding of the one before
            kernel(tiles, _ONLY, _ALL, self.bias, x, out, first)
        return out if self.rows == len(self.bias) else np.ascontiguousarray(out[:, : self.rows])

    def by_experts(self, x: Tensor, experts: int, chosen: Tensor) -> Tensor:
        ((kernel, tiles, _),) = self._steps
        assert (
            self.rows % (experts * LANES) == 0 and x.shape == (len(chosen), self.columns) and x.dtype == torch.float32
        )
        used, counts = np.unique(chosen.numpy(), return_counts=True)
        values = np.ascontiguousarray(x.numpy())
        out = np.empty((len(x), self.rows // experts), np.float32)
        kernel(tiles.reshape(experts, -1, tiles.shape[2]), used, counts.cumsum(), self.bias, values, out, 0)
        return torch.from_numpy(out)

    def lookup(self, rows: Sequence[int]) -> Tensor:
        (run,) = self.runs
        return torch.from_numpy(run.floats(rows))

    def first_rows(self, count: int, *, fine: bool = False) -> Linear:
        """Only beside 8-bit weights does rounding the input matter: coarser ones lose far more by themselves."""
        (run,) = self.runs
        tiles = run.tiles[: -(-count // LANES)]
        first = replace(run, rows=count, tiles=tiles)
        part = PackedMatrix([first], count, self.columns, self.bias[: len(tiles) * LANES])
        return part.in_two_terms if fine and run.layout == EIGHT_BITS and not self.bias.any() else part

    def in_two_terms(self, x: Tensor) -> Tensor:
        """The product with the input as rounded to bytes, plus that with what the rounding left over.

        On real models, two fifths of all that rounding costs arise in the output head. Its weights are read only once.
        """
        rows = x.numpy()
        blocks = rows.reshape(-1, BLOCK)
        steps = np.abs(blocks).max(1, keepdims=True, initial=1e-20) / 127
        rounded = (np.rint(blocks / steps) * steps).reshape(rows.shape)
        both = self.times(np.concatenate([rounded, rows - rounded]))
        return torch.from_numpy(both[: len(rows)] + both[len(rows) :])
