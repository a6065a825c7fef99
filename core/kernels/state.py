"""What one request remembers in one layer. The order of the numbers inside is the backend's own."""

from dataclasses import dataclass, replace

from torch import Tensor


@dataclass
class DeltaState:
    """A recurrent layer's state. It cannot be cut back, only copied."""

    window: Tensor  # [taps - 1, channels], the convolution's latest inputs
    matrix: Tensor  # [value heads, key size, value size]

    def snapshot(self) -> "DeltaState":
        """A copy that later tokens cannot change."""
        return DeltaState(self.window.clone(), self.matrix.clone())


@dataclass
class AttentionState:
    """Keys and values, in pages of `page` tokens along the first axis. They grow as they are used."""

    keys: Tensor
    values: Tensor
    page: int
    length: int = 0
    borrowed: bool = False

    def snapshot(self) -> "AttentionState":
        """A copy that later tokens cannot change. Writers only append, so it shares memory until it is written to."""
        return replace(self, borrowed=True)

    def extend(self, tokens: int) -> int:
        """Make room for more tokens, and return the place of the first."""
        start = self.length
        self.length += tokens
        used, needed = -(-start // self.page), -(-self.length // self.page)
        if self.borrowed or needed > len(self.keys):
            self.keys, self.values = (_moved(old, used, needed + used // 2) for old in (self.keys, self.values))
            self.borrowed = False
        return start


def _moved(old: Tensor, used: int, pages: int) -> Tensor:
    new = old.new_empty(pages, *old.shape[1:])
    new[:used] = old[:used]
    return new
