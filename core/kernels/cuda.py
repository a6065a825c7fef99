"""PyTorch's operations on an NVIDIA GPU.

A decoding step is some 1,500 tiny kernels, and launching them takes far longer than running them. So a step's pieces
are captured in CUDA graphs. Attention stays outside, since its keys grow and move.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from core.kernels.backend import Piece
from core.kernels.state import DeltaState
from core.kernels.twins import TorchBackend

GRAPH_TOKENS = 16  # a piece gets a graph for each number of tokens up to this


@dataclass(frozen=True)
class Graph:
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    replay: Callable[[], None]

    def __call__(self, *values: Tensor) -> list[Tensor]:
        for buffer, value in zip(self.inputs, values, strict=True):
            buffer.copy_(value)
        self.replay()
        return [buffer.clone() for buffer in self.outputs]


class Recorder:
    """Captures graphs. They run one at a time and their results are copied out, so all share their memory."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._buffers = defaultdict[Any, dict[Any, Tensor]](dict)
        self._first: torch.cuda.CUDAGraph | None = None

    def _buffers_for(self, side: str, values: Sequence[Tensor]) -> list[Tensor]:
        return [
            self._buffers[side, place].setdefault((x.shape, x.dtype), x.new_empty(x.shape)).copy_(x)
            for place, x in enumerate(values)
        ]

    def capture(self, piece: Piece, values: Sequence[Tensor]) -> Graph:
        inputs, graph = self._buffers_for("in", values), torch.cuda.CUDAGraph()
        outputs = self._buffers_for("out", piece(*inputs))
        torch.cuda.synchronize(self._stream.device)
        with torch.cuda.stream(self._stream):
            piece(*inputs)  # cuBLAS sets itself up for each stream, which it cannot do during a capture
            self._stream.synchronize()
            collecting = gc.isenabled()
            gc.disable()  # freeing another graph now would spoil this one
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                for buffer, result in zip(outputs, piece(*inputs), strict=True):
                    buffer.copy_(result)
            finally:
                graph.capture_end()
                if collecting:
                    gc.enable()
        self._first = self._first or graph  # a pool must not outlive all of its graphs
        return Graph(inputs, outputs, graph.replay)


class CudaBackend(TorchBackend):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length of the keys

    @cached_property
    def _recorder(self) -> Recorder:
        return Recorder(self.device)

    def replayable(self, piece: Piece) -> Piece:
        return partial(self._replay, piece, {})

    def _replay(self, piece: Piece, graphs: dict[int, Graph], *values: Tensor) -> Sequence[Tensor]:
        tokens = len(values[0])
        if tokens > GRAPH_TOKENS:
            return piece(*values)
        if tokens not in graphs:
            graphs[tokens] = self._recorder.capture(piece, values)
        return graphs[tokens](*values)

    @cached_property
    def uses_fla(self) -> bool:
        """flash-linear-attention reads long runs, where it is installed. Its kernels take only 16-bit numbers."""
        return self.dtype.itemsize == 2 and find_spec("fla") is not None

    def delta_rule(self, state: DeltaState, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        if len(q) <= GRAPH_TOKENS or not self.uses_fla:
            return super().delta_rule(state, q, k, v, log_decay, beta)
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        q, k, v, beta = (x[None].to(self.dtype) for x in (q, k, v, beta))
        with torch.cuda.device(self.device):
            out, matrix = chunk_gated_delta_rule(
                q, k, v, log_decay[None], beta, scale=1.0, initial_state=state.matrix[None], output_final_state=True
            )
        state.matrix = matrix[0]
        return out[0].float()
