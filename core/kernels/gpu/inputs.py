"""Get a matmul's input ready: apply the norm or the gate that comes before it, and round it as the matmul wants it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.kernels.gpu import tuning
from core.kernels.gpu.launching import Pointer, Scalar, count_tiles, launch, padded, take_turn
from core.kernels.layout import BLOCK

FUSED_ACTIVATIONS = ("silu", "sigmoid", "gelu_tanh")


class Input(NamedTuple):
    """Rows with any stride, and what is yet to be done to them."""

    x: Tensor
    norm: Tensor | None = None  # the weight of an RMS norm
    eps: float = 0.0
    gate: Tensor | None = None  # `x` is multiplied by the `activation` of this
    activation: str = ""

    @property
    def arguments(self) -> tuple[object, ...]:
        gate_stride = 0 if self.gate is None else self.gate.stride(0)
        return self.x, self.x.stride(0), self.norm, self.eps, self.gate, gate_stride, self.x.shape[1]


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
def _read(
    source: Pointer,
    stride: Scalar,
    norm: Pointer,
    eps: Scalar,
    gate: Pointer,
    gate_stride: Scalar,
    columns: Scalar,
    token: Scalar,
    column: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns some columns of one token, normed or gated."""
    x = tl.load(source + token * stride + column, column < columns, 0)
    if norm is not None:
        whole = tl.load(source + token * stride + tl.arange(0, WIDTH), tl.arange(0, WIDTH) < columns, 0)
        x *= tl.load(norm + column, column < columns, 0) * tl.rsqrt(tl.sum(whole * whole) / columns + eps)
    if gate is not None:
        g = tl.load(gate + token * gate_stride + column, column < columns, 0)
        if ACTIVATION == "sigmoid":
            x *= tl.sigmoid(g)
        elif ACTIVATION == "silu":
            x *= g * tl.sigmoid(g)
        else:
            x *= g * tl.sigmoid(1.5957691 * (g + 0.044715 * g * g * g))
    return x


@triton.jit
def _round(
    source: Pointer,
    stride: Scalar,
    norm: Pointer,
    eps: Scalar,
    gate: Pointer,
    gate_stride: Scalar,
    columns: Scalar,
    floats: Pointer,
    pairs: Pointer,
    steps: Pointer,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    take_turn()
    token = tl.program_id(0)
    blocks = tl.cdiv(columns, 32)
    block = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    column = 32 * block[:, None] + tl.arange(0, 32)[None, :]
    x = _read(source, stride, norm, eps, gate, gate_stride, columns, token, column, ACTIVATION, WIDTH)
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
    stride: Scalar,
    norm: Pointer,
    eps: Scalar,
    gate: Pointer,
    gate_stride: Scalar,
    columns: Scalar,
    halves: Pointer,
    factors: Pointer,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    take_turn()
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, WIDTH)
    x = _read(source, stride, norm, eps, gate, gate_stride, columns, token, column, ACTIVATION, WIDTH)
    factor = tl.maximum(tl.max(tl.abs(x)), 1e-30) / 1024  # so that small numbers beside an outlier keep their bits
    tl.store(halves + token * columns + column, (x / factor).to(tl.float16), column < columns)
    tl.store(factors + token, factor)


def rounded(given: Input) -> Rounded:
    x = given.x
    tokens, columns = x.shape
    blocks = count_tiles(columns, BLOCK)
    out = Rounded(
        floats=x.new_empty(tokens, columns),
        pairs=x.new_empty(tokens, BLOCK // 2, blocks, dtype=torch.int32),
        steps=x.new_empty(tokens, 3, blocks),
    )
    grid = (tokens, count_tiles(blocks, tuning.ROUNDED_BLOCKS))
    width = 0 if given.norm is None else padded(columns)
    launch(_round, grid, *given.arguments, *out, given.activation, width, tuning.ROUNDED_BLOCKS)
    return out


def narrowed(given: Input) -> Narrowed:
    x = given.x
    out = Narrowed(x.new_empty(x.shape, dtype=torch.float16), x.new_empty(len(x)))
    launch(_narrow, (len(x),), *given.arguments, *out, given.activation, padded(x.shape[1]), num_warps=8)
    return out


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    x: Pointer,
    token_stride: Scalar,
    head_stride: Scalar,
    norm: Pointer,
    eps: Scalar,
    count: Scalar,
    out: Pointer,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """For some of the `count` heads, which are numbered by token and then by head."""
    take_turn()
    head = (tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]).to(tl.int64)
    column = tl.arange(0, WIDTH)[None, :]
    wanted = (head < count) & (column < SIZE)
    rows = tl.load(x + head // HEADS * token_stride + head % HEADS * head_stride + column, wanted, 0)
    rows *= tl.rsqrt(tl.sum(rows * rows, 1) / SIZE + eps)[:, None] * tl.load(norm + column, column < SIZE, 0)
    tl.store(out + head * SIZE + column, rows, wanted)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """For a norm that no matmul or attention has taken in."""
    heads = x if x.dim() == 3 else x[:, None]
    tokens, count, size = heads.shape
    at_once = tuning.SMALL_STEP_ROWS if size <= 512 else 1
    out = x.new_empty(x.shape)
    grid = (count_tiles(tokens * count, at_once),)
    launch(
        _rms_norm,
        grid,
        heads,
        *heads.stride()[:2],
        weight,
        eps,
        tokens * count,
        out,
        count,
        size,
        padded(size),
        at_once,
    )
    return out
