"""Qwen3.5's linear attention: the gated delta rule."""

import torch

from core.kernels.backend import DeltaBlockWeights, DeltaWeights, Mixer
from core.models.layers.weights import Weights
from core.models.qwen35.config import Qwen35Config


def delta_block(config: Qwen35Config, layer: Weights) -> Mixer:
    """The first half of a layer. `PlainDeltaBlock` spells out what it computes."""
    delta = layer / "linear_attn"
    keys = config.linear_num_key_heads
    values = config.linear_num_value_heads
    heads = torch.arange(values, device=layer.backend.device)
    rule = DeltaWeights(
        conv=delta.table("conv1d.weight").T.contiguous(),
        decay_rate=delta.vector("decay_rate"),
        dt_bias=delta.vector("dt_bias"),
        norm=delta.vector("norm.weight"),
        key_head_of=heads % keys if config.tiled_value_heads else heads * keys // values,
        key_heads=keys,
        key_size=config.linear_key_head_dim,
        eps=config.rms_norm_eps,
    )
    weights = DeltaBlockWeights(
        norm=layer.norm("input_layernorm", config.rms_norm_eps),
        in_proj=delta.matrix("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
        out_proj=delta.matrix("out_proj"),
        rule=rule,
    )
    return layer.backend.delta_block(weights)
