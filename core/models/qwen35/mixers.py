"""The two ways in which a layer lets tokens see each other."""

from collections.abc import Sequence

import torch
from torch import Tensor

from core.kernels.backend import DeltaWeights
from core.kernels.state import AttentionState, DeltaState
from core.models.qwen35.batch import Batch
from core.models.qwen35.checkpoint import Weights
from core.models.qwen35.config import TextConfig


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

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[object]) -> Tensor:
        return self.out_proj(batch.each(self._mix, states, self.in_proj(x)))

    def _mix(self, projected: Tensor, state: DeltaState) -> Tensor:
        return state.advance(projected, self._rule)

    def _rule(self, projected: Tensor, state: DeltaState) -> Tensor:
        return self.ops.gated_delta(projected, self.weights, state)


class GatedAttention:
    """Softmax attention over all earlier tokens, with a gate on each head's output."""

    def __init__(self, config: TextConfig, weights: Weights) -> None:
        self.config, self.ops = config, weights.backend
        self.qkv_proj, self.o_proj = weights.matrix("q_proj", "k_proj", "v_proj"), weights.matrix("o_proj")
        self.q_norm, self.k_norm = weights.vector("q_norm.weight"), weights.vector("k_norm.weight")

    def new_state(self) -> AttentionState:
        return self.ops.attention_state(self.config.num_key_value_heads, self.config.head_dim)

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[object]) -> Tensor:
        gated, k, v = self._project(x, batch)
        q, gate = self._placed(gated[:, 0::2], self.q_norm, batch), gated[:, 1::2]  # each head's query, then its gate
        return self.o_proj((batch.each(self.ops.attend, states, q, k, v) * gate.sigmoid()).flatten(1))

    def remember(self, x: Tensor, batch: Batch, states: Sequence[object]) -> None:
        """Add the tokens' keys and values, and compute nothing else."""
        for share in batch.shares(states, *self._project(x, batch)[1:]):
            self.ops.append(*share)

    def _project(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        config = self.config
        heads = self.qkv_proj(x).view(len(x), -1, config.head_dim)
        gated, k, v = heads.split_with_sizes([2 * config.num_attention_heads, *2 * [config.num_key_value_heads]], 1)
        return gated, self._placed(k, self.k_norm, batch), v

    def _placed(self, heads: Tensor, norm: Tensor, batch: Batch) -> Tensor:
        return self.ops.rotary(self.ops.rms_norm(heads, norm, self.config.rms_norm_eps), batch.cos, batch.sin)
