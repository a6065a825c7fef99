"""Tokens that must not come next, given the prompt and the reply so far."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np


class BadWords:
    def __init__(self, words: Sequence[Sequence[int]]) -> None:
        self._endings = defaultdict(list)
        for *beginning, last in words:
            self._endings[tuple(beginning)].append(last)
        self._lengths = {len(beginning) for beginning in self._endings}

    def __deepcopy__(self, _: Any) -> Self:
        return self  # it never changes

    def endings(self, history: np.ndarray) -> Iterator[int]:
        for length in self._lengths:
            if length <= len(history):
                yield from self._endings.get(tuple(history[len(history) - length :].tolist()), ())


def ngram_endings(history: np.ndarray, size: int) -> np.ndarray:
    """The tokens that have followed the last `size - 1` before."""
    places = np.arange(size - 1, len(history))
    for back in range(1, size):
        if not len(places):
            break
        places = places[history[places - back] == history[-back]]
    return history[places]
