"""The vision tower: a pair of frames in, one embedding for each 2 by 2 block of patches out."""

import math
from collections.abc import Generator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from core.kernels.backend import Matrix
from core.models.layers.vision import LayerNorm, VisionBlock, normalised
from core.models.layers.weights import Weights
from core.models.native.model import Embedded
from core.models.qwen35.config import BLOCK, VisionConfig
from core.prompt.segments import Media


class VisionTower:
    def __init__(self, config: VisionConfig, weights: Weights) -> None:
        self.config = config
        self.ops = weights.backend
        self.patch_embed = weights.bulk_matrix("patch_embed.proj")
        side = math.isqrt(config.num_position_embeddings)
        self.pos_embed = weights.table("pos_embed.weight").view(1, side, side, -1).permute(0, 3, 1, 2)
        self.blocks = [
            VisionBlock(weights / "blocks" / number, BLOCK, config.num_heads, config.layer_norm_eps)
            for number in range(config.depth)
        ]
        self.norm = LayerNorm(weights / "merger.norm", config.layer_norm_eps)
        self.linear_fc1 = weights.bulk_matrix("merger.linear_fc1")
        self.linear_fc2 = weights.bulk_matrix("merger.linear_fc2")

    def __call__(self, frames: np.ndarray) -> Generator[float, None, Tensor]:
        rows, columns = (side // self.config.patch_size for side in frames.shape[1:3])
        places = F.interpolate(self.pos_embed, (rows, columns), mode="bilinear", align_corners=True)[0].permute(1, 2, 0)
        x = self.patch_embed(self.patches(frames).to(self.ops.device, self.ops.dtype))
        x = x + self._in_blocks(places).to(x.dtype)
        angles = self._angles(rows, columns).to(self.ops.device)
        rotation = angles.cos(), angles.sin()
        for done, block in enumerate(self.blocks, 1):
            x = block(x, rotation)
            yield done / len(self.blocks)
        merged = self.norm(x).view(len(x) // self.config.spatial_merge_size**2, -1)
        return self.linear_fc2(F.gelu(self.linear_fc1(merged)))

    def embed(self, media: Media, seen: Tensor, embed_tokens: Matrix) -> Embedded:
        """Row y, column x of a picture lies at (p, p + y, p + x), and the text goes on past its longer side."""
        rows, columns = (side // self.config.unit for side in media.inputs.shape[1:3])
        offsets = torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns))
        return Embedded(seen, offsets, advance=max(rows, columns))

    def patches(self, frames: np.ndarray) -> Tensor:
        """Bytes [1 or 2, height, width, 3] as normalised rows of (channel, time, y, x). A still fills both times."""
        config = self.config
        size = self.config.patch_size
        pixels = normalised(frames, config.image_mean, config.image_std).expand(2, -1, -1, -1)
        grid = pixels.unflatten(2, (-1, size)).unflatten(1, (-1, size))  # [time, row, y, column, x, channel]
        return self._in_blocks(grid.permute(1, 3, 5, 0, 2, 4).flatten(2))

    def _angles(self, rows: int, columns: int) -> Tensor:
        """Half of a head's rotary pairs follow the patch's row, and half its column."""
        half = self.config.hidden_size // self.config.num_heads // 2
        frequencies = 1.0 / self.config.rope_theta ** (torch.arange(0, half, 2) / half)
        places = torch.stack(torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij"), -1)
        return (self._in_blocks(places)[..., None] * frequencies).flatten(1)

    def _in_blocks(self, grid: Tensor) -> Tensor:
        """[rows, columns, n] as [patches, n], with the patches that will merge side by side."""
        merge = self.config.spatial_merge_size
        return grid.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2).flatten(0, 3)
