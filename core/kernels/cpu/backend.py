"""The Numba kernels behind the `Backend` protocol."""

from collections.abc import Sequence

import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from core.kernels.backend import AttentionWeights, DeltaBlockWeights, DeltaWeights, Layer, Linear, MlpWeights
from core.kernels.cpu import attention, blocks, pointwise
from core.kernels.cpu.products import PackedMatrix
from core.kernels.cpu.shorts import ShortMatrix
from core.kernels.packing import packed_bytes
from core.kernels.state import AttentionState, DeltaState
from core.kernels.twins import PlainStack
from core.weights.stored import Stored


def _array(x: Tensor) -> np.ndarray:
    return np.ascontiguousarray(x.numpy())


class CpuBackend:
    """See `Backend` for what each operation means."""

    name = "Mull's kernels"

    def __init__(self, weight_kind: Kind | None = None) -> None:
        """Weights keep their stored type, unless `weight_kind` names another."""
        self.weight_kind = weight_kind
        self.device = torch.device("cpu")
        self.dtype = torch.float32

    def matrix(self, *parts: Stored, bias: Tensor | None = None) -> PackedMatrix:
        return PackedMatrix.of([part.converted(self.weight_kind or part.kind) for part in parts], bias)

    def bulk_matrix(self, stored: Stored, bias: Tensor | None) -> Linear:
        return ShortMatrix(stored, bias) if ShortMatrix.suits(stored) else self.matrix(stored, bias=bias)

    def bytes_for(self, stored: Stored) -> int:
        return packed_bytes(stored.converted(self.weight_kind or stored.kind))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows = _array(x).reshape(-1, x.shape[-1])
        return torch.from_numpy(pointwise.rms_norm(rows, weight.numpy(), eps).reshape(x.shape))

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out = np.empty(x.shape, np.float32)
        pointwise.layer_norm(_array(x), weight.numpy(), bias.numpy(), eps, out)
        return torch.from_numpy(out)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return torch.from_numpy(pointwise.swiglu(_array(gate_up)))

    def gelu_tanh(self, x: Tensor) -> Tensor:
        pointwise.gelu_tanh(out := _array(x))
        return torch.from_numpy(out)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        out = x.numpy().copy()
        pointwise.rotate(out, _array(cos), _array(sin))
        return torch.from_numpy(out)

    def attention_state(self, heads: int, size: int) -> AttentionState:
        return blocks.empty_state(heads, size)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, state: AttentionState | None) -> Tensor:
        causal = state is not None
        state = state or self.attention_state(*k.shape[1:])
        keys, values = blocks.append(_array(k), _array(v), state)
        out = np.empty(q.shape, np.float32)
        attention.attend(_array(q), keys, values, state.length, causal, torch.get_num_threads(), out)
        return torch.from_numpy(out)

    def attention_block(self, weights: AttentionWeights) -> blocks.CpuAttentionBlock:
        return blocks.CpuAttentionBlock(weights)

    def delta_block(self, weights: DeltaBlockWeights) -> blocks.CpuDeltaBlock:
        return blocks.CpuDeltaBlock(weights)

    def stack(self, layers: Sequence[Layer]) -> PlainStack:
        return PlainStack(self, layers)

    def candidates(self, logits: Tensor) -> None:
        return None

    def mlp_block(self, weights: MlpWeights) -> Linear:
        return blocks.CpuMlpBlock(weights)

    def gated_delta(self, projected: Tensor, weights: DeltaWeights, state: DeltaState) -> Tensor:
        return torch.from_numpy(blocks.gated_delta(_array(projected), weights, state))
