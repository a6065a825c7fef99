"""Qwen3.5's linear attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from core.kernels.backend import DeltaWeights
from core.kernels.batch import Batch
from core.kernels.state import DeltaState
from core.models.layers.weights import Weights
from core.models.qwen35.config import Qwen35Config


class GatedDeltaNet:
    """Each head keeps a matrix that maps keys to values, and corrects it at every token."""

    def __init__(self, config: Qwen35Config, layer: Weights) -> None:
        self.config = config
        self.ops = layer.backend
        weights = layer / "linear_attn"
        self.input_layernorm = layer.norm("input_layernorm", config.rms_norm_eps)
        self.in_proj = weights.matrix("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
        self.out_proj = weights.matrix("out_proj")
        keys = config.linear_num_key_heads
        values = config.linear_num_value_heads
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
        config = self.config
        zeros = self.weights.conv.new_zeros
        return DeltaState(
            window=zeros(config.linear_conv_kernel_dim - 1, config.linear_channels),
            matrix=zeros(config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim),
        )

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[DeltaState]) -> Tensor:
        projected = self.in_proj(self.ops.rms_norm(x, *self.input_layernorm))
        return x + self.out_proj(batch.each(self._advance, states, projected))

    def _advance(self, projected: Tensor, state: DeltaState) -> Tensor:
        return state.advance(projected, self._rule)

    def _rule(self, projected: Tensor, state: DeltaState) -> Tensor:
        return self.ops.gated_delta(projected, self.weights, state)
