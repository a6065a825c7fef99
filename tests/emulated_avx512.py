"""A pytest plugin that runs the AVX-512 kernels on a processor without it.

The kernels are emitted as for `EMULATED_SET`, with each AVX-512 instruction replaced by its definition. That checks
their logic and their batch sizes. That the real instructions compile is checked apart; only the hardware checks both.
"""

import os

from core.kernels.cpu import vectors
from core.kernels.cpu.vectors import INTS, SHORTS, Emitter, filled

real_call = Emitter._call


def dot_of_fours(b, total, codes, x):
    for shift in (24, 16, 8, 0):
        code, number = (b.shl(words, filled(INTS, shift)) for words in (codes, x))
        total = b.add(total, b.mul(b.lshr(code, filled(INTS, 24)), b.ashr(number, filled(INTS, 24))))
    return total


def call(self, name, result, *arguments):
    if not name.startswith("llvm.x86.avx512."):
        return real_call(self, name, result, *arguments)
    if "vpdpbusd" in name:
        return dot_of_fours(self.ir, *arguments)
    if "vpdpwssd" in name:
        pairs = (self.ir.bitcast(words, SHORTS) for words in arguments[1:])
        return self.ir.add(arguments[0], call(self, "llvm.x86.avx512.pmaddw.d.512", INTS, *pairs))
    narrow = {"pmaddubs.w": "pmadd.ub.sw", "pmaddw.d": "pmadd.wd", "pshuf.b": "pshuf.b"}[name[16:-4]]
    half, count = vectors.ir.VectorType(result.element, result.count // 2), arguments[0].type.count // 2
    parts = ([self._pick(x, x, range(at, at + count)) for x in arguments] for at in (0, count))
    return self._pick(*(real_call(self, f"llvm.x86.avx2.{narrow}", half, *part) for part in parts), range(result.count))


vectors.INSTRUCTION_SET, vectors.WIDE = os.environ["EMULATED_SET"], True
Emitter._call, Emitter._pinned = call, lambda self, value: value
