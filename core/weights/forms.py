"""GGUF's many quantized types, mapped onto the few forms that the kernels multiply.

The integer codes are kept. Two-level scales are multiplied out to 16-bit floats, unless the form is `factored`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf.quants import IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, IQ4_NL, MXFP4, Q4_K

from core.weights.affine import Affine, unpack
from core.weights.stored import Stored


class Form(NamedTuple):
    """A weight is `scale * (code - zero) + offset`, with one scale and offset for each `group` of weights."""

    bits: int
    group: int
    offsets: bool = False
    table: tuple[int, ...] = ()
    """If there is one, a code stands for its entry here, plus `zero`."""
    small_table: bool = False  # whether no entry is beyond 15, which spares AVX2 half of its work
    factored: bool = False
    """Whether scales and offsets are signed bytes, times a factor for every 256 weights, as in a K-quant's file."""

    @property
    def value_bits(self) -> int:
        return 5 if self.small_table else 8 if self.table else self.bits

    @property
    def zero(self) -> int:
        return 0 if self.offsets else 1 << (self.value_bits - 1)

    @property
    def compiled(self) -> "Form":
        """A table's entries are data, so forms that differ only in those share their machine code."""
        return self._replace(table=(0,) * len(self.table))


class Codes(NamedTuple):
    """Unsigned codes, one to a byte, with their scales and offsets."""

    codes: np.ndarray
    scales: np.ndarray
    offsets: np.ndarray | None = None
    factors: np.ndarray | None = None  # of the scales, and then of the offsets

    def multiplied_out(self) -> "Codes":
        if self.factors is None:
            return self
        offsets = None if self.offsets is None else self.offsets * self.factors[:, 1:]
        return Codes(self.codes, self.scales * self.factors[:, :1], offsets)


def fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Split bytes into fields: each `run` bytes give all their lowest fields first, then the next higher."""
    whole = np.ascontiguousarray(data)
    mask = (1 << bits) - 1
    runs = np.empty((whole.size // run, 8 // bits), f"V{run}")  # NumPy is slow over many short rows, but not over these
    for place in range(8 // bits):
        runs[:, place] = (whole >> (place * bits) & mask).view(runs.dtype).ravel()
    return runs.view(np.uint8).reshape(len(data), -1)


def half(blocks: np.ndarray, at: int) -> np.ndarray:
    """The float16 at this byte of each block."""
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


# GGUF's lowest-bit types (IQ1, IQ2 and IQ3), which look runs of weights up in a grid, as codes of 4 bits.
# A grid's entries take at most eight values. So a code is the value's rank, plus 8 where it is negated.

NEGATED = 8
_BYTES = np.arange(256, dtype=np.uint8)[:, None]
_SIGN_RUNS = (np.unpackbits(_BYTES, 1, bitorder="little") * np.uint8(NEGATED)).view(np.uint64).ravel()
_WITH_PARITY = np.frombuffer(IQ2_XXS.ksigns, np.uint8)  # seven signs, and an eighth that follows from them


@cache
def _ranks(grid_type: Any) -> np.ndarray:
    """Each entry of a grid as one integer, with a byte for each weight."""
    grid_type.init_grid()
    ranks = np.searchsorted(grid_type.grid_map, grid_type.grid.reshape(grid_type.grid_shape)).astype(np.uint8)
    return ranks.view(f"u{ranks.shape[1]}").ravel()


def _codes(grid_type: Any, entries: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """`signs` has a bit for each weight."""
    ranks = _ranks(grid_type).take(entries).reshape(len(entries), -1).view(np.uint8)
    return ranks | _SIGN_RUNS.take(signs).reshape(len(entries), -1).view(np.uint8)


def _parts(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The lowest `count` fields of each word."""
    shifts = np.arange(count, dtype=words.dtype) * bits
    return (words[..., None] >> shifts & (1 << bits) - 1).reshape(len(words), -1)


def _odd(numbers: np.ndarray) -> np.ndarray:
    return 2 * numbers.astype(np.float32) + 1


def _joined(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return low | high.astype(np.uint16) << 8


def _iq2_xxs(b: np.ndarray) -> Codes:
    entries = b[:, 2:].reshape(len(b), -1, 8)[..., :4]
    words = b[:, 2:].view(np.uint32)[:, 1::2]
    return Codes(_codes(IQ2_XXS, entries, _WITH_PARITY.take(_parts(words, 7, 4))), half(b, 0) * _odd(words >> 28) / 8)


def _iq2_xs(b: np.ndarray) -> Codes:
    words = b[:, 2:66].view(np.uint16)
    return Codes(
        _codes(IQ2_XS, words & 511, _WITH_PARITY.take(words >> 9)), half(b, 0) * _odd(fields(b[:, 66:], 4, 1)) / 8
    )


def _iq2_s(b: np.ndarray) -> Codes:
    entries = _joined(b[:, 2:34], fields(b[:, 66:74], 2, 1))
    return Codes(_codes(IQ2_S, entries, b[:, 34:66]), half(b, 0) * _odd(fields(b[:, 74:], 4, 1)) / 8)


def _iq3_xxs(b: np.ndarray) -> Codes:
    words = b[:, 66:].view(np.uint32)
    return Codes(
        _codes(IQ3_XXS, b[:, 2:66], _WITH_PARITY.take(_parts(words, 7, 4))), half(b, 0) * _odd(words >> 28) / 4
    )


def _iq3_s(b: np.ndarray) -> Codes:
    entries = _joined(b[:, 2:66], fields(b[:, 66:74], 1, 1))
    return Codes(_codes(IQ3_S, entries, b[:, 74:106]), half(b, 0) * _odd(fields(b[:, 106:], 4, 1)))


def _iq1_s(b: np.ndarray) -> Codes:
    words = b[:, 34:].view(np.uint16)
    lowered = np.repeat(words >> 15, 4, 1) * 255
    return Codes(
        _codes(IQ1_S, _joined(b[:, 2:34], _parts(words, 3, 4)), lowered), half(b, 0) * _odd(words >> 12 & 7) / 8
    )


def _iq1_m(b: np.ndarray) -> Codes:
    highs = fields(b[:, 32:48], 4, 1)
    words = b[:, 48:].view(np.uint16)
    scale_bits = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), 1, keepdims=True)
    codes = _codes(IQ1_S, _joined(b[:, :32], highs & 7), (highs >> 3) * 255)
    return Codes(codes, scale_bits.view(np.float16) * _odd(_parts(words, 3, 4)) / 8)


def _table(values: tuple[int, ...], negated: tuple[int, ...] | None = None) -> tuple[int, ...]:
    padding = (0,) * (NEGATED - len(values))
    return (*values, *padding, *(negated or (-value for value in values)), *padding)


_IQ1 = _table((-7, 1, 9), negated=(-9, -1, 7))  # in eighths: -1, 0 and 1, with an eighth added or taken off
GRID_TYPES: dict[Kind, tuple[Form, Callable[[np.ndarray], Codes]]] = {
    Kind.IQ1_S: (Form(4, 32, table=_IQ1), _iq1_s),
    Kind.IQ1_M: (Form(4, 16, table=_IQ1), _iq1_m),
    Kind.IQ2_XXS: (Form(4, 32, table=_table(IQ2_XXS.grid_map)), _iq2_xxs),
    Kind.IQ2_XS: (Form(4, 16, table=_table(IQ2_XS.grid_map)), _iq2_xs),
    Kind.IQ2_S: (Form(4, 16, table=_table(IQ2_S.grid_map)), _iq2_s),
    Kind.IQ3_XXS: (Form(4, 32, table=_table(IQ3_XXS.grid_map)), _iq3_xxs),
    Kind.IQ3_S: (Form(4, 32, table=_table(IQ3_S.grid_map)), _iq3_s),
}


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
    return Codes(codes, scales, minima, np.hstack([half(b, 0), -half(b, 2)]))


def _q4_k(b: np.ndarray) -> Codes:
    return _with_k_scales(b, fields(b[:, 16:], 4, 32))


def _q5_k(b: np.ndarray) -> Codes:
    return _with_k_scales(b, fields(b[:, 48:], 4, 32) + fields(b[:, 16:48], 1, 32) * 16)


def _q6_k(b: np.ndarray) -> Codes:
    codes = fields(b[:, :128], 4, 64) + fields(b[:, 128:192], 2, 32) * 16
    return Codes(codes, b[:, 192:208].view(np.int8), factors=half(b, 208))


def _iq4_xs(b: np.ndarray) -> Codes:
    scales = (fields(b[:, 4:8], 4, 1) + fields(b[:, 2:4], 2, 1) * 16).view(np.int8) - 32
    return Codes(fields(b[:, 8:], 4, 16), half(b, 0) * scales)


def _mxfp4(b: np.ndarray) -> Codes:
    return Codes(fields(b[:, 1:], 4, 16), MXFP4.e8m0_to_fp32_half(b[:, :1]))


EIGHT_BITS = Form(8, 32)
_KEPT: dict[Kind, tuple[Form, Callable[[np.ndarray], Codes]]] = {
    Kind.Q4_0: (Form(4, 32), _q4_0),
    Kind.Q4_1: (Form(4, 32, offsets=True), _q4_1),
    Kind.Q4_K: (Form(4, 32, offsets=True, factored=True), _q4_k),
    Kind.Q2_K: (Form(4, 16, offsets=True), _q2_k),
    Kind.Q3_K: (Form(4, 16), _q3_k),
    Kind.IQ4_NL: (Form(4, 32, table=IQ4_NL.kvalues), _q4_0),
    Kind.IQ4_XS: (Form(4, 32, table=IQ4_NL.kvalues), _iq4_xs),
    Kind.Q5_0: (Form(6, 32), _q5_0),
    Kind.Q5_1: (Form(6, 32, offsets=True), _q5_1),
    Kind.Q5_K: (Form(6, 32, offsets=True, factored=True), _q5_k),
    Kind.Q6_K: (Form(6, 16, factored=True), _q6_k),
    Kind.Q8_0: (EIGHT_BITS, _q8_0),
    Kind.MXFP4: (Form(4, 32, table=MXFP4.kvalues, small_table=True), _mxfp4),
    **GRID_TYPES,
}
FORMS = tuple(dict.fromkeys(form.compiled for form, _ in _KEPT.values()))
FLOAT_KINDS = (Kind.F16, Kind.BF16, Kind.F32)


def form_of(kind: Kind | Affine) -> Form:
    """The form of a quantized type. One that has no form of its own is quantized to 8 bits."""
    if isinstance(kind, Affine):
        return EIGHT_BITS if kind.bits == 8 else Form(4 if kind.bits <= 4 else 6, 32, offsets=True)
    return _KEPT[kind][0] if kind in _KEPT else EIGHT_BITS


def read_codes(stored: Stored, start: int, stop: int) -> Codes:
    """Some rows of a quantized matrix, in the form that `form_of` names."""
    if isinstance(stored.kind, Affine) and stored.kind.bits < 8:
        packed, scales, offsets = stored.kind.groups(stored.read(start, stop))
        return Codes(
            unpack(packed, stored.kind.bits), *(x.repeat(stored.kind.group // 32, 1) for x in (scales, offsets))
        )
    if isinstance(stored.kind, Affine) or stored.kind not in _KEPT:
        return _q8_0(stored.converted(Kind.Q8_0).read(start, stop).reshape(-1, gguf.GGML_QUANT_SIZES[Kind.Q8_0][1]))
    return _KEPT[stored.kind][1](stored.read(start, stop).reshape(-1, gguf.GGML_QUANT_SIZES[stored.kind][1]))
