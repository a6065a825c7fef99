"""Operations that read earlier tokens' rows, which a KV cache of one head holds as its values."""

import numpy as np
from numba import float32, int32

from core.kernels.cpu.attention import PAGE, pages_of
from core.kernels.cpu.jit import dense, helper, kernel, share
from core.kernels.cpu.pointwise import from_half_bits, inverse_root, same_bits
from core.kernels.layout import LANES


@helper
def _read(values: np.ndarray, position: int, row: np.ndarray) -> None:
    """The row has whole vectors."""
    tiles = values[position // PAGE, 0]
    for tile in range(len(tiles)):
        for i in range(LANES):
            row[tile * LANES + i] = from_half_bits(tiles[tile, position % PAGE, i])


@kernel
def convolve(thread: int, threads: int, slots: np.ndarray, weights: np.ndarray, dilation: int, out: np.ndarray) -> None:
    taps, size = weights.shape
    row = np.empty(size + LANES, np.float32)
    for slot in slots:
        values = pages_of(slot, 1, size)[1]
        for t in range(*share(slot[1], thread, threads)):
            target = dense(out[slot[0] + t, 0])
            target[:] = 0
            for tap in range(taps):
                position = slot[3] - slot[1] + t - (taps - 1 - tap) * dilation
                if position >= 0:
                    _read(values, position, row)
                    for i in range(size):
                        target[i] += weights[tap, i] * row[i]


@helper
def _group_keys(values: np.ndarray, group: int, pairs: int, norm: np.ndarray, eps: float, keys: np.ndarray) -> None:
    """Each group's mean, normed, and turned by the angles that follow its first token's key."""
    size = len(norm)
    row = np.empty(size + 2 * pairs + LANES, np.float32)
    for number in range(len(keys)):
        key = keys[number]
        key[:] = 0
        for member in range(group - 1, -1, -1):
            _read(values, number * group + member, row)
            for i in range(size):
                key[i] += row[i] / float32(group)
        factor = inverse_root(key, size, eps)
        for i in range(size):
            key[i] *= factor * norm[i]
        for i in range(pairs):
            a, b, cos, sin = key[i], key[pairs + i], row[size + i], row[size + pairs + i]
            key[i], key[pairs + i] = a * cos - b * sin, b * cos + a * sin


@helper
def _best(scores: np.ndarray, chosen: np.ndarray) -> None:
    """The numbers of the highest scores, in rising order. They are the bits of floats that are not negative."""
    floor = int32(0)
    for bit in range(30, -1, -1):
        tried, count = int32(floor | 1 << bit), 0
        for i in range(len(scores)):
            count += scores[i] >= tried
        floor = tried if count >= len(chosen) else floor
    ties, taken = len(chosen), 0
    for i in range(len(scores)):
        ties -= scores[i] > floor
    for i in range(len(scores)):
        if scores[i] > floor or (scores[i] == floor and ties > 0):
            ties -= scores[i] == floor
            chosen[taken] = i
            taken += 1


@kernel
def select(
    thread: int,
    threads: int,
    q: np.ndarray,
    slots: np.ndarray,
    group: int,
    pairs: int,
    norm: np.ndarray,
    eps: float,
    out: np.ndarray,
) -> None:
    """A token that may see all groups gets -1 as its first."""
    size = len(norm)
    for slot in slots:
        first, stop = share(slot[1], thread, threads)
        most = (slot[3] - slot[1] + stop) // group
        keys = np.empty((most if most > out.shape[2] and first < stop else 0, size), np.float32)
        _group_keys(pages_of(slot, 1, size + 2 * pairs)[1], group, pairs, norm, eps, keys)
        scores = np.empty(len(keys), np.int32)
        for t in range(first, stop):
            chosen, whole = dense(out[slot[0] + t, 0]), (slot[3] - slot[1] + t + 1) // group
            chosen[0] = -1
            if whole <= len(chosen):
                continue
            for number in range(whole):
                score = float32(0)
                for head in range(q.shape[1]):
                    query, key, product = dense(q[slot[0] + t, head]), keys[number], float32(0)
                    for i in range(size):
                        product += query[i] * key[i]
                    score += max(product, float32(0))
                scores[number] = same_bits(score) & 0x7FFFFFFF
            _best(scores[:whole], chosen)
