"""Several requests' tokens, laid end to end for one pass through the layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor


def spans_of(lengths: Sequence[int]) -> list[slice]:
    """Where runs of these lengths lie when they are laid end to end."""
    return [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]


@dataclass(frozen=True)
class Batch:
    lengths: Sequence[int]
    cos: Tensor  # [tokens, rotary pairs]
    sin: Tensor

    @cached_property
    def spans(self) -> list[slice]:
        """Each request's rows."""
        return spans_of(self.lengths)

    @cached_property
    def rotation_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """`cos` and `sin` for the CPU kernels."""
        return np.ascontiguousarray(self.cos.numpy()), np.ascontiguousarray(self.sin.numpy())

    def to(self, device: torch.device) -> "Batch":
        return Batch(self.lengths, self.cos.to(device), self.sin.to(device))

    def each(self, operation: Callable[..., Tensor], states: Sequence[Any], *inputs: Tensor) -> Tensor:
        """Apply `operation(*inputs, state)` to each request's own rows."""
        if len(states) == 1:
            return operation(*inputs, states[0])
        requests = zip(self.spans, states, strict=True)
        return torch.cat([operation(*(x[span] for x in inputs), state) for span, state in requests])
