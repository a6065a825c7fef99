"""The primitives of `vectors.py` in NEON. A register holds a quarter of a vector: four rows.

So only two tokens' sums fit the registers. Rather than unpack a tile again for each two, a prompt's matmul
widens it to bytes once.
"""

from collections.abc import Sequence

from llvmlite import ir

from core.kernels.cpu.vectors import BYTES, I8, I32, INTS, Quad, Value, WholeSums
from core.weights.forms import Form

FOUR_INTS = ir.VectorType(I32, 4)
SIXTEEN_BYTES = ir.VectorType(I8, 16)


class Sdot(WholeSums):
    """`sdot` multiplies signed bytes. Codes of up to 6 bits are the same either way."""

    register_bits = 128
    signed_codes = True
    code_batches = (2, 1)
    widens_from = 6
    short_batch = 0  # 16-bit integers are no faster than floats here

    def lookup(self, table: Value, codes: Value) -> Value:
        def look_up(kind: Value, part: Value) -> Value:
            return self._call("llvm.aarch64.neon.tbl1.v16i8", kind, table, part)

        return self.ir.bitcast(self._by_register(look_up, BYTES, self.ir.bitcast(codes, BYTES)), INTS)

    def dot(self, quad: Quad, form: Form, inputs: Sequence[Value], starts: Sequence[Value]) -> list[Value]:
        totals = [self._first_total(form, start) for start in starts]
        for i in range(form.group // 4):
            codes = quad(i)
            for t, address in enumerate(inputs):
                four_quads = self.load(FOUR_INTS, address, 16 * (i // 4))
                x = self._pick(four_quads, four_quads, [i % 4] * INTS.count)
                totals[t] = self._multiply_add("sdot", totals[t], codes, x)
        return totals

    def _multiply_add(self, instruction: str, total: Value, a: Value, b: Value) -> Value:
        def on_registers(kind: Value, part: Value, *factors: Value) -> Value:
            as_bytes = (self.ir.bitcast(words, SIXTEEN_BYTES) for words in factors)
            return self._call(f"llvm.aarch64.neon.{instruction}.v4i32.v16i8", kind, part, *as_bytes)

        return self._by_register(on_registers, INTS, total, a, b)


class Smmla(Sdot):
    """`smmla` multiplies eight columns of two tokens by those of two rows: twice the work of `sdot`."""

    def arranged(self, first: Value, second: Value) -> list[Value]:
        """Both quads of the first eight rows, then of the last eight."""
        lanes = [row + quad for row in range(16) for quad in (0, 16)]
        return [self._pick(first, second, lanes[:16]), self._pick(first, second, lanes[16:])]

    def dot_widened(self, quad: Quad, form: Form, inputs: Sequence[Value], starts: Sequence[Value]) -> list[Value]:
        """For two tokens. A lone one stands in for the second too."""
        totals = [INTS(None)] * 2  # for each eight rows. A register holds two rows of one token, then of the other.
        for i in range(0, form.group // 4, 2):
            first, second = (self.load(FOUR_INTS, inputs[t], 16 * (i // 4)) for t in (0, -1))
            x = self._pick(first, second, [i % 4 + place for place in (0, 1, 4, 5)] * 4)
            totals = [self._multiply_add("smmla", total, x, quad(i + half)) for half, total in enumerate(totals)]
        lanes_of_first = [4 * (row // 2) + row % 2 for row in range(16)]
        return [self._pick(totals[0], totals[1], [lane + 2 * t for lane in lanes_of_first]) for t in range(len(inputs))]
