"""Make the code that an `Emitter` writes callable from Numba."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from core.kernels.cpu import arm, x86
from core.kernels.cpu.processor import INSTRUCTION_SET
from core.kernels.cpu.vectors import I64, Emitter

EMITTERS: dict[str, type[Emitter]] = {
    "avx512-vnni": x86.Avx512Vnni,
    "avx512": x86.Avx512,
    "avx2-vnni": x86.Avx2Vnni,
    "avx2": x86.Avx2,
    "neon-smmla": arm.Smmla,
    "neon-sdot": arm.Sdot,
    "portable": Emitter,
}
EMITTER = EMITTERS[INSTRUCTION_SET]


def routine(emit: Callable[..., None]) -> Callable[..., None]:
    """For a function `emit(emitter, ...)`. An array arrives as the address of its first item."""

    def define(_: Any, *kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            values = [
                builder.ptrtoint(context.make_array(kind)(context, builder, value).data, I64)
                if isinstance(kind, types.Array)
                else context.cast(builder, value, kind, types.int64)
                for kind, value in zip(kinds, cgutils.unpack_tuple(builder, arguments[0]), strict=True)
            ]
            emit(EMITTER(builder), *values)

        return types.void(types.StarArgTuple.from_types(kinds)), generate

    call: Callable[..., None] = intrinsic(define)
    return call
