"""Programs are lazy: a step only builds MLX's graph, and `settle` or `candidates` evaluates all of it at once.

No memory is wired. With many requests at once that has crashed macOS itself (ml-explore/mlx#3186).
"""

import hashlib
import platform
from bisect import bisect
from collections import defaultdict
from collections.abc import Container, Sequence
from functools import partial
from itertools import pairwise, starmap
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType as Kind

from core.kernels.backend import Candidates, Interpreter, Span
from core.kernels.graph import Graph, Value, fuse_gate, rewired
from core.kernels.mlx import operations
from core.kernels.mlx.matrix import MlxMatrix, bytes_for
from core.kernels.mlx.state import MlxDeltaState, MlxKvState
from core.kernels.ops import DeltaMemory
from core.kernels.state import Array, LayerState, to_numpy
from core.system.paths import home
from core.weights.stored import Stored

GROUP, BEST_GROUPS = 16, 128  # of logits
CACHED_BYTES = 512_000_000  # of freed buffers. MLX would keep up to all memory.


def check_record() -> Path:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    versions = repr((mx.__version__, platform.platform(), mx.device_info())).encode()  # type: ignore[attr-defined]
    return home() / "kernels" / f"mlx-{hashlib.sha256(sources + versions).hexdigest()[:16]}.txt"


class MlxBackend:
    """Weights stay quantized, unless a `weight_kind` is given. Activations and scales have the `dtype`."""

    key = device = "mlx"
    name = "MLX's kernels"

    def __init__(self, dtype: str = "float32", weight_kind: Kind | None = None) -> None:
        self.dtype: mx.Dtype = getattr(mx, dtype)
        self._weight_kind = weight_kind
        self.pending: list[Any] = []  # what programs have computed since the last evaluation
        mx.set_cache_limit(CACHED_BYTES)

    def matrix(self, *parts: Stored, bias: np.ndarray | None = None, bulk: bool = False) -> MlxMatrix:
        """A vision tower's activations can outgrow float16."""
        dtype = mx.bfloat16 if bulk and self.dtype == mx.float16 else self.dtype
        return MlxMatrix.of([part.converted(self._weight_kind or part.kind) for part in parts], bias, dtype)

    def vector(self, values: np.ndarray) -> np.ndarray:
        """It is placed when a program shows how it is used."""
        return values

    def bytes_for(self, stored: Stored) -> int:
        return bytes_for(stored.converted(self._weight_kind or stored.kind), self.dtype)

    def joined(self, parts: Sequence[Array]) -> mx.array:
        return mx.concatenate([_placed(part, self.dtype) for part in parts])

    def compile(self, graph: Graph) -> "MlxProgram":
        return MlxProgram(self, graph)

    def settle(self, *others: mx.array) -> None:
        pending, self.pending = self.pending, []
        if pending or others:
            mx.eval(pending, others)

    def candidates(self, logits: mx.array) -> Candidates | None:
        """The groups with the highest peaks, and the few tokens that fill no group."""
        rows, vocabulary = logits.shape
        whole = vocabulary // GROUP * GROUP
        if whole < 2 * GROUP * BEST_GROUPS:
            return None
        grouped = logits[:, :whole].reshape(rows, -1, GROUP)
        best = mx.argpartition(grouped.max(-1, keepdims=True), -BEST_GROUPS, 1)[:, -BEST_GROUPS:]
        found = [best, *(x.astype(mx.float32) for x in (mx.take_along_axis(grouped, best, 1), logits[:, whole:]))]
        self.settle(*found)
        groups, scores, rest = map(to_numpy, found)
        ids = (GROUP * groups.astype(np.int64) + np.arange(GROUP)).reshape(rows, -1)
        return Candidates(
            ids=np.hstack([ids, np.broadcast_to(np.arange(whole, vocabulary), rest.shape)]),
            logits=np.hstack([scores.reshape(rows, -1), rest]),
            floor=scores.max(-1).min(-1),
        )

    def screen(self, *_: Any) -> None:
        return None


def _placed(x: Array, dtype: mx.Dtype) -> mx.array:
    return x.astype(dtype) if isinstance(x, mx.array) else mx.array(x, dtype)


def _with_weights_placed(dtype: mx.Dtype, value: Value, _: Container[Value]) -> Value:
    """In the shape and type that the operation takes, so that no step converts them."""
    placed: dict[str, Any] = {}
    for name, x in value.arguments.items():
        if isinstance(x, MlxMatrix):
            placed[name] = (x.stack if "routes" in value.arguments else x.first)(value.arguments["rows"])
        elif isinstance(x, np.ndarray):
            shaped = x.T[..., None] if name in ("conv", "weights") else x[:, None] if name == "table" else x
            is_wide = name in ("decay_rate", "dt_bias", "weights")
            placed[name] = mx.array(np.ascontiguousarray(shaped), mx.float32 if is_wide else dtype)
    return value.having(**placed)


def _with_splits(graph: Graph) -> Graph:
    """Slices that cut a value into pieces, as after a stacked matmul, are one primitive."""
    taken = defaultdict[Value, list[range]](list)
    for step in graph.steps:
        if step.op == "slice":
            taken[step.arguments["x"]].append(step.arguments["taken"])
    splits = {}
    for source, parts in taken.items():
        edges = sorted({0, source.shape[0], *(part.start for part in parts)})
        if len(parts) > 1 and set(parts) == {*starmap(range, pairwise(edges))}:
            splits[source] = Value("split", source.shape, {"x": source, "edges": edges[1:-1]})
    new: dict[Value, Value] = {}
    for step in [*graph.inputs, *graph.steps]:
        if step.op == "slice" and (whole := splits.get(step.arguments["x"])):
            number = bisect(whole.arguments["edges"], step.arguments["taken"].start)
            pieces = new.setdefault(whole, rewired(whole, new))
            new[step] = Value("piece", step.shape, {"pieces": pieces, "number": number})
        else:
            new[step] = rewired(step, new) if step.inputs else step
    return Graph(graph.inputs, [new[output] for output in graph.outputs])


class MlxProgram(Interpreter):
    backend: MlxBackend

    def __init__(self, backend: MlxBackend, graph: Graph) -> None:
        """A tower's steps that have no matmul keep float32."""
        dtypes = [step.arguments["matrix"].dtype for step in graph.steps if step.op == "matmul"]
        has_state = any("state" in step.arguments for step in graph.steps)
        self._dtype = backend.dtype if has_state else dtypes[0] if dtypes else mx.float32
        fused = graph.fused([partial(_with_weights_placed, self._dtype), fuse_gate])
        super().__init__(backend, _with_splits(fused), operations)
        rotaries = [step.arguments["rotary"] for step in self.angles]
        with np.errstate(over="ignore", divide="ignore"):  # a pair may never turn
            self._rotaries = [(own, mx.array(np.minimum(1 / own.frequencies, 1e30))) for own in rotaries]
        self._is_encoder = any(step.op == "full_attention" for step in graph.steps)

    def turns(self, positions: np.ndarray | None) -> list[Any]:
        return [operations.Angles(*own, np.asarray(positions)) for own in self._rotaries]

    def run(self, inputs: Sequence[Array], spans: Sequence[Span]) -> list[Array]:
        placed = [x if isinstance(x, operations.Angles) else _placed(x, self._dtype) for x in inputs]
        results = self.evaluate(placed, [spans] * len(self.stateful))
        outputs = [y.reshape(len(y), *own.shape) for y, own in zip(results, self.graph.outputs, strict=True)]
        states: list[Any] = [span.states[name] for name in self._advanced for span in spans]
        self.backend.pending += [
            outputs,
            [(x.keys, x.values) if isinstance(x, MlxKvState) else (x.recent, x.matrix) for x in states],
        ]
        if self._is_encoder:  # so that a tower's pauses are real ones
            self.backend.settle()
        return outputs

    def _new_state(self, step: Value) -> LayerState:
        kind = step.arguments["state"]
        if isinstance(kind, DeltaMemory):
            return MlxDeltaState(None, kind, partial(self._replay, step), dtype=self._dtype)  # type: ignore[arg-type]
        return MlxKvState(kind, self._dtype)
