"""A model's dimensions, under the names of its `config.json`, and the tensors that they imply."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, PositiveInt

Shapes = dict[str, tuple[int, int]]
Sixteens = Annotated[int, Field(gt=0, multiple_of=16)]  # the kernels take these in whole vectors


class TextConfig(BaseModel, frozen=True):
    vocab_size: PositiveInt
    hidden_size: Sixteens
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...]
    max_position_embeddings: PositiveInt
    rms_norm_eps: float
    intermediate_size: int = 0

    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    rotary_dim: PositiveInt
    rope_theta: float
    mrope_section: tuple[int, int, int]

    linear_num_key_heads: PositiveInt
    linear_num_value_heads: PositiveInt
    linear_key_head_dim: Sixteens
    linear_value_head_dim: Sixteens
    linear_conv_kernel_dim: PositiveInt
    tiled_value_heads: bool = False
    """A GGUF orders value heads so that head h pairs with key head h mod K. A checkpoint groups them by key head."""

    num_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: Sixteens = 0
    shared_expert_intermediate_size: int = 0

    @property
    def linear_values(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def linear_channels(self) -> int:
        return 2 * self.linear_num_key_heads * self.linear_key_head_dim + self.linear_values

    def shapes(self, *, tied: bool) -> Shapes:
        """Every tensor as (rows, columns); a vector is one row."""
        table = (self.vocab_size, self.hidden_size)
        shapes = {"embed_tokens.weight": table, "norm.weight": (1, self.hidden_size)}
        for number, kind in enumerate(self.layer_types):
            shapes |= _under(f"layers.{number}", self.layer_shapes(kind))
        return shapes if tied else shapes | {"lm_head.weight": table}

    def draft_shapes(self) -> Shapes:
        norms = {
            f"{name}.weight": (1, self.hidden_size) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        }
        layer = _under("layers.0", self.layer_shapes("full_attention"))
        return _under("mtp", norms | layer | {"fc.weight": (self.hidden_size, 2 * self.hidden_size)})

    def layer_shapes(self, kind: str) -> Shapes:
        norm = (1, self.hidden_size)
        mixer = (
            _under("linear_attn", self._delta())
            if kind == "linear_attention"
            else _under("self_attn", self._attention())
        )
        mlp = self._experts() if self.num_experts else self._mlp(self.intermediate_size)
        return {"input_layernorm.weight": norm, "post_attention_layernorm.weight": norm} | mixer | _under("mlp", mlp)

    def _delta(self) -> Shapes:
        width, heads = self.hidden_size, self.linear_num_value_heads
        return {
            "in_proj_qkv.weight": (self.linear_channels, width),
            "in_proj_z.weight": (self.linear_values, width),
            "in_proj_b.weight": (heads, width),
            "in_proj_a.weight": (heads, width),
            "conv1d.weight": (self.linear_channels, self.linear_conv_kernel_dim),
            "decay_rate": (1, heads),
            "dt_bias": (1, heads),
            "norm.weight": (1, self.linear_value_head_dim),
            "out_proj.weight": (width, self.linear_values),
        }

    def _attention(self) -> Shapes:
        width, queries, keys = (
            self.hidden_size,
            self.num_attention_heads * self.head_dim,
            self.num_key_value_heads * self.head_dim,
        )
        return {
            "q_proj.weight": (2 * queries, width),
            "k_proj.weight": (keys, width),
            "v_proj.weight": (keys, width),
            "o_proj.weight": (width, queries),
            "q_norm.weight": (1, self.head_dim),
            "k_norm.weight": (1, self.head_dim),
        }

    def _mlp(self, inner: int) -> Shapes:
        up = (inner, self.hidden_size)
        return {"gate_proj.weight": up, "up_proj.weight": up, "down_proj.weight": (self.hidden_size, inner)}

    def _experts(self) -> Shapes:
        shapes = {
            "gate.weight": (self.num_experts, self.hidden_size),
            "shared_expert_gate.weight": (1, self.hidden_size),
        }
        for number in range(self.num_experts):
            shapes |= _under(f"experts.{number}", self._mlp(self.moe_intermediate_size))
        return shapes | _under("shared_expert", self._mlp(self.shared_expert_intermediate_size))


class VisionConfig(BaseModel, frozen=True):
    depth: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_heads: PositiveInt
    out_hidden_size: PositiveInt
    num_position_embeddings: PositiveInt
    patch_size: PositiveInt = 16
    spatial_merge_size: PositiveInt = 2
    temporal_patch_size: Literal[2] = 2
    deepstack_visual_indexes: tuple[()] = ()
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)

    @property
    def unit(self) -> int:
        """The side, in pixels, of what one token covers."""
        return self.patch_size * self.spatial_merge_size

    def shapes(self) -> Shapes:
        width, merged = self.hidden_size, self.hidden_size * self.spatial_merge_size**2
        block = {
            "norm1": (1, width),
            "attn.qkv": (3 * width, width),
            "attn.proj": (width, width),
            "norm2": (1, width),
            "mlp.linear_fc1": (self.intermediate_size, width),
            "mlp.linear_fc2": (width, self.intermediate_size),
        }
        modules = {
            "patch_embed.proj": (width, 3 * self.temporal_patch_size * self.patch_size**2),
            "merger.norm": (1, width),
            "merger.linear_fc1": (merged, merged),
            "merger.linear_fc2": (self.out_hidden_size, merged),
        }
        for number in range(self.depth):
            modules |= _under(f"blocks.{number}", block)
        shapes = {"pos_embed.weight": (self.num_position_embeddings, width)}
        for name, (rows, columns) in modules.items():
            shapes |= {f"{name}.weight": (rows, columns), f"{name}.bias": (1, columns if rows == 1 else rows)}
        return _under("visual", shapes)


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def layer_types(count: int, interval: int) -> list[str]:
    return ["linear_attention" if (number + 1) % interval else "full_attention" for number in range(count)]
