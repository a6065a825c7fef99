"""Matrix products over packed weights. Threads share the tiles; tokens pass in groups that fit the cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numba import prange
from torch import Tensor

from core.kernels.cpu.jit import parallel
from core.kernels.cpu.packing import BLOCK, Packed, layout_of
from core.kernels.cpu.tiles import STEP_WORDS, quantise, times_codes, times_floats
from core.kernels.cpu.vectors import LANES
from core.weights.forms import FLOAT_KINDS, FORMS, Form
from core.weights.stored import Stored

TOKEN_GROUP = 96


@parallel
def _multiply_codes(form: int, tiles: np.ndarray, bias: np.ndarray, x: np.ndarray, out: np.ndarray, at: int) -> None:
    blocks, stride = x.shape[1] // BLOCK, out.strides[0]
    codes = np.empty((min(len(x), TOKEN_GROUP), blocks, BLOCK), np.int8)
    steps = np.empty((len(codes), blocks, STEP_WORDS), np.float32)
    for first in range(0, len(x), TOKEN_GROUP):
        count = min(TOKEN_GROUP, len(x) - first)
        if count == 1:
            quantise(x[first], blocks, codes[0], steps[0])
        else:
            for t in prange(count):
                quantise(x[first + t], blocks, codes[t], steps[t])
        for tile in prange(len(tiles)):
            row = at + LANES * np.int64(tile)
            times_codes(form, tiles[tile], blocks, codes, steps, count, bias[row:], out[first, row:], stride)


@parallel
def _multiply_floats(kind: int, tiles: np.ndarray, bias: np.ndarray, x: np.ndarray, out: np.ndarray, at: int) -> None:
    columns, stride = x.shape[1], out.strides[0]
    for first in range(0, len(x), TOKEN_GROUP):
        count = min(TOKEN_GROUP, len(x) - first)
        for tile in prange(len(tiles)):
            row = at + LANES * np.int64(tile)
            times_floats(
                kind, tiles[tile], columns, x[first], 4 * columns, count, bias[row:], 0, out[first, row:], stride
            )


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
        values = np.ascontiguousarray(x.numpy())
        assert values.shape[1] == self.columns and values.dtype == np.float32  # the kernels check no bounds
        out, at = np.empty((len(values), len(self.bias)), np.float32), 0
        for run in self.runs:  # in order, so that each overwrites the padding of the one before
            if isinstance(run.layout, Form):
                _multiply_codes(FORMS.index(run.layout), run.tiles, self.bias, values, out, at)
            else:
                _multiply_floats(FLOAT_KINDS.index(run.layout), run.tiles, self.bias, values, out, at)
            at += run.rows
        return torch.from_numpy(out if at == len(self.bias) else out[:, :at])

    def lookup(self, rows: Sequence[int]) -> Tensor:
        (run,) = self.runs
        return torch.from_numpy(run.floats(rows))

    def first_rows(self, count: int) -> "PackedMatrix":
        (run,) = self.runs
        tiles = run.tiles[: -(-count // LANES)]
        return PackedMatrix([Packed(run.layout, count, tiles)], count, self.columns, self.bias[: len(tiles) * LANES])
