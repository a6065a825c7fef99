"""How many threads the arithmetic uses."""

import contextlib
import ctypes
import functools
import importlib.util
import math
import subprocess
import sys
import threading
from pathlib import Path

import numba
import psutil

_KERNELS = threading.Lock()
_SOFT_PAUSE = 1


def _share_pytorchs_openmp() -> None:
    """Numba takes the first OpenMP that it finds. PyTorch may be imported later, and two would fight for the cores."""
    spec = importlib.util.find_spec("torch")
    for folder in (spec and spec.submodule_search_locations) or ():
        for library in (*Path(folder).glob("lib/libgomp*"), *Path(folder).glob("lib/libomp.dylib")):
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


_share_pytorchs_openmp()


@functools.cache
def available_cores() -> int:
    """Physical cores, or fewer if this process may not use them all: a thread without a core holds up the rest."""
    cores = min(_physical_cores(), _usable_processors())
    with contextlib.suppress(OSError, ValueError):  # a container's quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return int(cores)


def _physical_cores() -> int:
    """On a Mac only the performance cores count, since all threads get equal shares and wait for the slowest."""
    if sys.platform == "darwin":
        with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
            return int(subprocess.check_output(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]))
    return psutil.cpu_count(logical=False) or 1


def _usable_processors() -> int:
    return int(numba.config.NUMBA_NUM_THREADS)


def use_threads(count: int | None) -> None:
    """Both libraries keep this for each calling thread, so the thread that runs the model must call it."""
    count = min(count or available_cores(), _usable_processors())
    numba.set_num_threads(count)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)


def dismiss_threads() -> None:
    """Ends the idle OpenMP threads that the calling thread has started. They come back when it needs them.

    While it has more threads than processors, GNU OpenMP puts all to sleep between kernels, which slows decoding.
    """
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(_SOFT_PAUSE)


def dismiss_streams() -> None:
    """For a thread that is about to end. MLX makes a stream for each thread, which would otherwise stay."""
    if mlx := sys.modules.get("mlx.core"):
        mlx.clear_streams()


def kernels_run_side_by_side() -> bool:
    """Numba's own threads, which it uses where there is no OpenMP, cannot serve two callers."""
    numba.get_num_threads()  # which starts them
    return numba.threading_layer() != "workqueue"


def turn_at_kernels() -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if kernels_run_side_by_side() else _KERNELS
