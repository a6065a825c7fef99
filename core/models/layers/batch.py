"""What a request remembers, and several requests' tokens laid end to end for one pass through the layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from core.kernels.state import AttentionState, DeltaState


@dataclass
class State:
    """All that one request remembers."""

    layers: list[AttentionState | DeltaState]  # with the draft head's last, if there is one
    hidden: Tensor  # of the latest step's tokens
    position: int = 0  # the rotary counter, which a picture advances by less than its tokens

    def save(self, back: int) -> dict[str, Tensor]:
        """The state as it was `back` text tokens ago, in tensors that later tokens cannot change."""
        saved = {f"{n}.{name}": x for n, layer in enumerate(self.layers) for name, x in layer.save(back).items()}
        return saved | {"hidden": self.hidden[-1 - back][None].clone(), "position": torch.tensor(self.position - back)}

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        for number, layer in enumerate(self.layers):
            layer.restore({name.partition(".")[2]: x for name, x in saved.items() if name.startswith(f"{number}.")})
        self.hidden, self.position = saved["hidden"].to(self.hidden.device), int(saved["position"])

    def rewind(self, back: int) -> None:
        for layer in self.layers:
            layer.rewind(back)
        self.hidden, self.position = self.hidden[:-back], self.position - back


@dataclass(frozen=True)
class Batch:
    lengths: Sequence[int]
    cos: Tensor  # [tokens, rotary pairs]
    sin: Tensor

    def shares(self, states: Sequence[Any], *inputs: Tensor) -> list[tuple[Any, ...]]:
        """Each request's own rows of the inputs, then its state."""
        if len(states) == 1:
            return [(*inputs, states[0])]
        return list(zip(*(x.split_with_sizes(self.lengths) for x in inputs), states, strict=True))

    def each(self, operation: Callable[..., Tensor], states: Sequence[Any], *inputs: Tensor) -> Tensor:
        """Apply `operation(*inputs, state)` to each request's own rows."""
        results = [operation(*share) for share in self.shares(states, *inputs)]
        return results[0] if len(results) == 1 else torch.cat(results)
