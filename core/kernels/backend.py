"""What a backend provides: memory for weights and states, and a program for each graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from core.kernels.graph import Graph, Value
from core.kernels.ops import DeltaMemory
from core.kernels.state import Array, DeltaState, KvState, LayerState, Memory, WindowState
from core.weights.stored import Stored

SLOT = ("first_row", "tokens", "mutual", "length", "address_0", "address_1", "address_2", "address_3")
"""What a kernel is told of one request and one state. `length` counts this step's tokens too."""
_ONLY_READ = ("cross_attention", "shared_attention")


class Matrix(Protocol):
    """A weight matrix, in whatever form its backend keeps it."""

    @property
    def biased(self) -> bool: ...

    def lookup(self, rows: Sequence[int]) -> Array:
        """The given rows themselves: an embedding."""


class Span(NamedTuple):
    """One request's tokens in a step. The requests' tokens lie end to end."""

    tokens: int
    states: Mapping[str, LayerState]
    rewindable: bool = False  # whether the states may be asked to go back over these tokens
    mutual: bool = False  # whether they attend to each other both ways, as a picture's do in some families


class Candidates(NamedTuple):
    """The likeliest tokens of a row of logits, or of each row. No other token's logit is above the row's `floor`."""

    ids: np.ndarray
    logits: np.ndarray
    floor: np.ndarray


Screen = Callable[[Array, Sequence[tuple[int, np.ndarray]]], list[Candidates | None]]
"""From hidden states: for each, at least so many of the likeliest tokens and those that are named, or else None."""
MIN_SCREENED = 20_000_000  # weights of an output head
SKETCH_BITS = 4.5


def worth_screening(head: Stored) -> bool:
    return head.size >= MIN_SCREENED and head.columns % 32 == 0 and 8 * head.nbytes > (SKETCH_BITS + 0.5) * head.size


class Backend(Protocol):
    @property
    def key(self) -> str:
        """As `/props` reports it."""

    @property
    def name(self) -> str:
        """As users are told it."""

    @property
    def device(self) -> str:
        """As `--device` names it."""

    def matrix(self, *parts: Stored, bias: np.ndarray | None = None, bulk: bool = False) -> Matrix:
        """The parts' rows stacked into one matrix. One for `bulk` always meets many tokens at once."""

    def vector(self, values: np.ndarray) -> Array:
        """Small weights, which stay float32."""

    def bytes_for(self, stored: Stored) -> int:
        """The memory that `matrix` needs for this tensor."""

    def joined(self, parts: Sequence[Array]) -> Array:
        """Activations from anywhere, end to end on this backend."""

    def compile(self, graph: Graph) -> "Program": ...

    def settle(self) -> None:
        """Ends a step. A lazy backend computes what is still owed."""

    def candidates(self, logits: Array) -> Candidates | None:
        """Cuts logits down where they lie. None if the host may as well read them all."""

    def screen(self, matrix: Any, head: Stored, rows: int, logits: Callable[[Value], Value]) -> Screen | None:
        """A quicker way to the best `logits` of the output head's first `rows`, if the backend has one."""


def _mutuality(step: Value) -> bool | None:
    """Whether a step's tokens see those after them. None leaves that to each span."""
    if step.op == "cross_attention":
        return True
    return False if getattr(step.arguments["state"], "strictly_causal", False) else None


class Program(ABC):
    """A graph, fused and ready to run."""

    def __init__(self, backend: Backend, graph: Graph) -> None:
        self.backend = backend
        self.graph = graph
        self.angles = [step for step in graph.steps if step.op == "angles"]
        self.stateful = [step for step in graph.steps if "state" in step.arguments]
        self._advanced = [step.arguments["state"].name for step in self.stateful if step.op not in _ONLY_READ]
        self._uses = [(step.arguments["state"].name, _mutuality(step)) for step in self.stateful]
        self._replayer = cache(self._compile_replay)

    def __call__(self, *inputs: Array, positions: np.ndarray | None = None, spans: Sequence[Span] = ()) -> list[Array]:
        """The inputs may lie on any device, and the outputs are the caller's own. The spans' states are advanced."""
        for name in self._advanced:
            for span in spans:
                span.states[name].extend(span.tokens, span.rewindable)
        return self.run([*inputs, *self.turns(positions)], spans)

    def turns(self, positions: np.ndarray | None) -> list[Any]:
        """The input for each of the graph's `angles`."""
        return [step.arguments["rotary"].at(positions) for step in self.angles]

    @abstractmethod
    def run(self, inputs: Sequence[Array], spans: Sequence[Span]) -> list[Array]:
        """The inputs are the graph's, and then its `angles`. The states already have space for the new tokens."""

    def slots(self, spans: Sequence[Span]) -> np.ndarray:
        """[stateful steps, requests, SLOT]. Kernels find all states through this, so no call names a request."""
        firsts = np.cumsum([0, *(span.tokens for span in spans)]).tolist()
        rows = [
            (first, span.tokens, span.mutual if mutual is None else mutual, *span.states[name].slot())
            for name, mutual in self._uses
            for first, span in zip(firsts, spans, strict=False)
        ]
        return np.array(rows, np.int64).reshape(len(self._uses), len(spans), len(SLOT))

    def new_states(self) -> dict[str, LayerState]:
        """For one request that has read nothing."""
        return {step.arguments["state"].name: self._new_state(step) for step in self.stateful}

    def _new_state(self, step: Value) -> LayerState:
        kind, memory = step.arguments["state"], cast(Memory, self.backend)
        if isinstance(kind, DeltaMemory):
            return DeltaState(memory, kind, partial(self._replay, step))
        if kind.window:
            return WindowState(memory, *memory.empty_cache(kind), window=kind.window)
        return KvState(memory, *memory.empty_cache(kind))

    def _replay(self, step: Value, trail: Array, state: LayerState) -> None:
        self._replayer(step)(trail, spans=[Span(len(trail), {step.arguments["state"].name: state})])

    def _compile_replay(self, step: Value) -> "Program":
        """The recurrent operation alone, on a trail: its inputs side by side."""

        def again(trail: Value) -> Value:
            parts: dict[str, Any] = {}
            for name, value in step.arguments.items():
                if isinstance(value, Value):
                    parts[name], trail = trail[: value.width], trail[value.width :]
            return step.having(**parts)[:1]  # only the state is wanted, so little is copied out

        return self.backend.compile(Graph.record(again, sum(value.width for value in step.inputs)))


class Interpreter(Program):
    """Calls the function of each operation's name. One with a state is also given the step's `spans`."""

    def __init__(self, backend: Backend, graph: Graph, operations: object) -> None:
        super().__init__(backend, graph)
        self._operations = operations
        last_readers = {value: step for step in graph.steps for value in step.inputs if value not in graph.outputs}
        self._steps = [
            (step, {value for value in step.inputs if last_readers.get(value) is step})
            for step in graph.steps
            if step.op != "angles"
        ]

    def evaluate(self, inputs: Sequence[Array], spans: Sequence[Any]) -> list[Array]:
        """There is one of `spans` for each step with a state."""
        results: dict[Value, Any] = dict(zip([*self.graph.inputs, *self.angles], inputs, strict=True))
        spans_of = dict(zip(self.stateful, spans, strict=True))
        for step, spent in self._steps:
            arguments = {name: results[x] if isinstance(x, Value) else x for name, x in step.arguments.items()}
            if step in spans_of:
                arguments["spans"] = spans_of[step]
            results[step] = getattr(self._operations, step.op)(**arguments)
            for value in spent:
                del results[value]
        return [results[output] for output in self.graph.outputs]


def requests(spans: Sequence[Span], name: str) -> Iterator[tuple[slice, Span, Any]]:
    """Each request's rows, its span, and its state of that name."""
    first = 0
    for span in spans:
        yield slice(first, first + span.tokens), span, span.states[name]
        first += span.tokens
