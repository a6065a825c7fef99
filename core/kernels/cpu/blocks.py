"""The two halves of a layer, each on NumPy arrays from end to end.

A product pushes the interpreter out of the processor's cache, so what runs between two of them is slow. Passing
through PyTorch there would cost a small model an eighth of its speed.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from core.kernels.backend import AttentionWeights, DeltaBlockWeights, DeltaWeights, Linear, MlpWeights, Norm
from core.kernels.batch import Batch
from core.kernels.cpu import attention, delta, pointwise
from core.kernels.cpu.products import PackedMatrix
from core.kernels.cpu.vectors import LANES
from core.kernels.state import AttentionState, DeltaState

OnArrays = Callable[[np.ndarray], np.ndarray]


def _product(matrix: Linear) -> OnArrays:
    if isinstance(matrix, PackedMatrix):
        return matrix.times
    return lambda x: np.ascontiguousarray(matrix(torch.from_numpy(x)).numpy())  # it has an adapter


def _normaliser(norm: Norm) -> OnArrays:
    weight = norm.weight.numpy()
    eps = norm.eps
    return lambda x: pointwise.rms_norm(x, weight, eps)


def empty_state(heads: int, size: int) -> AttentionState:
    keys = torch.empty(0, heads, attention.PAGE // LANES, size, LANES, dtype=torch.uint16)
    values = torch.empty(0, heads, math.ceil(size / LANES), attention.PAGE, LANES, dtype=torch.uint16)
    return AttentionState(keys, values, attention.PAGE)


def append(k: np.ndarray, v: np.ndarray, state: AttentionState) -> tuple[np.ndarray, np.ndarray]:
    """Add keys and values to the state, and give all that it now has."""
    start = state.extend(len(k))
    keys = state.keys.numpy()
    values = state.values.numpy()
    attention.append(k, v, start, keys, values)
    return keys, values


class CpuAttentionBlock:
    def __init__(self, weights: AttentionWeights) -> None:
        self._weights = weights
        self._head_norms = weights.head_norms.numpy()
        self._norm = _normaliser(weights.norm)
        self._qkv_proj = _product(weights.qkv_proj)
        self._o_proj = _product(weights.o_proj)

    def new_state(self) -> AttentionState:
        return empty_state(self._weights.key_heads, self._weights.head_size)

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[AttentionState]) -> Tensor:
        rows = np.ascontiguousarray(x.numpy())
        projected = self._qkv_proj(self._norm(rows))
        q, k, v = self._split_heads(projected, batch)
        out = np.empty_like(q)
        threads = torch.get_num_threads()
        for span, state in zip(batch.spans, states, strict=True):
            keys, values = append(k[span], v[span], state)
            attention.attend(q[span], keys, values, state.length, True, threads, out[span])
        if self._weights.gated:
            pointwise.gate_heads(out, projected)
        return torch.from_numpy(rows + self._o_proj(out.reshape(len(out), -1)))

    def remember(self, x: Tensor, batch: Batch, states: Sequence[AttentionState]) -> None:
        _, k, v = self._split_heads(self._qkv_proj(self._norm(np.ascontiguousarray(x.numpy()))), batch)
        for span, state in zip(batch.spans, states, strict=True):
            append(k[span], v[span], state)

    def _split_heads(self, projected: np.ndarray, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        weights = self._weights
        (cos, sin) = batch.rotation_arrays
        heads = projected.reshape(len(projected), weights.projected_heads, weights.head_size)
        return pointwise.split_heads(
            heads, weights.heads, weights.key_heads, self._head_norms, weights.norm.eps, weights.rotates, cos, sin
        )


def gated_delta(projected: np.ndarray, weights: DeltaWeights, state: DeltaState) -> np.ndarray:
    matrix = state.matrix.numpy()
    assert matrix.shape[1] % 2 == 0 and matrix.shape[2] % LANES == 0
    out = np.empty((len(projected), len(matrix) * matrix.shape[2]), np.float32)
    delta.gated_delta(projected, *weights.arrays, weights.key_heads, weights.eps, state.window.numpy(), matrix, out)
    return out


class CpuDeltaBlock:
    def __init__(self, weights: DeltaBlockWeights) -> None:
        self.weights = weights
        self._norm = _normaliser(weights.norm)
        self._in_proj = _product(weights.in_proj)
        self._out_proj = _product(weights.out_proj)

    def new_state(self) -> DeltaState:
        return self.weights.rule.new_state()

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[DeltaState]) -> Tensor:
        rows = np.ascontiguousarray(x.numpy())
        projected = self._in_proj(self._norm(rows))
        mixed = [state.advance(projected[span], self._rule) for span, state in zip(batch.spans, states, strict=True)]
        return torch.from_numpy(rows + self._out_proj(np.concatenate(mixed)))

    def _rule(self, projected: np.ndarray, state: DeltaState) -> np.ndarray:
        return gated_delta(projected, self.weights.rule, state)


class CpuMlpBlock:
    def __init__(self, weights: MlpWeights) -> None:
        self._norm = _normaliser(weights.norm)
        self._gate_up_proj = _product(weights.gate_up_proj)
        self._down_proj = _product(weights.down_proj)

    def __call__(self, x: Tensor) -> Tensor:
        rows = np.ascontiguousarray(x.numpy())
        inner = pointwise.swiglu(self._gate_up_proj(self._norm(rows)))
        return torch.from_numpy(rows + self._down_proj(inner))
