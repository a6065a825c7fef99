"""The small steps between matrix products. Each takes C-ordered float32 arrays and fills `out` if it has one."""

import numpy as np
from numba import float32, prange

from core.kernels.cpu.jit import WORTH_THREADS, helper, parallel, serial
from core.kernels.cpu.scalars import inverse_root, sigmoid


@serial
def rms_norm(x: np.ndarray, weight: np.ndarray, eps: float) -> np.ndarray:
    out = np.empty_like(x)
    for t in range(len(x)):
        factor = inverse_root(x[t], len(weight), eps)
        for i in range(len(weight)):
            out[t, i] = x[t, i] * factor * weight[i]
    return out


@parallel
def layer_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float, out: np.ndarray) -> None:
    size = len(weight)
    for t in prange(len(x)):
        mean = float32(0)
        for i in range(size):
            mean += x[t, i]
        for i in range(size):
            out[t, i] = x[t, i] - mean / float32(size)
        factor = inverse_root(out[t], size, eps)
        for i in range(size):
            out[t, i] = out[t, i] * factor * weight[i] + bias[i]


@helper
def _swiglu_row(gate_up: np.ndarray, out: np.ndarray) -> None:
    gate = gate_up[: len(out)]
    up = gate_up[len(out) :]
    for i in range(len(out)):
        out[i] = gate[i] * sigmoid(gate[i]) * up[i]


@parallel
def swiglu(gate_up: np.ndarray) -> np.ndarray:
    out = np.empty((len(gate_up), gate_up.shape[1] // 2), np.float32)
    if len(out) < WORTH_THREADS:
        for t in range(len(out)):
            _swiglu_row(gate_up[t], out[t])
    else:
        for t in prange(len(out)):
            _swiglu_row(gate_up[t], out[t])
    return out


@parallel
def gelu_tanh(x: np.ndarray) -> None:
    for t in prange(len(x)):
        for i in range(x.shape[1]):
            value = x[t, i]
            x[t, i] = value * sigmoid(float32(1.5957691) * (value + float32(0.044715) * value * value * value))


@helper
def _rotate_head(head: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> None:
    a = head[: len(cos)]
    b = head[len(cos) :]
    for i in range(len(cos)):
        a[i], b[i] = a[i] * cos[i] - b[i] * sin[i], b[i] * cos[i] + a[i] * sin[i]


@serial
def rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> None:
    """Turns `x` in place."""
    for t in range(len(x)):
        for head in range(x.shape[1]):
            _rotate_head(x[t, head], cos[t], sin[t])


@helper
def _copy_head(source: np.ndarray, norms: np.ndarray, which: int, eps: float, out: np.ndarray) -> None:
    """Through the norm `norms[which]`, if there is one."""
    if which < len(norms):
        factor = inverse_root(source, len(source), eps)
        for i in range(len(source)):
            out[i] = source[i] * factor * norms[which, i]
    else:
        for i in range(len(source)):
            out[i] = source[i]


@serial
def split_heads(
    x: np.ndarray,
    heads: int,
    key_heads: int,
    norms: np.ndarray,
    eps: float,
    rotates: bool,
    cos: np.ndarray,
    sin: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An attention layer's projections, [tokens, all heads, size], as queries, keys and values."""
    tokens, rows, size = x.shape
    first_key = rows - 2 * key_heads
    q = np.empty((tokens, heads, size), np.float32)
    k, v = np.empty((tokens, key_heads, size), np.float32), np.empty((tokens, key_heads, size), np.float32)
    for t in range(tokens):
        for head in range(heads):
            _copy_head(x[t, head * (first_key // heads)], norms, 0, eps, q[t, head])  # passing over any gates
            if rotates:
                _rotate_head(q[t, head], cos[t], sin[t])
        for head in range(key_heads):
            _copy_head(x[t, first_key + head], norms, 1, eps, k[t, head])
            _copy_head(x[t, first_key + key_heads + head], norms, 2, eps, v[t, head])
            if rotates:
                _rotate_head(k[t, head], cos[t], sin[t])
    return q, k, v


@serial
def gate_heads(out: np.ndarray, projected: np.ndarray) -> None:
    """Multiplies each head of `out` by the sigmoid of the gate that follows its query in `projected`."""
    tokens, heads, size = out.shape
    for t in range(tokens):
        for head in range(heads):
            gate = projected[t, (2 * head + 1) * size :]
            for i in range(size):
                out[t, head, i] *= sigmoid(gate[i])
