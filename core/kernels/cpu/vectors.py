"""The few vector primitives that the hot loops are written in, and their code for each instruction set.

A vector is always 64 bytes: 16 floats, or 4 one-byte codes for each of 16 rows. LLVM splits it to fit the registers.
"""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, Literal

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

Value = Any  # llvmlite carries no annotations
LANES = 16
I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
INTS, FLOATS = ir.VectorType(I32, LANES), ir.VectorType(F32, LANES)
SHORTS, BYTES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)

_FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))  # follows NUMBA_CPU_FEATURES


def _instruction_set() -> Literal["avx512-vnni", "avx512", "avx2", "portable"]:
    if "+avx512bw" in _FEATURES:
        return "avx512-vnni" if "+avx512vnni" in _FEATURES else "avx512"
    return "avx2" if "+avx2" in _FEATURES else "portable"


INSTRUCTION_SET = _instruction_set()
WIDE = INSTRUCTION_SET.startswith("avx512")
_CONVERTS_HALVES = "+f16c" in _FEATURES or platform.machine().lower() in ("arm64", "aarch64")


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
        first = self.ir.insert_element(kind(None), self.load(kind.element, address, offset), I32(0))
        return self.ir.shuffle_vector(first, first, INTS(None))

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

    def lookup(self, table: Sequence[int], codes: Value) -> Value:
        """Each byte, which is below 16, replaced by its entry in the table."""
        entries, codes = BYTES(list(table) * 4), self.ir.bitcast(codes, BYTES)
        if INSTRUCTION_SET != "portable":
            return self.ir.bitcast(self._x86("pshuf.b", "pshuf.b", BYTES, entries, codes), INTS)
        found = BYTES(None)
        for code, entry in enumerate(table):
            found = self.ir.select(self.ir.icmp_unsigned("==", codes, filled(BYTES, code)), filled(BYTES, entry), found)
        return self.ir.bitcast(found, INTS)

    def dot(self, quads: Sequence[Value], bits: int, inputs: Sequence[Value]) -> list[Value]:
        """For each input address, the 16 rows' sums of unsigned codes times the signed bytes that lie there.

        Quad i holds each row's codes for bytes 4i to 4i + 3. No code has more than `bits` bits.
        """
        totals = [INTS(None)] * len(inputs)
        if INSTRUCTION_SET == "avx512-vnni":
            for i, quad in enumerate(quads):
                for t, address in enumerate(inputs):
                    x = self.splat(INTS, address, 4 * i)
                    totals[t] = self._call("llvm.x86.avx512.vpdpbusd.512", INTS, totals[t], quad, x)
            return totals
        # Sums stay in 16 bits for as long as they cannot overflow. Whole bytes would at once, so they go by halves.
        planes = {1: quads} if bits < 8 else {1 << shift: [self.field(q, shift, 15) for q in quads] for shift in (0, 4)}
        run = 2 if bits == 6 else 8
        for factor, plane in planes.items():
            for first in range(0, len(plane), run):
                sums = [SHORTS(None)] * len(inputs)
                for i, quad in list(enumerate(plane))[first : first + run]:
                    for t, address in enumerate(inputs):
                        sums[t] = self.ir.add(sums[t], self._pairs(quad, self.splat(INTS, address, 4 * i)))
                totals = [self.ir.add(total, self._widen(s, factor)) for total, s in zip(totals, sums, strict=True)]
        return totals

    def _pairs(self, codes: Value, x: Value) -> Value:
        """Unsigned bytes times signed bytes, with neighbours added."""
        b = self.ir
        if INSTRUCTION_SET != "portable":
            return self._x86("pmaddubs.w", "pmadd.ub.sw", SHORTS, b.bitcast(codes, BYTES), b.bitcast(x, BYTES))
        codes, x, eight = b.bitcast(codes, SHORTS), b.bitcast(x, SHORTS), filled(SHORTS, 8)
        low = b.mul(b.and_(codes, filled(SHORTS, 255)), b.ashr(b.shl(x, eight), eight))
        return b.add(low, b.mul(b.lshr(codes, eight), b.ashr(x, eight)))

    def _widen(self, sums: Value, factor: int) -> Value:
        """Neighbouring 16-bit numbers added, times a factor."""
        b = self.ir
        if INSTRUCTION_SET != "portable":
            return self._x86("pmaddw.d", "pmadd.wd", INTS, sums, filled(SHORTS, factor))
        sums, sixteen = b.bitcast(sums, INTS), filled(INTS, 16)
        return b.mul(b.add(b.ashr(b.shl(sums, sixteen), sixteen), b.ashr(sums, sixteen)), filled(INTS, factor))

    def _x86(self, avx512: str, avx2: str, result: Value, *operands: Value) -> Value:
        """One AVX-512 instruction, or its AVX2 namesake on each half."""
        if WIDE:
            return self._call(f"llvm.x86.avx512.{avx512}.512", result, *operands)
        count, half = operands[0].type.count // 2, ir.VectorType(result.element, result.count // 2)
        halves = [
            self._call(
                f"llvm.x86.avx2.{avx2}", half, *(self._pick(x, x, range(first, first + count)) for x in operands)
            )
            for first in (0, count)
        ]
        return self._pick(halves[0], halves[1], range(result.count))

    def _pick(self, a: Value, b: Value, lanes: range) -> Value:
        return self.ir.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))

    def _call(self, name: str, result: Value, *arguments: Value) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, kind, name), arguments)

    def accumulators(self, count: int) -> list[Value]:
        """Float vectors that start at zero and live across the turns of a loop."""
        return [cgutils.alloca_once_value(self.ir, FLOATS(None)) for _ in range(count)]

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
