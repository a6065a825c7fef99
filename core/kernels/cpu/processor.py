"""Which instructions the kernels are compiled to. `NUMBA_CPU_FEATURES` can name others than the processor's own."""

import ctypes
import platform
import sys
from typing import Any

import numba
from numba.core.codegen import get_host_cpu_features
from numba.core.registry import cpu_target

IS_ARM = platform.machine().lower() in ("arm64", "aarch64")
_LINUX_ARM_FEATURES = {"+dotprod": (16, 20), "+i8mm": (26, 13)}  # an entry of the auxiliary vector, and its bit


def _arm_features() -> list[str]:
    """LLVM does not report these two, so the system is asked."""
    if sys.platform == "darwin":
        return ["+dotprod"]  # all of Apple's have it, and their `smmla` is said to be no faster than two `sdot`
    if sys.platform != "linux":
        return []
    read_entry = ctypes.CDLL(None).getauxval
    return [name for name, (entry, bit) in _LINUX_ARM_FEATURES.items() if read_entry(entry) >> bit & 1]


def _target() -> tuple[str, str, str]:
    """The system, processor and features that Numba compiles for. It settles them once, when it first needs them."""
    config: Any = numba.config
    if IS_ARM and config.CPU_FEATURES is None:
        config.CPU_FEATURES = ",".join(filter(None, [get_host_cpu_features(), *_arm_features()]))
    return cpu_target.target_context.codegen().magic_tuple()


TARGET = _target()
FEATURES = set(TARGET[2].split(","))
_NEEDS = {
    "avx512-vnni": {"+avx512bw", "+avx512vnni"},
    "avx512": {"+avx512bw"},
    "avx2-vnni": {"+avx2", "+avxvnni"},
    "avx2": {"+avx2"},
    "neon-smmla": {"+dotprod", "+i8mm"},
    "neon-sdot": {"+dotprod"},
    "portable": set(),
}
INSTRUCTION_SET = next(name for name, needed in _NEEDS.items() if needed <= FEATURES)
