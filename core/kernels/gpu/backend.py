"""The Triton kernels behind the `Backend` protocol."""

from collections.abc import Sequence

import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from core.kernels.backend import (
    AttentionWeights,
    Candidates,
    DeltaBlockWeights,
    DeltaWeights,
    Layer,
    Linear,
    MlpWeights,
)
from core.kernels.gpu.attention import CardAttentionBlock
from core.kernels.gpu.candidates import candidates
from core.kernels.gpu.delta import CardDeltaBlock, gated_delta
from core.kernels.gpu.matrix import CardMatrix, product
from core.kernels.gpu.stack import CardStack
from core.kernels.packing import packed_bytes
from core.kernels.state import AttentionState, DeltaState
from core.kernels.twins import TorchBackend
from core.weights.stored import Stored


class TritonBackend:
    """See `Backend` for what each operation means. The small steps outside a layer's halves are PyTorch's."""

    name = "Mull's GPU kernels"

    def __init__(self, device: torch.device, weight_kind: Kind | None = None) -> None:
        """Weights keep their stored type, unless `weight_kind` names another."""
        self.weight_kind = weight_kind
        self.device = device
        self.dtype = torch.float32
        self._twins = TorchBackend(device, torch.float32)

    def matrix(self, *parts: Stored, bias: Tensor | None = None) -> CardMatrix:
        return CardMatrix.of([part.converted(self.weight_kind or part.kind) for part in parts], bias, self.device)

    def bulk_matrix(self, stored: Stored, bias: Tensor | None) -> Linear:
        return self.matrix(stored, bias=bias)

    def bytes_for(self, stored: Stored) -> int:
        return packed_bytes(stored.converted(self.weight_kind or stored.kind))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._twins.rms_norm(x, weight, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._twins.layer_norm(x, weight, bias, eps)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return self._twins.swiglu(gate_up)

    def gelu_tanh(self, x: Tensor) -> Tensor:
        return self._twins.gelu_tanh(x)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return self._twins.rotary(x, cos, sin)

    def attention_state(self, heads: int, size: int) -> AttentionState:
        return TorchBackend(self.device, torch.float16).attention_state(heads, size)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, state: AttentionState | None) -> Tensor:
        """A vision tower's attention is PyTorch's own flash attention, which wants 16 bits."""
        return self._twins.attend(q.half(), k.half(), v.half(), state).float()

    def attention_block(self, weights: AttentionWeights) -> CardAttentionBlock:
        return CardAttentionBlock(weights)

    def delta_block(self, weights: DeltaBlockWeights) -> CardDeltaBlock:
        return CardDeltaBlock(weights)

    def mlp_block(self, weights: MlpWeights) -> Linear:
        def mlp(x: Tensor) -> Tensor:
            gate_up = product(weights.gate_up_proj, x, norm=weights.norm)
            return product(weights.down_proj, gate_up, swiglu=True, residual=x)

        return mlp

    def gated_delta(self, projected: Tensor, weights: DeltaWeights, state: DeltaState) -> Tensor:
        return gated_delta(projected, weights, state)

    def stack(self, layers: Sequence[Layer]) -> CardStack:
        return CardStack(self.device, layers)

    def candidates(self, logits: Tensor) -> Candidates | None:
        return candidates(logits)
