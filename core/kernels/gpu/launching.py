"""What every kernel has in common: how it is launched, and how it waits for the one before it.

A decoding step is some hundreds of kernels, many of which are done in a microsecond. From sm_90 on, a kernel may
start while its predecessors still run (programmatic dependent launch), which hides the gaps between them.
"""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import target_info
from triton.language.extra import cuda

from core.kernels import packing
from core.system.paths import home

# What a kernel's arguments are. To Triton they are all tensors.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor


@triton.jit
def let_next_kernel_start() -> None:
    if target_info.cuda_capability_geq(9):
        cuda.gdc_launch_dependents()


@triton.jit
def wait_for_earlier_kernels() -> None:
    """Before this, a kernel must write nothing, and read only weights."""
    if target_info.cuda_capability_geq(9):
        cuda.gdc_wait()


@triton.jit
def take_turn() -> None:
    """The first line of a kernel that has nothing to do while it waits."""
    let_next_kernel_start()
    wait_for_earlier_kernels()


@cache
def _nvidia_capability(device: torch.device) -> int | None:
    """Such as 89 for sm_89."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        target = target_info.current_target()
    return target.arch if target and target.backend == "cuda" else None


def has_tensor_cores(device: torch.device) -> bool:
    """That Triton uses: below sm_80 it makes plain arithmetic of `tl.dot`, and large tiles overflow the registers."""
    capability = _nvidia_capability(device)
    return capability is None or capability >= 80


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Runs the kernel on the card that holds its first argument."""
    first: Tensor = arguments[0]
    with torch.cuda.device_of(first):
        if (_nvidia_capability(first.device) or 0) >= 90:
            options["launch_pdl"] = True
        kernel[grid](*arguments, **options)


def check_record(device: torch.device) -> Path:
    """The file that lists the checks which this version of the kernels has passed on such a card."""
    sources = [path.read_bytes() for path in (*sorted(Path(__file__).parent.glob("*.py")), Path(packing.__file__))]
    described = (sources, torch.cuda.get_device_name(device), torch.__version__, triton.__version__)
    return home() / "kernels" / f"checked-{hashlib.sha256(repr(described).encode()).hexdigest()[:16]}"


def padded(size: int) -> int:
    """A tile's sides are powers of two, and `tl.dot` wants at least 16."""
    return max(1 << (size - 1).bit_length(), 16)


def count_tiles(size: int, tile: int) -> int:
    return -(-size // tile)
