"""Checkpoints in FP8 and MXFP4, whose codes and scales are separate tensors. Neither is widened to 16 bits."""

import math
from collections.abc import Mapping, Sequence

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from core.request.errors import LoadError
from core.weights.stored import Stored

BYTES = Kind.I8  # stands for any type of one byte
METHODS = ("fp8", "mxfp4")
_SCALE_ENDINGS = ("_scale_inv", "_scale")
_OF_ACTIVATIONS = (".activation_scale", ".input_scale", "_activation_scale")  # Mull rounds those in its own way


def _e4m3() -> np.ndarray:
    """The number that each byte stands for."""
    code = np.arange(256)
    exponent, mantissa = code >> 3 & 15, (code & 7) / 8
    size = np.where(exponent, (1 + mantissa) * 2.0 ** (exponent - 7), mantissa * 2.0**-6)
    return np.where(code & 127 == 127, np.nan, np.where(code & 128, -size, size)).astype(np.float32)


_E4M3 = _e4m3()


def joined(tensors: Mapping[str, Stored], block: Sequence[int] | None) -> dict[str, Stored]:
    """With each tensor of codes and that of its scales as one. `block` is the size that an FP8 scale covers."""
    found = {name: tensor for name, tensor in tensors.items() if not name.endswith(_OF_ACTIVATIONS)}
    for name, codes in tensors.items():
        if codes.kind != BYTES or name.endswith("_scales"):
            continue
        module = name.removesuffix("_blocks")
        names = [name + ending for ending in _SCALE_ENDINGS] if module == name else [f"{module}_scales"]
        scales = next((found.pop(own) for own in names if own in found), None)
        if scales is None or (module != name and (codes.columns, codes.rows) != (16, scales.size)):
            raise LoadError(f"The checkpoint has no scales that fit {name}: download all of its files again.")
        del found[name]
        found[module] = _from_fp8(codes, scales, block) if module == name else _from_mxfp4(codes, scales)
    return found


def _from_fp8(codes: Stored, scales: Stored, block: Sequence[int] | None) -> Stored:
    """As Q8_0, whose rounding is several times finer than FP8's own."""
    kind = Kind.BF16 if codes.columns % 32 else Kind.Q8_0
    down, across = math.ceil(codes.rows / scales.rows), math.ceil(codes.columns / scales.columns)
    if block and (math.ceil(codes.rows / block[0]), math.ceil(codes.columns / block[1])) == (
        scales.rows,
        scales.columns,
    ):
        down, across = block

    def read(start: int, stop: int) -> np.ndarray:
        own = scales.floats()[np.arange(start, stop) // down].repeat(across, 1)[:, : codes.columns]
        return gguf.quantize(_E4M3[codes.read(start, stop)] * own, kind).view(np.uint8)

    return Stored(codes.rows, codes.columns, kind, read)


def _from_mxfp4(codes: Stored, scales: Stored) -> Stored:
    """The same codes. A checkpoint has neighbours in one byte, and a GGUF's block those that are 16 apart."""
    blocks = scales.columns

    def read(start: int, stop: int) -> np.ndarray:
        pairs = codes.read(start * blocks, stop * blocks)
        each = np.stack([pairs & 15, pairs >> 4], -1).reshape(-1, 32)
        exponents = scales.read(start, stop).reshape(-1, 1)
        return np.hstack([exponents, each[:, :16] | each[:, 16:] << 4]).reshape(stop - start, -1)

    return Stored(scales.rows, 32 * blocks, Kind.MXFP4, read)
