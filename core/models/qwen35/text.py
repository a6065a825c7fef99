"""The language model: embeddings in, hidden states out."""

from collections.abc import Sequence

import torch
from torch import Tensor

from core.models.qwen35.batch import Batch, State
from core.models.qwen35.config import TextConfig
from core.models.qwen35.mixers import GatedAttention, GatedDeltaNet
from core.models.qwen35.mlp import Experts, Mlp
from core.models.qwen35.weights import Weights


class Layer:
    def __init__(self, config: TextConfig, weights: Weights, kind: str) -> None:
        self.ops, self.eps = weights.backend, config.rms_norm_eps
        self.input_layernorm = weights.vector("input_layernorm.weight")
        self.post_attention_layernorm = weights.vector("post_attention_layernorm.weight")
        linear = kind == "linear_attention"
        self.mixer = (
            GatedDeltaNet(config, weights / "linear_attn") if linear else GatedAttention(config, weights / "self_attn")
        )
        self.mlp = Experts(config, weights / "mlp") if config.num_experts else Mlp(weights / "mlp")

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[object]) -> Tensor:  # x: [tokens, hidden]
        x = x + self.mixer.out_proj(batch.each(self.mixer.mix, states, *self.project(x, batch)))
        return x + self.mlp(self.ops.rms_norm(x, self.post_attention_layernorm, self.eps))

    def project(self, x: Tensor, batch: Batch) -> Sequence[Tensor]:
        return self.mixer.project(self.ops.rms_norm(x, self.input_layernorm, self.eps), batch.cos, batch.sin)


class Rotary:
    """M-RoPE. A token has a position in time, height and width, and the frequencies take turns among the three."""

    def __init__(self, config: TextConfig, device: torch.device) -> None:
        pairs = torch.arange(config.rotary_dim // 2)
        self.device, self.frequencies = device, 1.0 / config.rope_theta ** (2 * pairs / config.rotary_dim)
        self.axes = torch.where(pairs // 3 < torch.tensor(config.mrope_section)[pairs % 3], pairs % 3, 0)

    def batch(self, positions: Tensor, lengths: Sequence[int]) -> Batch:  # positions: [tokens, 3]
        angles = (positions[:, self.axes] * self.frequencies).to(self.device)
        return Batch(lengths, angles.cos(), angles.sin())


class TextModel:
    def __init__(self, config: TextConfig, weights: Weights) -> None:
        self.ops, self.eps = weights.backend, config.rms_norm_eps
        self.embed_tokens = weights.matrix("embed_tokens")
        self.rotary = Rotary(config, self.ops.device)
        self.layers = [
            Layer(config, weights / "layers" / number, kind) for number, kind in enumerate(config.layer_types)
        ]
        self.norm = weights.vector("norm.weight")
        self.lm_head = weights.matrix("lm_head")

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[State]) -> Tensor:
        for number, layer in enumerate(self.layers):
            x = layer(x, batch, [state.layers[number] for state in states])
        return self.ops.rms_norm(x, self.norm, self.eps)
