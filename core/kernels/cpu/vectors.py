"""The few vector primitives that the hot loops are written in, and their code for each instruction set.

A vector is always 64 bytes: 16 floats, or 4 one-byte codes for each of 16 rows. LLVM splits it to fit the registers.
"""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, Literal

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from core.kernels.packing import LANES

Value = Any  # llvmlite carries no annotations
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
INTS, FLOATS = ir.VectorType(I32, LANES), ir.VectorType(F32, LANES)
SHORTS, BYTES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)

_FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))  # follows NUMBA_CPU_FEATURES


def _instruction_set() -> Literal["avx512-vnni", "avx512", "avx2", "portable"]:
    if "+avx512bw" in _FEATURES:
        return "avx512-vnni" if "+avx512vnni" in _FEATURES else "avx512"
    return "avx2" if "+avx2" in _FEATURES else "portable"


binding.initialize_native_asmparser()  # for `Emitter._pinned`
INSTRUCTION_SET = _instruction_set()
WIDE = INSTRUCTION_SET.startswith("avx512")
_CONVERTS_HALVES = "+f16c" in _FEATURES or platform.machine().lower() in ("arm64", "aarch64")


def centre(bits: int) -> int:
    """What `Emitter.dot` takes off each code."""
    return 32 if bits == 6 and INSTRUCTION_SET != "avx512-vnni" else 0


def filled(kind: Value, number: float) -> Value:
    return kind([number] * kind.count)


class Emitter:
    """Writes LLVM instructions. Addresses are plain integers, and offsets count bytes."""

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

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return self._call("llvm.fmuladd.v16f32", FLOATS, a, b, c)

    def field(self, words: Value, shift: int, mask: int) -> Value:
        """Each byte shifted right, then masked."""
        return self.ir.and_(self.ir.lshr(words, filled(INTS, shift)), filled(INTS, mask * 0x01010101))

    def lookup(self, table: Value, codes: Value) -> Value:
        """Each byte, which is below 16, replaced by its entry in a table of 16 bytes."""
        codes = self.ir.bitcast(codes, BYTES)
        if INSTRUCTION_SET != "portable":
            entries = self._pick(table, table, [*range(16)] * 4)
            return self.ir.bitcast(self._x86("pshuf.b", "pshuf.b", BYTES, entries, codes), INTS)
        found = BYTES(None)
        for code in range(16):
            entry = self._pick(table, table, [code] * BYTES.count)
            found = self.ir.select(self.ir.icmp_unsigned("==", codes, filled(BYTES, code)), entry, found)
        return self.ir.bitcast(found, INTS)

    def dot(
        self, quad: Callable[[int], Value], count: int, bits: int, inputs: Sequence[Value], starts: Sequence[Value]
    ) -> list[Value]:
        """For each input address, the 16 rows' sums of codes, less `centre(bits)`, times the signed bytes there.

        `quad(i)` emits each row's unsigned codes for bytes 4i to 4i + 3. It is called as late as possible, to spare
        registers. At `starts` lie two 16-bit numbers for each four quads: -32 times the sum of their first two bytes,
        and of their last two.
        """
        totals = [INTS(None)] * len(inputs)
        if INSTRUCTION_SET == "avx512-vnni":
            for i in range(count):
                codes = quad(i)
                for t, address in enumerate(inputs):
                    x = self.splat(INTS, address, 4 * i)
                    totals[t] = self._call("llvm.x86.avx512.vpdpbusd.512", INTS, totals[t], codes, x)
            return totals
        # Sums stay in 16 bits for as long as their result fits: eight quads of 4 bits, or four of 6 bits once centred.
        # Whole bytes would overflow at once, so they go by halves.
        run = 4 if bits == 6 else 8
        for shift in (0, 4) if bits == 8 else (0,):
            for first in range(0, count, run):
                sums = [
                    self.ir.bitcast(self.splat(INTS, x, first), SHORTS) if bits == 6 else SHORTS(None) for x in starts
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

    def add_pairs(self, total: Value, a: Value, b: Value) -> Value:
        """To each lane, the products of its two 16-bit numbers. The sums wrap around."""
        if INSTRUCTION_SET == "avx512-vnni":
            return self._call("llvm.x86.avx512.vpdpwssd.512", INTS, total, a, b)
        products = self._widen(*(self.ir.bitcast(x, SHORTS) for x in (a, b)))
        return self._pinned(self.ir.add(total, products))

    def _pairs(self, codes: Value, x: Value) -> Value:
        """Unsigned bytes times signed bytes, with neighbours added."""
        b = self.ir
        if INSTRUCTION_SET != "portable":
            return self._x86("pmaddubs.w", "pmadd.ub.sw", SHORTS, b.bitcast(codes, BYTES), b.bitcast(x, BYTES))
        codes = b.bitcast(codes, SHORTS)
        x = b.bitcast(x, SHORTS)
        eight = filled(SHORTS, 8)
        low = b.mul(b.and_(codes, filled(SHORTS, 255)), b.ashr(b.shl(x, eight), eight))
        return b.add(low, b.mul(b.lshr(codes, eight), b.ashr(x, eight)))

    def _widen(self, x: Value, y: Value) -> Value:
        """16-bit numbers multiplied, with neighbours added."""
        b = self.ir
        if INSTRUCTION_SET != "portable":
            return self._x86("pmaddw.d", "pmadd.wd", INTS, x, y)
        words = [b.bitcast(operand, INTS) for operand in (x, y)]
        sixteen = filled(INTS, 16)
        low, high = ([b.ashr(lanes, sixteen) for lanes in half] for half in ([b.shl(w, sixteen) for w in words], words))
        return b.add(b.mul(*low), b.mul(*high))

    def _pinned(self, value: Value) -> Value:
        """The value, through an empty instruction. LLVM would regroup the sums token by token, and spill every quad."""

        def barrier(kind: Value, part: Value) -> Value:
            return self.ir.asm(ir.FunctionType(kind, [kind]), "", "=v,0", [part], side_effect=True)

        return value if INSTRUCTION_SET == "portable" else self._by_register(barrier, value.type, value)

    def _x86(self, avx512: str, avx2: str, result: Value, *operands: Value) -> Value:
        """One AVX-512 instruction, or its AVX2 namesake on each half."""
        name = f"llvm.x86.avx512.{avx512}.512" if WIDE else f"llvm.x86.avx2.{avx2}"
        return self._by_register(partial(self._call, name), result, *operands)

    def _by_register(self, operation: Callable[..., Value], result: Value, *operands: Value) -> Value:
        if WIDE:
            return operation(result, *operands)
        count = operands[0].type.count // 2
        half = ir.VectorType(result.element, result.count // 2)
        low, high = (operation(half, *(self._pick(x, x, range(at, at + count)) for x in operands)) for at in (0, count))
        return self._pick(low, high, range(result.count))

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


def routine(emit: Callable[..., None]) -> Callable[..., None]:
    """Make `emit(emitter, ...)` callable from Numba code. An array arrives as the address of its first item."""

    def define(_: Any, *kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            values = [
                builder.ptrtoint(context.make_array(kind)(context, builder, value).data, I64)
                if isinstance(kind, types.Array)
                else context.cast(builder, value, kind, types.int64)
                for kind, value in zip(kinds, cgutils.unpack_tuple(builder, arguments[0]), strict=True)
            ]
            emit(Emitter(builder), *values)

        return types.void(types.StarArgTuple.from_types(kinds)), generate

    call: Callable[..., None] = intrinsic(define)
    return call
