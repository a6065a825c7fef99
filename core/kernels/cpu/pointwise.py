"""The small operations between matmuls. Their operands are float32 [tokens, heads, size], with any strides.

The functions of one number are written so that LLVM can turn a loop over them into vector code.
"""

from typing import Any

import numpy as np
from numba import float32, int32, types
from numba.extending import intrinsic

from core.kernels.cpu.jit import dense, helper, kernel, share
from core.kernels.ops import ACTIVATIONS

SILU, SIGMOID, TANH, SIGNED_SQRT, GELU_TANH, GELU = range(len(ACTIVATIONS))
EXPERT, TOKEN, SHARE = range(3)  # the columns of routes, whose rows are sorted by expert


@intrinsic
def same_bits(_: Any, number: Any) -> Any:
    """A float32 as the int32 with the same bits, or the other way round."""
    other = types.int32 if number == types.float32 else types.float32
    return other(number), lambda context, builder, _, values: builder.bitcast(values[0], context.get_value_type(other))


@helper
def exp(x: Any) -> Any:
    """e to the x, within 3 parts in ten million for ordinary x. The C library's would be a call for each number."""
    twos = min(max(x * float32(1.44269504), float32(-100)), float32(100))  # far from denormals, which are slow
    whole = np.rint(twos)
    rest = twos - whole
    power = float32(1.5403530e-4) * rest + float32(1.3333558e-3)
    power = power * rest + float32(9.6181291e-3)
    power = power * rest + float32(5.5504109e-2)
    power = power * rest + float32(2.4022651e-1)
    power = power * rest + float32(6.9314718e-1)
    power = power * rest + float32(1)
    return power * same_bits(int32((int32(whole) + 127) << 23))


@helper
def sigmoid(x: Any) -> Any:
    return float32(1) / (float32(1) + exp(-x))


@helper
def half_bits(x: Any) -> Any:
    """The bits of the nearest finite float16."""
    size = same_bits(min(abs(x), float32(65504)) * float32(2.0**-112))
    return np.uint16((size + 0x1000) >> 13 | (same_bits(x) >> 16 & 0x8000))


@helper
def from_half_bits(bits: Any) -> Any:
    size = same_bits(int32((int32(bits) & 0x7FFF) << 13)) * float32(2.0**112)
    return -size if bits & 0x8000 else size


@helper
def inverse_root(row: Any, divisor: Any, eps: Any) -> Any:
    """1 / sqrt(sum of squares / divisor + eps): the factor of an RMS or an L2 norm."""
    total = float32(0)
    for i in range(len(row)):
        total += row[i] * row[i]
    return float32(1 / np.sqrt(total / divisor + eps))


@helper
def _flipped(bits: Any) -> Any:
    """A float's bits as an integer that sorts as the float does, or the other way round."""
    return int32(bits ^ (int32(bits >> 31) & 0x7FFFFFFF))


@helper
def highest(row: Any, floor: Any) -> Any:
    """Compared as integers: LLVM makes no vector code of a maximum of floats."""
    most = _flipped(same_bits(float32(floor)))
    for i in range(len(row)):
        most = max(most, _flipped(same_bits(row[i])))
    return same_bits(_flipped(most))


@helper
def _normal_share(x: Any) -> Any:
    """The share of a standard normal distribution below x, to seven places (Abramowitz and Stegun, 7.1.26)."""
    t = float32(1) / (float32(1) + float32(0.23164189) * abs(x))
    series = (float32(0.5307027) * t - float32(0.726576)) * t + float32(0.7107069)
    tail = ((series * t - float32(0.14224837)) * t + float32(0.1274148)) * t * exp(float32(-0.5) * x * x)
    return float32(1) - tail if x > 0 else tail


@helper
def copy_row(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@kernel
def rms_norm(thread: int, threads: int, x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray) -> None:
    for t in range(*share(len(x), thread, threads)):
        for head in range(x.shape[1]):
            row, target = dense(x[t, head]), dense(out[t, head])
            factor = inverse_root(row, len(row), eps)
            for i in range(len(row)):
                target[i] = row[i] * factor * weight[i]


@kernel
def layer_norm(
    thread: int, threads: int, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float, out: np.ndarray
) -> None:
    size = len(weight)
    for t in range(*share(len(x), thread, threads)):
        for head in range(x.shape[1]):
            row, target = dense(x[t, head]), dense(out[t, head])
            total = float32(0)
            for i in range(size):
                total += row[i]
            for i in range(size):
                target[i] = row[i] - total / float32(size)
            factor = inverse_root(target, size, eps)
            for i in range(size):
                target[i] = target[i] * factor * weight[i] + bias[i]


@helper
def _activate(kind: int, x: np.ndarray, out: np.ndarray) -> None:
    if kind == SILU:
        for i in range(len(x)):
            out[i] = x[i] * sigmoid(x[i])
    elif kind == SIGMOID:
        for i in range(len(x)):
            out[i] = sigmoid(x[i])
    elif kind == TANH:
        for i in range(len(x)):
            out[i] = float32(2) * sigmoid(float32(2) * x[i]) - float32(1)
    elif kind == SIGNED_SQRT:
        for i in range(len(x)):
            out[i] = np.sqrt(max(abs(x[i]), float32(1e-6))) * (float32(x[i] > 0) - float32(x[i] < 0))
    elif kind == GELU_TANH:
        for i in range(len(x)):
            out[i] = x[i] * sigmoid(float32(1.5957691) * (x[i] + float32(0.044715) * x[i] * x[i] * x[i]))
    else:
        for i in range(len(x)):
            out[i] = x[i] * _normal_share(x[i])


@kernel
def activation(
    thread: int, threads: int, kind: int, x: np.ndarray, gates: int, times: np.ndarray, out: np.ndarray
) -> None:
    """If it `gates`, the result is multiplied by `times`."""
    for t in range(*share(len(x), thread, threads)):
        for head in range(x.shape[1]):
            other, target = dense(times[t, head]), dense(out[t, head])
            _activate(kind, dense(x[t, head]), target)
            for i in range(len(target) if gates else 0):
                target[i] *= other[i]


@kernel
def add(thread: int, threads: int, x: np.ndarray, y: np.ndarray, out: np.ndarray) -> None:
    for t in range(*share(len(x), thread, threads)):
        for head in range(x.shape[1]):
            row, other, target = dense(x[t, head]), dense(y[t, head]), dense(out[t, head])
            for i in range(len(row)):
                target[i] = row[i] + other[i]


@kernel
def scale(thread: int, threads: int, x: np.ndarray, factor: float, offset: float, out: np.ndarray) -> None:
    for t in range(*share(len(x), thread, threads)):
        for head in range(x.shape[1]):
            row, target = dense(x[t, head]), dense(out[t, head])
            for i in range(len(row)):
                target[i] = row[i] * float32(factor) + float32(offset)


@kernel
def clamp(thread: int, threads: int, x: np.ndarray, low: float, high: float, out: np.ndarray) -> None:
    for t in range(*share(len(x), thread, threads)):
        for head in range(x.shape[1]):
            row, target = dense(x[t, head]), dense(out[t, head])
            for i in range(len(row)):
                target[i] = min(max(row[i], float32(low)), float32(high))


@kernel
def multiply(thread: int, threads: int, x: np.ndarray, y: np.ndarray, out: np.ndarray) -> None:
    for t in range(*share(len(x), thread, threads)):
        for head in range(x.shape[1]):
            row, other, target = dense(x[t, head]), dense(y[t, head % y.shape[1]]), dense(out[t, head])
            for i in range(len(row)):
                target[i] = row[i] * (other[i] if len(other) > 1 else other[0])


@kernel
def rope(thread: int, threads: int, x: np.ndarray, angles: np.ndarray, out: np.ndarray) -> None:
    pairs = angles.shape[2] // 2
    for t in range(*share(len(x), thread, threads)):
        cos, sin = dense(angles[t, 0]), dense(angles[t, 0, pairs:])
        for head in range(x.shape[1]):
            a, b, target = dense(x[t, head]), dense(x[t, head, pairs:]), dense(out[t, head])
            for i in range(pairs):
                target[i] = a[i] * cos[i] - b[i] * sin[i]
            target = target[pairs:]
            for i in range(pairs):
                target[i] = b[i] * cos[i] + a[i] * sin[i]
            copy_row(b[pairs:], target[pairs:])


@kernel
def choose_experts(thread: int, threads: int, scores: np.ndarray, normalize: int, chosen: np.ndarray) -> None:
    """Fills [tokens, active, 3] with routes, in the order of the tokens."""
    odds = np.empty(scores.shape[2], np.float32)
    for t in range(*share(len(scores), thread, threads)):
        row = dense(scores[t, 0])
        peak = highest(row, -1e30)
        total = taken = float32(0)
        for i in range(len(row)):
            odds[i] = exp(row[i] - peak)
            total += odds[i]
        for place in range(chosen.shape[1]):
            best = 0
            for i in range(len(odds)):
                best = i if odds[i] > odds[best] else best
            chosen[t, place, EXPERT], chosen[t, place, TOKEN], chosen[t, place, SHARE] = best, t, odds[best]
            taken += odds[best]
            odds[best] = -1
        for place in range(chosen.shape[1]):
            chosen[t, place, SHARE] /= taken if normalize else total


@kernel
def sort_routes(thread: int, threads: int, chosen: np.ndarray, experts: int, routes: np.ndarray) -> None:
    """A counting sort by expert, on one thread. Both arrays are [tokens * active, 3]."""
    places = np.zeros(experts + 1, np.int64)
    for row in range(len(chosen)):
        places[int(chosen[row, EXPERT]) + 1] += 1
    for expert in range(experts):
        places[expert + 1] += places[expert]
    for row in range(len(chosen)):
        expert = int(chosen[row, EXPERT])
        copy_row(dense(chosen[row]), dense(routes[places[expert]]))
        places[expert] += 1


@kernel
def dispatch(thread: int, threads: int, x: np.ndarray, routes: np.ndarray, by: int, out: np.ndarray) -> None:
    """Each route's row of `x`, by its `TOKEN` or its `EXPERT`. Here and in `combine`, all arrays are plain rows."""
    for row in range(*share(len(routes), thread, threads)):
        copy_row(dense(x[int(routes[row, by])]), dense(out[row]))


@kernel
def combine(thread: int, threads: int, x: np.ndarray, routes: np.ndarray, out: np.ndarray) -> None:
    first, stop = share(len(out), thread, threads)
    for t in range(first, stop):
        dense(out[t])[:] = 0
    for row in range(len(routes)):
        t = int(routes[row, TOKEN])
        if first <= t < stop:
            source, target, weight = dense(x[row]), dense(out[t]), routes[row, SHARE]
            for i in range(len(source)):
                target[i] += weight * source[i]
