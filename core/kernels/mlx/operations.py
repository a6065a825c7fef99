"""Every operation in MLX. `ops.py` says what each means.

A value with heads is [tokens, heads, 1, size]. For one token that is what attention takes, and for any number it is
what the rotation and the experts' matmuls take, so decoding transposes nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from core.kernels.backend import Span, requests
from core.kernels.mlx.matrix import MlxMatrix
from core.kernels.mlx.state import MlxDeltaState, MlxKvState
from core.kernels.ops import DeltaMemory, KvCache, Rotary

Spans = Sequence[Span]
MIN_SORTED = 64  # copies of tokens. Fewer are not worth sorting by expert.
_ACTIVATIONS: dict[str, Any] = {
    "silu": nn.silu,
    "sigmoid": mx.sigmoid,
    "tanh": mx.tanh,
    "signed_sqrt": lambda x: mx.sqrt(mx.maximum(mx.abs(x), 1e-6)) * mx.sign(x),
    "gelu": nn.gelu,
    "gelu_tanh": nn.gelu_approx,
}


@dataclass
class Angles:
    """A step's positions. MLX's own rotation takes those that are whole numbers on one axis, as in text."""

    rotary: Rotary
    periods: mx.array
    positions: np.ndarray

    @cached_property
    def offsets(self) -> int | mx.array | None:
        rotary, positions = self.rotary, self.positions
        is_text = positions.dtype.kind == "i" and (rotary.axes is None or (positions == positions[:, :1]).all())
        if not is_text or rotary.growth:
            return None
        return int(positions[0, 0]) if len(positions) == 1 else mx.array(positions[:, 0].astype(np.int32))

    @cached_property
    def table(self) -> mx.array:
        return mx.array(self.rotary.at(self.positions))


class Routes(NamedTuple):
    shares: mx.array  # [tokens, active]
    experts: mx.array  # likewise, and sorted if there is an `order`
    order: mx.array | None  # the place in `shares` of each of those


def slice(x: mx.array, taken: range) -> mx.array:
    return x[:, taken.start : taken.stop : taken.step]


def split(x: mx.array, edges: Sequence[int]) -> Any:
    return mx.split(x, list(edges), 1)


def piece(pieces: Sequence[mx.array], number: int) -> mx.array:
    return pieces[number]


def reshape(x: mx.array, shape: tuple[int, ...]) -> mx.array:
    return x.reshape(len(x), *shape) if len(shape) == 1 else x.reshape(len(x), shape[0], 1, shape[1])


def concat(x: mx.array, y: mx.array | Angles) -> mx.array:
    return mx.concatenate([x, y.table.astype(x.dtype) if isinstance(y, Angles) else y], 1)


def add(x: mx.array, y: mx.array) -> mx.array:
    return x + y


def multiply(x: mx.array, y: mx.array) -> mx.array:
    return x * (y.reshape(-1, 1, 1, 1) if y.ndim < x.ndim else y)


def scale(x: mx.array, factor: float, offset: float = 0) -> mx.array:
    scaled = x if factor == 1 else x * factor
    return scaled + offset if offset else scaled


def clamp(x: mx.array, low: float, high: float) -> mx.array:
    return mx.clip(x, low, high)


@cache
def _gated(kind: str) -> Callable[[mx.array, mx.array], mx.array]:
    return mx.compile(lambda x, times: _ACTIVATIONS[kind](x) * times, shapeless=True)


def activation(x: mx.array, kind: str, times: mx.array | None = None) -> mx.array:
    return _ACTIVATIONS[kind](x) if times is None else _gated(kind)(x, times)


def matmul(x: mx.array, matrix: MlxMatrix, rows: int, fine: bool = False, routes: Routes | None = None) -> mx.array:
    if routes:
        return matrix.runs[0].times(x, rhs_indices=routes.experts, sorted_indices=routes.order is not None)
    y = mx.concatenate([run.times(x) for run in matrix.runs], 1)
    return (y if matrix.bias is None else y + matrix.bias)[:, :rows]


def rms_norm(x: mx.array, weight: mx.array, eps: float) -> mx.array:
    return mx.fast.rms_norm(x, weight, eps)


def layer_norm(x: mx.array, weight: mx.array, bias: mx.array, eps: float) -> mx.array:
    return mx.fast.layer_norm(x, weight, bias, eps)


def rope(x: mx.array, angles: Angles) -> mx.array:
    size, magnitude = 2 * len(angles.periods), angles.rotary.magnitude
    if angles.offsets is None or (magnitude != 1 and size < x.shape[-1]):
        return _turned(x, angles.table[:, None, None])
    settings = {"traditional": False, "base": None, "scale": 1.0, "offset": angles.offsets, "freqs": angles.periods}
    return scale(mx.fast.rope(x, size, **settings), magnitude)  # type: ignore[arg-type]


def _turned(x: mx.array, table: mx.array) -> mx.array:
    cos, sin = mx.split(table, 2, -1)
    a, b, rest = mx.split(x, [cos.shape[-1], table.shape[-1]], -1)
    return mx.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1).astype(x.dtype)


# Attention


def _across(x: mx.array) -> mx.array:
    """Between [tokens, heads, 1, size] and [1, heads, tokens, size]."""
    return x if x.shape[0] == x.shape[2] else x.swapaxes(0, 2)


def store(k: mx.array, v: mx.array, state: KvCache, spans: Spans) -> mx.array:
    for rows, _, own in requests(spans, state.name):
        own.write(_across(k[rows]), _across(v[rows]))
    return mx.zeros((len(k), 0))


def attention(k: mx.array, v: mx.array, state: KvCache, spans: Spans, **others: Any) -> mx.array:
    store(k, v, state, spans)
    return shared_attention(state=state, spans=spans, **others)


def shared_attention(
    q: mx.array,
    state: KvCache,
    scale: float,
    spans: Spans,
    sinks: mx.array | None = None,
    selection: mx.array | None = None,
    group: int = 0,
) -> mx.array:
    results = []
    for rows, span, own in requests(spans, state.name):
        allowed = None if selection is None else mx.repeat(selection[rows], group, 1)[:, : own.length]
        mutual = span.mutual and not state.strictly_causal
        results.append(_attend(q[rows], own, scale, state.window, mutual, sinks, allowed))
    return mx.concatenate(results)


def cross_attention(q: mx.array, state: KvCache, scale: float, spans: Spans) -> mx.array:
    return mx.concatenate([_attend(q[rows], own, scale, 0, True) for rows, _, own in requests(spans, state.name)])


def full_attention(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    return _across(mx.fast.scaled_dot_product_attention(_across(q), _across(k), _across(v), scale=q.shape[-1] ** -0.5))


def _attend(
    q: mx.array,
    own: MlxKvState,
    scale: float,
    window: int,
    mutual: bool,
    sinks: mx.array | None = None,
    allowed: mx.array | None = None,
) -> mx.array:
    """The queries are those of the cache's last tokens."""
    tokens, length = len(q), own.length
    first = max(length - tokens + 1 - window, 0) if window else 0
    mask: Any = None if mutual or tokens == 1 else "causal"
    if allowed is not None or 0 < window < length - first:
        back = mx.arange(length - tokens, length)[:, None] - mx.arange(first, length)
        mask = (back < (window or length)) & (back >= (-tokens if mutual else 0))
        mask = mask if allowed is None else mask & allowed
    k, v = own.keys[:, :, first:length], own.values[:, :, first:length]
    return _across(mx.fast.scaled_dot_product_attention(_across(q), k, v, scale=scale, mask=mask, sinks=sinks))


def _history(x: mx.array, own: MlxKvState) -> mx.array:
    """Adds rows to a cache of one head, and returns all that it then holds."""
    own.write(x[None, None], x[None, None])
    return own.values[0, 0, : own.length].astype(mx.float32)


def select(
    q: mx.array, x: mx.array, weight: mx.array, eps: float, count: int, group: int, state: KvCache, spans: Spans
) -> mx.array:
    """[tokens, groups]: whether the token may see the group."""
    chosen = mx.ones((len(q), max(own.length for _, _, own in requests(spans, state.name)) // group + 1), mx.bool_)
    for rows, span, own in requests(spans, state.name):
        held = _history(x[rows], own)
        if (whole := len(held) // group) <= count:
            continue
        keys, table = mx.split(held[: whole * group].reshape(whole, group, -1), [len(weight)], -1)
        keys = _turned(mx.fast.rms_norm(keys.mean(1), weight, eps), table[:, 0])
        scores = mx.maximum(q[rows, :, 0] @ keys.T, 0).sum(1)
        is_open = mx.arange(whole) >= (mx.arange(len(held) - span.tokens, len(held))[:, None] + 1) // group
        best = mx.argsort(mx.where(is_open, 1, -scores), -1)[:, :count]
        chosen[rows, :whole] = mx.put_along_axis(is_open, best, mx.array(True), -1)
    return chosen


def causal_convolution(x: mx.array, weights: mx.array, dilation: int, state: KvCache, spans: Spans) -> mx.array:
    results = []
    for rows, span, own in requests(spans, state.name):
        needed = span.tokens + state.window - 1
        held = _history(x[rows], own)[-needed:]
        inputs = mx.pad(held, [(needed - len(held), 0), (0, 0)])[None]
        results.append(mx.conv1d(inputs, weights, dilation=dilation, groups=len(weights))[0])
    return mx.concatenate(results).astype(x.dtype)


# The delta rule


@partial(mx.compile, shapeless=True)
def _decay(a: mx.array, decay_rate: mx.array, dt_bias: mx.array) -> mx.array:
    return mx.exp(decay_rate * nn.softplus(a + dt_bias))


def gated_delta(
    qkv: mx.array,
    b: mx.array,
    a: mx.array,
    conv: mx.array,
    decay_rate: mx.array,
    dt_bias: mx.array,
    state: DeltaMemory,
    spans: Spans,
) -> mx.array:
    decay, strength = _decay(a, decay_rate, dt_bias), mx.sigmoid(b)
    results = []
    for rows, span, memory in requests(spans, state.name):
        if memory.before:
            memory.trail = mx.concatenate([qkv[rows], b[rows], a[rows]], 1)
        q, k, v = _convolved(qkv[rows], conv, state, memory)
        y, memory.matrix = mx.fast.gated_delta_update(q, k, v, decay[rows][None], strength[rows][None], memory.matrix)
        results.append(y.astype(qkv.dtype).reshape(span.tokens, state.value_heads, 1, -1))
    return mx.concatenate(results)


@cache
def _head_scales(heads: int, size: int, dtype: mx.Dtype) -> mx.array:
    """From an RMS of one, to keys of length one and queries that are scaled as attention's are."""
    return mx.array(np.repeat(np.array([1 / size, size**-0.5], np.float32), heads)[:, None], dtype)


def _convolved(qkv: mx.array, conv: mx.array, kind: DeltaMemory, memory: MlxDeltaState) -> tuple[mx.array, ...]:
    """Queries, keys and values, each [1, tokens, heads, size]."""
    tokens, size = len(qkv), kind.key_size
    inputs = mx.concatenate([memory.recent, qkv[None]], 1)
    memory.recent = mx.contiguous(inputs[:, tokens:])
    qk, v = mx.split(nn.silu(mx.conv1d(inputs, conv, groups=kind.channels)), [2 * kind.key_heads * size], -1)
    normed = mx.fast.rms_norm(qk.reshape(1, tokens, -1, size), None, 1e-6 / size)
    q, k = mx.split(normed * _head_scales(kind.key_heads, size, normed.dtype), 2, 2)
    if kind.tiled and kind.value_heads > kind.key_heads:
        q, k = (mx.concatenate([x] * (kind.value_heads // kind.key_heads), 2) for x in (q, k))
    return q, k, v.reshape(1, tokens, kind.value_heads, -1)


# Experts


def route(scores: mx.array, active: int, normalize: bool) -> Routes:
    experts = mx.argpartition(scores, -active, -1)[:, -active:]
    if normalize:
        shares = mx.softmax(mx.take_along_axis(scores, experts, -1), -1, precise=True)
    else:
        shares = mx.take_along_axis(mx.softmax(scores, -1, precise=True), experts, -1)
    if experts.size < MIN_SORTED:
        return Routes(shares, experts, None)
    order = mx.argsort(experts.flatten())
    return Routes(shares, experts.flatten()[order].reshape(experts.shape), order)


def dispatch(x: mx.array, routes: Routes) -> mx.array:
    """Unsorted copies are left to broadcasting."""
    tokens, active = routes.shares.shape
    return (x if routes.order is None else x[routes.order // active]).reshape(tokens, -1, 1, x.shape[1])


def expert_rows(table: mx.array, routes: Routes) -> mx.array:
    return mx.take(table, routes.experts, 0)


def combine(x: mx.array, routes: Routes) -> mx.array:
    tokens, active = routes.shares.shape
    if routes.order is not None:
        x = x.reshape(tokens * active, -1)[mx.argsort(routes.order)]
    return (routes.shares[:, None] @ x.reshape(tokens, active, -1)).reshape(tokens, -1)
