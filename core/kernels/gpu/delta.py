"""The gated delta rule for a whole batch: a convolution, the recurrence, and a gated norm.

A row of `projected` is (q, k, v, z, b, a), and one of `mixed` is (q, k, v) after the convolution.
"""

import triton
import triton.language as tl
from torch import Tensor

from core.kernels.backend import DeltaBlockWeights, DeltaWeights
from core.kernels.gpu import tuning
from core.kernels.gpu.launching import Pointer, Scalar, count_tiles, launch, padded, take_turn
from core.kernels.gpu.matrix import product
from core.kernels.gpu.slots import CardMixer, LayerStep, Slot, state_of, table_of, tokens_of
from core.kernels.state import DeltaState


@triton.jit
def _convolution_inputs(
    own_rows: Pointer,
    window: Pointer,
    token: tl.tensor,
    wanted: tl.tensor,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """The tokens before number 0 are in the window."""
    new = tl.load(own_rows + token * STRIDE, wanted & (token >= 0), 0)
    return new + tl.load(window + (token + TAPS - 1) * CHANNELS, wanted & (token < 0), 0)


@triton.jit
def _convolve(
    projected: Pointer,
    table: Pointer,
    conv: Pointer,
    mixed: Pointer,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """A program takes as many channels as a key has, and gives queries and keys a length of 1."""
    take_turn()
    request = tl.program_id(1)
    head = tl.program_id(2)
    first_row, tokens, _ = tokens_of(table, request)
    place = tl.arange(0, TOKENS)[:, None]
    token = tl.program_id(0) * TOKENS + place
    dimension = tl.arange(0, WIDTH)[None, :]
    channel = head * KEY_SIZE + dimension
    exists = (dimension < KEY_SIZE) & (channel < CHANNELS)
    wanted = exists & (token < tokens)
    own_rows = projected + first_row * STRIDE + channel
    window = state_of(table, request, 0, tl.float32) + channel

    x = tl.zeros((TOKENS, WIDTH), tl.float32)
    for tap in tl.static_range(TAPS):
        inputs = _convolution_inputs(own_rows, window, token + tap + 1 - TAPS, wanted, CHANNELS, STRIDE, TAPS)
        x += inputs * tl.load(conv + tap * CHANNELS + channel, exists, 0)
    x *= tl.sigmoid(x)
    if head < 2 * KEY_HEADS:
        x *= tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]
    tl.store(mixed + (first_row + token) * CHANNELS + channel, x, wanted)

    if tl.program_id(0) == 0:  # no other program reads the window, since TOKENS is at least its length
        in_window = exists & (place < TAPS - 1)
        latest = _convolution_inputs(own_rows, window, tokens + place + 1 - TAPS, in_window, CHANNELS, STRIDE, TAPS)
        tl.debug_barrier()
        tl.store(window + place * CHANNELS, latest, in_window)


@triton.jit
def _recur(
    mixed: Pointer,
    projected: Pointer,
    table: Pointer,
    decay_rate: Pointer,
    dt_bias: Pointer,
    key_head_of: Pointer,
    out: Pointer,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """The columns of a head's matrix do not meet, so a program keeps a few of them in registers for all tokens."""
    take_turn()
    head = tl.program_id(1)
    request = tl.program_id(2)
    first_row, tokens, _ = tokens_of(table, request)
    key = tl.arange(0, WIDTH)[:, None]
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :]
    cells = state_of(table, request, 1, tl.float32) + (head * KEY_SIZE + key) * VALUE_SIZE + value
    exists = (key < KEY_SIZE) & (value < VALUE_SIZE)
    matrix = tl.load(cells, exists, 0)

    rate = tl.load(decay_rate + head)
    bias = tl.load(dt_bias + head)
    queries = mixed + tl.load(key_head_of + head) * KEY_SIZE + key
    values = mixed + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + value
    gates = projected + STRIDE - 2 * HEADS + head
    for token in tl.range(tokens, num_stages=3):
        row = first_row + token
        q = tl.load(queries + row * CHANNELS, key < KEY_SIZE, 0)
        k = tl.load(queries + row * CHANNELS + KEY_HEADS * KEY_SIZE, key < KEY_SIZE, 0)
        v = tl.load(values + row * CHANNELS, value < VALUE_SIZE, 0)
        beta = tl.sigmoid(tl.load(gates + row * STRIDE))
        a = tl.load(gates + row * STRIDE + HEADS) + bias
        softplus = tl.maximum(a, 0) + tl.log(1 + tl.exp(-tl.abs(a)))
        matrix *= tl.exp(rate * softplus)
        matrix += k * (beta * (v - tl.sum(k * matrix, 0, keep_dims=True)))
        result = tl.sum(q * matrix, 0, keep_dims=True) * KEY_SIZE**-0.5
        tl.store(out + (row * HEADS + head) * VALUE_SIZE + value, result, value < VALUE_SIZE)
    tl.store(cells, matrix, exists)


@triton.jit(do_not_specialize=["count"])
def _norm_and_gate(
    out: Pointer,
    projected: Pointer,
    norm: Pointer,
    eps: Scalar,
    count: Scalar,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """In place, for some of the `count` heads, which are numbered by token and then by head."""
    take_turn()
    head = (tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]).to(tl.int64)
    value = tl.arange(0, WIDTH)[None, :]
    wanted = (head < count) & (value < VALUE_SIZE)
    x = tl.load(out + head * VALUE_SIZE + value, wanted, 0)
    z = tl.load(projected + head // HEADS * STRIDE + CHANNELS + head % HEADS * VALUE_SIZE + value, wanted, 0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / VALUE_SIZE + eps)[:, None] * tl.load(norm + value, value < VALUE_SIZE, 0)
    tl.store(out + head * VALUE_SIZE + value, x * z * tl.sigmoid(z), wanted)


def _gated_delta(projected: Tensor, weights: DeltaWeights, table: Tensor, longest: int) -> Tensor:
    tokens, stride = projected.shape
    taps, channels = weights.conv.shape
    heads = len(weights.decay_rate)
    value_size = len(weights.norm)
    rows = {"CHANNELS": channels, "STRIDE": stride}
    keys = {"KEY_HEADS": weights.key_heads, "KEY_SIZE": weights.key_size, "WIDTH": padded(weights.key_size)}
    values = {"HEADS": heads, "VALUE_SIZE": value_size}
    mixed = projected.new_empty(tokens, channels)
    out = projected.new_empty(tokens, heads * value_size)

    at_once = tuning.SMALL_STEP_ROWS if taps - 1 <= tuning.SMALL_STEP_ROWS else padded(taps)
    grid = (count_tiles(longest, at_once), len(table), count_tiles(channels, weights.key_size))
    launch(_convolve, grid, projected, table, weights.conv, mixed, **rows, **keys, TAPS=taps, TOKENS=at_once)
    launch(
        _recur,
        (count_tiles(value_size, tuning.DELTA_COLUMNS), heads, len(table)),
        *(mixed, projected, table, weights.decay_rate, weights.dt_bias, weights.key_head_of, out),
        **rows,
        **keys,
        **values,
        VALUES=tuning.DELTA_COLUMNS,
        num_warps=1,
    )
    launch(
        _norm_and_gate,
        (count_tiles(tokens * heads, tuning.SMALL_STEP_ROWS),),
        *(out, projected, weights.norm, weights.eps, tokens * heads),
        **rows,
        **values,
        WIDTH=padded(value_size),
        AT_ONCE=tuning.SMALL_STEP_ROWS,
    )
    return out


def _slot(state: DeltaState) -> Slot:
    return state.window.data_ptr(), state.matrix.data_ptr(), 0


def gated_delta(projected: Tensor, weights: DeltaWeights, state: DeltaState) -> Tensor:
    """For one request."""
    table = table_of([len(projected)], [[_slot(state)]])[0].to(projected.device, non_blocking=True)
    return _gated_delta(projected.contiguous(), weights, table, len(projected))


class CardDeltaBlock(CardMixer):
    def __init__(self, weights: DeltaBlockWeights) -> None:
        self._weights = weights

    def new_state(self) -> DeltaState:
        return self._weights.rule.new_state()

    def reserve(self, state: DeltaState, tokens: int) -> Slot:
        return _slot(state)

    def run(self, x: Tensor, step: LayerStep) -> Tensor:
        weights = self._weights
        projected = product(weights.in_proj, x, norm=weights.norm)
        step.trail = projected
        return product(weights.out_proj, _gated_delta(projected, weights.rule, step.table, step.longest), residual=x)

    def replay(self, projected: Tensor, state: DeltaState) -> Tensor:
        return gated_delta(projected, self._weights.rule, state)
