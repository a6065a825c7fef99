"""SigLIP, the vision tower of several families: a square tile in, and one vector for each patch out."""

from collections.abc import Generator, Mapping
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, PositiveInt, model_validator

from core.kernels.state import Array
from core.models import formats
from core.models.family import Colour, Depth
from core.models.layers import EncoderLayer, normalized
from core.models.weights import Weights
from core.weights.gguf_file import GgufFile
from core.weights.stored import Stored

LAYER = EncoderLayer(
    norm1="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    norm2="layer_norm2",
    up="mlp.fc1",
    down="mlp.fc2",
)
_PATCHES = "visual.embeddings.patch_embedding"
_LAYER = "visual.encoder.layers.{}"
_GGUF_MODULES = {
    "v.patch_embd": _PATCHES,
    "v.position_embd": "visual.embeddings.position_embedding",
    "v.blk.{}.ln1": f"{_LAYER}.layer_norm1",
    **{f"v.blk.{{}}.attn_{x}": f"{_LAYER}.self_attn.{x}_proj" for x in ("q", "k", "v", "out")},
    "v.blk.{}.ln2": f"{_LAYER}.layer_norm2",
    "v.post_ln": "visual.post_layernorm",
}
_GGUF_SETTINGS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "out_hidden_size": "projection_dim",
    **{key: key for key in ("image_size", "patch_size", "image_mean", "image_std")},
}


class SiglipConfig(BaseModel, frozen=True):
    """With transformers' defaults."""

    num_hidden_layers: Depth = 12
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_attention_heads: PositiveInt = 12
    image_size: PositiveInt = 224  # the side of a tile
    patch_size: PositiveInt = 16
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    image_mean: Colour = (0.5, 0.5, 0.5)
    image_std: Colour = (0.5, 0.5, 0.5)
    scale_factor: PositiveInt  # so many patches along each side become one token
    out_hidden_size: PositiveInt

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.patches_across % self.scale_factor or self.hidden_size % self.num_attention_heads:
            raise ValueError("the vision tower's sizes do not divide evenly")
        return self

    @property
    def patches_across(self) -> int:
        return self.image_size // self.patch_size

    @property
    def tile_tokens(self) -> int:
        return (self.patches_across // self.scale_factor) ** 2

    def with_whole_patches(self, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
        """The patch embedding is a convolution in the files, and a matrix here."""
        name = f"{_PATCHES}.weight"
        return {key: x.reshaped(3 * self.patch_size**2) if key == name else x for key, x in tensors.items()}


class Siglip:
    def __init__(self, config: SiglipConfig, weights: Weights) -> None:
        self.config = config
        weights = weights.of_encoder(config.layer_norm_eps)
        width = config.hidden_size
        self._places = weights.table("embeddings.position_embedding.weight", config.patches_across**2, width)
        self._embed = weights.record(
            lambda patches, places: weights.linear("embeddings.patch_embedding", patches, width) + places,
            *(3 * config.patch_size**2, width),
        )
        layer = partial(LAYER, heads=config.num_attention_heads, inner=config.intermediate_size)
        self._layers = [
            weights.record(partial(layer, weights / "encoder.layers" / number), width)
            for number in range(config.num_hidden_layers)
        ]
        self._norm = weights.record(partial(weights.layer_norm, "post_layernorm"), width)

    def __call__(self, tile: np.ndarray, before: int = 0, tiles: int = 1) -> Generator[float, None, Array]:
        """Returns [tokens, patches of a token, width]. The shares done count this as one of so many tiles."""
        (x,) = self._embed(self._patches(tile), self._places)
        for done, layer in enumerate(self._layers, 1):
            (x,) = layer(x)
            yield (before + done / len(self._layers)) / tiles
        scale = self.config.scale_factor
        across = self.config.patches_across // scale
        return self._norm(x)[0].reshape(across, scale, across, -1).swapaxes(1, 2).reshape(across**2, scale**2, -1)

    def _patches(self, tile: np.ndarray) -> np.ndarray:
        """A tile's bytes as normalized rows of (channel, y, x)."""
        config = self.config
        across, size = config.patches_across, config.patch_size
        pixels = normalized(tile[: across * size, : across * size], config.image_mean, config.image_std)
        return pixels.reshape(across, size, across, size, 3).transpose(0, 2, 4, 1, 3).reshape(across**2, -1)


def read_mmproj(mmproj: GgufFile, projector: formats.Names) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The tower's settings, and its tensors under our names. `projector` names those of the family's own modules."""
    settings = formats.gguf_vision_settings(mmproj, _GGUF_SETTINGS)
    up, down = "v.blk.{}.ffn_up", "v.blk.{}.ffn_down"
    first = mmproj.tensors.get("v.blk.0.ffn_up.weight")
    if first and first.columns != settings["hidden_size"]:  # older converters gave the two each other's names
        up, down = down, up
    names = formats.modules({**_GGUF_MODULES, **projector, up: f"{_LAYER}.mlp.fc1", down: f"{_LAYER}.mlp.fc2"})
    inner = max(first.rows, first.columns) if first else 1  # whose lack is reported with the other tensors
    return settings | {"intermediate_size": inner}, formats.renamed(mmproj.tensors, names)
