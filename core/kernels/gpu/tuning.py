"""The sizes of the products' tiles. They were chosen by timing an H100, and fit the shared memory of every target."""

from typing import Any

from torch import Tensor

from core.kernels.gpu.launching import INTERPRETED, has_tensor_cores

MOST_FEW_TOKENS = 8
MOST_FEW_ROUTED = 128  # on their way to experts, where few share a matrix


def are_few(x: Tensor, most: int) -> bool:
    """Whether `times_few` is the faster product for these tokens."""
    return len(x) <= most or not has_tensor_cores(x.device)


def tiles_for_few(tokens: int, rows: int, *, floats: bool) -> dict[str, Any]:
    at_once = tokens if tokens <= 2 else 4
    if INTERPRETED:
        return {"TOKENS": at_once, "ROWS": 1024, "DEPTH": 256 if floats else 8, "PREFETCH": 0}
    warps = 8
    # Each thread loads 16 bytes: one word of four rows, or one float of eight.
    depth = 64 * warps if floats else 8 * warps
    return {"TOKENS": at_once, "ROWS": 16, "DEPTH": depth, "PREFETCH": 65536, "num_warps": warps}


def tiles_for_many(tokens: int) -> dict[str, Any]:
    if INTERPRETED:
        return {"TOKENS": 128, "ROWS": 1024, "COLUMNS": 256}
    if tokens <= 128:
        return {"TOKENS": 32, "ROWS": 64, "COLUMNS": 128, "num_warps": 4, "num_stages": 2}
    return {"TOKENS": 128, "ROWS": 128, "COLUMNS": 64, "num_warps": 8, "num_stages": 2}
