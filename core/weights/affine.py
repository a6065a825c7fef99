"""MLX's affine quantization: a weight is `scale * code + offset`, and the codes lie end to end, lowest bit first."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

BITS, GROUPS = (1, 2, 3, 4, 5, 6, 8), (32, 64, 128)


class Groups(NamedTuple):
    """Each has a row for each row of the matrix."""

    packed: np.ndarray  # bytes
    scales: np.ndarray
    offsets: np.ndarray


@dataclass(frozen=True)
class Affine:
    """A number type, beside GGUF's. Its block is a group's scale and offset in float32, and then its codes."""

    bits: int
    group: int

    @property
    def name(self) -> str:
        return f"MLX {self.bits}-bit in groups of {self.group}"

    @property
    def block_bytes(self) -> int:
        return 8 + self.group * self.bits // 8

    def blocks(self, groups: Groups) -> np.ndarray:
        numbers = np.stack([groups.scales, groups.offsets], -1, dtype=np.float32).view(np.uint8)
        return np.concatenate([numbers, groups.packed.reshape(*numbers.shape[:2], -1)], -1).reshape(len(numbers), -1)

    def groups(self, data: np.ndarray) -> Groups:
        blocks = data.reshape(len(data), -1, self.block_bytes)
        numbers = np.ascontiguousarray(blocks[..., :8]).view(np.float32)
        return Groups(blocks[..., 8:].reshape(len(data), -1), numbers[..., 0], numbers[..., 1])

    def floats(self, data: np.ndarray) -> np.ndarray:
        packed, scales, offsets = self.groups(data)
        codes = unpack(packed, self.bits).reshape(*scales.shape, -1)
        return (scales[..., None] * codes + offsets[..., None]).reshape(len(data), -1)

    def quantized(self, floats: np.ndarray) -> Groups:
        """Its scales and offsets are ones that float16 holds."""
        values = floats.reshape(len(floats), -1, self.group)
        top = (1 << self.bits) - 1
        offsets = values.min(-1).astype(np.float16).astype(np.float32)
        scales = np.nextafter(((values.max(-1) - offsets) / top).astype(np.float16), np.float16(np.inf))
        codes = np.rint((values - offsets[..., None]) / np.where(scales, scales, 1)[..., None]).clip(0, top)
        return Groups(pack(codes.astype(np.uint8).reshape(floats.shape), self.bits), scales, offsets)


def _low_bits(count: int, every: int) -> int:
    return sum(((1 << count) - 1) << place for place in range(0, 64, every))


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Eight codes lie in one word. Neighbours close up in pairs, then in fours, and then all."""
    words: np.ndarray = np.ascontiguousarray(codes).view(np.uint64)
    for run in (1, 2, 4):
        low = _low_bits(8 * run, 16 * run)
        words = words & low | (words >> 8 * run & low) << bits * run
    return words.view(np.uint8).reshape(len(codes), -1, 8)[..., :bits].reshape(len(codes), -1)


def unpack(packed: np.ndarray, bits: int) -> np.ndarray:
    words: np.ndarray = np.pad(packed.reshape(-1, bits), ((0, 0), (0, 8 - bits))).view(np.uint64)
    for run in (4, 2, 1):
        low = _low_bits(bits * run, 16 * run)
        words = words & low | (words >> bits * run & low) << 8 * run
    return words.view(np.uint8).reshape(len(packed), -1)
