"""The operations that a forward pass is written in. Each only records itself; `reference.py` defines it in code.

A `Value` also adds, multiplies and slices. Weights are in a backend's own form, and `Weights` supplies them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from core.kernels.graph import Value

ACTIVATIONS = ("silu", "sigmoid", "tanh", "signed_sqrt", "gelu_tanh", "gelu")


class KvCache(NamedTuple):
    """The keys and values that each request keeps under this name."""

    name: str
    heads: int
    size: int
    window: int = 0  # a token sees only so many of the latest, itself included; 0 is all
    strictly_causal: bool = False  # whether even the tokens of a `mutual` span see only those before them

    @classmethod
    def of(cls, name: str, keys: Value) -> "KvCache":
        return cls(name, keys.shape[0], keys.shape[1])


class DeltaMemory(NamedTuple):
    """The recurrent state of a gated delta rule, which each request keeps under this name."""

    name: str
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    taps: int  # of the convolution
    tiled: bool = False  # value head h pairs with key head h mod K; otherwise neighbouring value heads share one

    @property
    def channels(self) -> int:
        """Queries, keys and values, side by side."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def key_head_of(self) -> np.ndarray:
        heads = np.arange(self.value_heads)
        return heads % self.key_heads if self.tiled else heads * self.key_heads // self.value_heads


@dataclass(eq=False)
class Rotary:
    """A table of rotary position embeddings (RoPE). A token may have a position on several axes."""

    frequencies: np.ndarray  # float32, one for each pair of dimensions
    axes: np.ndarray | None = None  # the axis that each frequency follows, if not all follow the first
    magnitude: float = 1  # by which a rotation also scales
    growth: Callable[[np.ndarray], np.ndarray] | None = None  # a further scale, from the positions
    _latest: tuple[np.ndarray, np.ndarray] | None = None

    @cached_property
    def angles(self) -> Value:
        return Value("angles", (2 * len(self.frequencies),), {"rotary": self})

    def at(self, positions: np.ndarray) -> np.ndarray:
        """For [tokens, axes]: each token's cosines, and then its sines. A tower's blocks all ask for the same."""
        latest = self._latest
        if not latest or latest[0] is not positions:
            angles = positions[:, [0] if self.axes is None else self.axes].astype(np.float32) * self.frequencies
            scale = np.float32(self.magnitude * (self.growth(positions[:, :1]) if self.growth else 1))
            latest = self._latest = positions, scale * np.hstack([np.cos(angles), np.sin(angles)])
        return latest[1]


def frequencies(theta: float, dimensions: int) -> np.ndarray:
    return (theta ** -(np.arange(0, dimensions, 2) / dimensions)).astype(np.float32)


def matmul(x: Value, matrix: Any, rows: int, *, fine: bool = False) -> Value:
    """With the matrix's first `rows` and its bias. One that is `fine` may take longer, to round its input less."""
    return Value("matmul", (rows,), {"x": x, "matrix": matrix, "rows": rows, "fine": fine})


def rms_norm(x: Value, weight: Any, eps: float) -> Value:
    """Of each row, or of each head."""
    return Value("rms_norm", x.shape, {"x": x, "weight": weight, "eps": eps})


def layer_norm(x: Value, weight: Any, bias: Any, eps: float) -> Value:
    return Value("layer_norm", x.shape, {"x": x, "weight": weight, "bias": bias, "eps": eps})


def _activation(x: Value, kind: str) -> Value:
    return Value("activation", x.shape, {"x": x, "kind": kind})


def silu(x: Value) -> Value:
    return _activation(x, "silu")


def sigmoid(x: Value) -> Value:
    return _activation(x, "sigmoid")


def tanh(x: Value) -> Value:
    return _activation(x, "tanh")


def signed_sqrt(x: Value) -> Value:
    """Of at least a millionth."""
    return _activation(x, "signed_sqrt")


def clamp(x: Value, low: float = -math.inf, high: float = math.inf) -> Value:
    """Kernels may assume finite numbers, so the bounds are made so."""
    return Value("clamp", x.shape, {"x": x, "low": max(float(low), -3e38), "high": min(float(high), 3e38)})


def gelu(x: Value, *, tanh: bool = False) -> Value:
    return _activation(x, "gelu_tanh" if tanh else "gelu")


def concat(x: Value, y: Value) -> Value:
    return Value("concat", (x.width + y.width,), {"x": x, "y": y})


def rope(x: Value, rotary: Rotary) -> Value:
    """With r frequencies, turns dimensions i and i + r of each head by the token's angles, and leaves the rest."""
    assert rotary.angles.width <= x.shape[1]
    return Value("rope", x.shape, {"x": x, "angles": rotary.angles})


def attention(
    q: Value,
    k: Value,
    v: Value,
    cache: KvCache,
    scale: float | None = None,
    sinks: Any = None,
    selection: Value | None = None,
) -> Value:
    """Adds the keys and values to each request's cache, and lets each token attend to those up to its own.

    `sinks` has a score for each head, which takes its share of the softmax and adds no value. With a
    `selection`, a token sees only the groups that `select` has picked for it, and the group that is not yet whole.
    """
    assert k.shape == v.shape == (cache.heads, cache.size) and q.shape[1] == cache.size
    shaping = {"state": cache, "scale": scale or cache.size**-0.5, "sinks": sinks}
    if selection:
        shaping |= {"selection": selection, "group": selection.arguments["group"]}
    return Value("attention", q.shape, {"q": q, "k": k, "v": v, **shaping})


def select(q: Value, k: Value, rotary: Rotary, *, norm: tuple[Any, float], groups: tuple[int, int], name: str) -> Value:
    """Picks for each token so many of the whole `groups` of so many earlier tokens, in the backend's own form.

    A group's key is the mean of its tokens' `k`, after an RMS `norm`, turned as its first token is. Its score is the
    sum of its products with the heads of `q`, as far as they are positive.
    """
    rows = concat(k, rotary.angles)
    shaping = {"weight": norm[0], "eps": norm[1], "count": groups[0], "group": groups[1]}
    return Value("select", (groups[0],), {"q": q, "x": rows, **shaping, "state": KvCache(name, 1, rows.width)})


def causal_convolution(x: Value, weights: Any, taps: int, dilation: int, name: str) -> Value:
    """Of each channel alone. `weights` is [taps, channels], and its last tap is the token's own."""
    state = KvCache(name, 1, x.width, window=(taps - 1) * dilation + 1)
    return Value("causal_convolution", x.shape, {"x": x, "weights": weights, "dilation": dilation, "state": state})


def shared_attention(q: Value, cache: KvCache, scale: float) -> Value:
    """Attends as an earlier layer did, to the keys and values that it has added. `q` must derive from its result."""
    assert q.shape[1] == cache.size
    return Value("shared_attention", q.shape, {"q": q, "state": cache, "scale": scale})


def store(k: Value, v: Value, cache: KvCache) -> Value:
    """Only adds keys and values to the cache. The result is empty, and must be among the outputs."""
    assert k.shape == v.shape == (cache.heads, cache.size)
    return Value("store", (0,), {"k": k, "v": v, "state": cache})


def cross_attention(q: Value, cache: KvCache) -> Value:
    """Attends to all that was stored in the cache."""
    return Value("cross_attention", q.shape, {"q": q, "state": cache, "scale": cache.size**-0.5})


def full_attention(q: Value, k: Value, v: Value) -> Value:
    """Every token of the step attends to every other, as in an encoder."""
    return Value("full_attention", q.shape, {"q": q, "k": k, "v": v})


def gated_delta(qkv: Value, b: Value, a: Value, conv: Any, decay_rate: Any, dt_bias: Any, memory: DeltaMemory) -> Value:
    """A causal convolution, and then the delta rule: each head corrects a matrix that maps keys to values.

    `conv` is [taps, channels]. A token writes with the strength sigmoid(b), after the matrix has decayed by
    exp(decay_rate * softplus(a + dt_bias)).
    """
    assert (qkv.width, b.width, a.width) == (memory.channels, memory.value_heads, memory.value_heads)
    weights = {"conv": conv, "decay_rate": decay_rate, "dt_bias": dt_bias}
    shape = memory.value_heads, memory.value_size
    return Value("gated_delta", shape, {"qkv": qkv, "b": b, "a": a, **weights, "state": memory})


def route(scores: Value, active: int, *, normalize: bool) -> Value:
    """Each token's best experts, with their shares of a softmax over all. With `normalize`, those add up to 1."""
    return Value("route", (active, 3), {"scores": scores, "active": active, "normalize": normalize})


def dispatch(x: Value, routes: Value) -> Value:
    """A copy of each token for each of its experts. The copies are sorted by expert, until `combine`."""
    return Value("dispatch", (routes.shape[0], x.width), {"x": x, "routes": routes})


def expert_matmul(x: Value, matrix: Any, rows: int, routes: Value) -> Value:
    """The matrix is a stack of experts, with so many `rows` each."""
    return Value("matmul", (x.shape[0], rows), {"x": x, "matrix": matrix, "rows": rows, "routes": routes})


def expert_rows(table: Any, width: int, routes: Value) -> Value:
    """For each copy, its expert's row of a table: a bias, or a scale."""
    return Value("expert_rows", (routes.shape[0], width), {"table": table, "routes": routes})


def combine(x: Value, routes: Value) -> Value:
    """For each token, the sum of its experts' results by their shares."""
    return Value("combine", x.shape[1:], {"x": x, "routes": routes})
