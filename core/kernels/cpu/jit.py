"""How every kernel is compiled: once for each processor and version of the source, then read from disk."""

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic

from core.kernels.cpu import arm, x86
from core.kernels.cpu.processor import INSTRUCTION_SET, TARGET
from core.kernels.cpu.vectors import I64, Emitter
from core.system.logs import log
from core.system.paths import home
from core.weights import forms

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


@functools.cache
def cache_folder() -> Path:
    """Numba notices a change in a kernel's own file only, so the folder is named after all the files that shape one."""
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.py"), *here.parent.glob("*.py"), Path(forms.__file__)])
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:16]
    return Path(os.environ.get("NUMBA_CACHE_DIR") or home() / "kernels") / digest


def machine_tag() -> str:
    """Differs wherever the same cache would not serve: for another processor, Python, Numba or place of Mull."""
    described = (__file__, sys.version, numba.__version__, TARGET)
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


class _Disposable(FunctionCache):  # type: ignore[misc]
    """A file that is damaged, or cannot be written, costs only the time to compile."""

    def load_overload(self, *signature: Any) -> Any:
        try:
            return super().load_overload(*signature)
        except Exception:  # whatever unpickling raises
            log.warning("A compiled kernel's file was damaged, so it is compiled again.")
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *compiled: Any) -> None:
        with contextlib.suppress(Exception), FileLock(cache_folder() / "saving"):  # Numba's index is not safe to share
            super().save_overload(*compiled)


def _compiler(*, cache: bool = False, **options: bool) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        config: Any = numba.config
        others = config.CACHE_DIR
        config.CACHE_DIR = str(cache_folder())  # Numba reads it here and now; other libraries keep their own
        try:
            kernel = numba.njit(nogil=True, fastmath=True, error_model="numpy", **options)(function)
            if cache:
                with contextlib.suppress(RuntimeError):  # no folder can be written
                    kernel._cache = _Disposable(function)
            return kernel
        finally:
            config.CACHE_DIR = others

    return decorate


helper = _compiler()
parallel = _compiler(cache=True, parallel=True)
kernel = _compiler(cache=True)
"""For a function `(thread, threads, ...)`, which does that thread's share of an operation and returns nothing."""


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


@helper
def share(count: int, thread: int, threads: int) -> tuple[int, int]:
    """A thread's own range of so many items."""
    return count * thread // threads, count * (thread + 1) // threads


@intrinsic
def dense(_: Any, row: Any) -> Any:
    """A row of a strided array, declared to have no gaps, so that a loop over it becomes vector code."""
    kind = row.copy(layout="C")
    return kind(row), lambda context, builder, _, values: impl_ret_borrowed(context, builder, kind, values[0])


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    """An address from the table of slots, for `numba.carray`."""
    return types.voidptr(address), lambda _, builder, __, values: builder.inttoptr(values[0], cgutils.voidptr_t)
