"""Decide where a model runs, and refuse one that would not fit."""

import contextlib
import ctypes
import gc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from core.media.sizing import CPU_DETAIL, GPU_DETAIL
from core.request.errors import LoadError
from core.request.groups import Detail
from core.request.progress import gigabytes

CPU = torch.device("cpu")
WORKING_BYTES = {"cpu": 500_000_000, "gpu": 1_500_000_000}  # beside the weights: activations and the first keys
OWN_BYTES = 600_000_000  # Python, PyTorch and the page


@dataclass(frozen=True)
class Placement:
    device: torch.device
    notes: tuple[str, ...] = ()

    @property
    def detail(self) -> Detail:
        """The default token budgets for media."""
        return CPU_DETAIL if self.device.type == "cpu" else GPU_DETAIL


def _kind(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "gpu"


def gpu() -> torch.device | None:
    for name, present in (("cuda", torch.cuda.is_available()), ("mps", torch.backends.mps.is_available())):
        with contextlib.suppress(RuntimeError):  # a card may be too old for this build of PyTorch
            if present and (torch.ones(1, device=name) + 1).item():
                return torch.device(name)
    return None


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    if device.type == "mps":
        return min(free, torch.mps.recommended_max_memory())
    with contextlib.suppress(OSError, ValueError):  # a container's own limit, which psutil does not see
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free


def release_memory() -> None:
    """Hand back to the system what a model that is gone has left, so that `free_bytes` counts it."""
    gc.collect()
    torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
    with contextlib.suppress(OSError):  # only glibc keeps freed memory so
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def room(device: torch.device) -> int:
    """Bytes for a model's weights, once the one that runs is gone."""
    return _free_after_release(device) - WORKING_BYTES[_kind(device)]


def _free_after_release(device: torch.device) -> int:
    if device.type == "cuda":
        return free_bytes(device) + torch.cuda.memory_reserved(device)
    return free_bytes(device) + max(psutil.Process().memory_info().rss - OWN_BYTES, 0)


def fits_now(device: torch.device, weight_bytes: int) -> bool:
    """Beside the model that runs."""
    return weight_bytes + WORKING_BYTES[_kind(device)] <= free_bytes(device)


def gpu_dtype(device: torch.device, stored: str | None) -> torch.dtype:
    """The checkpoint's own number type, where the device has it."""
    dtype: torch.dtype = getattr(torch, stored or "bfloat16")
    lacking = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if dtype == torch.bfloat16 and lacking else dtype


def transformers_dtype(device: torch.device, wanted: str) -> torch.dtype:
    """Few processors have 16-bit arithmetic, so PyTorch is fastest there in float32."""
    if wanted == "auto":
        return torch.float32 if device == CPU else gpu_dtype(device, None)
    return gpu_dtype(device, wanted)


def likely_on_cpu(wanted: str) -> bool:
    """Before the model's size is known. `wanted` is the setting."""
    return wanted == "cpu" or (wanted == "auto" and gpu() is None)


def place(name: str, wanted: str, weight_bytes: Callable[[torch.device], int], *, replacing: bool = False) -> Placement:
    """`auto` takes the GPU if the model fits there, and otherwise says why not.

    When `replacing` a model, the memory that it holds counts as free.
    """

    def shortfall(device: torch.device) -> str | None:
        needed = weight_bytes(device) + WORKING_BYTES[_kind(device)]
        free = _free_after_release(device) if replacing else free_bytes(device)
        memory = "memory" if device == CPU else "GPU memory"
        return f"{name} needs {gigabytes(needed)} of {memory} and {gigabytes(free)} is free" if needed > free else None

    device = (gpu() or CPU) if wanted == "auto" else _named(wanted)
    if wanted == "auto" and device != CPU and (reason := shortfall(device)):
        return Placement(
            place(name, "cpu", weight_bytes, replacing=replacing).device, (f"{reason}, so it runs on the CPU.",)
        )
    if reason := shortfall(device):
        raise LoadError(f"{reason}: close other programs, or choose a smaller model or quantisation.")
    return Placement(device)


def _named(wanted: str) -> torch.device:
    device = torch.device(wanted)
    found = gpu()
    if device != CPU and (
        found is None or found.type != device.type or (device.index or 0) >= max(torch.cuda.device_count(), 1)
    ):
        raise LoadError(f"PyTorch finds no {wanted} device here: use --device cpu, or install PyTorch for your GPU.")
    return device
