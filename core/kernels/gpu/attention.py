"""Attention for a whole batch. A request's keys and values are float16 [tokens, key heads, head size]."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.kernels.gpu import tuning
from core.kernels.gpu.launching import (
    Pointer,
    Scalar,
    Slots,
    count_tiles,
    has_tensor_cores,
    is_mutual,
    launch,
    padded,
    state_of,
    take_turn,
    tokens_of,
)
from core.kernels.ops import KvCache

PAGE = 256


class Heads(NamedTuple):
    """Queries or keys, [tokens, heads, size] with any strides, and what is yet to be done to them."""

    x: Tensor
    norm: Tensor | None = None  # the weight of an RMS norm
    eps: float = 0.0
    angles: Tensor | None = None  # of a rotation after that

    @property
    def arguments(self) -> tuple[object, ...]:
        return self.x, *self.x.stride()[:2], self.norm, self.eps, self.angles

    @property
    def pairs(self) -> int:
        return 0 if self.angles is None else self.angles.shape[1] // 2


@triton.jit
def _normed_and_turned(
    head: Pointer,
    wanted: tl.tensor,
    norm: Pointer,
    eps: Scalar,
    angles: Pointer,
    row: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """Returns [tokens, WIDTH] of a query or key head. Dimensions i and i + PAIRS turn together."""
    dimension = tl.arange(0, WIDTH)[None, :]
    turns = dimension < 2 * PAIRS
    is_first = dimension < PAIRS
    partner = tl.where(is_first, dimension + PAIRS, dimension - PAIRS)
    x = tl.load(head + dimension, wanted & (dimension < SIZE), 0)
    other = tl.load(head + partner, wanted & turns, 0)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
        x *= factor * tl.load(norm + dimension, dimension < SIZE, 0)
        other *= factor * tl.load(norm + partner, turns, 0)
    if angles is not None:
        cos = angles + row * 2 * PAIRS + tl.minimum(dimension, partner)
        other = tl.where(is_first, -other, other)
        x = x * tl.load(cos, wanted & turns, 1) + other * tl.load(cos + PAIRS, wanted & turns, 0)
    return x


@triton.jit
def _prepare_heads(
    q: Pointer,
    q_stride: Scalar,
    q_head_stride: Scalar,
    q_norm: Pointer,
    q_eps: Scalar,
    q_angles: Pointer,
    k: Pointer,
    k_stride: Scalar,
    k_head_stride: Scalar,
    k_norm: Pointer,
    k_eps: Scalar,
    k_angles: Pointer,
    v: Pointer,
    v_stride: Scalar,
    v_head_stride: Scalar,
    table: Pointer,
    queries: Pointer,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    Q_PAIRS: tl.constexpr,
    K_PAIRS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Writes one head of some tokens: a query, or a key and its value, which go to the request's state."""
    take_turn()
    request = tl.program_id(1)
    head = tl.program_id(2)
    first_row, tokens, earlier = tokens_of(table, request)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    row = first_row + token
    dimension = tl.arange(0, WIDTH)[None, :]
    wanted = (token < tokens) & (dimension < SIZE)
    if head < HEADS:
        q_head = q + row * q_stride + head * q_head_stride
        query = _normed_and_turned(q_head, token < tokens, q_norm, q_eps, q_angles, row, SIZE, WIDTH, Q_PAIRS)
        tl.store(queries + (row * HEADS + head) * SIZE + dimension, query.to(tl.float16), wanted)
    else:
        k_head = k + row * k_stride + (head - HEADS) * k_head_stride
        key = _normed_and_turned(k_head, token < tokens, k_norm, k_eps, k_angles, row, SIZE, WIDTH, K_PAIRS)
        value = tl.load(v + row * v_stride + (head - HEADS) * v_head_stride + dimension, wanted)
        place = ((earlier + token) * KEY_HEADS + head - HEADS) * SIZE + dimension
        tl.store(state_of(table, request, 0, tl.float16) + place, key.to(tl.float16), wanted)
        tl.store(state_of(table, request, 1, tl.float16) + place, value.to(tl.float16), wanted)


@triton.jit(do_not_specialize=["splits", "groups"])
def _attend(
    queries: Pointer,
    table: Pointer,
    scale: Scalar,
    splits: Scalar,
    parts: Pointer,
    weights: Pointer,
    selection: Pointer,
    groups: Scalar,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Flash attention of some queries that share a key head, over one of `splits` shares of the keys.

    Writes the result to `parts`, and the logarithm of its softmax's denominator to `weights`.
    """
    take_turn()
    request = tl.program_id(1)
    key_head = tl.program_id(2) // splits
    split = tl.program_id(2) % splits
    first_row, tokens, earlier = tokens_of(table, request)
    group: tl.constexpr = HEADS // KEY_HEADS
    query = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    token = query // group
    query_place = (first_row + token) * HEADS + key_head * group + query % group
    dimension = tl.arange(0, WIDTH)[None, :]
    wanted = (token < tokens)[:, None] & (dimension < SIZE)
    q = tl.load(queries + query_place[:, None] * SIZE + dimension, wanted, 0)

    ends = earlier + tl.where(is_mutual(table, request), tokens, tl.minimum(token + 1, tokens))
    visible = tl.where(tl.program_id(0) * QUERIES < tokens * group, tl.max(ends), 0)
    lowest = 0
    if WINDOW:
        lowest = tl.minimum(tl.maximum(earlier + tl.min(token) + 1 - WINDOW, 0), visible)
    share = tl.cdiv(visible - lowest, splits * KEYS) * KEYS
    end = tl.minimum(lowest + (split + 1) * share, visible)
    keys = state_of(table, request, 0, tl.float16) + key_head * SIZE
    values = state_of(table, request, 1, tl.float16) + key_head * SIZE
    peak = tl.full((QUERIES,), -1e30, tl.float32)
    denominator = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, WIDTH), tl.float32)
    for first_key in range(lowest + split * share, end, KEYS):
        key = first_key + tl.arange(0, KEYS)
        place = key[:, None] * (KEY_HEADS * SIZE) + dimension
        held = (key < end)[:, None] & (dimension < SIZE)
        scores = tl.dot(q, tl.trans(tl.load(keys + place, held, 0))) * scale
        seen = key[None, :] < ends[:, None]
        if WINDOW:
            seen &= key[None, :] > earlier + token[:, None] - WINDOW
        if selection is not None:
            own = selection + (first_row + token)[:, None] * groups + key[None, :] // GROUP
            seen &= tl.load(own, seen & (token < tokens)[:, None], 0) != 0
        scores = tl.where(seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        kept = tl.exp(peak - new_peak)
        shares = tl.exp(scores - new_peak[:, None])
        denominator = denominator * kept + tl.sum(shares, 1)
        total = tl.dot(shares.to(tl.float16), tl.load(values + place, held, 0), total * kept[:, None])
        peak = new_peak
    denominator = tl.maximum(denominator, 1e-30)  # a share of the keys may be empty
    part = query_place * splits + split
    tl.store(parts + part[:, None] * SIZE + dimension, total / denominator[:, None], wanted)
    tl.store(weights + part, peak + tl.log(denominator), token < tokens)


@triton.jit(do_not_specialize=["splits", "count"])
def _join_and_gate(
    parts: Pointer,
    weights: Pointer,
    splits: Scalar,
    sinks: Pointer,
    gate: Pointer,
    gate_stride: Scalar,
    gate_head_stride: Scalar,
    count: Scalar,
    out: Pointer,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """Joins the parts of some of the `count` queries, which are numbered by token and then by head."""
    take_turn()
    query = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None, None]
    query = tl.minimum(query, count - 1).to(tl.int64)
    split = tl.arange(0, SPLITS)[None, :, None]
    dimension = tl.arange(0, WIDTH)[None, None, :]
    part = query * splits + split
    logarithms = tl.load(weights + part, split < splits, -float("inf"))
    peak = tl.max(logarithms, 1, keep_dims=True)
    shares = tl.exp(logarithms - peak)
    total = tl.sum(shares, 1, keep_dims=True)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + query % HEADS) - peak)
    results = tl.load(parts + part * SIZE + dimension, (split < splits) & (dimension < SIZE), 0)
    joined = tl.sum(results * shares, 1, keep_dims=True) / total
    if gate is not None:
        own_gate = gate + query // HEADS * gate_stride + query % HEADS * gate_head_stride
        joined *= tl.sigmoid(tl.load(own_gate + dimension, dimension < SIZE, 0))
    tl.store(out + query * SIZE + dimension, joined, dimension < SIZE)


def prepare(q: Heads | None, k: Heads | None, v: Tensor | None, cache: KvCache, slots: Slots) -> Tensor:
    """Adds any keys and values to the states, and returns any queries in float16."""
    either = q or k
    assert either
    heads = q.x.shape[1] if q else 0
    values = either.x if v is None else v
    queries = either.x.new_empty(len(either.x), max(heads, 1), cache.size, dtype=torch.float16)
    launch(
        _prepare_heads,
        (count_tiles(slots.longest, tuning.SMALL_STEP_ROWS), len(slots.table), heads + (cache.heads if k else 0)),
        *((q or either).arguments + (k or either).arguments),
        *(values, *values.stride()[:2], slots.table, queries),
        *(heads, cache.heads, cache.size, padded(cache.size), (q or either).pairs, (k or either).pairs),
        TOKENS=tuning.SMALL_STEP_ROWS,
    )
    return queries


def attend(
    queries: Tensor,
    cache: KvCache,
    scale: float,
    slots: Slots,
    gate: Tensor | None = None,
    sinks: Tensor | None = None,
    selection: Tensor | None = None,
    group: int = 1,
) -> Tensor:
    """A few queries cannot keep a GPU busy, so several programs then share out their keys."""
    tokens, heads, size = queries.shape
    per_key_head = slots.longest * heads // cache.heads
    large_tiles = has_tensor_cores(queries.device) and size <= 256  # wider heads would not fit in shared memory
    at_once = 64 if per_key_head > 64 and large_tiles else 16
    programs = count_tiles(tokens * heads, at_once * cache.heads) * cache.heads
    splits = min(count_tiles(tuning.WANTED_PROGRAMS, programs), tuning.MAX_SPLITS)
    parts = queries.new_empty(tokens, heads, splits, size, dtype=torch.float32)
    weights = parts.new_empty(tokens, heads, splits)
    launch(
        _attend,
        (count_tiles(per_key_head, at_once), len(slots.table), cache.heads * splits),
        *(queries, slots.table, scale, splits, parts, weights),
        *(selection, 0 if selection is None else selection.shape[1], group),
        *(heads, cache.heads, size, padded(size), cache.window),
        QUERIES=at_once,
        KEYS=tuning.ATTENTION_KEYS if large_tiles else 16,
        num_stages=1,
    )
    out = parts.new_empty(tokens, heads, size)
    joined_at_once = tuning.SMALL_STEP_ROWS if splits == 1 else 1
    launch(
        _join_and_gate,
        (count_tiles(tokens * heads, joined_at_once),),
        *(parts, weights, splits, sinks, gate, *((0, 0) if gate is None else gate.stride()[:2]), tokens * heads, out),
        *(heads, size, padded(size)),
        SPLITS=1 if splits == 1 else tuning.MAX_SPLITS,
        QUERIES=joined_at_once,
    )
    return out
