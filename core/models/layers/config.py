"""A language model's dimensions, under the names of its `config.json`, and the tensors that they imply."""

from typing import Annotated, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from core.kernels.backend import HeadShapes
from core.weights.lora import LowRank

Shapes = dict[str, tuple[int, int]]
"""Tensors by name, each as (rows, columns). A vector is one row."""
Sixteens = Annotated[int, Field(gt=0, multiple_of=16)]  # the kernels take these in whole vectors


class TextConfig(BaseModel, frozen=True, allow_inf_nan=False):
    vocab_size: PositiveInt
    hidden_size: Sixteens
    num_hidden_layers: Annotated[int, Field(gt=0, le=1024)]
    max_position_embeddings: PositiveInt
    rms_norm_eps: float
    intermediate_size: NonNegativeInt = 0
    biased: frozenset[str] = frozenset()  # the projections that have a bias, such as `q_proj`

    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    norms_queries_and_keys: bool = False
    gates_attention: bool = False  # `q_proj` then has double rows: each head's query, and its output gate

    rotary_dim: PositiveInt
    rope_theta: PositiveFloat
    rope_factors: tuple[PositiveFloat, ...] = ()  # each frequency is divided by its own, to stretch the context
    mrope_section: tuple[int, int, int] = (0, 0, 0)  # how many frequencies follow time, height and width
    layers_without_rotary: frozenset[int] = frozenset()

    num_experts: Annotated[int, Field(ge=0, le=4096)] = 0
    num_experts_per_tok: NonNegativeInt = 0
    moe_intermediate_size: Sixteens = 0
    shared_expert_intermediate_size: NonNegativeInt = 0
    norm_topk_prob: bool = True  # whether the chosen experts' shares add up to 1

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        """The kernels check no bounds."""
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads is no multiple of num_key_value_heads")
        if self.rotary_dim % 2 or self.rotary_dim > self.head_dim:
            raise ValueError("the rotary dimensions do not fit in head_dim")
        if len(self.rope_factors) not in (0, self.rotary_dim // 2):
            raise ValueError("there is not one rope factor for each frequency")
        if self.num_experts and not 0 < self.num_experts_per_tok <= self.num_experts:
            raise ValueError("num_experts_per_tok does not fit num_experts")
        return self

    def bytes_of_keys_and_values(self, layer: int) -> int:
        """For each token, in 16 bits."""
        rows, _ = self.mixer_shapes(layer).get("self_attn.k_proj.weight", (0, 0))
        return 4 * rows

    def head_shapes(self) -> HeadShapes:
        return HeadShapes(self.num_attention_heads, self.num_key_value_heads, self.head_dim, self.gates_attention)

    def in_own_order(self, module: str, change: LowRank) -> LowRank:
        """Takes an adapter's change from a safetensors checkpoint's order of heads to this model's."""
        return change

    def shapes(self, *, tied: bool) -> Shapes:
        table = (self.vocab_size, self.hidden_size)
        shapes = {"embed_tokens.weight": table, "norm.weight": (1, self.hidden_size)}
        for number in range(self.num_hidden_layers):
            shapes |= under(f"layers.{number}", self.layer_shapes(self.mixer_shapes(number)))
        return shapes if tied else shapes | {"lm_head.weight": table}

    def draft_shapes(self) -> Shapes:
        """Of a head that drafts tokens, which a file may leave out."""
        return {}

    def layer_shapes(self, mixer: Shapes) -> Shapes:
        norm = (1, self.hidden_size)
        mlp = self._experts() if self.num_experts else self._mlp(self.intermediate_size)
        return {"input_layernorm.weight": norm, "post_attention_layernorm.weight": norm} | mixer | under("mlp", mlp)

    def mixer_shapes(self, layer: int) -> Shapes:
        return self.attention_shapes()

    def attention_shapes(self) -> Shapes:
        width = self.hidden_size
        queries = self.num_attention_heads * self.head_dim
        keys = self.num_key_value_heads * self.head_dim
        shapes = self._projections(
            q_proj=(2 * queries if self.gates_attention else queries, width),
            k_proj=(keys, width),
            v_proj=(keys, width),
            o_proj=(width, queries),
        )
        if self.norms_queries_and_keys:
            shapes |= {"q_norm.weight": (1, self.head_dim), "k_norm.weight": (1, self.head_dim)}
        return under("self_attn", shapes)

    def _mlp(self, inner: int) -> Shapes:
        width = self.hidden_size
        return self._projections(gate_proj=(inner, width), up_proj=(inner, width), down_proj=(width, inner))

    def _experts(self) -> Shapes:
        shapes = {"gate.weight": (self.num_experts, self.hidden_size)}
        for number in range(self.num_experts):
            shapes |= under(f"experts.{number}", self._mlp(self.moe_intermediate_size))
        if self.shared_expert_intermediate_size:
            shapes["shared_expert_gate.weight"] = (1, self.hidden_size)
            shapes |= under("shared_expert", self._mlp(self.shared_expert_intermediate_size))
        return shapes

    def _projections(self, **matrices: tuple[int, int]) -> Shapes:
        weights = {f"{name}.weight": shape for name, shape in matrices.items()}
        biases = {f"{name}.bias": (1, rows) for name, (rows, _) in matrices.items() if name in self.biased}
        return weights | biases


def under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def with_biases(modules: Shapes) -> Shapes:
    """The weight and the bias of each matrix or layer norm."""
    shapes = {}
    for name, (rows, columns) in modules.items():
        shapes[f"{name}.weight"] = (rows, columns)
        shapes[f"{name}.bias"] = (1, columns if rows == 1 else rows)
    return shapes
