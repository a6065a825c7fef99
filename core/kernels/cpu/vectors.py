"""The few vector primitives that the hot loops are written in, as code that suits any processor.

A vector is always 64 bytes: 16 floats, or 4 one-byte codes for each of 16 rows. LLVM splits it to fit the registers.
`x86.py` and `arm.py` replace the primitives for which a processor has an instruction of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from core.kernels.cpu.processor import FEATURES, IS_ARM
from core.kernels.layout import LANES
from core.weights.forms import Form

Value = Any  # llvmlite carries no annotations
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
INTS, FLOATS = ir.VectorType(I32, LANES), ir.VectorType(F32, LANES)
SHORTS, BYTES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)
Quad = Callable[[int], Value]
"""Emits each row's codes for the columns 4i to 4i + 3 of a group."""

_CONVERTS_HALVES = "+f16c" in FEATURES or IS_ARM


def filled(kind: Value, number: float) -> Value:
    return kind([number] * kind.count)


class Emitter:
    """Writes LLVM instructions. Addresses are plain integers, and offsets count bytes."""

    register_bits = 512  # of the pieces into which `_by_register` cuts a vector
    signed_codes = False  # whether codes of 8 bits, and a table's entries, are kept less 128
    # Tokens at a time: as many as the registers hold, then smaller batches for what is left.
    code_batches: tuple[int, ...] = (4, 2, 1)
    float_batches: tuple[int, ...] = (6, 4, 3, 2, 1)
    short_batch = 5
    widens_from = 0  # the tokens for which a tile is unpacked once, and not for each batch; 0 is never

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.ir = builder

    def at(self, address: Value, index: Value, stride: Value) -> Value:
        """The address of item `index`, in a row of items that lie `stride` bytes apart."""
        index, stride = (I64(x) if isinstance(x, int) else x for x in (index, stride))
        return self.ir.add(address, self.ir.mul(index, stride))

    def _pointer(self, kind: Value, address: Value, offset: int) -> Value:
        return self.ir.inttoptr(self.at(address, offset, 1), kind.as_pointer())

    def load(self, kind: Value, address: Value, offset: int = 0) -> Value:
        return self.ir.load(self._pointer(kind, address, offset), align=1)

    def store(self, value: Value, address: Value) -> None:
        self.ir.store(value, self._pointer(value.type, address, 0), align=1)

    def splat(self, kind: Value, address: Value, offset: int = 0) -> Value:
        """One number from memory, in every lane."""
        return self.spread(kind, self.load(kind.element, address, offset))

    def spread(self, kind: Value, number: Value) -> Value:
        first = self.ir.insert_element(kind(None), number, I32(0))
        return self.ir.shuffle_vector(first, first, INTS(None))

    def largest_magnitude(self, vectors: Sequence[Value], floor: float) -> Value:
        """Compared as integers, which order positive floats alike and need no care for NaN."""
        sizes = [
            self.ir.and_(self.ir.bitcast(x, INTS), filled(INTS, 0x7FFFFFFF)) for x in (*vectors, filled(FLOATS, floor))
        ]
        most = reduce(partial(self._call, "llvm.smax.v16i32", INTS), sizes)
        return self.ir.bitcast(self._call("llvm.vector.reduce.smax.v16i32", I32, most), F32)

    def rounded(self, x: Value) -> Value:
        """The nearest integers, for numbers below 2**22: adding a large one pushes their fractions out."""
        magic = filled(FLOATS, 1.5 * 2**23)
        return self.ir.sub(self.ir.bitcast(self.ir.fadd(x, magic), INTS), self.ir.bitcast(magic, INTS))

    def pair_sums(self, x: Value) -> tuple[Value, Value]:
        """The sum of lanes 0 and 1 of each four, and the sum of lanes 2 and 3."""
        for width in (8, 4):
            x = self.ir.add(self._pick(x, x, range(width)), self._pick(x, x, range(width, 2 * width)))
        a, b, c, d = (self.ir.extract_element(x, I32(lane)) for lane in range(4))
        return self.ir.add(a, b), self.ir.add(c, d)

    def halves(self, address: Value, offset: int = 0) -> Value:
        """Finite float16 numbers from memory, as floats."""
        if _CONVERTS_HALVES:
            return self.ir.fpext(self.load(ir.VectorType(ir.HalfType(), LANES), address, offset), FLOATS)
        bits = self.ir.sext(self.load(ir.VectorType(I16, LANES), address, offset), INTS)
        placed = self.ir.and_(self.ir.shl(bits, filled(INTS, 13)), filled(INTS, 0x8FFFE000))
        return self.ir.fmul(self.ir.bitcast(placed, FLOATS), filled(FLOATS, 2.0**112))

    def brain_halves(self, address: Value) -> Value:
        """bfloat16 numbers from memory, as floats."""
        bits = self.ir.zext(self.load(ir.VectorType(I16, LANES), address), INTS)
        return self.ir.bitcast(self.ir.shl(bits, filled(INTS, 16)), FLOATS)

    def prefetch(self, address: Value, offset: int) -> None:
        self._call("llvm.prefetch.p0", ir.VoidType(), self._pointer(I8, address, offset), I32(0), I32(3), I32(1))

    def root(self, x: Value) -> Value:
        return self._call("llvm.sqrt.v16f32", FLOATS, x)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return self._call("llvm.fmuladd.v16f32", FLOATS, a, b, c)

    def fenced(self, floats: Value) -> Value:
        """LLVM may not regroup what uses them, as it would for one token and not for several."""
        return self._call("llvm.arithmetic.fence.v16f32", FLOATS, floats)

    def field(self, words: Value, shift: int, mask: int) -> Value:
        """Each byte shifted right, then masked."""
        return self.ir.and_(self.ir.lshr(words, filled(INTS, shift)), filled(INTS, mask * 0x01010101))

    def lookup(self, table: Value, codes: Value) -> Value:
        """Each byte, which is below 16, replaced by its entry in a table of 16 bytes."""
        codes = self.ir.bitcast(codes, BYTES)
        found = BYTES(None)
        for code in range(16):
            entry = self._pick(table, table, [code] * BYTES.count)
            found = self.ir.select(self.ir.icmp_unsigned("==", codes, filled(BYTES, code)), entry, found)
        return self.ir.bitcast(found, INTS)

    def centre(self, form: Form) -> int:
        """What `dot` takes off each code."""
        return {5: 16, 6: 32}.get(form.value_bits, 0)

    def starts(self, form: Form, halves: Sequence[tuple[Value, Value]]) -> list[Value]:
        """Up to two words that `dot` will want for a block of inputs. `halves` holds the `pair_sums` of each half."""
        if not self.centre(form):
            return []
        runs = halves if form.value_bits == 6 else [tuple(map(self.ir.add, *halves))]
        return [self.ir.trunc(self.ir.mul(total, I32(-self.centre(form))), I16) for run in runs for total in run]

    def dot(self, quad: Quad, form: Form, inputs: Sequence[Value], starts: Sequence[Value]) -> list[Value]:
        """For each input address, the 16 rows' sums of a group's codes, less `centre`, times the signed bytes there.

        `quad` is called as late as possible, to spare registers. `starts` are the addresses of each input's starts.
        """
        bits = form.value_bits
        count = form.group // 4
        totals = [INTS(None)] * len(inputs)
        # Sums stay in 16 bits for as long as their result fits: eight quads of 4 or 5 bits, or four of 6, centred.
        # Whole bytes would overflow at once, so they go by halves.
        run = 4 if bits == 6 else 8
        for shift in (0, 4) if bits == 8 else (0,):
            for first in range(0, count, run):
                sums = [
                    self.ir.bitcast(self.splat(INTS, x, first), SHORTS) if self.centre(form) else SHORTS(None)
                    for x in starts
                ]
                for i in range(first, min(first + run, count)):
                    codes = self.field(quad(i), shift, 15) if bits == 8 else quad(i)
                    for t, address in enumerate(inputs):
                        products = self._pairs(codes, self.splat(INTS, address, 4 * i))
                        sums[t] = self._pinned(self.ir.add(sums[t], products))
                totals = [
                    self.ir.add(x, self._widen(partial_sum, filled(SHORTS, 1 << shift)))
                    for x, partial_sum in zip(totals, sums, strict=True)
                ]
        return totals

    def arranged(self, first: Value, second: Value) -> list[Value]:
        """Two neighbouring quads, as a widened tile holds them."""
        return [first, second]

    def dot_widened(self, quad: Quad, form: Form, inputs: Sequence[Value], starts: Sequence[Value]) -> list[Value]:
        """`dot` for quads that have been `arranged`."""
        return self.dot(quad, form, inputs, starts)

    def add_pairs(self, total: Value, a: Value, b: Value) -> Value:
        """To each lane, the products of its two 16-bit numbers. The sums wrap around."""
        products = self._widen(*(self.ir.bitcast(x, SHORTS) for x in (a, b)))
        return self._pinned(self.ir.add(total, products))

    def _pairs(self, codes: Value, x: Value) -> Value:
        """Unsigned bytes times signed bytes, with neighbours added."""
        b = self.ir
        codes = b.bitcast(codes, SHORTS)
        x = b.bitcast(x, SHORTS)
        eight = filled(SHORTS, 8)
        low = b.mul(b.and_(codes, filled(SHORTS, 255)), b.ashr(b.shl(x, eight), eight))
        return b.add(low, b.mul(b.lshr(codes, eight), b.ashr(x, eight)))

    def _widen(self, x: Value, y: Value) -> Value:
        """16-bit numbers multiplied, with neighbours added."""
        b = self.ir
        words = [b.bitcast(operand, INTS) for operand in (x, y)]
        sixteen = filled(INTS, 16)
        low, high = ([b.ashr(lanes, sixteen) for lanes in half] for half in ([b.shl(w, sixteen) for w in words], words))
        return b.add(b.mul(*low), b.mul(*high))

    def _pinned(self, value: Value) -> Value:
        """The value, which LLVM should compute here and not later."""
        return value

    def _by_register(self, operation: Callable[..., Value], result: Value, *operands: Value) -> Value:
        """`operation(type, *operands)` on each register's part of the vectors."""
        registers = 512 // self.register_bits
        kind = ir.VectorType(result.element, result.count // registers)
        size = operands[0].type.count // registers
        parts = [
            operation(kind, *(self._pick(x, x, range(first, first + size)) for x in operands))
            for first in range(0, registers * size, size)
        ]
        while len(parts) > 1:
            parts = [self._pick(a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def _pick(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        return self.ir.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))

    def _call(self, name: str, result: Value, *arguments: Value) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, kind, name), arguments)

    def accumulators(self, count: int, kind: Value = FLOATS) -> list[Value]:
        """Vectors that start at zero and live across the turns of a loop."""
        return [cgutils.alloca_once_value(self.ir, kind(None)) for _ in range(count)]

    def accumulate(self, accumulator: Value, a: Value, b: Value) -> None:
        self.ir.store(self.fma(a, b, self.ir.load(accumulator)), accumulator)

    def total(self, accumulators: Sequence[Value]) -> Value:
        return reduce(self.ir.fadd, map(self.ir.load, accumulators))

    @contextmanager
    def loop(self, stop: Value, start: Value = 0, step: int = 1) -> Iterator[Value]:
        with cgutils.for_range_slice(self.ir, I64(start) if isinstance(start, int) else start, stop, I64(step)) as turn:
            yield turn[0]

    @contextmanager
    def scratch(self, size: Value) -> Iterator[Value]:
        """The address of so many bytes, at the start of a cache line."""
        pointer = self._call("malloc", I8.as_pointer(), self.at(size, 64, 1))
        yield self.ir.and_(self.at(self.ir.ptrtoint(pointer, I64), 63, 1), I64(-64))
        self._call("free", ir.VoidType(), pointer)

    def cases(self, number: Value, choices: Sequence[Any]) -> Iterator[Any]:
        """Each choice in turn; what is emitted for it runs only if `number` is its index."""
        for index, choice in enumerate(choices):
            with self.ir.if_then(self.ir.icmp_signed("==", number, I64(index))):
                yield choice

    def batches(self, count: Value, sizes: Sequence[int]) -> Iterator[list[Value]]:
        """Loops that cover `count` items with batches of each size in turn; gives the indices of a batch."""
        done = I64(0)
        for size in sizes:
            stop = self.ir.sub(count, self.ir.srem(self.ir.sub(count, done), I64(size)))
            with self.loop(stop, done, size) as first:
                yield [self.ir.add(first, I64(i)) for i in range(size)]
            done = stop


class WholeSums(Emitter):
    """For processors that add products of bytes to 32-bit sums. A sum starts at what the form's zero takes off it."""

    def centre(self, form: Form) -> int:
        return form.zero

    def starts(self, form: Form, halves: Sequence[tuple[Value, Value]]) -> list[Value]:
        if self._starts_at_nothing(form):
            return []
        sums = [self.ir.add(*half) for half in halves]
        groups = sums if form.group == LANES else [self.ir.add(*sums)]
        return [self.ir.mul(total, I32(-form.zero)) for total in groups]

    def _first_total(self, form: Form, start: Value) -> Value:
        return INTS(None) if self._starts_at_nothing(form) else self.splat(INTS, start)

    def _starts_at_nothing(self, form: Form) -> bool:
        return form.zero == 0 or (self.signed_codes and form.value_bits == 8)
