"""The sizes of the kernels' tiles. They fit the registers and the shared memory of every GPU from sm_75 on."""

from typing import Any

from torch import Tensor

from core.kernels.gpu.launching import has_tensor_cores

MAX_FEW_TOKENS = 8
MAX_FEW_ROUTED = 128  # on their way to experts, where few share a matrix
WANTED_PROGRAMS = 256  # two for each multiprocessor of a large GPU
MAX_SPLITS = 32  # of one request's keys among programs

# What one program takes at a time.
ROUNDED_BLOCKS = 16
SMALL_STEP_ROWS = 4
ATTENTION_KEYS = 32
DELTA_COLUMNS = 8


def are_few(x: Tensor, most: int) -> bool:
    """Whether `times_few` is the faster matmul for these tokens."""
    return len(x) <= most or not has_tensor_cores(x.device)


def tiles_for_few(tokens: int, *, floats: bool) -> dict[str, Any]:
    warps = 8
    depth = 64 * warps if floats else 8 * warps  # a thread loads 16 bytes: one word of four rows, or a float of eight
    return {"TOKENS": tokens if tokens <= 2 else 4, "ROWS": 16, "DEPTH": depth, "PREFETCH": 65536, "num_warps": warps}


def tiles_for_many(tokens: int) -> dict[str, Any]:
    if tokens <= 128:
        return {"TOKENS": 32, "ROWS": 64, "COLUMNS": 128, "num_warps": 4, "num_stages": 2}
    return {"TOKENS": 128, "ROWS": 128, "COLUMNS": 64, "num_warps": 8, "num_stages": 2}
