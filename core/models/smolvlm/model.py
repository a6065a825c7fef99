"""The vision tower: a square tile in, one embedding for each block of patches out."""

from collections.abc import Generator, Sequence

import numpy as np
import torch
from torch import Tensor

from core.kernels.backend import Matrix
from core.models.layers.config import TextConfig
from core.models.layers.vision import LayerNorm, VisionBlock, normalised
from core.models.layers.weights import Weights
from core.models.llama.model import text_model
from core.models.native.checkpoint import Checkpoint
from core.models.native.model import Embedded, NativeModel
from core.models.smolvlm.config import BLOCK, SiglipConfig
from core.models.smolvlm.processor import PAD
from core.prompt.segments import Media
from core.prompt.tokenizer import Tokenizer


class SiglipTower:
    def __init__(self, config: SiglipConfig, weights: Weights, pad_id: int | None) -> None:
        self.config = config
        self.ops = weights.backend
        self.pad_id = pad_id
        self.patch_embedding = weights.bulk_matrix("embeddings.patch_embedding")
        self.position_embedding = weights.table("embeddings.position_embedding.weight")
        self.blocks = [
            VisionBlock(weights / "encoder.layers" / number, BLOCK, config.num_attention_heads, config.layer_norm_eps)
            for number in range(config.num_hidden_layers)
        ]
        self.post_layernorm = LayerNorm(weights / "post_layernorm", config.layer_norm_eps)
        self.projection = weights.bulk_matrix("connector.modality_projection.proj")

    def __call__(self, frames: np.ndarray) -> Generator[float, None, Tensor]:  # [tiles, side, side, 3]
        seen: list[Tensor] = []
        for tile in frames:
            x = self.patch_embedding(self.patches(tile).to(self.ops.device, self.ops.dtype))
            x = x + self.position_embedding.to(x.dtype)
            for done, block in enumerate(self.blocks, 1):
                x = block(x)
                yield (len(seen) + done / len(self.blocks)) / len(frames)
            seen.append(self.projection(self._shuffled(self.post_layernorm(x))))
        return torch.cat(seen)

    def patches(self, tile: np.ndarray) -> Tensor:
        """A tile's bytes as normalised rows of (channel, y, x)."""
        config = self.config
        across = config.patches_across
        size = config.patch_size
        pixels = normalised(tile[: across * size, : across * size], config.image_mean, config.image_std)
        return pixels.reshape(across, size, across, size, 3).permute(0, 2, 4, 1, 3).reshape(across**2, -1)

    def _shuffled(self, x: Tensor) -> Tensor:
        """The pixel shuffle: the patches of each square block, side by side in one row."""
        scale = self.config.scale_factor
        blocks = self.config.patches_across // scale
        return x.view(blocks, scale, blocks, scale, -1).transpose(1, 2).reshape(blocks**2, -1)

    def embed(self, media: Media, seen: Tensor, embed_tokens: Matrix) -> Embedded:
        """A picture's tokens are pads, which take what the tower saw, and the marks between its tiles."""
        tokens: Sequence[int] = media.tokens
        embeddings = embed_tokens.lookup(tokens)
        embeddings[torch.tensor(tokens) == self.pad_id] = seen.to(embeddings.device, embeddings.dtype)
        return Embedded.of_text(embeddings)


def build(checkpoint: Checkpoint[TextConfig, SiglipConfig], weights: Weights, tokenizer: Tokenizer) -> NativeModel:
    visual = SiglipTower(checkpoint.vision, weights / "visual", tokenizer.id_of(PAD)) if checkpoint.vision else None
    return NativeModel(text_model(checkpoint.text, weights), tokenizer.size, visual)
