"""Decide where a model runs, and refuse one that would not fit."""

import contextlib
import ctypes
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from core.media.sizing import CPU_DETAIL, GPU_DETAIL
from core.models.cards import gpu, why_no_gpu
from core.request.errors import LoadError
from core.request.groups import Detail
from core.request.progress import gigabytes

CPU = torch.device("cpu")
WORKING_BYTES = {"cpu": 500_000_000, "gpu": 1_500_000_000}  # beside the weights: activations, and a card's graphs
LEAST_CACHE_BYTES = 512_000_000
OWN_BYTES = 600_000_000  # Python, PyTorch and the page


@dataclass(frozen=True)
class Placement:
    device: torch.device
    notes: tuple[str, ...] = ()
    spilled: int = 0  # how many of the model's parts the CPU takes, because the card is too small

    @property
    def detail(self) -> Detail:
        """The default token budgets for media."""
        return CPU_DETAIL if self.device.type == "cpu" else GPU_DETAIL


def _kind(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "gpu"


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


def room(device: torch.device, *, replacing: bool = True) -> int:
    """Bytes for a model. When `replacing` one, the memory that it holds counts as free."""
    return (_free_after_release(device) if replacing else free_bytes(device)) - WORKING_BYTES[_kind(device)]


def usual_cache_bytes(device: torch.device, state_bytes: int) -> int:
    """For the prompt cache of a model that has loaded: half of what is left beside one full context.

    Other programs need the machine's own memory too, so the cache takes at most a quarter of that.
    """
    spare = (room(device, replacing=False) - state_bytes) // 2
    return max(spare if device.type == "cuda" else min(spare, psutil.virtual_memory().total // 4), LEAST_CACHE_BYTES)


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


def place(
    name: str,
    wanted: str,
    weight_bytes: Callable[[torch.device], int],
    *,
    replacing: bool = False,
    part_bytes: Callable[[torch.device], Sequence[int]] = lambda _: (),
) -> Placement:
    """`auto` takes the GPU if the model fits there, and otherwise says why not.

    When `replacing` a model, the memory that it holds counts as free. `part_bytes` gives the sizes of the parts that
    may be left to the CPU, first to go first.
    """

    def free(device: torch.device) -> int:
        return _free_after_release(device) if replacing else free_bytes(device)

    def shortfall(device: torch.device, weights: int) -> str | None:
        needed = weights + WORKING_BYTES[_kind(device)]
        available = free(device)
        memory = "memory" if device == CPU else "GPU memory"
        if needed <= available:
            return None
        return f"{name} needs {gigabytes(needed)} of {memory} and {gigabytes(available)} is free"

    device = device_for(wanted)
    whole = weight_bytes(device)
    reason = shortfall(device, whole)
    if reason is None:
        unused_card = why_no_gpu() if wanted == "auto" else None
        return Placement(device, (unused_card,) if unused_card else ())
    if device.type == "cuda":
        on_card, on_cpu = part_bytes(device), part_bytes(CPU)
        for spilled in range(1, len(on_card)):
            if not shortfall(device, whole - sum(on_card[:spilled])) and not shortfall(CPU, sum(on_cpu[:spilled])):
                return Placement(device, spilled=spilled)
    if wanted == "auto" and device != CPU:
        place(name, "cpu", weight_bytes, replacing=replacing)  # which refuses it if it does not fit there either
        return Placement(CPU, (f"{reason}, so it runs on the CPU.",))
    raise LoadError(f"{reason}: close other programs, or choose a smaller model or quantisation.")


def device_for(wanted: str) -> torch.device:
    """The device that the setting stands for, whatever the model."""
    if wanted == "auto":
        return gpu() or CPU
    device = torch.device(wanted)
    if device == CPU:
        return device
    found = gpu()
    if found is None or found.type != device.type or (device.index or 0) >= max(torch.cuda.device_count(), 1):
        missing = f"PyTorch finds no {wanted} device here: use --device cpu, or install PyTorch for your GPU."
        raise LoadError(why_no_gpu() or missing)
    return device
