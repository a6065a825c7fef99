"""Every operation in plain PyTorch: the reference for all kernels, and the path where none can run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from core.kernels.backend import AttentionWeights, Backend, DeltaBlockWeights, DeltaWeights, Layer, Linear, MlpWeights
from core.kernels.batch import Batch
from core.kernels.state import AttentionState, DeltaState
from core.weights.stored import Stored

DELTA_CHUNK = 64


@dataclass(frozen=True)
class DenseMatrix:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def by_experts(self, x: Tensor, experts: int, chosen: Tensor) -> Tensor:
        stack = self.weight.unflatten(0, (experts, -1))
        used, counts = (found.tolist() for found in chosen.unique_consecutive(return_counts=True))
        return torch.cat(
            [F.linear(routed, stack[n]) for n, routed in zip(used, x.split_with_sizes(counts), strict=True)]
        )

    def lookup(self, rows: Sequence[int]) -> Tensor:
        return self.weight[list(rows)]

    def first_rows(self, count: int, *, fine: bool = False) -> "DenseMatrix":
        return DenseMatrix(self.weight[:count], None if self.bias is None else self.bias[:count])


@dataclass(frozen=True)
class TorchBackend:
    """See `Backend` for what each operation means. Quantised weights are widened to `dtype`."""

    name: ClassVar[str] = "PyTorch"
    device: torch.device
    dtype: torch.dtype

    def matrix(self, *parts: Stored, bias: Tensor | None = None) -> DenseMatrix:
        rows = [part.rows for part in parts]
        weight = torch.empty(sum(rows), parts[0].columns, device=self.device, dtype=self.dtype)
        for part, target in zip(parts, weight.split(rows), strict=True):
            for start, stop in part.spans():
                target[start:stop] = torch.from_numpy(part.floats(start, stop))
        if bias is not None:  # `bias.to(weight)` would move it to the CPU under ZeroGPU's emulation of a GPU
            bias = bias.to(self.device, self.dtype)
        return DenseMatrix(weight, bias)

    def bulk_matrix(self, stored: Stored, bias: Tensor | None) -> DenseMatrix:
        return self.matrix(stored, bias=bias)

    def bytes_for(self, stored: Stored) -> int:
        return stored.size * self.dtype.itemsize

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x.float(), weight.shape, weight, bias, eps).to(x.dtype)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up

    def gelu_tanh(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        half = cos.shape[-1]
        a, b, rest = x.float().tensor_split([half, 2 * half], -1)
        cos, sin = cos[:, None], sin[:, None]
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).to(x.dtype)

    def attention_state(self, heads: int, size: int) -> AttentionState:
        empty = torch.empty(0, heads, size, device=self.device, dtype=self.dtype)
        return AttentionState(empty, empty, page=1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, state: AttentionState | None) -> Tensor:
        mask = None
        if state is not None:
            start = state.length
            _append(k, v, state)
            k, v = state.keys[: state.length], state.values[: state.length]
            if len(q) > 1:
                mask = torch.ones(len(q), state.length, dtype=torch.bool, device=self.device).tril(start)
                # With a mask, the kernels that never hold all the scores want as many key heads as query heads.
                k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # [1, heads, tokens, size]
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] != k.shape[1])[0].transpose(0, 1)

    def attention_block(self, weights: AttentionWeights) -> "TorchAttentionBlock":
        return TorchAttentionBlock(self, weights)

    def delta_block(self, weights: DeltaBlockWeights) -> "PlainDeltaBlock":
        return PlainDeltaBlock(self, weights)

    def stack(self, layers: Sequence[Layer]) -> "PlainStack":
        return PlainStack(self, layers)

    def candidates(self, logits: Tensor) -> None:
        return None

    def mlp_block(self, weights: MlpWeights) -> Linear:
        return lambda x: x + weights.down_proj(self.swiglu(weights.gate_up_proj(self.rms_norm(x, *weights.norm))))

    def gated_delta(self, projected: Tensor, weights: DeltaWeights, state: DeltaState) -> Tensor:
        tokens = len(projected)
        (heads, _, value_size) = state.matrix.shape
        mixed, z, b, a = projected.float().split([weights.conv.shape[1], heads * value_size, heads, heads], -1)

        inputs = torch.cat([state.window, mixed])
        state.window = inputs[tokens:].clone()
        mixed = F.silu((inputs.unfold(0, len(weights.conv), 1) * weights.conv.T).sum(-1))

        qk, v = mixed.tensor_split([2 * weights.key_heads * weights.key_size], -1)
        qk = qk.unflatten(-1, (2, weights.key_heads, weights.key_size))
        qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6)
        q, k = qk[:, :, weights.key_head_of].unbind(1)
        log_decay = weights.decay_rate * F.softplus(a + weights.dt_bias)
        out = self.delta_rule(
            state, q * weights.key_size**-0.5, k, v.unflatten(-1, (heads, -1)), log_decay, b.sigmoid()
        )
        return (self.rms_norm(out, weights.norm, weights.eps).flatten(1) * F.silu(z)).to(projected.dtype)

    def delta_rule(self, state: DeltaState, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """For each token of [tokens, heads, size]: S = decay S, then S += k (beta (v - k S)), and out = q S."""
        chunks = zip(*(x.transpose(0, 1).split(DELTA_CHUNK, 1) for x in (q, k, v, log_decay, beta)), strict=True)
        return torch.cat([_delta_chunk(state, *chunk) for chunk in chunks], 1).transpose(0, 1)


@dataclass(frozen=True)
class TorchAttentionBlock:
    ops: TorchBackend
    weights: AttentionWeights

    def new_state(self) -> AttentionState:
        return self.ops.attention_state(self.weights.key_heads, self.weights.head_size)

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[AttentionState]) -> Tensor:
        q, k, v, gate = self._project(x, batch)
        out = batch.each(self.ops.attend, states, q, k, v)
        if gate is not None:
            out = out * gate.sigmoid()
        return x + self.weights.o_proj(out.flatten(1))

    def remember(self, x: Tensor, batch: Batch, states: Sequence[AttentionState]) -> None:
        _, k, v, _ = self._project(x, batch.to(self.ops.device))
        for span, state in zip(batch.spans, states, strict=True):
            _append(k[span], v[span], state)

    def _project(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Queries, keys, values and gates, each [tokens, heads, head size]."""
        ops = self.ops
        weights = self.weights
        gate = None
        heads = weights.qkv_proj(ops.rms_norm(x, *weights.norm)).unflatten(1, (-1, weights.head_size))
        q, k, v = heads.tensor_split([-2 * weights.key_heads, -weights.key_heads], 1)
        if weights.gated:
            q, gate = q[:, 0::2], q[:, 1::2]
        if len(weights.head_norms):
            q = ops.rms_norm(q, weights.head_norms[0], weights.norm.eps)
            k = ops.rms_norm(k, weights.head_norms[1], weights.norm.eps)
        if weights.rotates:
            q, k = ops.rotary(q, batch.cos, batch.sin), ops.rotary(k, batch.cos, batch.sin)
        return q, k, v, gate


@dataclass(frozen=True)
class PlainDeltaBlock:
    """Each head keeps a matrix that maps keys to values, and corrects it at every token."""

    ops: Backend
    weights: DeltaBlockWeights

    def new_state(self) -> DeltaState:
        return self.weights.rule.new_state()

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[DeltaState]) -> Tensor:
        projected = self.weights.in_proj(self.ops.rms_norm(x, *self.weights.norm))
        return x + self.weights.out_proj(batch.each(self._advance, states, projected))

    def _advance(self, projected: Tensor, state: DeltaState) -> Tensor:
        return state.advance(projected, self._rule)

    def _rule(self, projected: Tensor, state: DeltaState) -> Tensor:
        return self.ops.gated_delta(projected, self.weights.rule, state)


@dataclass(frozen=True)
class PlainStack:
    ops: Backend
    layers: Sequence[Layer]

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[Sequence[Any]]) -> Tensor:
        x = x.to(self.ops.device, self.ops.dtype)
        batch = batch.to(self.ops.device)
        for layer, states_of_layer in zip(self.layers, states, strict=True):
            x = layer.mlp(layer.mixer(x, batch, states_of_layer))
        return x


def _append(k: Tensor, v: Tensor, state: AttentionState) -> None:
    start = state.extend(len(k))
    state.keys[start : state.length] = k
    state.values[start : state.length] = v


def _delta_chunk(state: DeltaState, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """Heads come first. A token's correction depends linearly on those before it: one triangular solve gives all."""
    elapsed = log_decay.cumsum(-1)[..., None]
    beta = beta[..., None]
    fading = (elapsed - elapsed.mT).clamp(max=0).exp().tril()  # how much of token j is left at token i
    kept = elapsed.exp()  # how much of the old state is
    corrections = beta * (v - kept * (k @ state.matrix))
    if q.shape[1] > 1:
        overlaps = beta * fading * (k @ k.mT)
        corrections = torch.linalg.solve_triangular(overlaps, corrections, upper=False, unitriangular=True)
    out = kept * (q @ state.matrix) + (fading * (q @ k.mT)) @ corrections
    state.matrix = kept[:, -1:] * state.matrix + (k * fading[:, -1, :, None]).mT @ corrections
    return out
