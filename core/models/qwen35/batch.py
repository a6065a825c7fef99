"""Several requests' tokens, laid end to end for one pass through the layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from core.kernels.state import AttentionState, DeltaState


@dataclass
class State:
    """All that one request remembers."""

    layers: list[AttentionState | DeltaState]
    position: int = 0  # the rotary counter, which a picture advances by less than its tokens

    def snapshot(self) -> "State":
        """A copy that later tokens cannot change."""
        return State([layer.snapshot() for layer in self.layers], self.position)


@dataclass(frozen=True)
class Batch:
    lengths: Sequence[int]
    cos: Tensor  # [tokens, rotary pairs]
    sin: Tensor

    def each(self, operation: Callable[..., Tensor], states: Sequence[Any], *inputs: Tensor) -> Tensor:
        """Apply `operation(*inputs, state)` to each request's own rows."""
        if len(states) == 1:
            return operation(*inputs, states[0])
        shares = zip(*(x.split_with_sizes(self.lengths) for x in inputs), states, strict=True)
        return torch.cat([operation(*share) for share in shares])
