"""What vision towers have in common: normalised pixels, and blocks in which every patch sees every other."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from core.models.layers.config import Shapes, with_biases
from core.models.layers.weights import Weights

Colour = tuple[float, float, float]


def normalised(frames: np.ndarray, mean: Colour, deviation: Colour) -> Tensor:
    """Bytes [..., 3] as the numbers that a tower was trained on."""
    return (torch.from_numpy(frames) - 255 * torch.tensor(mean)) / (255 * torch.tensor(deviation))


class BlockNames(NamedTuple):
    """What a checkpoint calls the modules of a block."""

    norm1: str
    qkv: tuple[str, ...]  # one fused projection, or three
    out: str
    norm2: str
    up: str
    down: str

    def shapes(self, width: int, inner: int) -> Shapes:
        modules = dict.fromkeys(self.qkv, (3 * width // len(self.qkv), width))
        modules |= {self.norm1: (1, width), self.out: (width, width)}
        modules |= {self.norm2: (1, width), self.up: (inner, width), self.down: (width, inner)}
        return with_biases(modules)


class LayerNorm:
    def __init__(self, weights: Weights, eps: float) -> None:
        self.ops = weights.backend
        self.eps = eps
        self.weight = weights.vector("weight")
        self.bias = weights.vector("bias")

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.layer_norm(x, self.weight, self.bias, self.eps)


class VisionBlock:
    def __init__(self, weights: Weights, names: BlockNames, heads: int, eps: float) -> None:
        self.ops = weights.backend
        self.heads = heads
        self.norm1 = LayerNorm(weights / names.norm1, eps)
        self.norm2 = LayerNorm(weights / names.norm2, eps)
        self.qkv = weights.bulk_matrix(*names.qkv)
        self.out = weights.bulk_matrix(names.out)
        self.up = weights.bulk_matrix(names.up)
        self.down = weights.bulk_matrix(names.down)

    def __call__(self, x: Tensor, rotation: tuple[Tensor, Tensor] | None = None) -> Tensor:  # x: [patches, width]
        """`rotation` holds the cosines and sines of rotary positions, in a tower that has them."""
        q, k, v = self.qkv(self.norm1(x)).view(len(x), 3, self.heads, -1).unbind(1)
        if rotation:
            q, k = self.ops.rotary(q, *rotation), self.ops.rotary(k, *rotation)
        x = x + self.out(self.ops.attend(q, k, v, None).flatten(1))
        return x + self.down(self.ops.gelu_tanh(self.up(self.norm2(x))))
