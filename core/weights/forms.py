"""GGUF's many quantized types, mapped onto the few forms that the kernels multiply.

The integer codes are kept. Only a K-quant's two-level scales are multiplied out, to 16-bit floats.
"""

from collections.abc import Callable

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf.quants import IQ4_NL, MXFP4, Q4_K

from core.weights.codes import Codes, Form, fields, half
from core.weights.grids import GRID_TYPES
from core.weights.stored import Stored


def _q4_0(b: np.ndarray) -> Codes:
    return Codes(fields(b[:, 2:], 4, 16), half(b, 0))


def _q4_1(b: np.ndarray) -> Codes:
    return Codes(fields(b[:, 4:], 4, 16), half(b, 0), half(b, 2))


def _q5_0(b: np.ndarray) -> Codes:
    return Codes(fields(b[:, 6:], 4, 16) + fields(b[:, 2:6], 1, 1) * 16 + 16, half(b, 0))


def _q5_1(b: np.ndarray) -> Codes:
    return Codes(fields(b[:, 8:], 4, 16) + fields(b[:, 4:8], 1, 1) * 16, half(b, 0), half(b, 2))


def _q8_0(b: np.ndarray) -> Codes:
    return Codes(b[:, 2:] ^ 128, half(b, 0))


def _q2_k(b: np.ndarray) -> Codes:
    return Codes(fields(b[:, 16:80], 2, 32), half(b, 80) * (b[:, :16] & 15), -half(b, 82) * (b[:, :16] >> 4))


def _q3_k(b: np.ndarray) -> Codes:
    scales = (fields(b[:, 96:104], 4, 8) + fields(b[:, 104:108], 2, 4) * 16).view(np.int8) - 32
    return Codes(fields(b[:, 32:96], 2, 32) + fields(b[:, :32], 1, 32) * 4 + 4, half(b, 108) * scales)


def _with_k_scales(b: np.ndarray, codes: np.ndarray) -> Codes:
    scales, minima = Q4_K.get_scale_min(b[:, 4:16])
    return Codes(codes, half(b, 0) * scales, -half(b, 2) * minima)


def _q4_k(b: np.ndarray) -> Codes:
    return _with_k_scales(b, fields(b[:, 16:], 4, 32))


def _q5_k(b: np.ndarray) -> Codes:
    return _with_k_scales(b, fields(b[:, 48:], 4, 32) + fields(b[:, 16:48], 1, 32) * 16)


def _q6_k(b: np.ndarray) -> Codes:
    codes = fields(b[:, :128], 4, 64) + fields(b[:, 128:192], 2, 32) * 16
    return Codes(codes, half(b, 208) * b[:, 192:208].view(np.int8))


def _iq4_xs(b: np.ndarray) -> Codes:
    scales = (fields(b[:, 4:8], 4, 1) + fields(b[:, 2:4], 2, 1) * 16).view(np.int8) - 32
    return Codes(fields(b[:, 8:], 4, 16), half(b, 0) * scales)


def _mxfp4(b: np.ndarray) -> Codes:
    return Codes(fields(b[:, 1:], 4, 16), MXFP4.e8m0_to_fp32_half(b[:, :1]))


EIGHT_BITS = Form(8, 32)
_KEPT: dict[Kind, tuple[Form, Callable[[np.ndarray], Codes]]] = {
    Kind.Q4_0: (Form(4, 32), _q4_0),
    Kind.Q4_1: (Form(4, 32, offsets=True), _q4_1),
    Kind.Q4_K: (Form(4, 32, offsets=True), _q4_k),
    Kind.Q2_K: (Form(4, 16, offsets=True), _q2_k),
    Kind.Q3_K: (Form(4, 16), _q3_k),
    Kind.IQ4_NL: (Form(4, 32, table=IQ4_NL.kvalues), _q4_0),
    Kind.IQ4_XS: (Form(4, 32, table=IQ4_NL.kvalues), _iq4_xs),
    Kind.Q5_0: (Form(6, 32), _q5_0),
    Kind.Q5_1: (Form(6, 32, offsets=True), _q5_1),
    Kind.Q5_K: (Form(6, 32, offsets=True), _q5_k),
    Kind.Q6_K: (Form(6, 16), _q6_k),
    Kind.Q8_0: (EIGHT_BITS, _q8_0),
    Kind.MXFP4: (Form(4, 32, table=MXFP4.kvalues), _mxfp4),
    **GRID_TYPES,
}
FORMS = tuple(dict.fromkeys(form.compiled for form, _ in _KEPT.values()))
FLOAT_KINDS = (Kind.F16, Kind.BF16, Kind.F32)


def form_of(kind: Kind) -> Form:
    """The form of a quantized type. One that has no form of its own is packed to 8 bits."""
    return _KEPT[kind][0] if kind in _KEPT else EIGHT_BITS


def read_codes(stored: Stored, start: int, stop: int) -> Codes:
    """Some rows of a quantized matrix, in the form that `form_of` names."""
    if stored.kind not in _KEPT:
        return _q8_0(stored.converted(Kind.Q8_0).read(start, stop).reshape(-1, gguf.GGML_QUANT_SIZES[Kind.Q8_0][1]))
    return _KEPT[stored.kind][1](stored.read(start, stop).reshape(-1, gguf.GGML_QUANT_SIZES[stored.kind][1]))
