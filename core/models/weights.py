"""A checkpoint's tensors as a forward pass asks for them: checked, put on their backend, and recorded in operations.

Each is loaded once, however many graphs use it and however many adapters are laid over it.
"""

import contextlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from core.kernels import ops
from core.kernels.backend import Backend, Matrix, Program, Screen, Span, worth_screening
from core.kernels.graph import Graph, Value
from core.kernels.state import Array, LayerState
from core.request.errors import LoadError
from core.weights.lora import LowRank
from core.weights.stored import Stored

T = TypeVar("T")


def stays_on_disk(name: str) -> bool:
    """By a tensor's name in any format."""
    return any(part in name for part in ("embed_tokens_per_layer", "per_layer_token_embd", "ngram_embedding"))


class MissingTensorError(LoadError):
    pass


class Recorded(Protocol):
    """A function of a model, compiled. `Program` describes it."""

    def __call__(
        self, *inputs: Array, positions: np.ndarray | None = ..., spans: Sequence[Span] = ...
    ) -> list[Array]: ...

    def new_states(self) -> dict[str, LayerState]: ...


class _Everything:
    def __contains__(self, _: object) -> bool:
        return True


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix. A method that names a module records that module's operation."""

    model: str  # for messages
    tensors: Mapping[str, Stored]
    backend: Backend
    offloaded: Mapping[str, Backend] = field(default_factory=dict)  # by prefix: what did not fit on the GPU
    loaded: Callable[[int], None] = lambda count: None  # told how many more weights are in place
    changes: Mapping[str, LowRank] = field(default_factory=dict)  # those of LoRA adapters, by module
    prefix: str = ""
    eps: float = 1e-6  # of norms
    biased: Container[str] = ()  # the modules that have a bias, by the last part of their names
    bulk: bool = False  # whether matrices always meet many tokens at once
    used: dict[str, Stored] = field(default_factory=dict)
    _made: dict[object, Any] = field(default_factory=dict)

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def of_encoder(self, eps: float) -> "Weights":
        """For a vision tower and its like, in which every matrix has a bias."""
        return replace(self, eps=eps, biased=_Everything(), bulk=True)

    def record(self, function: Callable[..., Value | Sequence[Value]], *widths: int) -> Recorded:
        """Runs the function on placeholders of these widths, and compiles what it did."""
        graph = Graph.record(function, *widths)
        placed = [(at, self._backend_of(step.module)) for at, step in enumerate(graph.steps) if step.module]
        if not placed or placed[0][1] is self.backend:
            return self.backend.compile(graph)
        early, late = graph.split(next(at for at, backend in placed if backend is self.backend))
        return _Offloaded(placed[0][1].compile(early), self.backend.compile(late))

    @contextlib.contextmanager
    def optional(self) -> Iterator[None]:
        """For a part that goes unused if any of its tensors is missing."""
        before = set(self.used)
        try:
            yield
        except MissingTensorError:
            for name in self.used.keys() - before:
                del self.used[name]

    # Operations

    def linear(self, module: str, x: Value, rows: int) -> Value:
        return self._stacked(x, {module: rows})

    def linears(self, x: Value, rows: Mapping[str, int]) -> list[Value]:
        """Projections of one input, by module. Their matrices are stacked, so they cost one matmul."""
        stacked = self._stacked(x, rows)
        stops = np.cumsum(list(rows.values())).tolist()
        return [stacked[stop - count : stop] for stop, count in zip(stops, rows.values(), strict=True)]

    def experts(self, module: str, x: Value, rows: int, count: int, routes: Value) -> Value:
        """The module of that name in each of `count` experts."""
        matrix = self._matrix({f"{number}.{module}": rows for number in range(count)}, x.shape[1])
        assert module not in self.biased, "each expert's own bias is added with `expert_rows`"
        return self._named(module, ops.expert_matmul(x, matrix, rows, routes))

    def expert_rows(self, name: str, width: int, count: int, routes: Value) -> Value:
        """From a tensor that has `width` numbers for each of `count` experts."""
        stored = self._stored(name, *((count, width) if width > 1 else (1, count)))
        table = self._once(name, lambda: self.constant(stored.floats().reshape(count, width)))
        return ops.expert_rows(table, width, routes)

    def head(self, x: Value, vocab_size: int, rows: int, *, fine: bool = False) -> Value:
        """The first `rows` logits. Without a matrix of its own, the output head is the embedding."""
        module = self._head
        logits = ops.matmul(x, self._matrix({module: vocab_size}, x.width), rows, fine=fine)
        return self._adapted(self._named(module, logits), x, {"lm_head": vocab_size})

    def screen(self, vocab_size: int, width: int, rows: int, logits: Callable[[Value], Value]) -> Screen | None:
        matrix, stored = self._matrix({self._head: vocab_size}, width), self.tensors[f"{self._head}.weight"]
        if "lm_head" in self.changes or not worth_screening(stored):
            return None
        return self._once("screen", lambda: self.backend.screen(matrix, stored, rows, logits))

    @property
    def _head(self) -> str:
        return "lm_head" if "lm_head.weight" in self.tensors else "embed_tokens"

    def rms_norm(self, module: str, x: Value) -> Value:
        return self._named(module, ops.rms_norm(x, self.vector(f"{module}.weight", x.shape[-1]), self.eps))

    def plain_norm(self, x: Value) -> Value:
        """An RMS norm that has no weight."""
        return ops.rms_norm(x, self.constant(np.ones(x.shape[-1])), self.eps)

    def sum(self, x: Value) -> Value:
        return ops.matmul(x, self._backend_of(self.prefix).matrix(Stored.of(np.ones((1, x.width)))), 1)

    def layer_norm(self, module: str, x: Value) -> Value:
        weight, bias = (self.vector(f"{module}.{end}", x.width) for end in ("weight", "bias"))
        return self._named(module, ops.layer_norm(x, weight, bias, self.eps))

    # Tensors

    def embedding(self, module: str, rows: int, columns: int) -> Matrix:
        return self._matrix({module: rows}, columns)

    def embedding_on_disk(self, module: str, rows: int, columns: int) -> Callable[[Sequence[int]], np.ndarray]:
        """For a huge table of which each token needs one row. Its name must be one that `stays_on_disk`."""
        assert stays_on_disk(self.prefix + module)
        return self._stored(f"{module}.weight", rows, columns).lookup

    def constant(self, values: np.ndarray) -> Array:
        return self._backend_of(self.prefix).vector(values)

    def number(self, name: str) -> float:
        return float(self.table(name, 1, 1)[0, 0])

    def table(self, name: str, rows: int, columns: int) -> np.ndarray:
        """A small tensor, as float32 on the host."""
        stored = self._stored(name, rows, columns)
        return self._once(("table", name), stored.floats)

    def vector(self, name: str, size: int) -> Array:
        stored = self._stored(name, 1, size)
        return self._once(name, lambda: self._backend_of(self.prefix + name).vector(stored.floats()[0]))

    def transposed(self, name: str, rows: int, columns: int) -> Array:
        """A small matrix, on the backend."""
        stored = self._stored(name, rows, columns)
        return self._once(name, lambda: self._backend_of(self.prefix + name).vector(stored.floats().T))

    def _stored(self, name: str, rows: int, columns: int) -> Stored:
        """The kernels check no bounds, so every shape is checked here."""
        key = self.prefix + name
        if (found := self.tensors.get(key)) is None:
            raise MissingTensorError(f"{self.model} lacks the tensor {key}: download all of the model's files again.")
        if (found.rows, found.columns) != (rows, columns):
            raise LoadError(
                f"In {self.model}, {key} is {found.rows} by {found.columns} where the settings say {rows} by "
                f"{columns}: use files that belong to one model."
            )
        if not found.readable:
            raise LoadError(
                f"In {self.model}, {key} has the type {found.kind.name}, which Mull cannot read: "
                "use another quantization, such as Q4_K_M."
            )
        self.used[key] = found
        return found

    def _matrix(self, rows: Mapping[str, int], columns: int) -> Matrix:
        parts = [self._stored(f"{module}.weight", count, columns) for module, count in rows.items()]
        with_bias = {module: count for module, count in rows.items() if module.rpartition(".")[2] in self.biased}
        biases = {module: self._stored(f"{module}.bias", 1, count) for module, count in with_bias.items()}

        def load() -> Matrix:
            bias = None
            if biases:
                each = [biases[name].floats()[0] if name in biases else np.zeros(rows[name]) for name in rows]
                bias = np.concatenate(each, dtype=np.float32)
            self.loaded(sum(part.size for part in parts))
            return self._backend_of(f"{self.prefix}{next(iter(rows))}.").matrix(*parts, bias=bias, bulk=self.bulk)

        return self._once(tuple(rows), load)

    def _stacked(self, x: Value, rows: Mapping[str, int]) -> Value:
        result = ops.matmul(x, self._matrix(rows, x.width), sum(rows.values()))
        return self._adapted(self._named(next(iter(rows)), result), x, rows)

    def _adapted(self, result: Value, x: Value, rows: Mapping[str, int]) -> Value:
        """Quantized weights cannot take in an adapter's change, so that is computed beside them."""
        changes = {module: change for module in rows if (change := self.changes.get(self.prefix + module))}
        if not changes:
            return result
        down = np.vstack([change.down for change in changes.values()])
        up = np.zeros((sum(rows.values()), len(down)), np.float32)
        row = column = 0
        for module, count in rows.items():
            if change := changes.get(module):
                up[row : row + count, column : column + len(change.down)] = change.up
                column += len(change.down)
            row += count
        backend = self._backend_of(result.module)
        low_rank = ops.matmul(x, backend.matrix(Stored.of(down)), len(down))
        return result + ops.matmul(low_rank, backend.matrix(Stored.of(up)), result.width)

    def _named(self, module: str, value: Value) -> Value:
        return replace(value, module=f"{self.prefix}{module}.")

    def _backend_of(self, name: str) -> Backend:
        return next((backend for prefix, backend in self.offloaded.items() if name.startswith(prefix)), self.backend)

    def _once(self, key: object, make: Callable[[], T]) -> T:
        if (self.prefix, key) not in self._made:
            self._made[self.prefix, key] = make()
        return self._made[self.prefix, key]


@dataclass(frozen=True)
class _Offloaded:
    """The first layers on the CPU, and the rest on the GPU."""

    early: Program
    late: Program

    def __call__(self, *inputs: Array, positions: np.ndarray | None = None, spans: Sequence[Span] = ()) -> list[Array]:
        return self.late(*self.early(*inputs, positions=positions, spans=spans), positions=positions, spans=spans)

    def new_states(self) -> dict[str, LayerState]:
        return self.early.new_states() | self.late.new_states()


class _Inspector:
    """Stands in for a backend. It loads nothing, and keeps the steps of the graphs that it is given."""

    def __init__(self) -> None:
        self.steps: list[Value] = []

    def matrix(self, *_: Stored, **__: Any) -> None:
        pass

    def vector(self, _: np.ndarray) -> None:
        pass

    def screen(self, *_: Any) -> None:
        pass

    def compile(self, graph: Graph) -> None:
        self.steps += graph.steps


def inspected(
    model: str, tensors: Mapping[str, Stored], build: Callable[[Weights], object]
) -> tuple[dict[str, Stored], list[Value]]:
    """Builds a model without loading it. Returns the tensors that it uses, all checked, and its operations."""
    inspector = _Inspector()
    weights = Weights(model, tensors, cast(Backend, inspector))
    build(weights)
    return weights.used, inspector.steps
