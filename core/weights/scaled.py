"""Checkpoints in FP8, MXFP4 or MLX's forms, whose codes and scales are separate tensors. None is widened to 16 bits."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from core.request.errors import LoadError
from core.weights.affine import BITS, GROUPS, Affine, Groups
from core.weights.stored import Stored

BYTES = Kind.I8  # stands for any type of one byte
WORDS = Kind.I32  # of MLX's packed codes
METHODS = ("fp8", "mxfp4", "mlx affine", "mlx mxfp4")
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


def from_mlx(tensors: Mapping[str, Stored], settings: Mapping[str, Any]) -> dict[str, Stored]:
    """With codes, scales and offsets as one tensor, and stacks of experts under transformers' names."""
    found = dict(tensors)
    for name, codes in tensors.items():
        if codes.kind == WORDS:
            module = name.removesuffix(".weight")
            own = settings[module] if isinstance(settings.get(module), dict) else settings
            scales, offsets = (found.pop(f"{module}.{end}", None) for end in ("scales", "biases"))
            if not (whole := scales and _from_mlx(codes, scales, offsets, own.get("group_size", 64))):
                raise LoadError(
                    f"{name} is quantized in a way that Mull cannot read, or lacks its scales: "
                    "use an MLX checkpoint in 4, 6 or 8 bits, or a GGUF."
                )
            found[name] = whole
    return {_MLX_EXPERTS.sub(_stack_name, name): tensor for name, tensor in found.items()}


_MLX_EXPERTS = re.compile(r"\.(?:switch_mlp|experts\.switch_glu|experts)\.(\w+_proj)\.(weight|bias)$")


def _stack_name(match: re.Match[str]) -> str:
    return f".experts.{match[1]}" + ("_bias" if match[2] == "bias" else "")


def _from_mlx(codes: Stored, scales: Stored, offsets: Stored | None, group: int) -> Stored | None:
    bits, rest = divmod(32 * codes.columns, max(scales.columns * group, 1))
    if rest or codes.rows != scales.rows:
        return None
    if scales.kind == BYTES and (bits, group) == (4, 32):

        def blocks(start: int, stop: int) -> np.ndarray:
            return codes.read(start // scales.columns, stop // scales.columns).reshape(-1, 16)

        return _from_mxfp4(Stored(scales.size, 16, BYTES, blocks), scales)
    if not offsets or offsets.size != scales.size or bits not in BITS or group not in GROUPS:
        return None
    kind = Affine(bits, group)

    def read(*span: int) -> np.ndarray:
        return kind.blocks(Groups(codes.read(*span), scales.floats(*span), offsets.floats(*span)))

    return Stored(codes.rows, scales.columns * group, kind, read)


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
