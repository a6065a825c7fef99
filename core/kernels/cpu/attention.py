"""Attention over float16 keys and values, a page at a time, with a running softmax.

A page is laid out as two tiled matrices (see `layout.py`), so that both matmuls use the weights' own inner loop:
keys are [pages, heads, PAGE / 16, size, 16] and values [pages, heads, size / 16, PAGE, 16].
`slots` has a row for each request, as `backend.SLOT` describes it.
"""

import math

import numpy as np
from numba import carray, float32

from core.kernels.cpu.jit import dense, helper, kernel, pointer, share
from core.kernels.cpu.pointwise import copy_row, exp, half_bits, highest
from core.kernels.cpu.tiles import times_halves
from core.kernels.layout import LANES

PAGE = 128
QUERY_ROWS = 48
TASKS_PER_THREAD = 4  # with fewer, one task more or less leaves a thread idle for long
PARTIAL_ROWS = 2 * QUERY_ROWS  # of each request and thread: results over a share of the pages, before they are merged
LOWEST = -1e30
PEAK, TOTAL = -LANES, 1 - LANES  # after a row's sums come its highest score and its total weight


def partial_width(size: int) -> int:
    return math.ceil(size / LANES) * LANES + LANES


@helper
def pages_of(slot: np.ndarray, heads: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    pages = (slot[3] + PAGE - 1) // PAGE
    keys = carray(pointer(slot[4]), (pages, heads, PAGE // LANES, size, LANES), np.uint16)
    return keys, carray(pointer(slot[5]), (pages, heads, (size + LANES - 1) // LANES, PAGE, LANES), np.uint16)


@kernel
def append(thread: int, threads: int, k: np.ndarray, v: np.ndarray, slots: np.ndarray) -> None:
    _, heads, size = k.shape
    tiles = (size + LANES - 1) // LANES
    bits = np.zeros((2, tiles * LANES), np.uint16)
    for task in range(*share(len(slots) * heads, thread, threads)):
        slot, head = slots[task // heads], task % heads
        keys, values = pages_of(slot, heads, size)
        for t in range(slot[1]):
            key, value = dense(k[slot[0] + t, head]), dense(v[slot[0] + t, head])
            for i in range(size):  # converted apart from being scattered, so that this loop can use vectors
                bits[0, i] = half_bits(key[i])
            for i in range(size):
                bits[1, i] = half_bits(value[i])
            page, place = divmod(slot[3] - slot[1] + t, PAGE)
            key_tile, value_tiles = keys[page, head, place // LANES], values[page, head]
            for i in range(size):
                key_tile[i, place % LANES] = bits[0, i]
            for tile in range(tiles):
                for i in range(LANES):
                    value_tiles[tile, place, i] = bits[1, tile * LANES + i]


@helper
def _weigh(scores: np.ndarray, first: int, stop: int, sums: np.ndarray) -> None:
    """Turn a page's scores in that range into weights, and the rest into zeros. A new peak rescales the sums."""
    seen = scores[first:stop]
    peak = highest(seen, sums[PEAK])
    if peak > sums[PEAK]:
        factor = exp(sums[PEAK] - peak)
        for i in range(len(sums)):
            sums[i] *= factor
        sums[PEAK] = peak
    total = float32(0)
    for i in range(len(seen)):
        seen[i] = exp(seen[i] - peak)
        total += seen[i]
    sums[TOTAL] += total
    scores[:first] = 0
    scores[stop:] = 0


@helper
def _hide_unselected(scores: np.ndarray, start: int, seen: np.ndarray, chosen: np.ndarray, group: int) -> None:
    """The scores are those of the page at `start`. `seen[3]` is how far the groups that were `chosen` are passed."""
    for at in range(min(PAGE, seen[1] // group * group - start)):
        own = (start + at) // group
        while seen[3] < len(chosen) - 1 and chosen[seen[3]] < own:
            seen[3] += 1
        if chosen[seen[3]] != own:
            scores[at] = 2 * LOWEST  # so that it weighs nothing even in a page of which none is chosen


@helper
def _attend_rows(
    q: np.ndarray,
    seen: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    head: int,
    pages: range,
    selection: np.ndarray,
    group: int,
    sums: np.ndarray,
) -> None:
    """Let the query rows read some of one head's pages. Row r sees the positions from `seen[r, 0]` to `seen[r, 1]`.

    With a `group`, it sees of those only what row `seen[r, 2]` of the `selection` lists.
    """
    rows, size = q.shape
    scores = np.empty((rows, PAGE), np.float32)
    zero = np.zeros(LANES, np.float32)
    stride = sums.strides[0]
    for row in range(rows):
        sums[row] = 0
        sums[row, PEAK] = LOWEST
    for page in pages:
        filled = min(PAGE, seen[-1, 1] - page * PAGE)
        for at in range(0, filled, LANES):
            times_halves(keys[page, head, at // LANES], size, q, 4 * size, rows, zero, 0, scores[0, at:], 4 * PAGE)
        for row in range(rows):
            if group and selection[seen[row, 2], 0, 0] >= 0:
                _hide_unselected(scores[row], page * PAGE, seen[row], selection[seen[row, 2], 0], group)
            _weigh(scores[row], max(seen[row, 0] - page * PAGE, 0), max(seen[row, 1] - page * PAGE, 0), sums[row])
        for tile in range(values.shape[2]):
            target = sums[0, tile * LANES :]
            times_halves(values[page, head, tile], filled, scores, 4 * PAGE, rows, target, stride, target, stride)


@helper
def _plan(slot: np.ndarray, query_heads: int, heads: int, threads: int) -> tuple[int, int, int]:
    """The tokens in a task, the tasks for each key head, and the shares of the pages.

    Threads share the pages if the queries do not go round evenly.
    """
    span = max(1, QUERY_ROWS // (query_heads // heads))
    spans = (slot[1] + span - 1) // span
    even = threads // math.gcd(threads, heads * spans) if heads * spans < TASKS_PER_THREAD * threads else 1
    return span, spans, max(1, min(even, slot[3] // PAGE, threads * PARTIAL_ROWS // (slot[1] * query_heads)))


@kernel
def attend(
    thread: int,
    threads: int,
    q: np.ndarray,
    slots: np.ndarray,
    heads: int,
    scale: float,
    window: int,
    sinks: np.ndarray,
    selection: np.ndarray,
    selected_together: int,
    partials: np.ndarray,
    out: np.ndarray,
) -> None:
    """A task is some tokens' queries for one key head, against one share of the pages."""
    _, query_heads, size = q.shape
    group = query_heads // heads
    rows = np.empty((max(QUERY_ROWS, group), size), np.float32)
    seen = np.empty((len(rows), 4), np.int64)
    sums = np.empty((len(rows), partials.shape[2]), np.float32)
    dealt = 0
    for request, slot in enumerate(slots):
        first_row, tokens, mutual, length = slot[0], slot[1], slot[2], slot[3]
        keys, values = pages_of(slot, heads, size)
        span, spans, shares = _plan(slot, query_heads, heads, threads)
        for task in range((thread - dealt) % threads, shares * heads * spans, threads):
            part, head, first = task // (heads * spans), task // spans % heads, task % spans * span
            count = min(span, tokens - first) * group
            for row in range(count):
                t = first + row // group
                end = length - tokens + t + 1
                seen[row, 0] = max(end - window, 0) if window else 0
                seen[row, 1] = length if mutual else end
                seen[row, 2], seen[row, 3] = first_row + t, 0
                source = dense(q[first_row + t, head * group + row % group])
                for i in range(size):
                    rows[row, i] = source[i] * float32(scale)
            lowest = seen[0, 0] // PAGE
            pages = (seen[count - 1, 1] + PAGE - 1) // PAGE - lowest
            own_pages = range(lowest + pages * part // shares, lowest + pages * (part + 1) // shares)
            _attend_rows(rows[:count], seen[:count], keys, values, head, own_pages, selection, selected_together, sums)
            for row in range(count):
                t, query_head = first + row // group, head * group + row % group
                if shares > 1:
                    copy_row(sums[row], partials[request, (t * query_heads + query_head) * shares + part])
                else:
                    _merge(sums[row : row + 1], sinks[query_head], dense(out[first_row + t, query_head]))
        dealt += shares * heads * spans


@helper
def _merge(parts: np.ndarray, sink: float, out: np.ndarray) -> None:
    """Join the shares of one query row."""
    peak = highest(parts[:, PEAK], sink)
    total = exp(sink - peak)
    for part in parts:
        total += part[TOTAL] * exp(part[PEAK] - peak)
    out[:] = 0
    for part in parts:
        factor = exp(part[PEAK] - peak) / total
        for i in range(len(out)):
            out[i] += part[i] * factor


@kernel
def merge(
    thread: int,
    threads: int,
    slots: np.ndarray,
    heads: int,
    team: int,
    sinks: np.ndarray,
    partials: np.ndarray,
    out: np.ndarray,
) -> None:
    """On one thread, after a `team` of so many has attended."""
    query_heads = out.shape[1]
    for request, slot in enumerate(slots):
        shares = _plan(slot, query_heads, heads, team)[2]
        for row in range(slot[1] * query_heads if shares > 1 else 0):
            target = dense(out[slot[0] + row // query_heads, row % query_heads])
            _merge(partials[request, row * shares : (row + 1) * shares], sinks[row % query_heads], target)
