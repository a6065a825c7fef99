"""The GPU backend: Triton kernels for the operations that take a step's time, and PyTorch's for the rest."""

from collections.abc import Container
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from core.kernels.backend import Candidates
from core.kernels.gpu import attention, delta, inputs
from core.kernels.gpu.attention import Heads
from core.kernels.gpu.candidates import candidates
from core.kernels.gpu.launching import Slots
from core.kernels.gpu.matrix import GpuMatrix
from core.kernels.gpu.program import GpuProgram
from core.kernels.graph import Graph, Value, fuse_gate, fuse_residual
from core.kernels.layout import tiled_bytes
from core.kernels.ops import KvCache
from core.kernels.reference import Routes, TorchBackend
from core.weights.stored import Stored


def _fuse_into_matmul(value: Value, shared: Container[Value]) -> Value | None:
    """A norm or a gate is applied while the input is rounded."""
    if value.op != "matmul" or (x := value.arguments["x"]) in shared:
        return None
    before = x.arguments
    if x.op == "rms_norm" and len(x.shape) == 1:
        return value.having(x=before["x"], norm=before["weight"], eps=before["eps"])
    if x.op == "activation" and "times" in before and before["kind"] in inputs.FUSED_ACTIVATIONS:
        return value.having(x=before["times"], gate=before["x"], activation=before["kind"])
    return None


def _fuse_into_attention(value: Value, shared: Container[Value]) -> Value | None:
    """Queries and keys are normed and rotated as they are stored, and the result is gated as it is joined."""
    arguments = value.arguments
    if value.op == "activation" and arguments["kind"] == "sigmoid" and "times" in arguments:
        attended = arguments["times"]
        return attended.having(gate=arguments["x"]) if attended.op == "attention" and attended not in shared else None
    if value.op not in ("attention", "store", "cross_attention", "shared_attention"):
        return None
    fused: dict[str, Any] = {}
    for name in arguments.keys() & {"q", "k"}:
        x = arguments[name]
        if x.op == "rope":
            x, fused[f"{name}_angles"] = x.arguments["x"], x.arguments["angles"]
        if x.op == "rms_norm":
            x, fused[f"{name}_norm"], fused[f"{name}_eps"] = (x.arguments[key] for key in ("x", "weight", "eps"))
        fused[name] = x
    return value.having(**fused)


def _heads(name: str, x: Tensor, fused: dict[str, Any]) -> Heads:
    return Heads(x, fused.get(f"{name}_norm"), fused.get(f"{name}_eps", 0.0), fused.get(f"{name}_angles"))


class TritonBackend(TorchBackend):
    key = "gpu"
    name = "Mull's GPU kernels"

    def __init__(self, device: str, weight_kind: Kind | None = None) -> None:
        """Weights keep their stored type, unless `weight_kind` names another."""
        super().__init__(device)
        self._weight_kind = weight_kind

    def matrix(self, *parts: Stored, bias: np.ndarray | None = None, bulk: bool = False) -> GpuMatrix:
        return GpuMatrix.of([part.converted(self._weight_kind or part.kind) for part in parts], bias, self.device)

    def bytes_for(self, stored: Stored) -> int:
        return tiled_bytes(stored.converted(self._weight_kind or stored.kind), factored=False)

    def empty_cache(self, cache: KvCache) -> tuple[Tensor, Tensor, int]:
        empty = torch.empty(0, attention.PAGE, cache.heads, cache.size, device=self.device, dtype=torch.float16)
        return empty, empty, attention.PAGE

    def compile(self, graph: Graph) -> GpuProgram:
        fused = graph.fused([fuse_gate, fuse_residual]).fused([_fuse_into_attention, _fuse_into_matmul])
        return GpuProgram(self, fused)

    def candidates(self, logits: Tensor) -> Candidates | None:
        return candidates(logits)

    # Operations

    def matmul(
        self,
        x: Tensor,
        matrix: GpuMatrix,
        rows: int,
        fine: bool = False,
        routes: Routes | None = None,
        residual: Tensor | None = None,
        gate: Tensor | None = None,
        **fused: Any,
    ) -> Tensor:
        """Inputs keep 11 bits or more, so every matmul is `fine`."""
        if routes is None:
            return matrix.times(inputs.Input(x, gate=gate, **fused), rows, residual)
        given = inputs.Input(x.flatten(0, 1), gate=None if gate is None else gate.flatten(0, 1), **fused)
        out = matrix.by_experts(given, rows, routes.experts).view(len(x), -1, rows)
        return out if residual is None else out + residual

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return inputs.rms_norm(x, weight, eps)

    def store(self, k: Tensor, v: Tensor, state: KvCache, spans: Slots, **fused: Any) -> Tensor:
        attention.prepare(None, _heads("k", k, fused), v, state, spans)
        return k.new_empty(len(k), 0)

    def attention(self, k: Tensor, v: Tensor, state: KvCache, spans: Slots, **fused: Any) -> Tensor:
        queries = attention.prepare(_heads("q", fused["q"], fused), _heads("k", k, fused), v, state, spans)
        others = {name: fused[name] for name in ("gate", "sinks", "selection", "group") if name in fused}
        return attention.attend(queries, state, fused["scale"], spans, **others)

    def cross_attention(self, q: Tensor, state: KvCache, scale: float, spans: Slots, **fused: Any) -> Tensor:
        queries = attention.prepare(_heads("q", q, fused), None, None, state, spans)
        return attention.attend(queries, state, scale, spans)

    shared_attention = cross_attention  # type: ignore[assignment]  # they differ only in their slots

    def full_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """PyTorch's own flash attention, which wants 16 bits."""
        return super().full_attention(q.half(), k.half(), v.half()).float()

    gated_delta = staticmethod(delta.gated_delta)
