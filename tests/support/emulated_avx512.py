"""A pytest plugin that runs the AVX-512 and VNNI kernels on a processor with only AVX2.

The kernels are emitted as for `EMULATED_SET`, with each missing instruction replaced by its definition. That checks
their logic and their batch sizes. That the real instructions compile is checked apart; only the hardware checks both.
"""

import os

from llvmlite import ir

from core.kernels.cpu import processor

processor.INSTRUCTION_SET = os.environ["EMULATED_SET"]

from core.kernels.cpu.vectors import I16, Emitter, filled  # noqa: E402
from core.kernels.cpu.x86 import Avx2  # noqa: E402

real_call = Emitter._call


def dot_of_fours(b, total, codes, x):
    kind = total.type
    for shift in (24, 16, 8, 0):
        code, number = (b.shl(words, filled(kind, shift)) for words in (codes, x))
        total = b.add(total, b.mul(b.lshr(code, filled(kind, 24)), b.ashr(number, filled(kind, 24))))
    return total


def call(self, name, result, *arguments):
    if not name.startswith("llvm.x86.avx512."):
        return real_call(self, name, result, *arguments)
    if "vpdpbusd" in name:
        return dot_of_fours(self.ir, *arguments)
    if "vpdpwssd" in name:
        pairs = (self.ir.bitcast(words, ir.VectorType(I16, 2 * result.count)) for words in arguments[1:])
        widen = "llvm.x86.avx512.pmaddw.d.512" if result.count == 16 else "llvm.x86.avx2.pmadd.wd"
        return self.ir.add(arguments[0], call(self, widen, result, *pairs))
    narrow = {"pmaddubs.w": "pmadd.ub.sw", "pmaddw.d": "pmadd.wd", "pshuf.b": "pshuf.b"}[name[16:-4]]
    half, count = ir.VectorType(result.element, result.count // 2), arguments[0].type.count // 2
    parts = ([self._pick(x, x, range(at, at + count)) for x in arguments] for at in (0, count))
    return self._pick(*(real_call(self, f"llvm.x86.avx2.{narrow}", half, *part) for part in parts), range(result.count))


Emitter._call = call
Avx2._pinned = Emitter._pinned
