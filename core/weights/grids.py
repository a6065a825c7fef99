"""GGUF's lowest-bit types (IQ1, IQ2 and IQ3), which look runs of weights up in a grid, as codes of 4 bits.

A grid's entries take at most eight values. So a code is the value's rank, plus 8 where it is negated.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf.quants import IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS

from core.weights.codes import Codes, Form, fields, half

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
