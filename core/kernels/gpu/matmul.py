"""Matmuls over tiled weights: out = start + x W^T. `start` is a bias, with a stride of 0, or the residual.

For a few tokens the memory sets the pace, so the codes are multiplied as integers and never widened. For many, each
tile of weights is widened to float16 once and goes to the tensor cores.
"""

import triton
import triton.language as tl
from triton.language import target_info

from core.kernels.gpu.launching import Pointer, Scalar, let_next_kernel_start, take_turn, wait_for_earlier_kernels

# Read tiled weights inside a kernel. `core/kernels/layout.py` describes the tiles, blocks, words and quads.
# A `Form` arrives as BITS, GROUPS (of scales in a block), OFFSETS, and `table`, which is None if it has none.
# A pointer to a block is that to its first word for one row.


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


@triton.jit
def _add_quad(total: tl.tensor, quad: tl.tensor, first_pair: tl.tensor, second_pair: tl.tensor) -> tl.tensor:
    """Adds the products of four codes with four 16-bit inputs."""
    if target_info.is_cuda():
        total = tl.inline_asm_elementwise(
            "{ .reg .s32 half; dp2a.lo.s32.u32 half, $3, $2, $1; dp2a.hi.s32.u32 $0, $4, $2, half; }",
            "=r,r,r,r,r",
            [total, quad, first_pair, second_pair],
            tl.int32,
            is_pure=True,
            pack=1,
        )
    else:
        codes = quad.to(tl.int32, bitcast=True)
        total += (codes & 255) * (first_pair << 16 >> 16) + (codes >> 8 & 255) * (first_pair >> 16)
        total += (codes >> 16 & 255) * (second_pair << 16 >> 16) + (codes >> 24 & 255) * (second_pair >> 16)
    return total


@triton.jit
def _times_blocks(
    weights: tl.tuple, pairs: Pointer, steps: Pointer, block: tl.tensor, blocks: Scalar, GROUPS: tl.constexpr
) -> tl.tensor:
    """Returns one token's products with [blocks, rows] of weights, as `read_blocks` gives them."""
    quads, scales, offsets = weights
    inside = block < blocks
    step = tl.load(steps + block, inside, 0)
    sums = (tl.load(steps + blocks + block, inside, 0), tl.load(steps + 2 * blocks + block, inside, 0))
    products = offsets[0] * sums[0] + offsets[GROUPS - 1] * sums[1]
    pairs += tl.minimum(block, blocks - 1)
    for group in tl.static_range(GROUPS):
        total = tl.zeros(products.shape, tl.int32)
        for quad in tl.static_range(group * 8 // GROUPS, (group + 1) * 8 // GROUPS):
            first_pair = tl.load(pairs + 2 * quad * blocks)
            second_pair = tl.load(pairs + (2 * quad + 1) * blocks)
            total = _add_quad(total, quads[quad], first_pair, second_pair)
        products += total.to(tl.float32) * (scales[group] * step)
    return products


@triton.jit
def _prefetch(start: Pointer, size: Scalar) -> None:
    """Has the GPU fetch so many bytes into its L2 cache, while the kernels before this one still run."""
    if target_info.cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            """{
            .reg .pred first;
            mov.u32 $0, %tid.x;
            setp.eq.u32 first, $0, 0;
            @first cp.async.bulk.prefetch.L2.global [$1], $2;
            }""",
            "=r,l,r",
            [start, size],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit(do_not_specialize=["rows", "tokens", "start_stride", "out_stride"])
def times_few(
    tiles: Pointer,
    table: Pointer,
    rows: Scalar,
    columns: Scalar,
    floats: Pointer,
    pairs: Pointer,
    steps: Pointer,
    tokens: Scalar,
    experts: Pointer,
    start: Pointer,
    start_stride: Scalar,
    out: Pointer,
    out_stride: Scalar,
    BITS: tl.constexpr,
    GROUPS: tl.constexpr,
    OFFSETS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    """A program takes TOKENS tokens through ROWS rows, DEPTH blocks at a time (or as many columns of floats).

    With `experts`, TOKENS is 1, `rows` are those of one expert, and each token has the number of its own.
    """
    let_next_kernel_start()
    first_token = tl.program_id(0) * TOKENS
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    blocks = tl.cdiv(columns, 32)
    tile_bytes = columns * 2 * BITS if GROUPS == 0 else blocks * 4 * block_words(BITS, GROUPS, OFFSETS)
    matrix_start = tiles.to(tl.pointer_type(tl.uint8))
    if experts is None and PREFETCH:
        own_tile = matrix_start + tile_of(tl.program_id(1) * ROWS, rows) * tile_bytes
        _prefetch(own_tile, tl.minimum(tile_bytes, PREFETCH))
    wait_for_earlier_kernels()
    if experts is not None:
        tiles = (matrix_start + tl.load(experts + first_token) * (rows // 16) * tile_bytes).to(tiles.dtype)
        tiles = tl.multiple_of(tiles, 16)

    sums = (tl.zeros((DEPTH, ROWS), tl.float32),) * TOKENS
    for first in range(0, columns if GROUPS == 0 else blocks, DEPTH):
        depth = first + tl.arange(0, DEPTH)[:, None]
        if GROUPS == 0:
            places = (tile_of(row, rows)[None, :] * columns + depth) * 16 + (row % 16)[None, :]
            weights = tl.load(tiles + places, depth < columns, 0).to(tl.float32)
        else:
            weights = read_blocks(tiles, table, row[None, :], depth, rows, blocks, BITS, GROUPS, OFFSETS)
        new_sums: tl.tuple = ()
        for place in tl.static_range(TOKENS):
            token = tl.minimum(first_token + place, tokens - 1)
            if GROUPS == 0:
                products = weights * tl.load(floats + token * columns + depth, depth < columns, 0)
            else:
                own_pairs = pairs + token * 16 * blocks
                products = _times_blocks(weights, own_pairs, steps + token * 3 * blocks, depth, blocks, GROUPS)
            new_sums += (sums[place] + products,)
        sums = new_sums

    for place in tl.static_range(TOKENS):
        token = first_token + place
        wanted = (row < rows) & (token < tokens)
        total = tl.load(start + token * start_stride + row, wanted) + tl.sum(sums[place], 0)
        tl.store(out + token * out_stride + row, total, wanted)


@triton.jit(do_not_specialize=["tokens"])
def times_many(
    tiles: Pointer,
    table: Pointer,
    rows: Scalar,
    columns: Scalar,
    halves: Pointer,
    factors: Pointer,
    tokens: Scalar,
    bounds: Pointer,
    start: Pointer,
    start_stride: Scalar,
    out: Pointer,
    out_stride: Scalar,
    BITS: tl.constexpr,
    GROUPS: tl.constexpr,
    OFFSETS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With `bounds`, expert e takes the tokens from `bounds[e]` to `bounds[e + 1]`, and `rows` are those of one."""
    take_turn()
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    expert = tl.program_id(2)
    begin = tl.program_id(0) * TOKENS
    end = tokens
    if bounds is not None:
        begin += tl.load(bounds + expert)
        end = tl.load(bounds + expert + 1)
    stacked_row = tl.multiple_of(expert * rows, 16) + row
    for first_token in range(begin, end, tl.num_programs(0) * TOKENS):
        token = first_token + tl.arange(0, TOKENS)
        read_token = tl.minimum(token, end - 1).to(tl.int64)
        total = tl.zeros((ROWS, TOKENS), tl.float32)
        for first_column in range(0, columns, COLUMNS):
            column = first_column + tl.arange(0, COLUMNS)
            x = tl.load(halves + read_token[None, :] * columns + column[:, None], column[:, None] < columns, 0)
            weights = read_weights(
                tiles,
                table,
                stacked_row,
                first_column,
                (expert + 1) * rows,
                columns,
                BITS,
                GROUPS,
                OFFSETS,
                COLUMNS,
                tl.float16,
            )
            total = tl.dot(weights, x, total)
        wanted = (row < rows)[:, None] & (token < end)[None, :]
        total *= tl.load(factors + read_token)[None, :]
        total += tl.load(start + read_token[None, :] * start_stride + row[:, None], wanted)
        tl.store(out + read_token[None, :] * out_stride + row[:, None], total, wanted)


@triton.jit(do_not_specialize=["rows", "count"])
def look_up(
    tiles: Pointer,
    table: Pointer,
    rows: Scalar,
    columns: Scalar,
    wanted_rows: Pointer,
    count: Scalar,
    out: Pointer,
    BITS: tl.constexpr,
    GROUPS: tl.constexpr,
    OFFSETS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    take_turn()
    place = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first_column = tl.program_id(1) * COLUMNS
    column = first_column + tl.arange(0, COLUMNS)
    row = tl.load(wanted_rows + place, place < count, 0)
    weights = read_weights(tiles, table, row, first_column, rows, columns, BITS, GROUPS, OFFSETS, COLUMNS, tl.float32)
    tl.store(
        out + place[:, None] * columns + column[None, :],
        weights,
        (place < count)[:, None] & (column < columns)[None, :],
    )
