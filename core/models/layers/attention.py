"""Softmax attention over all earlier tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from core.kernels.backend import AttentionWeights
from core.kernels.state import AttentionState
from core.models.layers.batch import Batch
from core.models.layers.config import TextConfig
from core.models.layers.weights import Weights


class Attention:
    """The config says whether queries and keys are normed, and whether each head's output passes a gate."""

    def __init__(self, config: TextConfig, weights: Weights, *, rotates: bool = True) -> None:
        self.ops = weights.backend
        self.qkv_proj = weights.matrix("q_proj", "k_proj", "v_proj")
        self.o_proj = weights.matrix("o_proj")
        norms = torch.empty(0, config.head_dim)
        if config.norms_queries_and_keys:
            norms = torch.stack([weights.vector("q_norm.weight"), weights.vector("k_norm.weight")])
        self.weights = AttentionWeights(
            heads=config.num_attention_heads,
            key_heads=config.num_key_value_heads,
            head_size=config.head_dim,
            gated=config.gates_attention,
            rotates=rotates,
            norms=norms,
            eps=config.rms_norm_eps,
        )

    def new_state(self) -> AttentionState:
        return self.ops.attention_state(self.weights.key_heads, self.weights.head_size)

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[AttentionState]) -> Tensor:
        return self.o_proj(batch.each(self._attend, states, self.qkv_proj(x), batch.cos, batch.sin))

    def remember(self, x: Tensor, batch: Batch, states: Sequence[AttentionState]) -> None:
        """Keep these tokens' keys and values, where their output is not needed."""
        for projected, cos, sin, state in batch.shares(states, self.qkv_proj(x), batch.cos, batch.sin):
            self.ops.remember(projected, cos, sin, state, self.weights)

    def _attend(self, projected: Tensor, cos: Tensor, sin: Tensor, state: AttentionState) -> Tensor:
        return self.ops.self_attention(projected, cos, sin, state, self.weights)
