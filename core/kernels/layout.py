"""How weights lie in memory, a CPU's or a GPU's: in tiles of 16 rows, so that one vector holds
the same columns of all 16.

A float tile is [columns, 16]. A quantized tile is a row of blocks of 32 columns. A block holds `bits` vectors of
codes, then a vector of float16 scales for each group, then as many of offsets if the form has them. A quad is four
neighbouring codes of a row. With 4 bits a word holds two quads; with 6 bits three words hold three quads in their low
bits and a fourth in their top two.

In a factored form the scales and offsets are bytes, and each eight blocks follow a vector of float16 factors for
either. That saves a thirteenth of the memory. A GPU's kernels take the scales multiplied out.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from core.kernels.threads import available_cores
from core.weights.affine import Affine
from core.weights.forms import FLOAT_KINDS, Codes, Form, form_of, read_codes
from core.weights.stored import Stored

LANES = 16
BLOCK = 32
FACTORED_BLOCKS = 8
MAX_WORKERS = 4
SIGN_BITS = 0x80808080
Layout = Form | Kind


def layout_of(kind: Kind | Affine, *, factored: bool = True) -> Layout:
    if isinstance(kind, Kind) and kind in FLOAT_KINDS:
        return kind
    return form_of(kind) if factored else form_of(kind)._replace(factored=False)


def block_type(form: Form) -> np.dtype:
    groups = ((1 + form.offsets) * BLOCK // form.group, LANES)
    scales = ("scales", np.int8 if form.factored else np.float16, groups)
    return np.dtype([("words", np.uint32, (form.bits, LANES)), scales])


def run_type(form: Form) -> np.dtype:
    """The blocks that share their factors; or one block, with none."""
    factors = ("factors", np.float16, (form.factored * (1 + form.offsets), LANES))
    return np.dtype([factors, ("blocks", block_type(form), (FACTORED_BLOCKS if form.factored else 1,))])


def tile_bytes(layout: Layout, columns: int) -> int:
    if isinstance(layout, Form):
        return columns // BLOCK // (FACTORED_BLOCKS if layout.factored else 1) * run_type(layout).itemsize
    return columns * LANES * gguf.GGML_QUANT_SIZES[layout][1]


def tiled_bytes(stored: Stored, *, factored: bool = True) -> int:
    return stored.rows * tile_bytes(layout_of(stored.kind, factored=factored), stored.columns) // LANES


@dataclass(frozen=True)
class Tiles:
    """Rows of one layout. The last tile is filled up with zeros."""

    layout: Layout
    rows: int
    tiles: np.ndarray  # uint8 [tiles, bytes]
    signed: bool  # whether codes of 8 bits are kept less 128

    @classmethod
    def of(cls, parts: Sequence[Stored], *, signed: bool = False, factored: bool = True) -> "Tiles":
        """Stack parts of one layout. Only the last may end inside a tile."""
        layout = layout_of(parts[0].kind, factored=factored)
        rows = sum(part.rows for part in parts)
        tiles = parts[0].kept(repr((layout, rows, signed)), lambda: _filled(layout, parts, signed))
        return cls(layout, rows, tiles, signed)

    @classmethod
    def runs(cls, parts: Sequence[Stored], *, signed: bool = False, factored: bool = True) -> list["Tiles"]:
        """Stack parts in as few runs of one layout as their mix of types allows."""
        layout = partial(layout_of, factored=factored)
        groups: list[list[Stored]] = []
        for before, part in zip([None, *parts], parts, strict=False):
            if before and before.rows % LANES == 0 and layout(before.kind) == layout(part.kind):
                groups[-1].append(part)
            else:
                groups.append([part])
        return [cls.of(group, signed=signed, factored=factored) for group in groups]

    def floats(self, rows: Sequence[int]) -> np.ndarray:
        """The given rows as float32: an embedding, and the reference for the matmuls."""
        tile, lane = np.divmod(rows, LANES)
        if not isinstance(self.layout, Form):
            numbers = self.tiles.view(_bits_type(self.layout)).reshape(len(self.tiles), -1, LANES)[tile, :, lane]
            return gguf.dequantize(numbers.view(np.uint8), self.layout)
        form = self.layout
        runs = self._runs
        words = runs["blocks"]["words"][tile, ..., lane]
        if self.signed and form.bits == 8:
            words ^= SIGN_BITS
        codes = _split_words(words, form.bits).view(np.uint8)
        scales = runs["blocks"]["scales"][tile, ..., lane].astype(np.float32)
        scales = scales.reshape(*scales.shape[:-1], 1 + form.offsets, -1, 1)
        if form.factored:
            scales *= runs["factors"][tile, ..., lane][:, :, None, :, None, None]
        levels = np.array(form.table, np.float32)[codes] if form.table else codes.astype(np.float32) - form.zero
        values = scales[:, :, :, 0] * levels.reshape(*scales.shape[:3], -1, form.group)
        if form.offsets:
            values += scales[:, :, :, 1]
        return np.asarray(values).reshape(len(rows), -1)

    @cached_property
    def _runs(self) -> np.ndarray:
        assert isinstance(self.layout, Form)
        return self.tiles.view(run_type(self.layout))


def _filled(layout: Layout, parts: Sequence[Stored], signed: bool) -> np.ndarray:
    tiles = aligned((math.ceil(sum(part.rows for part in parts) / LANES), tile_bytes(layout, parts[0].columns)))
    firsts = accumulate((part.rows for part in parts), initial=0)
    slices = [(part, at, *span) for part, at in zip(parts, firsts, strict=False) for span in part.spans(LANES)]

    def fill(part: Stored, first: int, start: int, stop: int) -> None:
        target = tiles[(first + start) // LANES : math.ceil((first + stop) / LANES)]
        if isinstance(layout, Form):
            runs, codes = target.view(run_type(layout)), read_codes(part, start, stop)
            _fill_runs(runs, layout, codes if layout.factored else codes.multiplied_out(), stop - start)
            if signed and layout.bits == 8:
                runs["blocks"]["words"] ^= SIGN_BITS
        else:
            numbers = _tiled(part.read(start, stop).view(_bits_type(layout)))
            target.view(numbers.dtype).reshape(len(target), -1, LANES)[:] = numbers.transpose(0, 2, 1)

    with ThreadPoolExecutor(min(available_cores(), MAX_WORKERS)) as workers:  # NumPy lets go of Python's lock
        list(workers.map(fill, *zip(*slices, strict=True)))
    return tiles


def _bits_type(kind: Kind) -> type[np.unsignedinteger]:
    return np.uint32 if kind == Kind.F32 else np.uint16


def aligned(shape: tuple[int, ...], dtype: Any = np.uint8, allocate: Any = np.zeros) -> np.ndarray:
    """An array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    spare = allocate(size + 64, np.uint8)
    return spare[-spare.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _tiled(rows: np.ndarray) -> np.ndarray:
    """[rows, ...] as [tiles, 16, ...]."""
    if missing := -len(rows) % LANES:
        rows = np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)])
    return rows.reshape(-1, LANES, *rows.shape[1:])


def _fill_runs(runs: np.ndarray, form: Form, codes: Codes, rows: int) -> None:
    def fill(target: np.ndarray, values: np.ndarray) -> None:
        target[:] = np.moveaxis(_tiled(values.reshape(rows, *target.shape[1:-1])), 1, -1)

    blocks, groups = runs["blocks"], BLOCK // form.group
    fill(blocks["words"], _join_quads(codes.codes.view(np.uint32).ravel(), form.bits))
    fill(blocks["scales"][..., :groups, :], codes.scales)
    if codes.offsets is not None:
        fill(blocks["scales"][..., groups:, :], codes.offsets)
    if codes.factors is not None:
        fill(runs["factors"], codes.factors)


def _join_quads(quads: np.ndarray, bits: int) -> np.ndarray:
    """A flat row of quads as a flat row of words."""
    if bits == 4:
        return np.asarray(quads[0::2] | quads[1::2] << 4)
    if bits == 6:
        words = np.empty(len(quads) // 4 * 3, np.uint32)
        fourth = quads[3::4].copy()
        for place in range(3):
            words[place::3] = quads[place::4] | fourth << (6 - 2 * place) & 0xC0C0C0C0
        return words
    return quads


def _split_words(words: np.ndarray, bits: int) -> np.ndarray:
    """[rows, blocks, bits] to quads, in order along the last axes."""
    if bits == 4:
        return np.stack([words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F], -1)
    if bits == 6:
        threes = words.reshape(-1, 3)
        fourth = np.bitwise_or.reduce((threes & 0xC0C0C0C0) >> np.array([6, 4, 2], np.uint32), -1, keepdims=True)
        return np.concatenate([threes & 0x3F3F3F3F, fourth], -1)
    return np.ascontiguousarray(words)
