"""A counter that is cheap to copy deeply, as each step of a beam search does."""

from collections import Counter
from typing import Any, Self, TypeVar

K = TypeVar("K", int, str)


class Tally(Counter[K]):
    def __deepcopy__(self, _: Any) -> Self:
        return self.copy()
