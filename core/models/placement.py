"""Decide where a model runs, and refuse one that would not fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import psutil

from core.media.sizing import CPU_DETAIL, GPU_DETAIL
from core.models.devices import CPU, device_for, free_bytes, held_bytes, type_of, why_no_gpu
from core.request.errors import LoadError
from core.request.groups import Detail
from core.request.progress import gigabytes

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
    return CPU_WORKING_BYTES if device == CPU else GPU_WORKING_BYTES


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
