"""The vision tower: a pair of frames in, one embedding for each 2 by 2 block of patches out."""

import math
from collections.abc import Generator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from core.models.qwen35.config import VisionConfig
from core.models.qwen35.weights import Weights

ROPE_THETA = 10000.0


class LayerNorm:
    def __init__(self, weights: Weights) -> None:
        self.ops, self.weight, self.bias = weights.backend, weights.vector("weight"), weights.vector("bias")

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.layer_norm(x, self.weight, self.bias, 1e-6)


class Block:
    def __init__(self, config: VisionConfig, weights: Weights) -> None:
        self.ops, self.heads = weights.backend, config.num_heads
        self.norm1, self.norm2 = LayerNorm(weights / "norm1"), LayerNorm(weights / "norm2")
        self.qkv, self.proj = weights.bulk_matrix("attn.qkv"), weights.bulk_matrix("attn.proj")
        self.linear_fc1, self.linear_fc2 = weights.bulk_matrix("mlp.linear_fc1"), weights.bulk_matrix("mlp.linear_fc2")

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:  # x: [patches, width]
        ops = self.ops
        q, k, v = self.qkv(self.norm1(x)).view(len(x), 3, self.heads, -1).unbind(1)
        x = x + self.proj(ops.attend(ops.rotary(q, cos, sin), ops.rotary(k, cos, sin), v, None).flatten(1))
        return x + self.linear_fc2(ops.gelu_tanh(self.linear_fc1(self.norm2(x))))


class VisionTower:
    def __init__(self, config: VisionConfig, weights: Weights) -> None:
        self.config, self.ops = config, weights.backend
        self.patch_embed = weights.bulk_matrix("patch_embed.proj")
        side = math.isqrt(config.num_position_embeddings)
        self.pos_embed = weights.table("pos_embed.weight").view(1, side, side, -1).permute(0, 3, 1, 2)
        self.blocks = [Block(config, weights / "blocks" / number) for number in range(config.depth)]
        self.norm = LayerNorm(weights / "merger.norm")
        self.linear_fc1, self.linear_fc2 = (
            weights.bulk_matrix("merger.linear_fc1"),
            weights.bulk_matrix("merger.linear_fc2"),
        )

    def __call__(self, frames: np.ndarray) -> Generator[float, None, Tensor]:
        """Pauses after each block, with the share done, so that a large picture can be stopped and holds nobody up."""
        rows, columns = (side // self.config.patch_size for side in frames.shape[1:3])
        places = F.interpolate(self.pos_embed, (rows, columns), mode="bilinear", align_corners=True)[0].permute(1, 2, 0)
        x = self.patch_embed(self.patches(frames).to(self.ops.device, self.ops.dtype))
        x = x + self._in_blocks(places).to(x.dtype)
        angles = self._angles(rows, columns).to(self.ops.device)
        cos, sin = angles.cos(), angles.sin()
        for done, block in enumerate(self.blocks, 1):
            x = block(x, cos, sin)
            yield done / len(self.blocks)
        merged = self.norm(x).view(len(x) // self.config.spatial_merge_size**2, -1)
        return self.linear_fc2(F.gelu(self.linear_fc1(merged)))

    def patches(self, frames: np.ndarray) -> Tensor:
        """Bytes [1 or 2, height, width, 3] as normalised rows of (channel, time, y, x). A still fills both times."""
        config, size = self.config, self.config.patch_size
        mean, deviation = (255 * torch.tensor(values) for values in (config.image_mean, config.image_std))
        pixels = ((torch.from_numpy(frames) - mean) / deviation).expand(2, -1, -1, -1)
        grid = pixels.unflatten(2, (-1, size)).unflatten(1, (-1, size))  # [time, row, y, column, x, channel]
        return self._in_blocks(grid.permute(1, 3, 5, 0, 2, 4).flatten(2))

    def _angles(self, rows: int, columns: int) -> Tensor:
        """Half of a head's rotary pairs follow the patch's row, and half its column."""
        half = self.config.hidden_size // self.config.num_heads // 2
        frequencies = 1.0 / ROPE_THETA ** (torch.arange(0, half, 2) / half)
        places = torch.stack(torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij"), -1)
        return (self._in_blocks(places)[..., None] * frequencies).flatten(1)

    def _in_blocks(self, grid: Tensor) -> Tensor:
        """[rows, columns, n] as [patches, n], with the patches that will merge side by side."""
        merge = self.config.spatial_merge_size
        return grid.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2).flatten(0, 3)
