"""The devices that a model can run on, by the names that `--device` takes, and where a model fits.

PyTorch is imported only where there may be a GPU, since it costs seconds and 400 MB.
"""

import contextlib
import ctypes
import gc
import importlib
import importlib.metadata
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from core.media.sizing import CPU_DETAIL, GPU_DETAIL
from core.request.errors import LoadError
from core.request.events import gigabytes
from core.request.groups import Detail

CPU, MLX = "cpu", "mlx"
WIDE = "wide"  # as a number type: any that has float32's range
MIN_DRIVERS = {"12": 525, "13": 580}  # for each major version of CUDA
_INSTALL = "as pytorch.org/get-started shows"


class NvidiaGpu(NamedTuple):
    name: str
    capability: str  # such as 8.9
    driver: str


def _torch() -> Any:
    import torch

    return torch


def type_of(device: str) -> str:
    """`cpu`, `cuda` or `mlx`."""
    return device.partition(":")[0]


def _may_have_gpu() -> bool:
    """On ZeroGPU there is no driver, but PyTorch has been imported, and made to pretend."""
    if "torch" in sys.modules or "rocm" in importlib.metadata.version("torch"):
        return True
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return Path("/dev/kfd").exists()  # AMD's driver
    return True


def _mlx() -> Any:
    try:
        return importlib.import_module("mlx.core")
    except ImportError as error:
        raise LoadError(
            f"MLX cannot be imported ({error}): it needs Apple silicon, or elsewhere `pip install mlx[cpu]`."
        ) from error


def _is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


@cache
def gpu() -> str | None:
    if _is_apple_silicon():
        with contextlib.suppress(LoadError):
            return MLX if _mlx().metal.is_available() else None
    elif _may_have_gpu():
        with contextlib.suppress(RuntimeError):  # a GPU may be too old for this build of PyTorch
            if _torch().cuda.is_available() and (_torch().ones(1, device="cuda") + 1).item():
                return "cuda"
    return None


def torch_device(device: str) -> str:
    """For a model that runs through transformers. PyTorch reaches Apple's GPU through MPS."""
    if device != MLX:
        return device
    return "mps" if _torch().backends.mps.is_available() else CPU


def device_for(wanted: str) -> str:
    """The device that the setting stands for, whatever the model."""
    if wanted == "auto":
        return gpu() or CPU
    if wanted == MLX and _mlx():
        return MLX
    number = int(wanted.partition(":")[2] or 0)
    if wanted != CPU and (gpu() != type_of(wanted) or number >= max(_torch().cuda.device_count(), 1)):
        missing = f"PyTorch finds no {wanted} device here: use --device cpu, or install PyTorch for your GPU."
        raise LoadError(why_no_gpu() or missing)
    return wanted


def likely_on_cpu(wanted: str) -> bool:
    """Before the model's size is known. `wanted` is the setting."""
    return wanted == CPU or (wanted == "auto" and gpu() is None)


def free_bytes(device: str) -> int:
    if type_of(device) == "cuda":
        return _torch().cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    free = max(free - getattr(psutil.Process().memory_info(), "shared", 0), 0)  # Linux counts mapped weights as free
    if device == MLX and (allowed := _mlx().device_info().get("max_recommended_working_set_size")):
        return min(free, allowed - _mlx().get_active_memory())  # what macOS lets the GPU use
    with contextlib.suppress(OSError, ValueError):  # a container's own limit, which psutil does not see
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free


def held_bytes(device: str) -> int:
    """What putting the running model away would free."""
    if type_of(device) == "cuda":
        return _torch().cuda.memory_reserved(device)
    if device == MLX:
        return _mlx().get_active_memory()
    own = 600_000_000 if "torch" in sys.modules else 350_000_000  # Python and the page
    return max(psutil.Process().memory_info().rss - own, 0)


def release_memory() -> None:
    """Hand back to the system what a model that is gone has left, so that `free_bytes` counts it."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
        if torch.backends.mps.is_available():
            torch.mps.empty_cache()
    if mlx := sys.modules.get("mlx.core"):
        mlx.clear_cache()
    with contextlib.suppress(OSError):  # only glibc keeps freed memory so
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def gpu_dtype(device: str, stored: str | None) -> str:
    """The checkpoint's own number type, where the device has it."""
    lacking = type_of(device) == "cuda" and not _torch().cuda.is_bf16_supported(including_emulation=False)
    if stored in (None, "bfloat16", WIDE):
        return ("float32" if stored == WIDE else "float16") if lacking else "bfloat16"
    return str(stored)


def mlx_dtype(stored: str | None) -> str:
    """A GGUF's scales are float16, which bfloat16 would round. MLX's CPU is quickest in float32."""
    if gpu() != MLX or stored == WIDE:
        return "float32"
    return "bfloat16" if stored in ("bfloat16", "float32") else "float16"


def transformers_dtype(device: str, wanted: str) -> str:
    """Few processors have 16-bit arithmetic, so PyTorch is fastest there in float32."""
    if wanted == "auto":
        return "float32" if torch_device(device) == CPU else gpu_dtype(device, None)
    return gpu_dtype(device, wanted)


def still_answers(device: str) -> bool:
    """After a kernel has touched memory that is not its own, CUDA refuses all further work."""
    try:
        _torch().cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


def nvidia_gpus() -> list[NvidiaGpu]:
    """As the driver lists them, whether or not PyTorch can use them."""
    command = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.rsplit(", ", 2) for line in listing.stdout.splitlines())
    return [NvidiaGpu(*row) for row in rows if len(row) == 3]


def why_no_gpu() -> str | None:
    """Names a GPU that is present and unusable, with the cure."""
    if not gpu() and _is_apple_silicon():
        return "Apple's GPU is not used, because MLX cannot start: it needs macOS 14 or later, and `pip install mlx`."
    if gpu() or not (listed := nvidia_gpus()):
        return None
    return f"The {listed[0].name} is not used, because {_cause_and_cure(listed[0])}."


def _cause_and_cure(found: NvidiaGpu) -> str:
    torch = _torch()
    if torch.version.cuda is None:
        return f"this PyTorch was built without CUDA: install one with it, {_INSTALL}"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides it: unset that"
    cuda = torch.version.cuda.partition(".")[0]
    if cuda == "13" and found.capability[:3] in ("5.0", "5.2", "6.0", "6.1", "7.0"):
        return f"it is too old for CUDA 13: install PyTorch for CUDA 12.6, {_INSTALL}"
    driver = found.driver.partition(".")[0]
    if driver.isdecimal() and int(driver) < MIN_DRIVERS.get(cuda, 0):
        return f"its driver, {found.driver}, is too old for CUDA {cuda}: update it to {MIN_DRIVERS[cuda]} or later"
    return f"PyTorch for CUDA {cuda} cannot start it: restart the machine, or install another PyTorch, {_INSTALL}"


CPU_WORKING_BYTES, GPU_WORKING_BYTES = 500_000_000, 1_500_000_000  # beside the weights: activations, and CUDA graphs
MIN_CACHE_BYTES = 512_000_000


@dataclass(frozen=True)
class Placement:
    device: str
    notes: tuple[str, ...] = ()
    offloaded: int = 0  # how many of the model's parts the CPU takes, because the GPU is too small

    @property
    def detail(self) -> Detail:
        """The default token budgets for media."""
        return CPU_DETAIL if self.device == CPU else GPU_DETAIL


def _working_bytes(device: str) -> int:
    return GPU_WORKING_BYTES if type_of(device) == "cuda" else CPU_WORKING_BYTES


def _free_after_release(device: str) -> int:
    return free_bytes(device) + held_bytes(device)


def room(device: str, *, replacing: bool = True) -> int:
    """Bytes for a model. When `replacing` one, the memory that it holds counts as free."""
    return (_free_after_release(device) if replacing else free_bytes(device)) - _working_bytes(device)


def usual_cache_bytes(device: str, state_bytes: int) -> int:
    """For the prompt cache of a model that has loaded: half of what is left beside one full context.

    Other programs need the machine's own memory too, so the cache takes at most a quarter of that.
    """
    spare = (room(device, replacing=False) - state_bytes) // 2
    return max(spare if type_of(device) == "cuda" else min(spare, psutil.virtual_memory().total // 4), MIN_CACHE_BYTES)


def fits_now(device: str, weight_bytes: int) -> bool:
    """Beside the model that runs."""
    return weight_bytes <= room(device, replacing=False)


def place(
    name: str,
    wanted: str,
    weight_bytes: Callable[[str], int],
    *,
    replacing: bool = False,
    part_bytes: Callable[[str], Sequence[int]] = lambda _: (),
) -> Placement:
    """`auto` takes the GPU if the model fits there, and otherwise says why not.

    When `replacing` a model, the memory that it holds counts as free. `part_bytes` gives the sizes of the parts that
    may be left to the CPU, first to go first.
    """

    def shortfall(device: str, weights: int) -> str | None:
        needed = weights + _working_bytes(device)
        available = room(device, replacing=replacing) + _working_bytes(device)
        memory = "memory" if device == CPU else "GPU memory"
        if needed <= available:
            return None
        return f"{name} needs {gigabytes(needed)} of {memory} and {gigabytes(available)} is free"

    device = device_for(wanted)
    whole = weight_bytes(device)
    reason = shortfall(device, whole)
    if reason is None:
        unused = why_no_gpu() if wanted == "auto" else None
        return Placement(device, (unused,) if unused else ())
    if type_of(device) == "cuda":
        on_gpu, on_cpu = part_bytes(device), part_bytes(CPU)
        for offloaded in range(1, len(on_gpu)):
            if not shortfall(device, whole - sum(on_gpu[:offloaded])) and not shortfall(CPU, sum(on_cpu[:offloaded])):
                return Placement(device, offloaded=offloaded)
    if wanted == "auto" and device != CPU:
        place(name, "cpu", weight_bytes, replacing=replacing)  # which refuses it if it does not fit there either
        return Placement(CPU, (f"{reason}, so it runs on the CPU.",))
    raise LoadError(f"{reason}: close other programs, or choose a smaller model or quantization.")
