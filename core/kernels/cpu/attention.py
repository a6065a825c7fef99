"""Attention over float16 keys and values, a page at a time, with a running softmax.

A page is laid out as two tiled matrices (see `packing.py`), so that both products use the weights' own inner loop:
keys are [pages, heads, PAGE / 16, size, 16] and values [pages, heads, size / 16, PAGE, 16].
"""

import math

import numpy as np
from numba import float32, prange

from core.kernels.cpu.jit import WORTH_THREADS, helper, parallel
from core.kernels.cpu.scalars import exp, half_bits, highest
from core.kernels.cpu.tiles import times_halves
from core.kernels.cpu.vectors import LANES

PAGE = 128
QUERY_ROWS = 48
TASKS_PER_THREAD = 4  # with fewer, one task more or less leaves a thread idle for long
LOWEST = -1e30


@helper
def _append_head(k: np.ndarray, v: np.ndarray, head: int, start: int, keys: np.ndarray, values: np.ndarray) -> None:
    size = k.shape[2]
    padded = values.shape[2] * LANES
    bits = np.zeros((2, padded), np.uint16)
    for t in range(len(k)):
        for i in range(size):  # converted apart from being scattered, so that this loop can use vectors
            bits[0, i] = half_bits(k[t, head, i])
        for i in range(size):
            bits[1, i] = half_bits(v[t, head, i])
        page, slot = divmod(start + t, PAGE)
        key = keys[page, head, slot // LANES]
        value = values[page, head]
        for i in range(size):
            key[i, slot % LANES] = bits[0, i]
        for tile in range(padded // LANES):
            for i in range(LANES):
                value[tile, slot, i] = bits[1, tile * LANES + i]


@parallel
def append(k: np.ndarray, v: np.ndarray, start: int, keys: np.ndarray, values: np.ndarray) -> None:
    if len(k) < WORTH_THREADS:
        for head in range(k.shape[1]):
            _append_head(k, v, head, start, keys, values)
    else:
        for head in prange(k.shape[1]):
            _append_head(k, v, np.int64(head), start, keys, values)


@helper
def _weigh(scores: np.ndarray, seen: int, softmax: np.ndarray, sums: np.ndarray) -> None:
    """Turn a page's first `seen` scores into weights and the rest into zeros.

    `softmax` is the row's highest score and total weight so far; `sums` is rescaled when the highest changes.
    """
    peak = highest(scores[:seen], softmax[0])
    if peak > softmax[0]:
        factor = exp(softmax[0] - peak)
        softmax[0], softmax[1] = peak, softmax[1] * factor
        for i in range(len(sums)):
            sums[i] *= factor
    total = float32(0)
    for i in range(seen):
        scores[i] = exp(scores[i] - peak)
        total += scores[i]
    softmax[1] += total
    for i in range(seen, len(scores)):
        scores[i] = 0


@helper
def _attend_rows(
    q: np.ndarray,
    ends: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    head: int,
    pages: tuple[int, int],
    softmax: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Let the query rows read a range of one head's pages. Row r sees the positions below `ends[r]`."""
    rows, size = q.shape
    scores = np.empty((rows, PAGE), np.float32)
    zero = np.zeros(LANES, np.float32)
    for page in range(pages[0], pages[1]):
        filled = min(PAGE, ends[-1] - page * PAGE)
        for slot in range(0, filled, LANES):
            times_halves(keys[page, head, slot // LANES], size, q, 4 * size, rows, zero, 0, scores[0, slot:], 4 * PAGE)
        for row in range(rows):
            _weigh(scores[row], min(max(ends[row] - page * PAGE, 0), PAGE), softmax[row], sums[row])
        for tile in range(values.shape[2]):
            target = sums[0, tile * LANES :]
            stride = sums.strides[0]
            times_halves(values[page, head, tile], filled, scores, 4 * PAGE, rows, target, stride, target, stride)


@helper
def _run_task(
    q: np.ndarray,
    first: int,
    count: int,
    keys: np.ndarray,
    values: np.ndarray,
    head: int,
    length: int,
    causal: bool,
    share: int,
    shares: int,
    softmax: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Some tokens' queries for one key head, against one share of the pages."""
    group = q.shape[1] // keys.shape[1]
    size = q.shape[2]
    rows = np.empty((count * group, size), np.float32)
    ends = np.empty(count * group, np.int64)
    scale = float32(1 / np.sqrt(size))
    for row in range(len(rows)):
        t = first + row // group
        ends[row] = length - len(q) + t + 1 if causal else length
        source = q[t, head * group + row % group]
        for i in range(size):
            rows[row, i] = source[i] * scale
        softmax[row, 0] = LOWEST
        softmax[row, 1] = 0
        for i in range(sums.shape[1]):
            sums[row, i] = 0
    pages = (ends[-1] + PAGE - 1) // PAGE
    _attend_rows(
        rows, ends, keys, values, head, (pages * share // shares, pages * (share + 1) // shares), softmax, sums
    )


@helper
def _merge(softmax: np.ndarray, sums: np.ndarray, head: int, row: int, out: np.ndarray) -> None:
    """Join the shares of one query row."""
    peak = highest(softmax[:, head, row, 0], LOWEST)
    total = float32(0)
    for share in range(len(sums)):
        total += softmax[share, head, row, 1] * exp(softmax[share, head, row, 0] - peak)
    for i in range(len(out)):
        out[i] = 0
    for share in range(len(sums)):
        factor = exp(softmax[share, head, row, 0] - peak) / total
        for i in range(len(out)):
            out[i] += sums[share, head, row, i] * factor


@helper
def _merge_token(softmax: np.ndarray, sums: np.ndarray, t: int, out: np.ndarray) -> None:
    group = out.shape[1] // sums.shape[1]
    for query_head in range(out.shape[1]):
        _merge(softmax, sums, query_head // group, t * group + query_head % group, out[t, query_head])


@parallel
def attend(
    q: np.ndarray, keys: np.ndarray, values: np.ndarray, length: int, causal: bool, threads: int, out: np.ndarray
) -> None:
    """`q` belongs to the last of `length` positions. If the queries do not go round evenly, threads share pages."""
    tokens = len(q)
    heads = keys.shape[1]
    group = q.shape[1] // heads
    span = max(1, QUERY_ROWS // group)
    spans = (tokens + span - 1) // span
    even_shares = threads // math.gcd(threads, heads * spans) if heads * spans < TASKS_PER_THREAD * threads else 1
    shares = max(1, min(even_shares, length // PAGE))
    softmax = np.empty((shares, heads, tokens * group, 2), np.float32)
    sums = np.empty((shares, heads, tokens * group, values.shape[2] * LANES), np.float32)
    for index in prange(shares * heads * spans):
        task = np.int64(index)
        share = task // (heads * spans)
        head = task // spans % heads
        first = task % spans * span
        own_softmax, own_sums = softmax[share, head, first * group :], sums[share, head, first * group :]
        _run_task(
            q,
            first,
            min(span, tokens - first),
            keys,
            values,
            head,
            length,
            causal,
            share,
            shares,
            own_softmax,
            own_sums,
        )
    if tokens < WORTH_THREADS:
        for t in range(tokens):
            _merge_token(softmax, sums, t, out)
    else:
        for t in prange(tokens):
            _merge_token(softmax, sums, np.int64(t), out)
