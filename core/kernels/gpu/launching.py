"""What every kernel has in common: how it is launched, waits for the one before it, and finds each request's state.

A decoding step is some hundreds of kernels, many of which are done in a microsecond. From sm_90 on, a kernel may
start while its predecessors still run (programmatic dependent launch), which hides the gaps between them.
"""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import target_info
from triton.language.extra import cuda

from core.kernels.backend import SLOT
from core.system.paths import home

# What a kernel's arguments are. To Triton they are all tensors.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
FIELDS = tl.constexpr(len(SLOT))


class Slots(NamedTuple):
    """The requests' part in one stateful operation. No launch names their memory, so a CUDA graph serves any."""

    table: Tensor  # [requests, FIELDS], which the host writes before each step
    longest: int  # of the requests' numbers of tokens


@triton.jit
def tokens_of(table: Pointer, request: Scalar) -> tl.tuple:
    """Returns the request's first row in the batch, its number of tokens, and how many its state held before."""
    slot = table + FIELDS * request
    tokens = tl.load(slot + 1).to(tl.int32)
    return tl.load(slot), tokens, tl.load(slot + 3).to(tl.int32) - tokens


@triton.jit
def is_mutual(table: Pointer, request: Scalar) -> tl.tensor:
    return tl.load(table + FIELDS * request + 2) != 0


@triton.jit
def address_of(table: Pointer, request: Scalar, WHICH: tl.constexpr) -> tl.tensor:
    return tl.load(table + FIELDS * request + 4 + WHICH)


@triton.jit
def state_of(table: Pointer, request: Scalar, WHICH: tl.constexpr, DTYPE: tl.constexpr) -> Pointer:
    return tl.multiple_of(address_of(table, request, WHICH).to(tl.pointer_type(DTYPE)), 16)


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
    """Runs the kernel on the GPU that holds its first argument."""
    first: Tensor = arguments[0]
    with torch.cuda.device_of(first):
        if (_nvidia_capability(first.device) or 0) >= 90:
            options["launch_pdl"] = True
        kernel[grid](*arguments, **options)


def check_record(device: str) -> Path:
    """The file that lists the checks which this version of the kernels has passed on such a GPU."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    described = (sources, torch.cuda.get_device_name(device), torch.__version__, triton.__version__)
    return home() / "kernels" / f"checked-{hashlib.sha256(repr(described).encode()).hexdigest()[:16]}"


def padded(size: int) -> int:
    """A tile's sides are powers of two, and `tl.dot` wants at least 16."""
    return max(1 << (size - 1).bit_length(), 16)


def count_tiles(size: int, tile: int) -> int:
    return -(-size // tile)
