"""What one request remembers in one layer. The order of the numbers inside is the backend's own.

`save` gives tensors that later tokens cannot change. It and `rewind` can go `back` over tokens of the latest step.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

Rows = TypeVar("Rows", Tensor, np.ndarray)


@dataclass
class DeltaState:
    """A recurrent layer's state. It cannot be cut back, so going back means replaying from a copy."""

    window: Tensor  # [taps - 1, channels], the convolution's latest inputs
    matrix: Tensor  # [value heads, key size, value size]
    rewindable: bool = False  # whether the next step keeps a trail
    trail: "tuple[DeltaState, Any, Callable[[Any, DeltaState], object]] | None" = None

    def copy(self) -> "DeltaState":
        return DeltaState(self.window.clone(), self.matrix.clone())

    def advance(self, inputs: Rows, rule: "Callable[[Rows, DeltaState], Rows]") -> Rows:
        self.trail = (self.copy(), inputs, rule) if self.rewindable else None
        return rule(inputs, self)

    def _earlier(self, back: int, *, keep_trail: bool) -> "DeltaState":
        assert self.trail
        before, inputs, rule = self.trail
        state = before.copy() if keep_trail else before
        rule(inputs[:-back], state)
        return state

    def save(self, back: int) -> dict[str, Tensor]:
        state = self._earlier(back, keep_trail=True) if back else self.copy()
        return {"window": state.window, "matrix": state.matrix}

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        self.window.copy_(saved["window"])
        self.matrix.copy_(saved["matrix"])

    def rewind(self, back: int) -> None:
        earlier = self._earlier(back, keep_trail=False)
        self.window = earlier.window
        self.matrix = earlier.matrix
        self.trail = None


@dataclass
class AttentionState:
    """Keys and values, in pages of `page` tokens along the first axis. They grow as they are used.

    A request only appends, so its snapshots share its memory. Whoever restores one copies it before writing.
    """

    keys: Tensor
    values: Tensor
    page: int
    length: int = 0
    borrowed: bool = False

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.page)

    def extend(self, tokens: int) -> int:
        """Make room for more tokens, and return the place of the first."""
        start = self.length
        self.length += tokens
        used, needed = self._pages(start), self._pages(self.length)
        if self.borrowed or needed > self.keys.shape[0]:
            self.keys, self.values = (_moved(old, used, needed + used // 2) for old in (self.keys, self.values))
            self.borrowed = False
        return start

    def save(self, back: int) -> dict[str, Tensor]:
        pages = self._pages(self.length - back)
        return {"keys": self.keys[:pages], "values": self.values[:pages], "length": torch.tensor(self.length - back)}

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        self.keys, self.values = saved["keys"].to(self.keys.device), saved["values"].to(self.keys.device)
        self.length = int(saved["length"])
        self.borrowed = True

    def rewind(self, back: int) -> None:
        self.length -= back


def _moved(old: Tensor, used: int, pages: int) -> Tensor:
    new = old.new_empty(pages, *old.shape[1:])
    new[:used] = old[:used]
    return new
