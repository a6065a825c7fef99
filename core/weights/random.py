"""Random matrices of any stored type, to check and time kernels with."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from core.weights.forms import FLOAT_KINDS
from core.weights.stored import Stored


def random_matrix(kind: Kind, rows: int, columns: int) -> Stored:
    """A quantised one is of random blocks, kept if their scales are of a size that real weights have."""
    rng = np.random.default_rng(int(kind))
    if kind in FLOAT_KINDS:
        return Stored.of(rng.normal(size=(rows, columns))).converted(kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = rows * columns // weights
    blocks = rng.integers(0, 256, (200 * count, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(-1)
    data = blocks[(largest > 0.05) & (largest < 50)][:count].reshape(rows, count // rows * size)
    return Stored(rows, columns, kind, lambda start, stop: data[start:stop])
