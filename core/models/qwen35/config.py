"""What Qwen3.5 adds to a language model's dimensions, and those of its vision tower."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, PositiveInt, model_validator

from core.kernels.backend import HeadShapes
from core.media.sizing import Sizing
from core.models.layers.config import Shapes, Sixteens, TextConfig, under, with_biases
from core.models.layers.vision import BlockNames, Colour
from core.weights.lora import LowRank

BLOCK = BlockNames(
    norm1="norm1", qkv=("attn.qkv",), out="attn.proj", norm2="norm2", up="mlp.linear_fc1", down="mlp.linear_fc2"
)


class Qwen35Config(TextConfig, frozen=True):
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...]
    norms_queries_and_keys: bool = True
    gates_attention: bool = True
    mrope_section: tuple[int, int, int] = (11, 11, 10)

    linear_num_key_heads: PositiveInt
    linear_num_value_heads: PositiveInt
    linear_key_head_dim: Sixteens
    linear_value_head_dim: Sixteens
    linear_conv_kernel_dim: PositiveInt
    tiled_value_heads: bool = False
    """A GGUF orders value heads so that head h pairs with key head h mod K. A checkpoint groups them by key head."""

    @property
    def linear_values(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def linear_channels(self) -> int:
        return 2 * self.linear_num_key_heads * self.linear_key_head_dim + self.linear_values

    def head_shapes(self) -> HeadShapes:
        return (
            super()
            .head_shapes()
            ._replace(
                delta_key_heads=self.linear_num_key_heads,
                delta_value_heads=self.linear_num_value_heads,
                delta_key_size=self.linear_key_head_dim,
                delta_value_size=self.linear_value_head_dim,
            )
        )

    def in_own_order(self, module: str, change: LowRank) -> LowRank:
        """A GGUF lists value heads by their place in a key head's group first."""
        keys = self.linear_num_key_heads
        down, up = change

        def reordered(rows: np.ndarray) -> np.ndarray:
            by_head = rows.reshape(keys, self.linear_num_value_heads // keys, -1, rows.shape[1])
            return by_head.swapaxes(0, 1).reshape(rows.shape)

        match module.partition(".linear_attn.")[2] if self.tiled_value_heads else "":
            case "in_proj_qkv":
                first = 2 * keys * self.linear_key_head_dim
                return LowRank(down, np.vstack([up[:first], reordered(up[first:])]))
            case "in_proj_z" | "in_proj_a" | "in_proj_b":
                return LowRank(down, reordered(up))
            case "out_proj":
                return LowRank(reordered(down.T).T, up)
        return change

    def mixer_shapes(self, layer: int) -> Shapes:
        if self.layer_types[layer] == "full_attention":
            return self.attention_shapes()
        width = self.hidden_size
        heads = self.linear_num_value_heads
        shapes = {
            "in_proj_qkv.weight": (self.linear_channels, width),
            "in_proj_z.weight": (self.linear_values, width),
            "in_proj_b.weight": (heads, width),
            "in_proj_a.weight": (heads, width),
            "conv1d.weight": (self.linear_channels, self.linear_conv_kernel_dim),
            "decay_rate": (1, heads),  # -exp(A_log)
            "dt_bias": (1, heads),
            "norm.weight": (1, self.linear_value_head_dim),
            "out_proj.weight": (width, self.linear_values),
        }
        return under("linear_attn", shapes)

    def draft_shapes(self) -> Shapes:
        width = self.hidden_size
        norms = {f"{name}.weight": (1, width) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
        layer = under("layers.0", self.layer_shapes(self.attention_shapes()))
        return under("mtp", norms | layer | {"fc.weight": (width, 2 * width)})


class VisionConfig(BaseModel, frozen=True):
    depth: Annotated[int, Field(gt=0, le=1024)]
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_heads: PositiveInt
    out_hidden_size: PositiveInt
    num_position_embeddings: PositiveInt
    patch_size: PositiveInt = 16
    spatial_merge_size: PositiveInt = 2
    temporal_patch_size: Literal[2] = 2
    deepstack_visual_indexes: tuple[()] = ()
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6
    rope_theta: float = 10000
    image_mean: Colour = (0.5, 0.5, 0.5)
    image_std: Colour = (0.5, 0.5, 0.5)
    picture_area: tuple[PositiveInt, PositiveInt] = Sizing.picture_area
    clip_area: tuple[PositiveInt, PositiveInt] = Sizing.clip_area

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.hidden_size % (4 * self.num_heads):
            raise ValueError("the vision tower's heads do not divide its width")
        return self

    @property
    def unit(self) -> int:
        """The side, in pixels, of what one token covers."""
        return self.patch_size * self.spatial_merge_size

    @property
    def patch_numbers(self) -> int:
        return 3 * self.temporal_patch_size * self.patch_size**2

    def shapes(self) -> Shapes:
        width = self.hidden_size
        merged = self.hidden_size * self.spatial_merge_size**2
        modules = {
            "patch_embed.proj": (width, self.patch_numbers),
            "merger.norm": (1, width),
            "merger.linear_fc1": (merged, merged),
            "merger.linear_fc2": (self.out_hidden_size, merged),
        }
        shapes = with_biases(modules) | {"pos_embed.weight": (self.num_position_embeddings, width)}
        for number in range(self.depth):
            shapes |= under(f"blocks.{number}", BLOCK.shapes(width, self.intermediate_size))
        return under("visual", shapes)


def layer_types(count: int, interval: int) -> list[str]:
    layers = range(min(count, 1025))  # past what a config may have, so that a damaged count costs no memory
    return ["linear_attention" if (number + 1) % max(interval, 1) else "full_attention" for number in layers]
