"""Gemma 4's language model."""

import math
from functools import cached_property, partial
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from core.kernels import ops
from core.kernels.graph import Value
from core.models.family import SideInput, TextConfig
from core.models.layers import gated_mlp
from core.models.weights import Weights

SLIDING, FULL = "sliding_attention", "full_attention"
PADDING = 0  # the token whose per-layer embedding an image's tokens get
gelu = partial(ops.gelu, tanh=True)


class Gemma4Config(TextConfig, frozen=True):
    """The heads and the rotary settings that all families have are those of the layers that see everything."""

    layer_types: tuple[Literal["sliding_attention", "full_attention"], ...]
    sliding_window: PositiveInt
    local_head_dim: PositiveInt
    local_key_value_heads: PositiveInt
    local_rope_theta: PositiveFloat
    attention_k_eq_v: bool = False  # in the layers that see everything
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False  # in those layers
    hidden_size_per_layer_input: NonNegativeInt = 0
    vocab_size_per_layer_input: NonNegativeInt = 0
    final_logit_softcapping: PositiveFloat | None = None

    @model_validator(mode="after")
    def _layers_are_consistent(self) -> Self:
        if self.num_attention_heads % self.local_key_value_heads or self.local_head_dim % 2:
            raise ValueError("the sliding layers' heads do not divide evenly")
        if len(self.layer_types) != self.num_hidden_layers or not 0 < self.first_shared <= self.num_hidden_layers:
            raise ValueError("layer_types or num_kv_shared_layers does not fit num_hidden_layers")
        if set(self.layer_types[: self.first_shared]) != set(self.layer_types):
            raise ValueError("a layer shares keys and values that no earlier one makes")
        return self

    @property
    def first_shared(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    @cached_property
    def local_rotary(self) -> ops.Rotary:
        return ops.Rotary(ops.frequencies(self.local_rope_theta, self.local_head_dim))

    def cache_of(self, number: int) -> ops.KvCache:
        """A layer that makes none reads that of the last one of its kind that does."""
        kind = self.layer_types[number]
        maker = max(n for n in range(min(number + 1, self.first_shared)) if self.layer_types[n] == kind)
        name = f"layers.{maker}.self_attn."
        if kind == SLIDING:
            return ops.KvCache(name, self.local_key_value_heads, self.local_head_dim, self.sliding_window)
        return ops.KvCache(name, self.num_key_value_heads, self.head_dim, strictly_causal=True)

    def logits(self, x: Value) -> Value:
        return ops.tanh(x * (1 / cap)) * cap if (cap := self.final_logit_softcapping) else x


def forward(config: Gemma4Config, weights: Weights, x: Value, per_layer: Value | None = None) -> Value:
    x = x * math.sqrt(x.width)
    size = config.hidden_size_per_layer_input
    if per_layer:
        projected = weights.linear("per_layer_model_projection", x, per_layer.width) * x.width**-0.5
        projected = weights.rms_norm("per_layer_projection_norm", projected.heads(size)).flatten()
        per_layer = (projected + per_layer * math.sqrt(size)) * math.sqrt(0.5)
    for number in range(config.num_hidden_layers):
        layer = weights / "layers" / number
        y = attention(config, layer / "self_attn", layer.rms_norm("input_layernorm", x), number)
        x = x + layer.rms_norm("post_attention_layernorm", y)
        x = x + layer.rms_norm("post_feedforward_layernorm", feed_forward(config, layer, x, number))
        if per_layer:
            y = gelu(layer.linear("per_layer_input_gate", x, size)) * per_layer[number * size : (number + 1) * size]
            x = x + layer.rms_norm("post_per_layer_input_norm", layer.linear("per_layer_projection", y, x.width))
        x = x * layer.number("layer_scalar")
    return weights.rms_norm("norm", x)


def attention(config: Gemma4Config, weights: Weights, x: Value, number: int) -> Value:
    cache = config.cache_of(number)
    rotary = config.local_rotary if cache.window else config.rotary
    rows = {"q_proj": config.num_attention_heads * cache.size}
    if number < config.first_shared:
        modules = ["k_proj"] if config.attention_k_eq_v and not cache.window else ["k_proj", "v_proj"]
        rows |= dict.fromkeys(modules, cache.heads * cache.size)
    q, *others = (y.heads(cache.size) for y in weights.linears(x, rows))
    q = ops.rope(weights.rms_norm("q_norm", q), rotary)
    if others:
        k, v = ops.rope(weights.rms_norm("k_norm", others[0]), rotary), weights.plain_norm(others[-1])
        attended = ops.attention(q, k, v, cache, scale=1)
    else:
        attended = ops.shared_attention(q, cache, scale=1)
    return weights.linear("o_proj", attended.flatten(), x.width)


def feed_forward(config: Gemma4Config, layer: Weights, x: Value, number: int) -> Value:
    inner = config.intermediate_size * (2 if config.use_double_wide_mlp and number >= config.first_shared else 1)
    dense = gated_mlp(layer / "mlp", layer.rms_norm("pre_feedforward_layernorm", x), inner, gelu)
    if not (count := config.num_experts):
        return dense
    scores = layer.linear("mlp.gate", layer.rms_norm("mlp.gate_norm", x) * x.width**-0.5, count)
    routes = ops.route(scores, config.num_experts_per_tok, normalize=True)
    own, copies = layer / "mlp.experts", ops.dispatch(layer.rms_norm("pre_feedforward_layernorm_2", x), routes)
    gate, up = (
        own.experts(f"{name}_proj", copies, config.moe_intermediate_size, count, routes) for name in ("gate", "up")
    )
    results = own.experts("down_proj", gelu(gate) * up, x.width, count, routes)
    mixed = ops.combine(results * own.expert_rows("scale", 1, count, routes), routes)
    return layer.rms_norm("post_feedforward_layernorm_1", dense) + layer.rms_norm("post_feedforward_layernorm_2", mixed)


def side_input(config: Gemma4Config, weights: Weights) -> SideInput | None:
    if not (width := config.num_hidden_layers * config.hidden_size_per_layer_input):
        return None
    rows = config.vocab_size_per_layer_input
    lookup = weights.embedding_on_disk("embed_tokens_per_layer", rows, width)
    return SideInput(width, lambda tokens: lookup([token if token < rows else PADDING for token in tokens]))
