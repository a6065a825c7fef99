"""A token's logits, cut down to the likeliest on the card."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Shortlist:
    ids: np.ndarray
    logits: np.ndarray
    floor: float  # no other token's logit is above it
    vocabulary: int
    whole: Callable[[], np.ndarray]  # fetches all the logits, for when these few do not settle the draw
