"""The language model: embeddings in, hidden states out."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from core.kernels.batch import Batch
from core.kernels.state import AttentionState, DeltaState
from core.models.layers.config import TextConfig
from core.models.layers.mlp import mlp_block
from core.models.layers.rotary import Rotary
from core.models.layers.state import State
from core.models.layers.weights import Weights


class Mixer(Protocol):
    """The half of a layer that lets tokens see each other. It has one state for each request in a batch."""

    def new_state(self) -> AttentionState | DeltaState: ...

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[Any]) -> Tensor: ...


class Layer:
    """Each half norms its input and adds its result to it, so that a backend can do all of a half in one go."""

    def __init__(self, config: TextConfig, weights: Weights, mixer: Mixer) -> None:
        self.mixer = mixer
        self.mlp = mlp_block(config, weights)

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[object]) -> Tensor:  # x: [tokens, hidden]
        return self.mlp(self.mixer(x, batch, states))


class TextModel:
    def __init__(self, config: TextConfig, weights: Weights, mixers: Sequence[Mixer]) -> None:
        """There is one of the `mixers` for each layer."""
        self.ops = weights.backend
        self.eps = config.rms_norm_eps
        self.embed_tokens = weights.matrix("embed_tokens")
        self.rotary = Rotary(config, self.ops.device)
        self.layers = [Layer(config, weights / "layers" / number, mixer) for number, mixer in enumerate(mixers)]
        self.norm = weights.vector("norm.weight")
        self.lm_head = weights.matrix("lm_head")

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[State]) -> Tensor:
        for number, layer in enumerate(self.layers):
            x = layer(x, batch, [state.layers[number] for state in states])
        return self.ops.rms_norm(x, self.norm, self.eps)
