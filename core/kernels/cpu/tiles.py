"""The innermost loops: one tile of 16 rows times a few tokens, with the sums held in registers.

`packing.py` describes the tiles. Strides count bytes. A token's sum is taken in the same order however many
tokens come with it: rounding activations to bytes would turn a last bit's difference into a visible one.
"""

from functools import partial, reduce

from gguf import GGMLQuantizationType as Kind
from llvmlite import ir

from core.kernels.cpu.vectors import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    WIDE,
    Emitter,
    Value,
    centre,
    filled,
    routine,
)
from core.kernels.packing import BLOCK, block_type
from core.weights.codes import Form
from core.weights.forms import FLOAT_KINDS, FORMS

# Tokens at a time: as many as the registers hold, then smaller batches for what is left.
CODE_BATCHES = (8, 4, 2, 1) if WIDE else (4, 2, 1)
FLOAT_BATCHES = (12, 4, 3, 2, 1) if WIDE else (6, 4, 3, 2, 1)
SHORT_BATCH = 12 if WIDE else 5
PREFETCH_BYTES = 1024
STEP_WORDS = 6


@routine
def quantise(e: Emitter, x: Value, blocks: Value, codes: Value, steps: Value) -> None:
    """One token as signed bytes. Each block of 32 has its own step, so an outlier coarsens only its neighbours.

    A block's words in `steps` are four floats: the step, the sum of the block as rounded, and the sums of its halves.
    Then come each half's `starts` for `Emitter.dot`.
    """
    b = e.ir
    with e.loop(blocks) as block:
        halves = [e.load(FLOATS, e.at(x, block, 4 * BLOCK), 64 * half) for half in (0, 1)]
        largest = e.largest_magnitude(halves, floor=1e-20)
        step = b.fdiv(largest, F32(127))
        factor = e.spread(FLOATS, b.fdiv(F32(127), largest))
        sums = []
        starts = []
        for half, values in enumerate(halves):
            rounded = e.rounded(b.fmul(values, factor))
            e.store(b.trunc(rounded, ir.VectorType(I8, LANES)), e.at(e.at(codes, block, BLOCK), half, LANES))
            first, last = e.pair_sums(rounded)
            sums.append(b.fmul(step, b.sitofp(b.add(first, last), F32)))
            starts += [b.trunc(b.mul(total, I32(-32)), I16) for total in (first, last)]
        row = e.at(steps, block, 4 * STEP_WORDS)
        for place, number in enumerate([step, b.fadd(*sums), *sums]):
            e.store(number, e.at(row, place, 4))
        for place, number in enumerate(starts):
            e.store(number, e.at(row, 8 + place, 2))


def _quad(e: Emitter, form: Form, table: Value, block: Value, first: int, index: int) -> Value:
    """Four codes of each row, one to a byte."""
    index += first
    if form.bits == 4:
        codes = e.field(e.load(INTS, block, 64 * (index // 2)), 4 * (index % 2), 15)
        return e.lookup(table, codes) if form.table else codes
    if form.bits == 8:
        return e.load(INTS, block, 64 * index)
    three = 192 * (index // 4)
    place = index % 4
    if place < 3:
        return e.field(e.load(INTS, block, three + 64 * place), 0, 63)
    return reduce(e.ir.or_, (e.field(e.load(INTS, block, three + 64 * i), 6 - 2 * i, 3 << 2 * i) for i in range(3)))


def _add_block(
    e: Emitter, form: Form, table: Value, block: Value, codes: list[Value], steps: list[Value], sums: list[Value]
) -> None:
    """Add one block's products to each token's sum."""
    groups, quads = BLOCK // form.group, form.group // 4
    for group in range(groups):
        quad = partial(_quad, e, form, table, block, group * quads)
        inputs = [e.at(x, group, form.group) for x in codes]
        starts = [e.at(x, 4 + group, 4) for x in steps]
        dots = e.dot(quad, quads, form.value_bits, inputs, starts)
        scale = e.halves(block, 64 * form.bits + 32 * group)
        for dot, step, total in zip(dots, steps, sums, strict=True):
            e.accumulate(total, e.ir.sitofp(dot, FLOATS), e.ir.fmul(scale, e.splat(FLOATS, step)))
        offsets = [e.halves(block, 64 * form.bits + 32 * (groups + group))] if form.offsets else []
        if shift := centre(form.value_bits) - form.zero:
            offsets.append(e.ir.fmul(scale, filled(FLOATS, shift)))
        for step, total in zip(steps, sums, strict=True) if offsets else ():
            e.accumulate(total, reduce(e.ir.fadd, offsets), e.splat(FLOATS, step, 4 if groups == 1 else 8 + 4 * group))


@routine
def times_codes(
    e: Emitter,
    form_index: Value,
    table: Value,
    tile: Value,
    blocks: Value,
    codes: Value,
    steps: Value,
    tokens: Value,
    start: Value,
    out: Value,
    out_stride: Value,
) -> None:
    """out = start + tile x, for activations as `quantise` writes them."""
    entries = e.load(ir.VectorType(I8, 16), table)
    for form in e.cases(form_index, FORMS):
        size = block_type(form).itemsize
        for batch in e.batches(tokens, CODE_BATCHES):
            sums = e.accumulators(len(batch))
            with e.loop(blocks) as index:
                block = e.at(tile, index, size)
                for line in range(0, size, 64):
                    e.prefetch(block, PREFETCH_BYTES + line)
                places = [e.at(index, t, blocks) for t in batch]
                own_codes, own_steps = (
                    [e.at(x, i, stride) for i in places] for x, stride in ((codes, BLOCK), (steps, 4 * STEP_WORDS))
                )
                _add_block(e, form, entries, block, own_codes, own_steps, sums)
            for t, total in zip(batch, sums, strict=True):
                e.store(e.ir.fadd(e.ir.load(total), e.load(FLOATS, start)), e.at(out, t, out_stride))


def _float_product(
    e: Emitter,
    kind: Kind,
    tile: Value,
    columns: Value,
    x: Value,
    x_stride: Value,
    tokens: Value,
    start: Value,
    start_stride: Value,
    out: Value,
    out_stride: Value,
) -> None:
    """out = start + tile x."""
    read = {Kind.F16: e.halves, Kind.BF16: e.brain_halves, Kind.F32: lambda address: e.load(FLOATS, address)}[kind]
    size = LANES * (4 if kind == Kind.F32 else 2)
    for batch in e.batches(tokens, FLOAT_BATCHES):
        sums = e.accumulators(len(batch))
        rows = [e.at(x, t, x_stride) for t in batch]
        for run in e.batches(columns, (4, 1)):
            for line in range(0, len(run) * size, 64):
                e.prefetch(e.at(tile, run[0], size), PREFETCH_BYTES + line)
            for column in run:
                weights = read(e.at(tile, column, size))
                for row, partial_sum in zip(rows, sums, strict=True):
                    e.accumulate(partial_sum, weights, e.splat(FLOATS, e.at(row, column, I64(4))))
        for t, partial_sum in zip(batch, sums, strict=True):
            first = e.load(FLOATS, e.at(start, t, start_stride))
            e.store(e.ir.fadd(e.ir.load(partial_sum), first), e.at(out, t, out_stride))


@routine
def times_floats(e: Emitter, kind_index: Value, *arguments: Value) -> None:
    """`_float_product` for weights of any float type."""
    for kind in e.cases(kind_index, FLOAT_KINDS):
        _float_product(e, kind, *arguments)


@routine
def times_halves(e: Emitter, *arguments: Value) -> None:
    """`_float_product` for float16 alone, in which keys and values are kept."""
    _float_product(e, Kind.F16, *arguments)


@routine
def times_shorts(
    e: Emitter,
    tile: Value,
    pairs: Value,
    scales: Value,
    x: Value,
    steps: Value,
    start: Value,
    out: Value,
    out_stride: Value,
) -> None:
    """out = start + tile x in 16-bit integers, with a scale for each row. `x` is [pairs of columns, SHORT_BATCH, 2]."""
    b = e.ir
    sums = e.accumulators(SHORT_BATCH, INTS)
    for run in e.batches(pairs, (4, 1)):
        for pair in run:
            weights = e.load(INTS, e.at(tile, pair, 64))
            for t, token_sums in enumerate(sums):
                inputs = e.splat(INTS, e.at(x, pair, 4 * SHORT_BATCH), 4 * t)
                b.store(e.add_pairs(b.load(token_sums), weights, inputs), token_sums)
    for t, token_sums in enumerate(sums):
        factors = b.fmul(e.load(FLOATS, scales), e.splat(FLOATS, steps, 4 * t))
        e.store(e.fma(b.sitofp(b.load(token_sums), FLOATS), factors, e.load(FLOATS, start)), e.at(out, t, out_stride))
