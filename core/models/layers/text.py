"""The language model: embeddings in, hidden states out."""

from collections.abc import Sequence
from itertools import groupby

from torch import Tensor

from core.kernels.backend import Layer, Mixer, Stack
from core.kernels.batch import Batch
from core.models.layers.config import TextConfig
from core.models.layers.mlp import mlp_block
from core.models.layers.rotary import Rotary
from core.models.layers.state import State
from core.models.layers.weights import Weights


class TextModel:
    def __init__(self, config: TextConfig, weights: Weights, mixers: Sequence[Mixer]) -> None:
        """There is one of the `mixers` for each layer."""
        self.config = config
        self.ops = weights.backend
        self.embed_tokens = weights.matrix("embed_tokens")
        self.rotary = Rotary(config)
        self.layers = [Layer(mixer, mlp_block(config, weights / "layers" / n)) for n, mixer in enumerate(mixers)]
        self.norm = weights.vector("norm.weight")
        self.lm_head = weights.matrix("lm_head")
        self._stacks: list[tuple[Stack, list[int]]] = []  # two, if the first layers did not fit on the card
        for backend, group in groupby(range(len(mixers)), lambda number: (weights / "layers" / number).backend):
            numbers = list(group)
            self._stacks.append((backend.stack([self.layers[number] for number in numbers]), numbers))

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[State]) -> Tensor:
        for stack, numbers in self._stacks:
            x = stack(x, batch, [[state.layers[number] for state in states] for number in numbers])
        return self.ops.rms_norm(x, self.norm, self.config.rms_norm_eps)
