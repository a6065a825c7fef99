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

MOST_GRAPH_TOKENS = 64
KEPT_GRAPHS = 96


class _Inputs(NamedTuple):
    x: Tensor
    table: Tensor
    cos: Tensor
    sin: Tensor


class _Outputs(NamedTuple):
    x: Tensor
    trails: list[Tensor | None]  # for each layer


class _Shape(NamedTuple):
    """All that a step's launches depend on."""

    requests: int
    tokens: int
    longest: int
    keeps_trail: bool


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
        self._graphs = LRUCache[_Shape, _Graph](KEPT_GRAPHS)
        self._seen_shapes = set[_Shape]()
        # Graphs run one at a time, so they share their working memory. PyTorch reuses it only on the same stream.
        self._capture_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pool = torch.cuda.graph_pool_handle() if self._capture_stream else None

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[Sequence[Any]]) -> Tensor:
        copies = _copies_to_go_back_to(states)
        slots = [list(map(mixer.reserve, own, batch.lengths)) for mixer, own in zip(self._mixers, states, strict=True)]
        inputs = _Inputs(x.float(), table_of(batch.lengths, slots), batch.cos, batch.sin)
        shape = _Shape(len(batch.lengths), len(x), max(batch.lengths), keeps_trail=bool(copies))
        outputs = self._step(inputs, shape)
        for (layer, request), before in copies.items():
            mixer = self._mixers[layer]
            trail = outputs.trails[layer]
            assert isinstance(mixer, CardDeltaBlock) and trail is not None
            states[layer][request].trail = (before, trail[batch.spans[request]], mixer.replay)
        return outputs.x

    def _step(self, inputs: _Inputs, shape: _Shape) -> _Outputs:
        """A shape's first step compiles what it needs, and its second is captured."""
        if shape in self._graphs:
            return self._graphs[shape](inputs)
        if shape in self._seen_shapes:
            self._graphs[shape] = self._captured(inputs, shape)
            return self._graphs[shape](inputs)
        if self._capture_stream and shape.tokens <= MOST_GRAPH_TOKENS:
            self._seen_shapes.add(shape)
        return self._run(_Inputs(*(part.to(self._device, non_blocking=True) for part in inputs)), shape)

    def _captured(self, inputs: _Inputs, shape: _Shape) -> _Graph:
        own_inputs = _Inputs(*(torch.empty(part.shape, dtype=part.dtype, device=self._device) for part in inputs))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capture_stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # another thread may load a model
            try:
                outputs = self._run(own_inputs, shape)
            finally:
                graph.capture_end()
        return _Graph(graph, own_inputs, outputs)

    def _run(self, inputs: _Inputs, shape: _Shape) -> _Outputs:
        x = inputs.x
        trails = []
        for mixer, mlp, table in zip(self._mixers, self._mlps, inputs.table, strict=True):
            step = LayerStep(table, shape.longest, inputs.cos, inputs.sin, shape.keeps_trail)
            x = mlp(mixer.run(x, step))
            trails.append(step.trail)
        return _Outputs(x, trails)


def _copies_to_go_back_to(states: Sequence[Sequence[Any]]) -> dict[tuple[int, int], DeltaState]:
    """Drops the last step's trails, and copies the states that want a new one, by layer and request."""
    copies = {}
    for layer, states_of_layer in enumerate(states):
        for request, state in enumerate(states_of_layer):
            if isinstance(state, DeltaState):
                state.trail = None
                if state.rewindable:
                    copies[layer, request] = state.copy()
    return copies
