"""Softmax attention over all earlier tokens."""

import torch

from core.kernels.backend import AttentionBlock, AttentionWeights
from core.models.layers.config import TextConfig
from core.models.layers.weights import Weights


def attention_block(config: TextConfig, layer: Weights, *, rotates: bool = True) -> AttentionBlock:
    """The first half of a layer. `TorchAttentionBlock` spells out what it computes."""
    attention = layer / "self_attn"
    head_norms = torch.empty(0, config.head_dim)
    if config.norms_queries_and_keys:
        head_norms = torch.stack([attention.vector("q_norm.weight"), attention.vector("k_norm.weight")])
    weights = AttentionWeights(
        norm=layer.norm("input_layernorm", config.rms_norm_eps),
        qkv_proj=attention.matrix("q_proj", "k_proj", "v_proj"),
        o_proj=attention.matrix("o_proj"),
        head_norms=head_norms,
        heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        gated=config.gates_attention,
        rotates=rotates,
    )
    return layer.backend.attention_block(weights)
