"""Rotary position embeddings (RoPE)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from core.kernels.batch import Batch
from core.models.layers.config import TextConfig


class Rotary:
    """A token has a position in time, height and width. With M-RoPE, the frequencies take turns among the three."""

    def __init__(self, config: TextConfig) -> None:
        pairs = torch.arange(config.rotary_dim // 2)
        self.frequencies = 1.0 / config.rope_theta ** (2 * pairs / config.rotary_dim)
        if config.rope_factors:
            self.frequencies /= torch.tensor(config.rope_factors)
        self.axes = torch.where(pairs // 3 < torch.tensor(config.mrope_section)[pairs % 3], pairs % 3, 0)

    def batch(self, positions: Tensor, lengths: Sequence[int]) -> Batch:  # positions: [tokens, 3]
        angles = positions[:, self.axes] * self.frequencies
        return Batch(lengths, angles.cos(), angles.sin())
