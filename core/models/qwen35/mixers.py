"""The two ways in which a layer lets tokens see each other.

Each has three parts: `project` and `out_proj` see all requests' tokens at once, and `mix` one request's with its state.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from core.kernels.backend import DeltaWeights
from core.kernels.state import AttentionState, DeltaState
from core.models.qwen35.config import TextConfig
from core.models.qwen35.weights import Weights


class GatedDeltaNet:
    """Linear attention: each head keeps a matrix that maps keys to values, and corrects it at every token."""

    def __init__(self, config: TextConfig, weights: Weights) -> None:
        self.config, self.ops = config, weights.backend
        self.in_proj = weights.matrix("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
        self.out_proj = weights.matrix("out_proj")
        keys, values = config.linear_num_key_heads, config.linear_num_value_heads
        heads = torch.arange(values, device=self.ops.device)
        self.weights = DeltaWeights(
            conv=weights.table("conv1d.weight").T.contiguous(),
            decay_rate=weights.vector("decay_rate"),
            dt_bias=weights.vector("dt_bias"),
            norm=weights.vector("norm.weight"),
            key_head_of=heads % keys if config.tiled_value_heads else heads * keys // values,
            key_heads=keys,
            key_size=config.linear_key_head_dim,
            eps=config.rms_norm_eps,
        )

    def new_state(self) -> DeltaState:
        config, zeros = self.config, self.weights.conv.new_zeros
        return DeltaState(
            window=zeros(config.linear_conv_kernel_dim - 1, config.linear_channels),
            matrix=zeros(config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim),
        )

    def project(self, x: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
        return [self.in_proj(x)]

    def mix(self, projected: Tensor, state: DeltaState) -> Tensor:
        return state.advance(projected, self._rule)

    def _rule(self, projected: Tensor, state: DeltaState) -> Tensor:
        return self.ops.gated_delta(projected, self.weights, state)


class GatedAttention:
    """Softmax attention over all earlier tokens, with a gate on each head's output."""

    def __init__(self, config: TextConfig, weights: Weights) -> None:
        self.config, self.ops = config, weights.backend
        self.qkv_proj, self.out_proj = weights.matrix("q_proj", "k_proj", "v_proj"), weights.matrix("o_proj")
        self.q_norm, self.k_norm = weights.vector("q_norm.weight"), weights.vector("k_norm.weight")

    def new_state(self) -> AttentionState:
        return self.ops.attention_state(self.config.num_key_value_heads, self.config.head_dim)

    def project(self, x: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
        """Queries, keys, values and gates."""
        config = self.config
        heads = self.qkv_proj(x).view(len(x), -1, config.head_dim)
        gated, k, v = heads.split_with_sizes([2 * config.num_attention_heads, *2 * [config.num_key_value_heads]], 1)
        q, gate = gated[:, 0::2], gated[:, 1::2]  # each head's query, then its gate
        q, k = (
            self.ops.rotary(self.ops.rms_norm(own, norm, config.rms_norm_eps), cos, sin)
            for own, norm in ((q, self.q_norm), (k, self.k_norm))
        )
        return q, k, v, gate.sigmoid()

    def mix(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, state: AttentionState) -> Tensor:
        return (self.ops.attend(q, k, v, state) * gate).flatten(1)
