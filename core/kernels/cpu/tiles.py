"""The innermost loops: one tile of 16 rows times a few tokens, with the sums held in registers.

`packing.py` describes the tiles. Strides count bytes.
"""

from functools import reduce

from gguf import GGMLQuantizationType as Kind

from core.kernels.cpu.packing import BLOCK, block_type
from core.kernels.cpu.vectors import FLOATS, I64, INTS, LANES, WIDE, Emitter, Value, filled, routine
from core.weights.forms import FLOAT_KINDS, FORMS, TABLE, Form

# Tokens at a time: as many as the registers hold, then smaller batches for what is left.
CODE_BATCHES = (8, 4, 2, 1) if WIDE else (4, 2, 1)
FLOAT_BATCHES = (12, 4, 2, 1) if WIDE else (6, 4, 2, 1)
PREFETCH_BYTES = 2048


def _quads(e: Emitter, form: Form, block: Value) -> list[Value]:
    """A block's codes, one to a byte."""
    words = [e.load(INTS, block, 64 * i) for i in range(form.bits)]
    if form.bits == 4:
        quads = [e.field(word, shift, 15) for word in words for shift in (0, 4)]
        return [e.lookup([int(level) + 128 for level in TABLE], quad) for quad in quads] if form.table else quads
    if form.bits == 6:
        quads = []
        for three in (words[:3], words[3:]):
            tops = [e.field(word, 6 - 2 * i, 3 << 2 * i) for i, word in enumerate(three)]
            quads += [*(e.field(word, 0, 63) for word in three), reduce(e.ir.or_, tops)]
        return quads
    return words


def _add_block(e: Emitter, form: Form, block: Value, codes: list[Value], steps: list[Value], sums: list[Value]) -> None:
    """Add one block's products to each token's sum."""
    quads, groups = _quads(e, form, block), BLOCK // form.group
    for group in range(groups):
        own = quads[group * form.group // 4 : (group + 1) * form.group // 4]
        dots = e.dot(own, form.value_bits, [e.at(x, group, form.group) for x in codes])
        scale = e.halves(block, 64 * form.bits + 32 * group)
        if form.offsets:
            offset = e.halves(block, 64 * form.bits + 32 * (groups + group))
        else:
            offset = e.ir.fmul(scale, filled(FLOATS, -form.zero))
        for dot, step, total in zip(dots, steps, sums, strict=True):
            e.accumulate(total, e.ir.sitofp(dot, FLOATS), e.ir.fmul(scale, e.splat(FLOATS, step)))
            e.accumulate(total, offset, e.splat(FLOATS, step, 4 if groups == 1 else 8 + 4 * group))


@routine
def times_codes(
    e: Emitter, form_index: Value, tile: Value, blocks: Value, codes: Value, steps: Value, tokens: Value,
    start: Value, out: Value, out_stride: Value,
) -> None:  # fmt: skip
    """out = start + tile x, for activations as `products.quantise` writes them."""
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
                    [e.at(x, i, stride) for i in places] for x, stride in ((codes, BLOCK), (steps, 16))
                )
                _add_block(e, form, block, own_codes, own_steps, sums)
            for t, total in zip(batch, sums, strict=True):
                e.store(e.ir.fadd(e.total([total]), e.load(FLOATS, start)), e.at(out, t, out_stride))


def _float_product(
    e: Emitter, kind: Kind, tile: Value, columns: Value, x: Value, x_stride: Value, tokens: Value,
    start: Value, start_stride: Value, out: Value, out_stride: Value,
) -> None:  # fmt: skip
    """out = start + tile x."""
    read = {Kind.F16: e.halves, Kind.BF16: e.brain_halves, Kind.F32: lambda address: e.load(FLOATS, address)}[kind]
    size = LANES * (4 if kind == Kind.F32 else 2)
    for batch in e.batches(tokens, FLOAT_BATCHES):
        ways = 1 if len(batch) > 2 else 4 // len(batch)  # few tokens: split the sums, or each waits for the last
        sums = [e.accumulators(ways) for _ in batch]
        rows = [e.at(x, t, x_stride) for t in batch]
        for run in e.batches(columns, (4, 1)):
            for line in range(0, len(run) * size, 64):
                e.prefetch(e.at(tile, run[0], size), PREFETCH_BYTES + line)
            for way, column in enumerate(run):
                weights = read(e.at(tile, column, size))
                for row, own in zip(rows, sums, strict=True):
                    e.accumulate(own[way % ways], weights, e.splat(FLOATS, e.at(row, column, I64(4))))
        for t, own in zip(batch, sums, strict=True):
            first = e.load(FLOATS, e.at(start, t, start_stride))
            e.store(e.ir.fadd(e.total(own), first), e.at(out, t, out_stride))


@routine
def times_floats(e: Emitter, kind_index: Value, *arguments: Value) -> None:
    """`_float_product` for weights of any float type."""
    for kind in e.cases(kind_index, FLOAT_KINDS):
        _float_product(e, kind, *arguments)


@routine
def times_halves(e: Emitter, *arguments: Value) -> None:
    """`_float_product` for float16 alone, in which keys and values are kept."""
    _float_product(e, Kind.F16, *arguments)
