"""The primitives of `vectors.py` in AVX2 and AVX-512, each with and without VNNI."""

from collections.abc import Sequence
from functools import partial

from llvmlite import binding, ir

from core.kernels.cpu.vectors import BYTES, INTS, SHORTS, Emitter, Quad, Value, WholeSums
from core.weights.forms import Form

binding.initialize_native_asmparser()  # for `_pinned`


class Avx2(Emitter):
    register_bits = 256
    widens_from = 24

    def lookup(self, table: Value, codes: Value) -> Value:
        entries = self._pick(table, table, [*range(16)] * 4)
        found = self._instruction("pshuf.b", "pshuf.b", BYTES, entries, self.ir.bitcast(codes, BYTES))
        return self.ir.bitcast(found, INTS)

    def _pairs(self, codes: Value, x: Value) -> Value:
        operands = (self.ir.bitcast(words, BYTES) for words in (codes, x))
        return self._instruction("pmadd.ub.sw", "pmaddubs.w", SHORTS, *operands)

    def _widen(self, x: Value, y: Value) -> Value:
        return self._instruction("pmadd.wd", "pmaddw.d", INTS, x, y)

    def _pinned(self, value: Value) -> Value:
        """The value, through an empty instruction. LLVM would regroup the sums token by token, and spill every quad."""

        def barrier(kind: Value, part: Value) -> Value:
            return self.ir.asm(ir.FunctionType(kind, [kind]), "", "=v,0", [part], side_effect=True)

        return self._by_register(barrier, value.type, value)

    def _instruction(self, avx2: str, avx512: str, result: Value, *operands: Value) -> Value:
        """By LLVM's name for it in each set."""
        name = f"llvm.x86.avx2.{avx2}" if self.register_bits == 256 else f"llvm.x86.avx512.{avx512}.512"
        return self._by_register(partial(self._call, name), result, *operands)


class Avx512(Avx2):
    register_bits = 512
    code_batches: tuple[int, ...] = (8, 4, 2, 1)
    float_batches = (12, 4, 3, 2, 1)
    short_batch = 12
    widens_from = 0  # a batch is large enough to share the unpacking


class Avx2Vnni(WholeSums, Avx2):
    """Intel's processors for laptops and desktops have it, from the twelfth generation on."""

    code_batches: tuple[int, ...] = (3, 2, 1)

    def dot(self, quad: Quad, form: Form, inputs: Sequence[Value], starts: Sequence[Value]) -> list[Value]:
        totals = [self._first_total(form, start) for start in starts]
        for i in range(form.group // 4):
            codes = quad(i)
            for t, address in enumerate(inputs):
                totals[t] = self._vnni("vpdpbusd", totals[t], codes, self.splat(INTS, address, 4 * i))
        return totals

    def add_pairs(self, total: Value, a: Value, b: Value) -> Value:
        return self._vnni("vpdpwssd", total, a, b)

    def _vnni(self, instruction: str, *operands: Value) -> Value:
        name = f"llvm.x86.avx512.{instruction}.{self.register_bits}"
        return self._by_register(partial(self._call, name), INTS, *operands)


class Avx512Vnni(Avx512, Avx2Vnni):
    """The registers of the one, with the instructions of the other."""
