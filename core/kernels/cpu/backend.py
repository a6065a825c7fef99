"""The Numba kernels behind the `Backend` protocol."""

import math

import numba
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from core.kernels.backend import AttentionWeights, DeltaWeights, Linear
from core.kernels.cpu import attention, delta, pointwise
from core.kernels.cpu.packing import layout_of, tile_bytes
from core.kernels.cpu.products import PackedMatrix
from core.kernels.cpu.shorts import ShortMatrix
from core.kernels.cpu.vectors import LANES
from core.kernels.state import AttentionState, DeltaState
from core.weights.stored import Stored


def _array(x: Tensor) -> np.ndarray:
    return np.ascontiguousarray(x.numpy())


def _split_heads(
    projected: np.ndarray, cos: Tensor, sin: Tensor, weights: AttentionWeights
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    heads = projected.reshape(len(projected), -1, weights.head_size)
    assert heads.shape[1] == weights.heads * (1 + weights.gated) + 2 * weights.key_heads  # the kernels check no bounds
    norms = weights.norms.numpy()
    return pointwise.split_heads(
        heads, weights.heads, weights.key_heads, norms, weights.eps, weights.rotates, _array(cos), _array(sin)
    )


def _append(k: np.ndarray, v: np.ndarray, state: AttentionState) -> tuple[np.ndarray, np.ndarray]:
    """Gives all the keys and values."""
    start = state.extend(len(k))
    keys, values = state.keys.numpy(), state.values.numpy()
    attention.append(k, v, start, keys, values)
    return keys, values


def _attend(q: np.ndarray, k: np.ndarray, v: np.ndarray, state: AttentionState, *, causal: bool) -> np.ndarray:
    keys, values = _append(k, v, state)
    out = np.empty(q.shape, np.float32)
    attention.attend(q, keys, values, state.length, causal, numba.get_num_threads(), out)
    return out


class CpuBackend:
    """See `Backend` for what each operation means."""

    def __init__(self, weight_kind: Kind | None = None) -> None:
        """Weights keep their stored type, unless `weight_kind` names another."""
        self.weight_kind, self.device, self.dtype = weight_kind, torch.device("cpu"), torch.float32

    def matrix(self, *parts: Stored, bias: Tensor | None = None) -> PackedMatrix:
        return PackedMatrix.of([part.converted(self.weight_kind or part.kind) for part in parts], bias)

    def bulk_matrix(self, stored: Stored, bias: Tensor | None) -> Linear:
        return ShortMatrix(stored, bias) if ShortMatrix.suits(stored) else self.matrix(stored, bias=bias)

    def bytes_for(self, stored: Stored) -> int:
        return stored.rows * tile_bytes(layout_of(self.weight_kind or stored.kind), stored.columns) // LANES

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = np.empty(x.shape, np.float32)
        size = out.shape[-1]
        pointwise.rms_norm(_array(x).reshape(-1, size), weight.numpy(), eps, out.reshape(-1, size))
        return torch.from_numpy(out)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out = np.empty(x.shape, np.float32)
        pointwise.layer_norm(_array(x), weight.numpy(), bias.numpy(), eps, out)
        return torch.from_numpy(out)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        values = _array(gate_up)
        out = np.empty((len(values), values.shape[1] // 2), np.float32)
        pointwise.swiglu(values, out)
        return torch.from_numpy(out)

    def gelu_tanh(self, x: Tensor) -> Tensor:
        pointwise.gelu_tanh(out := _array(x))
        return torch.from_numpy(out)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        out = x.numpy().copy()
        pointwise.rotate(out, _array(cos), _array(sin))
        return torch.from_numpy(out)

    def attention_state(self, heads: int, size: int) -> AttentionState:
        keys = torch.empty(0, heads, attention.PAGE // LANES, size, LANES, dtype=torch.uint16)
        values = torch.empty(0, heads, math.ceil(size / LANES), attention.PAGE, LANES, dtype=torch.uint16)
        return AttentionState(keys, values, attention.PAGE)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, state: AttentionState | None) -> Tensor:
        memory = state or self.attention_state(*k.shape[1:])
        return torch.from_numpy(_attend(_array(q), _array(k), _array(v), memory, causal=state is not None))

    def self_attention(
        self, projected: Tensor, cos: Tensor, sin: Tensor, state: AttentionState, weights: AttentionWeights
    ) -> Tensor:
        rows = _array(projected)
        out = _attend(*_split_heads(rows, cos, sin, weights), state, causal=True)
        if weights.gated:
            pointwise.gate_heads(out, rows)
        return torch.from_numpy(out.reshape(len(out), -1))

    def remember(
        self, projected: Tensor, cos: Tensor, sin: Tensor, state: AttentionState, weights: AttentionWeights
    ) -> None:
        _, k, v = _split_heads(_array(projected), cos, sin, weights)
        _append(k, v, state)

    def gated_delta(self, projected: Tensor, weights: DeltaWeights, state: DeltaState) -> Tensor:
        x, matrix = _array(projected), state.matrix.numpy()
        assert matrix.shape[1] % 2 == 0 and matrix.shape[2] % LANES == 0
        out = np.empty((len(x), len(matrix) * matrix.shape[2]), np.float32)
        delta.gated_delta(
            x, weights.conv.numpy(), weights.decay_rate.numpy(), weights.dt_bias.numpy(), weights.norm.numpy(),
            weights.key_head_of.numpy(), weights.key_heads, weights.eps, state.window.numpy(), matrix, out,
        )  # fmt: skip
        return torch.from_numpy(out)
