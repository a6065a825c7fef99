"""GGUF's many quantised types, mapped onto the few forms that the kernels multiply.

The integer codes are kept. Only a K-quant's two-level scales are multiplied out, to 16-bit floats.
"""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf.quants import IQ4_NL, Q4_K

from core.weights.stored import Stored

TABLE = np.array(IQ4_NL.kvalues)


class Form(NamedTuple):
    """A weight is `scale * (code - zero) + offset`, with one scale and offset for each `group` of weights."""

    bits: int
    group: int
    offsets: bool = False
    table: bool = False
    """A code stands for its entry in `TABLE`, plus 128."""

    @property
    def value_bits(self) -> int:
        return 8 if self.table else self.bits

    @property
    def zero(self) -> int:
        return 0 if self.offsets else 1 << (self.value_bits - 1)


class Codes(NamedTuple):
    """Unsigned codes, one to a byte, with their scales and offsets."""

    codes: np.ndarray
    scales: np.ndarray
    offsets: np.ndarray | None = None


def _fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Split bytes into fields: each `run` bytes give all their lowest fields first, then the next higher."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return ((data.reshape(len(data), -1, 1, run) >> shifts) & ((1 << bits) - 1)).reshape(len(data), -1)


def _half(blocks: np.ndarray, at: int) -> np.ndarray:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def _q4_0(b: np.ndarray) -> Codes:
    return Codes(_fields(b[:, 2:], 4, 16), _half(b, 0))


def _q4_1(b: np.ndarray) -> Codes:
    return Codes(_fields(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))


def _q5_0(b: np.ndarray) -> Codes:
    return Codes(_fields(b[:, 6:], 4, 16) + _fields(b[:, 2:6], 1, 1) * 16 + 16, _half(b, 0))


def _q5_1(b: np.ndarray) -> Codes:
    return Codes(_fields(b[:, 8:], 4, 16) + _fields(b[:, 4:8], 1, 1) * 16, _half(b, 0), _half(b, 2))


def _q8_0(b: np.ndarray) -> Codes:
    return Codes(b[:, 2:] ^ 128, _half(b, 0))


def _q2_k(b: np.ndarray) -> Codes:
    return Codes(_fields(b[:, 16:80], 2, 32), _half(b, 80) * (b[:, :16] & 15), -_half(b, 82) * (b[:, :16] >> 4))


def _q3_k(b: np.ndarray) -> Codes:
    scales = (_fields(b[:, 96:104], 4, 8) + _fields(b[:, 104:108], 2, 4) * 16).view(np.int8) - 32
    return Codes(_fields(b[:, 32:96], 2, 32) + _fields(b[:, :32], 1, 32) * 4 + 4, _half(b, 108) * scales)


def _with_k_scales(b: np.ndarray, codes: np.ndarray) -> Codes:
    scales, minima = Q4_K.get_scale_min(b[:, 4:16])
    return Codes(codes, _half(b, 0) * scales, -_half(b, 2) * minima)


def _q4_k(b: np.ndarray) -> Codes:
    return _with_k_scales(b, _fields(b[:, 16:], 4, 32))


def _q5_k(b: np.ndarray) -> Codes:
    return _with_k_scales(b, _fields(b[:, 48:], 4, 32) + _fields(b[:, 16:48], 1, 32) * 16)


def _q6_k(b: np.ndarray) -> Codes:
    codes = _fields(b[:, :128], 4, 64) + _fields(b[:, 128:192], 2, 32) * 16
    return Codes(codes, _half(b, 208) * b[:, 192:208].view(np.int8))


def _iq4_xs(b: np.ndarray) -> Codes:
    scales = (_fields(b[:, 4:8], 4, 1) + _fields(b[:, 2:4], 2, 1) * 16).view(np.int8) - 32
    return Codes(_fields(b[:, 8:], 4, 16), _half(b, 0) * scales)


EIGHT_BITS = Form(8, 32)
_KEPT: dict[Kind, tuple[Form, Callable[[np.ndarray], Codes]]] = {
    Kind.Q4_0: (Form(4, 32), _q4_0),
    Kind.Q4_1: (Form(4, 32, offsets=True), _q4_1),
    Kind.Q4_K: (Form(4, 32, offsets=True), _q4_k),
    Kind.Q2_K: (Form(4, 16, offsets=True), _q2_k),
    Kind.Q3_K: (Form(4, 16), _q3_k),
    Kind.IQ4_NL: (Form(4, 32, table=True), _q4_0),
    Kind.IQ4_XS: (Form(4, 32, table=True), _iq4_xs),
    Kind.Q5_0: (Form(6, 32), _q5_0),
    Kind.Q5_1: (Form(6, 32, offsets=True), _q5_1),
    Kind.Q5_K: (Form(6, 32, offsets=True), _q5_k),
    Kind.Q6_K: (Form(6, 16), _q6_k),
    Kind.Q8_0: (EIGHT_BITS, _q8_0),
}
FORMS = tuple(dict.fromkeys(form for form, _ in _KEPT.values()))
FLOAT_KINDS = (Kind.F16, Kind.BF16, Kind.F32)


def form_of(kind: Kind) -> Form:
    """The form of a quantised type. One that has no form of its own is packed to 8 bits."""
    return _KEPT[kind][0] if kind in _KEPT else EIGHT_BITS


def read_codes(stored: Stored, start: int, stop: int) -> Codes:
    """Some rows of a quantised matrix, in the form that `form_of` names."""
    if stored.kind not in _KEPT:
        return _q8_0(gguf.quantize(stored.floats(start, stop).reshape(-1, 32), Kind.Q8_0))
    return _KEPT[stored.kind][1](stored.read(start, stop).reshape(-1, gguf.GGML_QUANT_SIZES[stored.kind][1]))
