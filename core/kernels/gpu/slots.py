"""How kernels find each request's tokens and state: by numbers in a table, which the host writes before each step.

So no launch names a request's memory, and one CUDA graph serves whichever requests are in the batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from core.kernels.batch import Batch
from core.kernels.gpu.launching import Pointer, Scalar

Slot = tuple[int, int, int]
"""The addresses of a state's two tensors, and how many tokens it held before the step."""
FIELDS = tl.constexpr(6)  # the request's first row in the batch, its number of tokens, its slot, and one of padding


@triton.jit
def tokens_of(table: Pointer, request: Scalar) -> tl.tuple:
    """Returns the request's first row in the batch, its number of tokens, and how many it has read before."""
    entry = table + FIELDS * request
    return tl.load(entry), tl.load(entry + 1).to(tl.int32), tl.load(entry + 4).to(tl.int32)


@triton.jit
def state_of(table: Pointer, request: Scalar, WHICH: tl.constexpr, DTYPE: tl.constexpr) -> Pointer:
    return tl.multiple_of(tl.load(table + FIELDS * request + 2 + WHICH).to(tl.pointer_type(DTYPE)), 16)


def table_of(lengths: Sequence[int], slots: Sequence[Sequence[Slot]]) -> Tensor:
    """Returns [layers, requests, FIELDS] on the host, from slots by layer and request."""
    table = np.zeros((len(slots), len(lengths), FIELDS.value), np.int64)
    table[:, 1:, 0] = np.cumsum(lengths[:-1])
    table[:, :, 1] = lengths
    table[:, :, 2:5] = slots
    return torch.from_numpy(table)


@dataclass
class LayerStep:
    """One layer's part in a step, on the card."""

    table: Tensor  # [requests, FIELDS]
    longest: int  # of the requests' numbers of tokens
    cos: Tensor
    sin: Tensor
    trail: Tensor | None = None  # a recurrent layer leaves here, for each token, what it needs to go back


class CardMixer(ABC):
    """A `Mixer` whose work on the host lies apart from its launches, so that a graph can replay those."""

    @abstractmethod
    def reserve(self, state: Any, tokens: int) -> Slot:
        """Gets a state ready for so many more tokens."""

    @abstractmethod
    def run(self, x: Tensor, step: LayerStep) -> Tensor:
        """Only launches kernels."""

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[Any]) -> Tensor:
        return self.run(x, self.step_alone(x.device, batch, states))

    def step_alone(self, device: torch.device, batch: Batch, states: Sequence[Any]) -> LayerStep:
        slots = list(map(self.reserve, states, batch.lengths))
        table = table_of(batch.lengths, [slots])[0]
        table, cos, sin = (part.to(device, non_blocking=True) for part in (table, batch.cos, batch.sin))
        return LayerStep(table, max(batch.lengths), cos, sin)
