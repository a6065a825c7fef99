"""Get a product's input ready: apply the small step that comes before it, and round it as the product wants it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.kernels.backend import Norm
from core.kernels.gpu import tuning
from core.kernels.gpu.launching import Pointer, Scalar, count_tiles, launch, padded, take_turn
from core.kernels.packing import BLOCK


class Rounded(NamedTuple):
    """A few tokens as 16-bit integers, with a step for each block of 32 columns."""

    floats: Tensor  # [tokens, columns], not rounded
    pairs: Tensor  # int32 [tokens, 16, blocks]: two neighbouring columns in each
    steps: Tensor  # [tokens, 3, blocks]: the step, and the sums of the block's two halves as rounded


class Narrowed(NamedTuple):
    """Many tokens as float16. Each is divided by its largest number, so that none overflows."""

    halves: Tensor  # [tokens, columns]
    factors: Tensor  # [tokens]


@triton.jit
def _read(row: Pointer, column: tl.tensor, columns: Scalar, SWIGLU: tl.constexpr) -> tl.tensor:
    x = tl.load(row + column, column < columns, 0)
    if SWIGLU:
        x = x * tl.sigmoid(x) * tl.load(row + columns + column, column < columns, 0)
    return x


@triton.jit
def _normed(
    x: tl.tensor, column: tl.tensor, row: Pointer, norm: Pointer, eps: Scalar, columns: Scalar, WIDTH: tl.constexpr
) -> tl.tensor:
    """`x` is a part of the row."""
    weight = tl.load(norm + column, column < columns, 0)
    whole = _read(row, tl.arange(0, WIDTH), columns, False)
    return x * weight * tl.rsqrt(tl.sum(whole * whole) / columns + eps)


@triton.jit
def _round(
    source: Pointer,
    norm: Pointer,
    eps: Scalar,
    floats: Pointer,
    pairs: Pointer,
    steps: Pointer,
    columns: Scalar,
    SWIGLU: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    take_turn()
    token = tl.program_id(0)
    blocks = tl.cdiv(columns, 32)
    block = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    column = 32 * block[:, None] + tl.arange(0, 32)[None, :]
    row = source + token * columns * (2 if SWIGLU else 1)
    x = _read(row, column, columns, SWIGLU)
    if norm is not None:
        x = _normed(x, column, row, norm, eps, columns, WIDTH)
    tl.store(floats + token * columns + column, x, column < columns)

    step = tl.maximum(tl.max(tl.abs(x), 1), 1e-30) / 32767
    rounded = tl.floor(x / step[:, None] + 0.5)
    even, odd = tl.split(tl.reshape(rounded.to(tl.int32), (BLOCKS, 16, 2)))
    pair = token * 16 + tl.arange(0, 16)
    tl.store(pairs + pair[None, :] * blocks + block[:, None], (even & 0xFFFF) | odd << 16, block[:, None] < blocks)
    first_half, second_half = tl.split(tl.sum(tl.reshape(rounded, (BLOCKS, 2, 16)), 2))
    own_steps = steps + token * 3 * blocks + block
    tl.store(own_steps, step, block < blocks)
    tl.store(own_steps + blocks, first_half * step, block < blocks)
    tl.store(own_steps + 2 * blocks, second_half * step, block < blocks)


@triton.jit
def _narrow(
    source: Pointer,
    norm: Pointer,
    eps: Scalar,
    halves: Pointer,
    factors: Pointer,
    columns: Scalar,
    SWIGLU: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    take_turn()
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, WIDTH)
    row = source + token * columns * (2 if SWIGLU else 1)
    x = _read(row, column, columns, SWIGLU)
    if norm is not None:
        x = _normed(x, column, row, norm, eps, columns, WIDTH)
    factor = tl.maximum(tl.max(tl.abs(x)), 1e-30) / 1024  # so that small numbers beside an outlier keep their bits
    tl.store(halves + token * columns + column, (x / factor).to(tl.float16), column < columns)
    tl.store(factors + token, factor)


def rounded(x: Tensor, columns: int, norm: Norm | None, swiglu: bool) -> Rounded:
    tokens = len(x)
    blocks = count_tiles(columns, BLOCK)
    out = Rounded(
        floats=x.new_empty(tokens, columns),
        pairs=x.new_empty(tokens, BLOCK // 2, blocks, dtype=torch.int32),
        steps=x.new_empty(tokens, 3, blocks),
    )
    weight, eps = norm or (None, 0.0)
    grid = (tokens, count_tiles(blocks, tuning.ROUNDED_BLOCKS))
    width = padded(columns) if norm else 0
    launch(_round, grid, x, weight, eps, *out, columns, swiglu, width, tuning.ROUNDED_BLOCKS)
    return out


def narrowed(x: Tensor, columns: int, norm: Norm | None, swiglu: bool) -> Narrowed:
    out = Narrowed(x.new_empty(len(x), columns, dtype=torch.float16), x.new_empty(len(x)))
    weight, eps = norm or (None, 0.0)
    launch(_narrow, (len(x),), x, weight, eps, *out, columns, swiglu, padded(columns), num_warps=8)
    return out
