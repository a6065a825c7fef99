"""Read tiled weights inside a kernel. `core/kernels/layout.py` describes the tiles, blocks, words and quads.

A `Form` arrives as BITS, GROUPS (of scales in a block), OFFSETS, and `table`, which is None if it has none.
A pointer to a block is that to its first word for one row.
"""

import triton
import triton.language as tl
from triton.language import target_info

from core.kernels.gpu.launching import Pointer, Scalar


@triton.constexpr_function
def block_words(bits: int, groups: int, offsets: bool) -> int:
    return 16 * bits + 8 * groups * (2 if offsets else 1)


@triton.constexpr_function
def zero_code(bits: int, offsets: bool, has_table: bool) -> int:
    """As `Form.zero`."""
    if offsets:
        return 0
    return 128 if has_table else 1 << (bits - 1)


@triton.jit
def tile_of(row: tl.tensor, rows: Scalar) -> tl.tensor:
    """Past the matrix's end it is the last tile, so that no load needs a mask."""
    return tl.minimum(row // 16, (rows - 1) // 16).to(tl.int64)


@triton.jit
def _looked_up(quad: tl.tensor, table: Pointer) -> tl.tensor:
    """Replaces each of four codes by its byte in a table of 16."""
    if target_info.is_cuda():
        words = table.to(tl.pointer_type(tl.uint32))
        # `prmt` picks four bytes out of eight: once from each half of the table, and then between the two.
        entries = tl.inline_asm_elementwise(
            """{
            .reg .b32 picks, low, high, halves;
            shr.u32 picks, $1, 4;
            or.b32 picks, picks, $1;
            prmt.b32 picks, picks, 0, 0x4420;
            shr.u32 halves, picks, 1;
            and.b32 halves, halves, 0x4444;
            or.b32 halves, halves, 0x3210;
            and.b32 picks, picks, 0x7777;
            prmt.b32 low, $2, $3, picks;
            prmt.b32 high, $4, $5, picks;
            prmt.b32 $0, low, high, halves;
            }""",
            "=r,r,r,r,r,r",
            [quad, tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)],
            tl.uint32,
            is_pure=True,
            pack=1,
        )
    else:
        entries = tl.zeros_like(quad)
        for place in tl.static_range(4):
            entries |= tl.load(table + (quad >> 8 * place & 15)).to(tl.uint32) << 8 * place
    return entries


@triton.jit
def read_quads(block: Pointer, table: Pointer, BITS: tl.constexpr) -> tl.tuple:
    """Returns a block's eight quads, each with four codes in its four bytes."""
    quads: tl.tuple = ()
    if BITS == 4:
        for index in tl.static_range(4):
            word = tl.load(block + 16 * index)
            low = word & 0x0F0F0F0F
            high = word >> 4 & 0x0F0F0F0F
            if table is not None:
                low = _looked_up(low, table)
                high = _looked_up(high, table)
            quads += (low, high)
    elif BITS == 6:
        for half in tl.static_range(2):
            first = tl.load(block + 48 * half)
            second = tl.load(block + 48 * half + 16)
            third = tl.load(block + 48 * half + 32)
            fourth = (first >> 6 & 0x03030303) | (second >> 4 & 0x0C0C0C0C) | (third >> 2 & 0x30303030)
            quads += (first & 0x3F3F3F3F, second & 0x3F3F3F3F, third & 0x3F3F3F3F, fourth)
    else:
        for index in tl.static_range(8):
            quads += (tl.load(block + 16 * index),)
    return quads


@triton.jit
def read_blocks(
    tiles: Pointer,
    table: Pointer,
    row: tl.tensor,
    block: tl.tensor,
    rows: Scalar,
    blocks: Scalar,
    BITS: tl.constexpr,
    GROUPS: tl.constexpr,
    OFFSETS: tl.constexpr,
) -> tl.tuple:
    """Returns the quads, and each group's scale and offset, such that a weight is `scale * code + offset`.

    `row` and `block` broadcast against each other. Past the end of a row, its last block is read again.
    """
    start = (tile_of(row, rows) * blocks + tl.minimum(block, blocks - 1)) * block_words(BITS, GROUPS, OFFSETS)
    quads = read_quads(tiles.to(tl.pointer_type(tl.uint32)) + start + row % 16, table, BITS)
    factors = tiles.to(tl.pointer_type(tl.float16)) + 2 * start + 32 * BITS + row % 16
    scales: tl.tuple = ()
    offsets: tl.tuple = ()
    for group in tl.static_range(GROUPS):
        scale = tl.load(factors + 16 * group).to(tl.float32)
        scales += (scale,)
        if OFFSETS:
            offsets += (tl.load(factors + 16 * (GROUPS + group)).to(tl.float32),)
        else:
            offsets += (scale * -zero_code(BITS, OFFSETS, table is not None),)
    return quads, scales, offsets


@triton.jit
def _interleaved(columns: tl.tuple, FIRST: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """Joins every STRIDE-th column from FIRST on, along new last axes, in their order."""
    if len(columns) == STRIDE:
        joined = columns[FIRST]
    else:
        joined = tl.join(_interleaved(columns, FIRST, 2 * STRIDE), _interleaved(columns, FIRST + STRIDE, 2 * STRIDE))
    return joined


@triton.jit
def read_weights(
    tiles: Pointer,
    table: Pointer,
    row: tl.tensor,
    first_column: Scalar,
    rows: Scalar,
    columns: Scalar,
    BITS: tl.constexpr,
    GROUPS: tl.constexpr,
    OFFSETS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Returns [rows, COLUMNS] of the matrix itself. GROUPS is 0 for a matrix of floats."""
    if GROUPS == 0:
        column = tl.minimum(first_column + tl.arange(0, COLUMNS), columns - 1)
        places = (tile_of(row, rows)[:, None] * columns + column[None, :]) * 16 + (row % 16)[:, None]
        weights = tl.load(tiles + places).to(tl.float32).to(DTYPE)
    else:
        block = first_column // 32 + tl.arange(0, COLUMNS // 32)
        quads, scales, offsets = read_blocks(
            tiles, table, row[:, None], block[None, :], rows, columns // 32, BITS, GROUPS, OFFSETS
        )
        values: tl.tuple = ()
        for column in tl.static_range(32):
            # A byte in the lowest bits of 2 ** 23 is the quickest way to a float.
            raised = (quads[column // 4] >> 8 * (column % 4) & 255) | 0x4B000000
            code = raised.to(tl.float32, bitcast=True) - 8388608.0
            values += ((code * scales[column * GROUPS // 32] + offsets[column * GROUPS // 32]).to(DTYPE),)
        weights = tl.reshape(_interleaved(values, 0, 1), (row.shape[0], COLUMNS))
    return weights
