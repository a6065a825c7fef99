"""Every operation in plain PyTorch: the reference for all kernels, and the backend where none can run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from core.kernels.backend import Candidates, Interpreter, Span, requests
from core.kernels.graph import Graph
from core.kernels.ops import DeltaMemory, KvCache
from core.kernels.state import Array, DeltaState, KvState
from core.weights.stored import Stored

DELTA_CHUNK = 64
_ACTIVATIONS: dict[str, Any] = {
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "signed_sqrt": lambda x: x.abs().clamp(min=1e-6).sqrt() * x.sign(),
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class DenseMatrix:
    weight: Tensor
    bias: Tensor | None

    @property
    def biased(self) -> bool:
        return self.bias is not None

    def lookup(self, rows: Sequence[int]) -> Tensor:
        return self.weight[list(rows)]


class Routes(NamedTuple):
    shares: Tensor  # [tokens, active]
    experts: Tensor  # [tokens * active], sorted
    order: Tensor  # the place in `shares` of each of those


class TorchProgram(Interpreter):
    backend: "TorchBackend"

    def __init__(self, backend: "TorchBackend", graph: Graph) -> None:
        super().__init__(backend, graph, operations=backend)

    def run(self, inputs: Sequence[Array], spans: Sequence[Span]) -> list[Array]:
        return self.evaluate(self.placed(inputs), [spans] * len(self.stateful))

    def placed(self, inputs: Sequence[Array]) -> list[Tensor]:
        dtypes = [self.backend.dtype] * len(self.graph.inputs) + [torch.float32] * len(self.angles)
        return [self.backend.tensor(x, dtype) for x, dtype in zip(inputs, dtypes, strict=True)]


class TorchBackend:
    """Quantized weights are widened to `dtype`. `ops.py` says what each operation means."""

    key = "pytorch"
    name = "PyTorch"

    def __init__(self, device: str = "cpu", dtype: str = "float32") -> None:
        self.device = device
        self.dtype: torch.dtype = getattr(torch, dtype)

    # Memory

    def tensor(self, values: Array, dtype: torch.dtype) -> Tensor:
        found = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
        return found.to(self.device, dtype, non_blocking=self.device.startswith("cuda"))

    def matrix(self, *parts: Stored, bias: np.ndarray | None = None, bulk: bool = False) -> Any:
        rows = [part.rows for part in parts]
        weight = torch.empty(sum(rows), parts[0].columns, device=self.device, dtype=self.dtype)
        for part, target in zip(parts, weight.split(rows), strict=True):
            for start, stop in part.spans():
                target[start:stop] = torch.from_numpy(part.floats(start, stop))
        return DenseMatrix(weight, None if bias is None else self.tensor(bias, self.dtype))

    def vector(self, values: np.ndarray) -> Tensor:
        return self.tensor(values, torch.float32).contiguous()

    def bytes_for(self, stored: Stored) -> int:
        return stored.size * self.dtype.itemsize

    def empty(self, shape: tuple[int, ...], like: Tensor | None = None) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=torch.float32 if like is None else like.dtype)

    def array(self, values: Array, like: Tensor) -> Tensor:
        return self.tensor(values, like.dtype)

    def address(self, x: Tensor) -> int:
        return x.data_ptr()

    def joined(self, parts: Sequence[Array]) -> Tensor:
        return torch.cat([self.tensor(part, self.dtype) for part in parts])

    def clear(self, keys: Tensor, values: Tensor, first: int) -> None:
        keys[first:] = values[first:] = 0

    def empty_cache(self, cache: KvCache) -> tuple[Tensor, Tensor, int]:
        empty = torch.empty(0, cache.heads, cache.size, device=self.device, dtype=self.dtype)
        return empty, empty, 1

    def compile(self, graph: Graph) -> TorchProgram:
        return TorchProgram(self, graph)

    def settle(self) -> None:
        pass

    def candidates(self, logits: Tensor) -> Candidates | None:
        return None

    def screen(self, *_: Any) -> None:
        return None

    # Operations

    def slice(self, x: Tensor, taken: range) -> Tensor:
        return x[:, taken.start : taken.stop : taken.step]

    def reshape(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return x.reshape(len(x), *shape)

    def concat(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat([x, y.to(x.dtype)], 1)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return x * (y[:, None] if y.dim() < x.dim() else y)

    def scale(self, x: Tensor, factor: float, offset: float = 0) -> Tensor:
        return x * factor + offset if offset else x * factor

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return x.float().clamp(low, high).to(x.dtype)

    def activation(self, x: Tensor, kind: str, times: Tensor | None = None) -> Tensor:
        return _ACTIVATIONS[kind](x) if times is None else _ACTIVATIONS[kind](x) * times

    def matmul(self, x: Tensor, matrix: Any, rows: int, fine: bool = False, routes: Routes | None = None) -> Tensor:
        if routes is None:
            return F.linear(x, matrix.weight[:rows], matrix.bias[:rows] if matrix.biased else None)
        stack = matrix.weight.unflatten(0, (-1, rows))
        used, counts = (found.tolist() for found in routes.experts.unique_consecutive(return_counts=True))
        groups = zip(used, x.flatten(0, 1).split_with_sizes(counts), strict=True)
        return torch.cat([F.linear(group, stack[expert]) for expert, group in groups]).view(len(x), -1, rows)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x.float(), weight.shape, weight, bias, eps).to(x.dtype)

    def rope(self, x: Tensor, angles: Tensor) -> Tensor:
        cos, sin = angles[:, None].chunk(2, -1)
        a, b, rest = x.float().tensor_split([cos.shape[-1], angles.shape[-1]], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).to(x.dtype)

    def store(self, k: Tensor, v: Tensor, state: KvCache, spans: Any) -> Tensor:
        for rows, span, cache in requests(spans, state.name):
            cache.keys[cache.length - span.tokens : cache.length] = k[rows]
            cache.values[cache.length - span.tokens : cache.length] = v[rows]
        return k.new_empty(len(k), 0)

    def attention(self, k: Tensor, v: Tensor, state: KvCache, spans: Any, **others: Any) -> Tensor:
        self.store(k, v, state, spans)
        return self.shared_attention(state=state, spans=spans, **others)

    def shared_attention(
        self,
        q: Tensor,
        state: KvCache,
        scale: float,
        spans: Any,
        sinks: Tensor | None = None,
        selection: Tensor | None = None,
        group: int = 0,
    ) -> Tensor:
        results = []
        for rows, span, cache in requests(spans, state.name):
            allowed = None if selection is None else selection[rows].repeat_interleave(group, 1)[:, : cache.length]
            mutual = span.mutual and not state.strictly_causal
            results.append(_attend(q[rows], cache, scale, state.window, mutual, sinks, allowed))
        return torch.cat(results)

    def select(
        self, q: Tensor, x: Tensor, weight: Tensor, eps: float, count: int, group: int, state: KvCache, spans: Any
    ) -> Tensor:
        """[tokens, groups]: whether the token may see the group."""
        histories = list(_histories(x, spans, state.name))
        chosen = q.new_ones(len(q), max(len(held) for _, held in histories) // group + 1, dtype=torch.bool)
        for rows, held in histories:
            if (whole := len(held) // group) <= count:
                continue
            keys, angles = held[: whole * group].float().unflatten(0, (whole, group)).tensor_split([len(weight)], -1)
            keys = self.rope(F.rms_norm(keys.mean(1, keepdim=True), weight.shape, weight, eps), angles[:, 0])
            scores = (q[rows].float() @ keys[:, 0].T).relu().sum(1)
            ends = torch.arange(len(held) - len(scores), len(held), device=q.device) + 1
            is_open = torch.arange(whole, device=q.device) >= ends[:, None] // group
            best = scores.masked_fill(is_open, -1).argsort(descending=True, stable=True)[:, :count]
            chosen[rows, :whole] = is_open.scatter(1, best, True)
        return chosen

    def causal_convolution(self, x: Tensor, weights: Tensor, dilation: int, state: KvCache, spans: Any) -> Tensor:
        results = []
        for rows, held in _histories(x, spans, state.name):
            needed = rows.stop - rows.start + state.window - 1
            inputs = F.pad(held[-needed:].float(), (0, 0, max(needed - len(held), 0), 0))
            results.append((inputs.unfold(0, state.window, 1)[..., ::dilation] * weights.T).sum(-1))
        return torch.cat(results).to(x.dtype)

    def cross_attention(self, q: Tensor, state: KvCache, scale: float, spans: Any) -> Tensor:
        return torch.cat([_attend(q[rows], cache, scale, 0, True) for rows, _, cache in requests(spans, state.name)])

    def full_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _dot_product_attention(q, k, v)

    def gated_delta(
        self,
        qkv: Tensor,
        b: Tensor,
        a: Tensor,
        conv: Tensor,
        decay_rate: Tensor,
        dt_bias: Tensor,
        state: DeltaMemory,
        spans: Any,
    ) -> Tensor:
        log_decay = decay_rate * F.softplus(a.float() + dt_bias)
        results = []
        for rows, _, memory in requests(spans, state.name):
            if memory.trail is not None:
                memory.trail[:] = torch.cat([qkv[rows], b[rows], a[rows]], 1)
            q, k, v = _convolved(qkv[rows].float(), conv, state, memory)
            by_head = (x.transpose(0, 1) for x in (q, k, v, log_decay[rows], b[rows].float().sigmoid()))
            chunks = zip(*(x.split(DELTA_CHUNK, 1) for x in by_head), strict=True)
            results += [_delta_chunk(memory, *chunk) for chunk in chunks]
        return torch.cat(results, 1).transpose(0, 1).to(qkv.dtype)

    def route(self, scores: Tensor, active: int, normalize: bool) -> Routes:
        shares, chosen = scores.float().softmax(-1).topk(active)
        if normalize:
            shares = shares / shares.sum(-1, keepdim=True)
        return Routes(shares.to(scores.dtype), *chosen.flatten().sort(stable=True))

    def dispatch(self, x: Tensor, routes: Routes) -> Tensor:
        return x[routes.order // routes.shares.shape[1]].view(*routes.shares.shape, -1)

    def expert_rows(self, table: Tensor, routes: Routes) -> Tensor:
        return table[routes.experts].view(*routes.shares.shape, -1).to(self.dtype)

    def combine(self, x: Tensor, routes: Routes) -> Tensor:
        results = torch.empty_like(x)
        results.flatten(0, 1)[routes.order] = x.flatten(0, 1)
        return (results * routes.shares[..., None]).sum(1)


def _histories(x: Tensor, spans: Sequence[Span], name: str) -> Iterator[tuple[slice, Tensor]]:
    """Adds each request's rows to a cache of one head. Yields them with all the rows that it then holds."""
    for rows, span, cache in requests(spans, name):
        keys, values = (held.view(-1, x.shape[1])[: cache.length] for held in (cache.keys, cache.values))
        keys[-span.tokens :] = values[-span.tokens :] = x[rows]
        yield rows, values


def _attend(
    q: Tensor,
    cache: KvState,
    scale: float,
    window: int,
    mutual: bool,
    sinks: Tensor | None = None,
    allowed: Tensor | None = None,
) -> Tensor:
    """The queries are those of the cache's last tokens."""
    first = max(cache.length - len(q) + 1 - window, 0) if window else 0
    k, v = cache.keys[first : cache.length], cache.values[first : cache.length]
    if len(q) == 1 and sinks is None and allowed is None:
        return _dot_product_attention(q, k, v, scale)
    mask = q.new_ones(len(q), len(k), dtype=torch.bool) if allowed is None else allowed
    if not mutual:
        mask = mask.tril(len(k) - len(q))
    if window:
        mask = mask.triu(len(k) - len(q) + 1 - window)
    # With a mask, the kernels that never hold all the scores want as many key heads as query heads.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if sinks is not None:  # each is one more key and value, of zeros, whose score comes from the mask
        k, v = (F.pad(x, (0, 0, 0, 0, 0, 1)) for x in (k, v))
        scores = torch.where(mask, 0.0, -torch.inf).expand(len(sinks), -1, -1)
        mask = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1).to(q.dtype)
    return _dot_product_attention(q, k, v, scale, mask)


def _dot_product_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, mask: Tensor | None = None
) -> Tensor:
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # [1, heads, tokens, size]
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    return out[0].transpose(0, 1)


def _convolved(qkv: Tensor, conv: Tensor, kind: DeltaMemory, memory: DeltaState) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [tokens, value heads, size]."""
    inputs = torch.cat([memory.recent, qkv])
    memory.recent[:] = inputs[len(qkv) :]
    mixed = F.silu((inputs.unfold(0, kind.taps, 1) * conv.T).sum(-1))
    qk, v = mixed.tensor_split([2 * kind.key_heads * kind.key_size], -1)
    qk = qk.unflatten(-1, (2, kind.key_heads, kind.key_size))
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6)
    q, k = qk[:, :, kind.key_head_of].unbind(1)
    return q * kind.key_size**-0.5, k, v.unflatten(-1, (kind.value_heads, -1))


def _delta_chunk(state: DeltaState, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """For each token of [heads, tokens, size]: S = decay S, then S += k (beta (v - k S)), and out = q S.

    A token's correction depends linearly on those before it, so one triangular solve gives all.
    """
    elapsed = log_decay.cumsum(-1)[..., None]
    beta = beta[..., None]
    fading = (elapsed - elapsed.mT).clamp(max=0).exp().tril()  # how much of token j is left at token i
    kept = elapsed.exp()  # how much of the old state is
    corrections = beta * (v - kept * (k @ state.source))
    if q.shape[1] > 1:
        overlaps = beta * fading * (k @ k.mT)
        corrections = torch.linalg.solve_triangular(overlaps, corrections, upper=False, unitriangular=True)
    out = kept * (q @ state.source) + (fading * (q @ k.mT)) @ corrections
    state.source = state.matrix = kept[:, -1:] * state.source + (k * fading[:, -1, :, None]).mT @ corrections
    return out
