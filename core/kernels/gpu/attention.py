"""Attention for a whole batch. A request's keys and values are float16 [tokens, key heads, head size]."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.kernels.backend import AttentionWeights
from core.kernels.batch import Batch
from core.kernels.gpu import tuning
from core.kernels.gpu.launching import (
    Pointer,
    Scalar,
    count_tiles,
    has_tensor_cores,
    launch,
    padded,
    take_turn,
)
from core.kernels.gpu.matrix import product
from core.kernels.gpu.slots import CardMixer, LayerStep, Slot, state_of, tokens_of
from core.kernels.state import AttentionState

PAGE = 256


@triton.jit
def _normed_and_turned(
    head: Pointer,
    wanted: tl.tensor,
    norm: Pointer,
    eps: Scalar,
    cos: Pointer,
    sin: Pointer,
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
    angle = row * PAIRS + tl.minimum(dimension, partner)
    other = tl.where(is_first, -other, other)
    return x * tl.load(cos + angle, wanted & turns, 1) + other * tl.load(sin + angle, wanted & turns, 0)


@triton.jit
def _split_heads(
    projected: Pointer,
    table: Pointer,
    query_norm: Pointer,
    key_norm: Pointer,
    eps: Scalar,
    cos: Pointer,
    sin: Pointer,
    queries: Pointer,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GATED: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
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
    query_stride: tl.constexpr = 2 * SIZE if GATED else SIZE
    projected += row * (HEADS * query_stride + 2 * KEY_HEADS * SIZE)
    if head < HEADS:
        query = _normed_and_turned(
            projected + head * query_stride, token < tokens, query_norm, eps, cos, sin, row, SIZE, WIDTH, PAIRS
        )
        tl.store(queries + (row * HEADS + head) * SIZE + dimension, query.to(tl.float16), wanted)
    else:
        source = projected + HEADS * query_stride + (head - HEADS) * SIZE
        key = _normed_and_turned(source, token < tokens, key_norm, eps, cos, sin, row, SIZE, WIDTH, PAIRS)
        value = tl.load(source + KEY_HEADS * SIZE + dimension, wanted)
        place = ((earlier + token) * KEY_HEADS + head - HEADS) * SIZE + dimension
        tl.store(state_of(table, request, 0, tl.float16) + place, key.to(tl.float16), wanted)
        tl.store(state_of(table, request, 1, tl.float16) + place, value.to(tl.float16), wanted)


@triton.jit(do_not_specialize=["splits"])
def _attend(
    queries: Pointer,
    table: Pointer,
    scale: Scalar,
    splits: Scalar,
    parts: Pointer,
    weights: Pointer,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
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

    last_token = tl.minimum(((tl.program_id(0) + 1) * QUERIES - 1) // group, tokens - 1)
    visible = tl.where(tl.program_id(0) * QUERIES < tokens * group, earlier + last_token + 1, 0)
    share = tl.cdiv(visible, splits * KEYS) * KEYS
    end = tl.minimum((split + 1) * share, visible)
    keys = state_of(table, request, 0, tl.float16) + key_head * SIZE
    values = state_of(table, request, 1, tl.float16) + key_head * SIZE
    peak = tl.full((QUERIES,), -1e30, tl.float32)
    denominator = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, WIDTH), tl.float32)
    for first_key in range(split * share, end, KEYS):
        key = first_key + tl.arange(0, KEYS)
        place = key[:, None] * (KEY_HEADS * SIZE) + dimension
        held = (key < end)[:, None] & (dimension < SIZE)
        scores = tl.dot(q, tl.trans(tl.load(keys + place, held, 0))) * scale
        scores = tl.where(key[None, :] <= earlier + token[:, None], scores, -float("inf"))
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
    projected: Pointer,
    count: Scalar,
    out: Pointer,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GATED: tl.constexpr,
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
    shares = tl.exp(logarithms - tl.max(logarithms, 1, keep_dims=True))
    results = tl.load(parts + part * SIZE + dimension, (split < splits) & (dimension < SIZE), 0)
    joined = tl.sum(results * shares, 1, keep_dims=True) / tl.sum(shares, 1, keep_dims=True)
    if GATED:
        gate = (query // HEADS * 2 * (HEADS + KEY_HEADS) + query % HEADS * 2 + 1) * SIZE
        joined *= tl.sigmoid(tl.load(projected + gate + dimension, dimension < SIZE, 0))
    tl.store(out + query * SIZE + dimension, joined, dimension < SIZE)


class CardAttentionBlock(CardMixer):
    def __init__(self, weights: AttentionWeights) -> None:
        self._weights = weights
        self._head_norms = tuple(weights.head_norms) or (None, None)
        self._shape = {
            "HEADS": weights.heads,
            "KEY_HEADS": weights.key_heads,
            "SIZE": weights.head_size,
            "WIDTH": padded(weights.head_size),
        }

    def new_state(self) -> AttentionState:
        weights = self._weights
        empty = weights.norm.weight.new_empty(0, PAGE, weights.key_heads, weights.head_size, dtype=torch.float16)
        return AttentionState(empty, empty, PAGE)

    def reserve(self, state: AttentionState, tokens: int) -> Slot:
        earlier = state.extend(tokens)
        return state.keys.data_ptr(), state.values.data_ptr(), earlier

    def run(self, x: Tensor, step: LayerStep) -> Tensor:
        weights = self._weights
        projected = product(weights.qkv_proj, x, norm=weights.norm)
        parts, part_weights = self._attend(self._split_heads(projected, step), step)
        return product(weights.o_proj, self._joined(parts, part_weights, projected), residual=x)

    def remember(self, x: Tensor, batch: Batch, states: Sequence[AttentionState]) -> None:
        projected = product(self._weights.qkv_proj, x, norm=self._weights.norm)
        self._split_heads(projected, self.step_alone(x.device, batch, states))

    def _split_heads(self, projected: Tensor, step: LayerStep) -> Tensor:
        """Adds the keys and values to the states, and returns the queries."""
        weights = self._weights
        queries = projected.new_empty(len(projected), weights.heads, weights.head_size, dtype=torch.float16)
        launch(
            _split_heads,
            (count_tiles(step.longest, tuning.SMALL_STEP_ROWS), len(step.table), weights.heads + weights.key_heads),
            *(projected, step.table, *self._head_norms, weights.norm.eps, step.cos, step.sin, queries),
            **self._shape,
            GATED=weights.gated,
            PAIRS=step.cos.shape[1] if weights.rotates else 0,
            TOKENS=tuning.SMALL_STEP_ROWS,
        )
        return queries

    def _attend(self, queries: Tensor, step: LayerStep) -> tuple[Tensor, Tensor]:
        """A few queries cannot keep a card busy, so several programs then share out their keys."""
        weights = self._weights
        per_key_head = step.longest * weights.heads // weights.key_heads
        large_tiles = has_tensor_cores(queries.device)
        at_once = 64 if per_key_head > 64 and large_tiles else 16
        query_tiles = count_tiles(per_key_head, at_once)
        programs = count_tiles(len(queries) * weights.heads, at_once * weights.key_heads) * weights.key_heads
        splits = min(count_tiles(tuning.WANTED_PROGRAMS, programs), tuning.MOST_SPLITS)
        parts = step.cos.new_empty(len(queries), weights.heads, splits, weights.head_size)
        part_weights = parts.new_empty(parts.shape[:-1])
        launch(
            _attend,
            (query_tiles, len(step.table), weights.key_heads * splits),
            *(queries, step.table, weights.head_size**-0.5, splits, parts, part_weights),
            **self._shape,
            QUERIES=at_once,
            KEYS=tuning.ATTENTION_KEYS if large_tiles else 16,
            num_stages=1,
        )
        return parts, part_weights

    def _joined(self, parts: Tensor, part_weights: Tensor, projected: Tensor) -> Tensor:
        tokens, heads, splits, size = parts.shape
        out = parts.new_empty(tokens, heads * size)
        at_once = tuning.SMALL_STEP_ROWS if splits == 1 else 1
        launch(
            _join_and_gate,
            (count_tiles(tokens * heads, at_once),),
            *(parts, part_weights, splits, projected, tokens * heads, out),
            **self._shape,
            GATED=self._weights.gated,
            SPLITS=1 if splits == 1 else tuning.MOST_SPLITS,
            QUERIES=at_once,
        )
        return out
