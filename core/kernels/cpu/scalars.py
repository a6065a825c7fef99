"""Functions of one number, written so that LLVM can turn a loop over them into vector code."""

from typing import Any

import numpy as np
from numba import float32, int32, types
from numba.extending import intrinsic

from core.kernels.cpu.jit import helper


@intrinsic
def _same_bits(_: Any, number: Any) -> Any:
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
    return power * _same_bits(int32((int32(whole) + 127) << 23))


@helper
def sigmoid(x: Any) -> Any:
    return float32(1) / (float32(1) + exp(-x))


@helper
def half_bits(x: Any) -> Any:
    """The bits of the nearest finite float16."""
    size = _same_bits(min(abs(x), float32(65504)) * float32(2.0**-112))
    return np.uint16((size + 0x1000) >> 13 | (_same_bits(x) >> 16 & 0x8000))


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
    most = _flipped(_same_bits(float32(floor)))
    for i in range(len(row)):
        most = max(most, _flipped(_same_bits(row[i])))
    return _same_bits(_flipped(most))
