"""The language model: embeddings in, hidden states out."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from core.kernels.state import AttentionState, DeltaState
from core.models.layers.batch import Batch, State
from core.models.layers.config import TextConfig
from core.models.layers.mlp import Experts, Mlp
from core.models.layers.rotary import Rotary
from core.models.layers.weights import Weights


class Mixer(Protocol):
    """The part of a layer that lets tokens see each other. It has one state for each request in a batch."""

    def new_state(self) -> AttentionState | DeltaState: ...

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[Any]) -> Tensor: ...


class Layer:
    def __init__(self, config: TextConfig, weights: Weights, mixer: Mixer) -> None:
        self.ops, self.eps = weights.backend, config.rms_norm_eps
        self.input_layernorm = weights.vector("input_layernorm.weight")
        self.mixer = mixer
        self.post_attention_layernorm = weights.vector("post_attention_layernorm.weight")
        self.mlp = Experts(config, weights / "mlp") if config.num_experts else Mlp(weights / "mlp")

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[object]) -> Tensor:  # x: [tokens, hidden]
        x = x + self.mixer(self.ops.rms_norm(x, self.input_layernorm, self.eps), batch, states)
        return x + self.mlp(self.ops.rms_norm(x, self.post_attention_layernorm, self.eps))


class TextModel:
    def __init__(self, config: TextConfig, weights: Weights, mixers: Sequence[Mixer]) -> None:
        """There is one of the `mixers` for each layer."""
        self.ops, self.eps = weights.backend, config.rms_norm_eps
        self.embed_tokens = weights.matrix("embed_tokens")
        self.rotary = Rotary(config, self.ops.device)
        self.layers = [Layer(config, weights / "layers" / number, mixer) for number, mixer in enumerate(mixers)]
        self.norm = weights.vector("norm.weight")
        self.lm_head = weights.matrix("lm_head")

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[State]) -> Tensor:
        for number, layer in enumerate(self.layers):
            x = layer(x, batch, [state.layers[number] for state in states])
        return self.ops.rms_norm(x, self.norm, self.eps)
