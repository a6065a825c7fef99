"""The innermost loops: one tile of 16 rows times a few tokens, with the sums held in registers.

`layout.py` describes the tiles. Strides count bytes. A token's sum is taken in the same order however many
tokens come with it: rounding activations to bytes would turn a last bit's difference into a visible one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce

from gguf import GGMLQuantizationType as Kind
from llvmlite import ir

from core.kernels.cpu.jit import routine
from core.kernels.cpu.vectors import BYTES, F32, FLOATS, I8, I64, INTS, LANES, Emitter, Quad, Value, filled
from core.kernels.layout import BLOCK, FACTORED_BLOCKS, block_type, run_type
from core.weights.forms import FLOAT_KINDS, FORMS, Form

PREFETCH_BYTES = 4096  # an eighth faster than 1,024 on a Zen 5; further ahead gains little
# Each block of a token has five words: its step, the sum of each of its groups as rounded, and `Emitter.starts`.
STEP_WORDS = 5
SUMS_AT = 4
STARTS_AT = 12


@routine
def quantize(e: Emitter, form_index: Value, x: Value, blocks: Value, codes: Value, steps: Value) -> None:
    """One token as signed bytes. Each block of 32 has its own step, so an outlier coarsens only its neighbours."""
    b = e.ir
    with e.loop(blocks) as block:
        halves = [e.load(FLOATS, e.at(x, block, 4 * BLOCK), 64 * half) for half in (0, 1)]
        largest = e.largest_magnitude(halves, floor=1e-20)
        step = b.fdiv(largest, F32(127))
        factor = e.spread(FLOATS, b.fdiv(F32(127), largest))
        pair_sums = []
        for half, values in enumerate(halves):
            rounded = e.rounded(b.fmul(values, factor))
            e.store(b.trunc(rounded, ir.VectorType(I8, LANES)), e.at(e.at(codes, block, BLOCK), half, LANES))
            pair_sums.append(e.pair_sums(rounded))
        sums = [b.fmul(step, b.sitofp(b.add(*pair), F32)) for pair in pair_sums]
        words = e.at(steps, block, 4 * STEP_WORDS)
        e.store(step, words)
        for form in e.cases(form_index, FORMS):
            for group, total in enumerate(sums if form.group == LANES else [b.fadd(*sums)]):
                e.store(total, e.at(words, SUMS_AT + 4 * group, 1))
            for place, start in enumerate(e.starts(form, pair_sums)):
                e.store(start, e.at(words, STARTS_AT + place * start.type.width // 8, 1))


@dataclass(frozen=True)
class Tile:
    """A tile of quantized weights."""

    e: Emitter
    form: Form
    table: Value
    address: Value
    blocks: Value

    @contextmanager
    def each_block(self) -> Iterator["Block"]:
        """A loop. What lies a little further on is fetched ahead."""
        e, form = self.e, self.form
        size, count = block_type(form).itemsize, FACTORED_BLOCKS if form.factored else 1
        head = run_type(form).itemsize - count * size
        with e.loop(e.ir.sdiv(self.blocks, I64(count))) as number:
            run = e.at(self.address, number, run_type(form).itemsize)
            factors = [e.halves(run, at) for at in range(0, head, 2 * LANES)]
            if head:
                e.prefetch(run, PREFETCH_BYTES)
            with e.loop(I64(count)) as place:
                address = e.at(e.at(run, head, 1), place, size)
                for line in range(0, size, 64):
                    e.prefetch(address, PREFETCH_BYTES + line)
                yield Block(self, e.at(place, number, count), address, factors)

    def dot(self, quad: Quad, inputs: Sequence[Value], starts: Sequence[Value]) -> list[Value]:
        return self.e.dot(quad, self.form, inputs, starts)

    def _add_block(self, block: "Block", codes: list[Value], steps: list[Value], sums: list[Value]) -> None:
        """Add one block's products to each token's sum."""
        e = self.e
        form = self.form
        groups = BLOCK // form.group
        for group in range(groups):
            quad = partial(block.quad, first=group * form.group // 4)
            inputs = [e.at(x, group, form.group) for x in codes]
            dots = self.dot(quad, inputs, [e.at(x, STARTS_AT + 4 * group, 1) for x in steps])
            scale = block.factor(group)
            for dot, step, total in zip(dots, steps, sums, strict=True):
                e.accumulate(total, e.ir.sitofp(dot, FLOATS), e.ir.fmul(scale, e.splat(FLOATS, step)))
            offsets = [block.factor(groups + group)] if form.offsets else []
            if shift := e.centre(form) - form.zero:
                offsets.append(e.ir.fmul(scale, filled(FLOATS, shift)))
            for step, total in zip(steps, sums, strict=True) if offsets else ():
                e.accumulate(total, reduce(e.ir.fadd, offsets), e.splat(FLOATS, step, SUMS_AT + 4 * group))

    def times(self, sizes: Sequence[int], codes: Value, steps: Value, tokens: Value, *results: Value) -> None:
        """In batches of tokens of those sizes."""
        e = self.e
        start, start_stride, out, stride = results
        for batch in e.batches(tokens, sizes):
            sums = e.accumulators(len(batch))
            with self.each_block() as block:
                places = [e.at(block.index, t, self.blocks) for t in batch]
                own_codes = [e.at(codes, place, BLOCK) for place in places]
                own_steps = [e.at(steps, place, 4 * STEP_WORDS) for place in places]
                self._add_block(block, own_codes, own_steps, sums)
            for t, total in zip(batch, sums, strict=True):
                first = e.load(FLOATS, e.at(start, t, start_stride))
                e.store(e.ir.fadd(e.ir.load(total), first), e.at(out, t, stride))

    @contextmanager
    def widened(self) -> Iterator["Tile"]:
        """A copy with a byte for each code and a float32 for each scale, which gives the very same sums."""
        e, form = self.e, self.form
        to_signed = e.signed_codes and form.value_bits < 8  # those of 8 bits are signed already
        zero = filled(BYTES, form.zero * to_signed)
        with e.scratch(e.ir.mul(self.blocks, I64(_wide_size(form)))) as address:
            with self.each_block() as block:
                target = e.at(address, block.index, _wide_size(form))
                quads = [e.ir.bitcast(e.ir.sub(e.ir.bitcast(block.quad(i), BYTES), zero), INTS) for i in range(8)]
                vectors = [words for first in range(0, 8, 2) for words in e.arranged(*quads[first : first + 2])]
                for place, vector in enumerate([*vectors, *map(block.factor, range(_wide_size(form) // 64 - 8))]):
                    e.store(vector, e.at(target, place, 64))
            wide_form = Form(8, form.group, form.offsets) if e.signed_codes else form
            yield _WideTile(e, wide_form, self.table, address, self.blocks)


@dataclass(frozen=True)
class Block:
    tile: Tile
    index: Value
    address: Value
    shared: Sequence[Value] = ()  # the factors of its scales and offsets

    def quad(self, index: int, first: int = 0) -> Value:
        """Four codes of each row, one to a byte."""
        e, form = self.tile.e, self.tile.form
        index += first
        if form.bits == 4:
            codes = e.field(e.load(INTS, self.address, 64 * (index // 2)), 4 * (index % 2), 15)
            return e.lookup(self.tile.table, codes) if form.table else codes
        if form.bits == 8:
            return e.load(INTS, self.address, 64 * index)
        three = 192 * (index // 4)
        place = index % 4
        if place < 3:
            return e.field(e.load(INTS, self.address, three + 64 * place), 0, 63)
        parts = (e.field(e.load(INTS, self.address, three + 64 * i), 6 - 2 * i, 3 << 2 * i) for i in range(3))
        return reduce(e.ir.or_, parts)

    def factor(self, index: int) -> Value:
        """Each group's scale, and then each one's offset."""
        e, form = self.tile.e, self.tile.form
        if not form.factored:
            return e.halves(self.address, 64 * form.bits + 2 * LANES * index)
        small = e.load(ir.VectorType(I8, LANES), self.address, 64 * form.bits + LANES * index)
        return e.fenced(e.ir.fmul(e.ir.sitofp(small, FLOATS), self.shared[index // (BLOCK // form.group)]))


def _wide_size(form: Form) -> int:
    return 64 * (8 + (1 + form.offsets) * BLOCK // form.group)


class _WideTile(Tile):
    @contextmanager
    def each_block(self) -> Iterator[Block]:
        with self.e.loop(self.blocks) as index:
            yield _WideBlock(self, index, self.e.at(self.address, index, _wide_size(self.form)))

    def dot(self, quad: Quad, inputs: Sequence[Value], starts: Sequence[Value]) -> list[Value]:
        return self.e.dot_widened(quad, self.form, inputs, starts)


class _WideBlock(Block):
    def quad(self, index: int, first: int = 0) -> Value:
        return self.tile.e.load(INTS, self.address, 64 * (first + index))

    def factor(self, index: int) -> Value:
        return self.tile.e.load(FLOATS, self.address, 64 * (8 + index))


def codes_matmul(
    e: Emitter,
    form: Form,
    table: Value,
    address: Value,
    blocks: Value,
    codes: Value,
    steps: Value,
    tokens: Value,
    start: Value,
    start_stride: Value,
    out: Value,
    out_stride: Value,
) -> None:
    """out = start + tile x, for activations as `quantize` writes them."""
    tile = Tile(e, form, e.load(ir.VectorType(I8, 16), table), address, blocks)
    arguments = (codes, steps, tokens, start, start_stride, out, out_stride)
    if not e.widens_from or (form.bits == 8 and not e.signed_codes):
        tile.times(e.code_batches, *arguments)
        return
    with e.ir.if_else(e.ir.icmp_signed("<", tokens, I64(e.widens_from))) as (few, many):
        with few:
            tile.times(e.code_batches, *arguments)
        with many, tile.widened() as wide:
            wide.times((e.code_batches[0], 1), *arguments)


@routine
def times_codes(e: Emitter, form_index: Value, *arguments: Value) -> None:
    """`codes_matmul` for weights of any form."""
    for form in e.cases(form_index, FORMS):
        codes_matmul(e, form, *arguments)


def _float_matmul(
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
    for batch in e.batches(tokens, e.float_batches):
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
    """`_float_matmul` for weights of any float type."""
    for kind in e.cases(kind_index, FLOAT_KINDS):
        _float_matmul(e, kind, *arguments)


@routine
def times_halves(e: Emitter, *arguments: Value) -> None:
    """`_float_matmul` for float16 alone, in which keys and values are kept."""
    _float_matmul(e, Kind.F16, *arguments)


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
    """out = start + tile x in 16-bit integers, with a scale for each row. `x` is [pairs of columns, short_batch, 2]."""
    b = e.ir
    sums = e.accumulators(e.short_batch, INTS)
    for run in e.batches(pairs, (4, 1)):
        for pair in run:
            weights = e.load(INTS, e.at(tile, pair, 64))
            for t, token_sums in enumerate(sums):
                inputs = e.splat(INTS, e.at(x, pair, 4 * e.short_batch), 4 * t)
                b.store(e.add_pairs(b.load(token_sums), weights, inputs), token_sums)
    for t, token_sums in enumerate(sums):
        factors = b.fmul(e.load(FLOATS, scales), e.splat(FLOATS, steps, 4 * t))
        e.store(e.fma(b.sitofp(b.load(token_sums), FLOATS), factors, e.load(FLOATS, start)), e.at(out, t, out_stride))
