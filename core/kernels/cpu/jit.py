"""How every kernel is compiled: once for each processor and version of the source, then read from disk."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from core.paths import home
from core.weights import forms


def _cache_folder() -> Path:
    """Numba notices a change in a kernel's own file only, so the folder is named after all the files that shape one."""
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(forms.__file__)]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:16]
    return Path(os.environ.get("NUMBA_CACHE_DIR") or home() / "kernels") / digest


_CACHE = str(_cache_folder())


def _compiler(**options: bool) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        config: Any = numba.config
        others, config.CACHE_DIR = config.CACHE_DIR, _CACHE  # read here and now; other libraries keep their own
        try:
            return numba.njit(nogil=True, fastmath=True, error_model="numpy", **options)(function)
        finally:
            config.CACHE_DIR = others

    return decorate


helper = _compiler()
serial = _compiler(cache=True)
parallel = _compiler(cache=True, parallel=True)
