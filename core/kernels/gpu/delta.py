"""The gated delta rule for a whole batch: a convolution, and then the recurrence."""

import triton
import triton.language as tl
from torch import Tensor

from core.kernels.gpu import tuning
from core.kernels.gpu.launching import (
    Pointer,
    Slots,
    address_of,
    count_tiles,
    launch,
    padded,
    state_of,
    take_turn,
    tokens_of,
)
from core.kernels.ops import DeltaMemory


@triton.jit
def _convolution_inputs(
    own_rows: Pointer,
    recent: Pointer,
    token: tl.tensor,
    wanted: tl.tensor,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """The tokens before number 0 are the state's `recent` ones."""
    new = tl.load(own_rows + token * STRIDE, wanted & (token >= 0), 0)
    return new + tl.load(recent + (token + TAPS - 1) * CHANNELS, wanted & (token < 0), 0)


@triton.jit
def _convolve(
    qkv: Pointer,
    b: Pointer,
    a: Pointer,
    table: Pointer,
    conv: Pointer,
    mixed: Pointer,
    STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    TAPS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """A program takes as many channels as a key has, and gives queries and keys a length of 1. It fills any trail."""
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
    own_rows = qkv + first_row * STRIDE + channel
    recent = state_of(table, request, 0, tl.float32) + channel

    x = tl.zeros((TOKENS, WIDTH), tl.float32)
    for tap in tl.static_range(TAPS):
        inputs = _convolution_inputs(own_rows, recent, token + tap + 1 - TAPS, wanted, CHANNELS, STRIDE, TAPS)
        x += inputs * tl.load(conv + tap * CHANNELS + channel, exists, 0)
    x *= tl.sigmoid(x)
    if head < 2 * KEY_HEADS:
        x *= tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]
    tl.store(mixed + (first_row + token) * CHANNELS + channel, x, wanted)

    if address_of(table, request, 2) != 0:
        trail = address_of(table, request, 2).to(tl.pointer_type(tl.float32)) + token * (CHANNELS + 2 * HEADS) + channel
        tl.store(trail, tl.load(own_rows + token * STRIDE, wanted), wanted)
        is_gate = wanted & (channel < HEADS)
        tl.store(trail + CHANNELS, tl.load(b + (first_row + token) * B_STRIDE + channel, is_gate), is_gate)
        tl.store(trail + CHANNELS + HEADS, tl.load(a + (first_row + token) * A_STRIDE + channel, is_gate), is_gate)

    if tl.program_id(0) == 0:  # no other program reads the recent inputs, since TOKENS is at least their number
        in_recent = exists & (place < TAPS - 1)
        latest = _convolution_inputs(own_rows, recent, tokens + place + 1 - TAPS, in_recent, CHANNELS, STRIDE, TAPS)
        tl.debug_barrier()
        tl.store(recent + place * CHANNELS, latest, in_recent)


@triton.jit
def _recur(
    mixed: Pointer,
    b: Pointer,
    a: Pointer,
    table: Pointer,
    decay_rate: Pointer,
    dt_bias: Pointer,
    out: Pointer,
    B_STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILED: tl.constexpr,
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
    cells = (head * KEY_SIZE + key) * VALUE_SIZE + value
    exists = (key < KEY_SIZE) & (value < VALUE_SIZE)
    matrix = tl.load(state_of(table, request, 3, tl.float32) + cells, exists, 0)

    rate = tl.load(decay_rate + head)
    bias = tl.load(dt_bias + head)
    key_head = head % KEY_HEADS if TILED else head * KEY_HEADS // HEADS
    queries = mixed + key_head * KEY_SIZE + key
    values = mixed + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + value
    for token in tl.range(tokens, num_stages=3):
        row = first_row + token
        q = tl.load(queries + row * CHANNELS, key < KEY_SIZE, 0)
        k = tl.load(queries + row * CHANNELS + KEY_HEADS * KEY_SIZE, key < KEY_SIZE, 0)
        v = tl.load(values + row * CHANNELS, value < VALUE_SIZE, 0)
        beta = tl.sigmoid(tl.load(b + row * B_STRIDE + head))
        step = tl.load(a + row * A_STRIDE + head) + bias
        softplus = tl.maximum(step, 0) + tl.log(1 + tl.exp(-tl.abs(step)))
        matrix *= tl.exp(rate * softplus)
        matrix += k * (beta * (v - tl.sum(k * matrix, 0, keep_dims=True)))
        result = tl.sum(q * matrix, 0, keep_dims=True) * KEY_SIZE**-0.5
        tl.store(out + (row * HEADS + head) * VALUE_SIZE + value, result, value < VALUE_SIZE)
    tl.store(state_of(table, request, 1, tl.float32) + cells, matrix, exists)


def gated_delta(
    qkv: Tensor,
    b: Tensor,
    a: Tensor,
    conv: Tensor,
    decay_rate: Tensor,
    dt_bias: Tensor,
    state: DeltaMemory,
    spans: Slots,
) -> Tensor:
    sizes = {"CHANNELS": state.channels, "HEADS": state.value_heads, "B_STRIDE": b.stride(0), "A_STRIDE": a.stride(0)}
    sizes |= {"KEY_HEADS": state.key_heads, "KEY_SIZE": state.key_size, "WIDTH": padded(state.key_size)}
    mixed = qkv.new_empty(qkv.shape)
    out = qkv.new_empty(len(qkv), state.value_heads, state.value_size)
    at_once = tuning.SMALL_STEP_ROWS if state.taps - 1 <= tuning.SMALL_STEP_ROWS else padded(state.taps)
    launch(
        _convolve,
        (count_tiles(spans.longest, at_once), len(spans.table), count_tiles(state.channels, state.key_size)),
        *(qkv, b, a, spans.table, conv, mixed, qkv.stride(0)),
        **sizes,
        TAPS=state.taps,
        TOKENS=at_once,
    )
    launch(
        _recur,
        (count_tiles(state.value_size, tuning.DELTA_COLUMNS), state.value_heads, len(spans.table)),
        *(mixed, b, a, spans.table, decay_rate, dt_bias, out),
        **sizes,
        TILED=state.tiled,
        VALUE_SIZE=state.value_size,
        VALUES=tuning.DELTA_COLUMNS,
        num_warps=1,
    )
    return out
