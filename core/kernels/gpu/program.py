"""Run a graph on the GPU. A short step is captured as a CUDA graph, since launching it takes longer than running it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor

from core.kernels.backend import Span
from core.kernels.gpu.launching import Slots
from core.kernels.graph import Graph
from core.kernels.reference import TorchBackend, TorchProgram
from core.kernels.state import Array
from core.system.logs import log

MAX_GRAPH_TOKENS = 64
MIN_GRAPH_STEPS = 8
KEPT_GRAPHS = 96


_IN_PYTORCH = ("select", "causal_convolution")  # these go through each request's state, so no graph can hold them


class _Shape(NamedTuple):
    """All that a step's launches depend on."""

    requests: int
    tokens: int
    longest: int


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # the table of slots comes last
    outputs: list[Tensor]


class GpuProgram(TorchProgram):
    def __init__(self, backend: TorchBackend, graph: Graph) -> None:
        super().__init__(backend, graph)
        self._graphs = LRUCache[_Shape, _Captured](KEPT_GRAPHS)
        self._seen_shapes = set[_Shape]()
        self._is_worth_capturing = bool(self.stateful) and len(graph.steps) >= MIN_GRAPH_STEPS
        self._is_worth_capturing &= not any(step.op in _IN_PYTORCH for step in self.stateful)
        self._capture_stream = torch.cuda.Stream(backend.device) if backend.device.startswith("cuda") else None

    def run(self, inputs: Sequence[Array], spans: Sequence[Span]) -> list[Array]:
        """A shape's first step compiles what it needs, and its second is captured."""
        given = [torch.as_tensor(x) for x in (*inputs, self.slots(spans))]
        shape = _Shape(len(spans), len(given[0]), max((span.tokens for span in spans), default=0))
        if shape in self._seen_shapes and shape not in self._graphs:
            try:  # a capture runs nothing, so the step can still be taken if it fails
                self._graphs[shape] = self._captured(given, shape)
            except torch.OutOfMemoryError:
                pass
            except Exception as error:  # whatever a driver raises
                log.warning(f"A CUDA graph could not be captured ({error}), so steps run without graphs, and slower.")
                self._capture_stream = None
                self._seen_shapes.clear()
        if captured := self._graphs.get(shape):
            for own, x in zip(captured.inputs, given, strict=True):
                own.copy_(x, non_blocking=True)
            captured.graph.replay()
            return [output.clone() for output in captured.outputs]
        if self._capture_stream and self._is_worth_capturing and shape.tokens <= MAX_GRAPH_TOKENS:
            self._seen_shapes.add(shape)
        return self._launch(self._on_gpu(given), shape, spans)

    def _on_gpu(self, given: Sequence[Tensor]) -> list[Tensor]:
        return [*(x.contiguous() for x in self.placed(given[:-1])), self.backend.tensor(given[-1], torch.int64)]

    def _launch(self, inputs: Sequence[Tensor], shape: _Shape, spans: Sequence[Span] = ()) -> list[Tensor]:
        tables = zip(self.stateful, inputs[-1], strict=True)
        slots = [spans if step.op in _IN_PYTORCH else Slots(table, shape.longest) for step, table in tables]
        return self.evaluate(inputs[:-1], slots)

    def _captured(self, given: Sequence[Tensor], shape: _Shape) -> _Captured:
        """Graphs run one at a time, so they share their working memory. PyTorch reuses it only on the same stream."""
        inputs = [torch.empty_like(x) for x in self._on_gpu(given)]
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capture_stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")  # another thread may be loading a model
            try:
                outputs = self._launch(inputs, shape)
            finally:
                graph.capture_end()
        return _Captured(graph, inputs, outputs)
