"""The small steps between matrix products. Each takes C-ordered float32 arrays and fills `out` if it has one."""

import numpy as np
from numba import float32, prange

from core.kernels.cpu.jit import parallel, serial
from core.kernels.cpu.scalars import inverse_root, sigmoid


@serial
def rms_norm(x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray) -> None:
    for t in range(len(x)):
        factor = inverse_root(x[t], len(weight), eps)
        for i in range(len(weight)):
            out[t, i] = x[t, i] * factor * weight[i]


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


@parallel
def swiglu(gate_up: np.ndarray, out: np.ndarray) -> None:
    size = out.shape[1]
    for t in prange(len(out)):
        gate, up = gate_up[t, :size], gate_up[t, size:]
        for i in range(size):
            out[t, i] = gate[i] * sigmoid(gate[i]) * up[i]


@parallel
def gelu_tanh(x: np.ndarray) -> None:
    for t in prange(len(x)):
        for i in range(x.shape[1]):
            value = x[t, i]
            x[t, i] = value * sigmoid(float32(1.5957691) * (value + float32(0.044715) * value * value * value))


@serial
def rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> None:
    """Turns `x` in place."""
    half = cos.shape[1]
    for t in range(len(x)):
        for head in range(x.shape[1]):
            a, b = x[t, head, :half], x[t, head, half:]
            for i in range(half):
                a[i], b[i] = a[i] * cos[t, i] - b[i] * sin[t, i], b[i] * cos[t, i] + a[i] * sin[t, i]
