"""Cut logits down to the likeliest tokens on the GPU, so that the host reads a thousand rather than 248,000."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from core.kernels.backend import Candidates
from core.kernels.gpu.launching import Pointer, Scalar, count_tiles, launch, padded, take_turn

GROUPS = 256
"""Tokens are dealt into groups in turn, since the likely ones crowd among the low ids."""
BEST_OF_GROUP = 5
GROUPS_AT_ONCE = 4


@triton.jit
def _best_of_groups(
    logits: Pointer,
    vocabulary: Scalar,
    out: Pointer,
    GROUPS: tl.constexpr,
    BEST: tl.constexpr,
    AT_ONCE: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> None:
    """Writes [rows, 2, BEST, GROUPS]: logits, and their ids as floats, which are exact below 2 ** 24."""
    take_turn()
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    token = tl.arange(0, MEMBERS)[:, None] * GROUPS + group[None, :]
    scores = tl.load(logits + row * vocabulary + token, token < vocabulary, -float("inf"))
    scores = tl.where(scores == scores, scores, float("inf"))  # so that the sampler notices an overflow
    for rank in tl.static_range(BEST):
        best = tl.max(scores, 0)
        best_token = tl.min(tl.where(scores == best[None, :], token, vocabulary), 0)
        tl.store(out + (row * 2 * BEST + rank) * GROUPS + group, best)
        tl.store(out + ((row * 2 + 1) * BEST + rank) * GROUPS + group, best_token.to(tl.float32))
        scores = tl.where(token == best_token[None, :], -float("inf"), scores)


def candidates(logits: Tensor) -> Candidates | None:
    rows, vocabulary = logits.shape
    if not rows or vocabulary < 2 * GROUPS * BEST_OF_GROUP:
        return None
    out = logits.new_empty(rows, 2, BEST_OF_GROUP, GROUPS)
    members = padded(count_tiles(vocabulary, GROUPS))
    grid = (rows, GROUPS // GROUPS_AT_ONCE)
    launch(_best_of_groups, grid, logits.contiguous(), vocabulary, out, GROUPS, BEST_OF_GROUP, GROUPS_AT_ONCE, members)
    best = out.cpu().numpy()
    return Candidates(
        ids=best[:, 1].reshape(rows, -1).astype(np.int64),
        logits=best[:, 0].reshape(rows, -1),
        floor=best[:, 0, -1].max(1),
    )
