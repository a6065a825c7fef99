"""Layers on the card. A short step is captured as a CUDA graph, since launching it takes longer than running it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor

from core.kernels.backend import Layer
from core.kernels.batch import Batch
from core.kernels.gpu.delta import CardDeltaBlock
from core.kernels.gpu.slots import CardMixer, LayerStep, table_of
from core.kernels.state import DeltaState
from core.system.logs import log

MOST_GRAPH_TOKENS = 64
KEPT_GRAPHS = 96


class _Inputs(NamedTuple):
    x: Tensor
    table: Tensor
    cos: Tensor
    sin: Tensor
    trail_rows: Tensor  # the tokens of the requests that may go back


class _Outputs(NamedTuple):
    x: Tensor
    trails: dict[int, Tensor]  # by recurrent layer, for the `trail_rows`


class _Shape(NamedTuple):
    """All that a step's launches depend on."""

    requests: int
    tokens: int
    longest: int
    trail_rows: int


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: _Inputs
    outputs: _Outputs

    def __call__(self, inputs: _Inputs) -> _Outputs:
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given, non_blocking=True)
        self.graph.replay()
        return self.outputs


class CardStack:
    def __init__(self, device: torch.device, layers: Sequence[Layer]) -> None:
        self._device = device
        self._mixers = [layer.mixer for layer in layers if isinstance(layer.mixer, CardMixer)]
        self._mlps = [layer.mlp for layer in layers]
        self._recurrent = {n: layer.mixer for n, layer in enumerate(layers) if isinstance(layer.mixer, CardDeltaBlock)}
        self._short_trails: dict[int, Tensor] = {}
        self._graphs = LRUCache[_Shape, _Graph](KEPT_GRAPHS)
        self._seen_shapes = set[_Shape]()
        self._capture_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[Sequence[Any]]) -> Tensor:
        copies = self._copies_to_go_back_to(states)
        trail_rows = [row for request in copies for row in range(len(x))[batch.spans[request]]]
        slots = [list(map(mixer.reserve, own, batch.lengths)) for mixer, own in zip(self._mixers, states, strict=True)]
        table = table_of(batch.lengths, slots)
        inputs = _Inputs(x.float(), table, batch.cos, batch.sin, torch.tensor(trail_rows, dtype=torch.int64))
        outputs = self._step(inputs, _Shape(len(batch.lengths), len(x), max(batch.lengths), len(trail_rows)))
        for layer, trail in outputs.trails.items():
            parts = trail.split_with_sizes([batch.lengths[request] for request in copies])
            for request, part in zip(copies, parts, strict=True):
                states[layer][request].trail = (copies[request][layer], part, self._recurrent[layer].replay)
        return outputs.x

    def _copies_to_go_back_to(self, states: Sequence[Sequence[Any]]) -> dict[int, dict[int, DeltaState]]:
        """Drops the last step's trails, and copies the states that want a new one, by request and layer."""
        copies: dict[int, dict[int, DeltaState]] = {}
        for layer in self._recurrent:
            for request, state in enumerate(states[layer]):
                state.trail = None
                if state.rewindable:
                    copies.setdefault(request, {})[layer] = state.copy()
        return copies

    def _step(self, inputs: _Inputs, shape: _Shape) -> _Outputs:
        """A shape's first step compiles what it needs, and its second is captured."""
        if shape in self._seen_shapes and shape not in self._graphs:
            try:  # a capture runs nothing, so the step can still be taken if it fails
                self._graphs[shape] = self._captured(inputs, shape)
            except torch.OutOfMemoryError:
                pass
            except Exception as error:  # whatever a driver raises
                log.warning(f"A CUDA graph could not be captured ({error}), so steps run without graphs, and slower.")
                self._capture_stream = None
                self._seen_shapes.clear()
        if shape in self._graphs:
            return self._graphs[shape](inputs)
        if self._capture_stream and shape.tokens <= MOST_GRAPH_TOKENS:
            self._seen_shapes.add(shape)
        return self._run(_Inputs(*(part.to(self._device, non_blocking=True) for part in inputs)), shape)

    def _captured(self, inputs: _Inputs, shape: _Shape) -> _Graph:
        """Graphs run one at a time, so they share their working memory. PyTorch reuses it only on the same stream."""
        own_inputs = _Inputs(*(torch.empty(part.shape, dtype=part.dtype, device=self._device) for part in inputs))
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capture_stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")  # another thread may be loading a model
            try:
                outputs = self._run(own_inputs, shape)
            finally:
                graph.capture_end()
        return _Graph(graph, own_inputs, outputs)

    def _run(self, inputs: _Inputs, shape: _Shape) -> _Outputs:
        x = inputs.x
        trails = {}
        for layer, (mixer, mlp) in enumerate(zip(self._mixers, self._mlps, strict=True)):
            step = LayerStep(inputs.table[layer], shape.longest, inputs.cos, inputs.sin)
            x = mlp(mixer.run(x, step))
            if step.trail is not None and shape.trail_rows:
                trails[layer] = self._kept(layer, step.trail, inputs.trail_rows)
        return _Outputs(x, trails)

    def _kept(self, layer: int, trail: Tensor, rows: Tensor) -> Tensor:
        """Short trails share one buffer for each layer, or every graph would hold on to its own."""
        if len(rows) > MOST_GRAPH_TOKENS:
            return trail.index_select(0, rows)
        if layer not in self._short_trails:
            self._short_trails[layer] = trail.new_empty(MOST_GRAPH_TOKENS, trail.shape[1])
        return torch.index_select(trail, 0, rows, out=self._short_trails[layer][: len(rows)])
