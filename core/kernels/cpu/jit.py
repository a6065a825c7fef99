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
from numba.core.caching import FunctionCache

from core.kernels import packing
from core.kernels.cpu.processor import TARGET
from core.system.logs import log
from core.system.paths import home
from core.weights import codes, forms, grids


@functools.cache
def cache_folder() -> Path:
    """Numba notices a change in a kernel's own file only, so the folder is named after all the files that shape one."""
    sources = [
        *sorted(Path(__file__).parent.glob("*.py")),
        *(Path(str(module.__file__)) for module in (codes, forms, grids, packing)),
    ]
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
        with contextlib.suppress(Exception):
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


WORTH_THREADS = 4
"""Tokens. For fewer, a small step is done before the other threads would have started on it."""

helper = _compiler()
serial = _compiler(cache=True)
parallel = _compiler(cache=True, parallel=True)
