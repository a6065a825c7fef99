"""Matrix products over packed weights. Threads share the tiles; tokens pass in groups that fit the cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numba import prange
from torch import Tensor

from core.kernels.cpu.jit import parallel
from core.kernels.cpu.packing import BLOCK, Packed, layout_of
from core.kernels.cpu.tiles import STEP_WORDS, quantise, times_codes, times_floats
from core.kernels.cpu.vectors import LANES
from core.weights.codes import Form
from core.weights.forms import FLOAT_KINDS, FORMS
from core.weights.stored import Stored

TOKEN_GROUP = 96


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
    blocks, stride, first = x.shape[1] // BLOCK, out.strides[0], 0
    codes = np.empty((min(len(x), TOKEN_GROUP), blocks, BLOCK), np.int8)
    steps = np.empty((len(codes), blocks, STEP_WORDS), np.float32)
    for turn in range(len(used)):
        own, end = tiles[used[turn]], min(ends[turn], len(x))
        for start in range(first, end, TOKEN_GROUP):
            count = min(TOKEN_GROUP, end - start)
            if count == 1:
                quantise(x[start], blocks, codes[0], steps[0])
            else:
                for t in prange(count):
                    quantise(x[start + t], blocks, codes[t], steps[t])
            for tile in prange(len(own)):
                row = at + LANES * np.int64(tile)
                times_codes(form, table, own[tile], blocks, codes, steps, count, bias[row:], out[start, row:], stride)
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
    columns, stride, first = x.shape[1], out.strides[0], 0
    for turn in range(len(used)):
        own, end = tiles[used[turn]], min(ends[turn], len(x))
        for start in range(first, end, TOKEN_GROUP):
            count = min(TOKEN_GROUP, end - start)
            for tile in prange(len(own)):
                row = at + LANES * np.int64(tile)
                times_floats(
                    kind, own[tile], columns, x[start], 4 * columns, count, bias[row:], 0, out[start, row:], stride
                )
        first = end


@cache
def _kernel_form(form: Form) -> tuple[int, np.ndarray]:
    """The number of its machine code, and its table."""
    return FORMS.index(form.compiled), (np.array(form.table or [0] * 16) + 128).astype(np.uint8)


@dataclass(frozen=True)
class PackedMatrix:
    """Stacked rows, in as few runs of one layout as the file's mix of types allows."""

    runs: list[Packed]
    rows: int
    columns: int
    bias: np.ndarray  # with room for the last tile's padding

    @classmethod
    def of(cls, parts: Sequence[Stored], bias: Tensor | None) -> "PackedMatrix":
        groups: list[list[Stored]] = []
        for before, part in zip([None, *parts], parts, strict=False):
            if before and before.rows % LANES == 0 and layout_of(before.kind) == layout_of(part.kind):
                groups[-1].append(part)
            else:
                groups.append([part])
        runs = [Packed.of(group) for group in groups]
        rows = sum(run.rows for run in runs)
        padded = np.zeros(rows + LANES * any(run.rows % LANES for run in runs), np.float32)
        if bias is not None:
            padded[:rows] = bias.numpy()
        return cls(runs, rows, parts[0].columns, padded)

    def __call__(self, x: Tensor) -> Tensor:
        out = self._product(x, 1, _ONLY, _ALL)
        return torch.from_numpy(out if self.rows == len(self.bias) else out[:, : self.rows])

    def by_experts(self, x: Tensor, experts: int, chosen: Tensor) -> Tensor:
        assert len(self.runs) == 1 and self.rows % (experts * LANES) == 0 and len(chosen) == len(x)
        used, counts = np.unique(chosen.numpy(), return_counts=True)
        return torch.from_numpy(self._product(x, experts, used, counts.cumsum()))

    def _product(self, x: Tensor, experts: int, used: np.ndarray, ends: np.ndarray) -> np.ndarray:
        values = np.ascontiguousarray(x.numpy())
        assert values.shape[1] == self.columns and values.dtype == np.float32  # the kernels check no bounds
        out, at = np.empty((len(values), len(self.bias) // experts), np.float32), 0
        for run in self.runs:  # in order, so that each overwrites the padding of the one before
            tiles = run.tiles.reshape(experts, -1, run.tiles.shape[1])
            if isinstance(run.layout, Form):
                _multiply_codes(*_kernel_form(run.layout), tiles, used, ends, self.bias, values, out, at)
            else:
                _multiply_floats(FLOAT_KINDS.index(run.layout), tiles, used, ends, self.bias, values, out, at)
            at += run.rows
        return out

    def lookup(self, rows: Sequence[int]) -> Tensor:
        (run,) = self.runs
        return torch.from_numpy(run.floats(rows))

    def first_rows(self, count: int) -> "PackedMatrix":
        (run,) = self.runs
        tiles = run.tiles[: -(-count // LANES)]
        return PackedMatrix([Packed(run.layout, count, tiles)], count, self.columns, self.bias[: len(tiles) * LANES])
