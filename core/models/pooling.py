"""Make one vector of a text's hidden states."""

import numpy as np

from core.request.groups import Pooling


def pooled(rows: np.ndarray, pooling: Pooling) -> np.ndarray:
    """[tokens, width] as [1, width]; with `none`, as it is. The result shares no memory with the rows."""
    if pooling == "mean":
        return rows.mean(0, keepdims=True)
    return {"cls": rows[:1], "last": rows[-1:], "none": rows}[pooling].copy()
