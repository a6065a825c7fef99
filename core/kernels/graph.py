"""A forward pass, recorded: running it on placeholders leaves a graph of operations, which a backend compiles."""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any


@dataclass(frozen=True, eq=False)
class Value:
    """The result of an operation. For each token it has one row, or one for each head."""

    op: str
    shape: tuple[int, ...]  # of one token's part: (width,) or (heads, size)
    arguments: Mapping[str, Any] = field(default_factory=dict, repr=False)
    module: str = ""  # whose weights it uses

    @property
    def inputs(self) -> list["Value"]:
        return [argument for argument in self.arguments.values() if isinstance(argument, Value)]

    @property
    def width(self) -> int:
        return prod(self.shape)

    def having(self, **arguments: Any) -> "Value":
        return replace(self, arguments={**self.arguments, **arguments})

    def __add__(self, other: "Value | float") -> "Value":
        if not isinstance(other, Value):
            return Value("scale", self.shape, {"x": self, "factor": 1.0, "offset": float(other)})
        assert other.shape == self.shape
        return Value("add", self.shape, {"x": self, "y": other})

    def __mul__(self, other: "Value | float") -> "Value":
        """By a constant, by a value of the same shape, or by one number for each token or each head."""
        if not isinstance(other, Value):
            return Value("scale", self.shape, {"x": self, "factor": float(other)})
        assert other.shape in (self.shape, (1,), (*self.shape[:-1], 1))
        return Value("multiply", self.shape, {"x": self, "y": other})

    def __getitem__(self, part: slice) -> "Value":
        """Some of the heads, or of the columns if there are no heads."""
        taken = range(self.shape[0])[part]
        assert taken.step == 1 or len(self.shape) == 2
        return Value("slice", (len(taken), *self.shape[1:]), {"x": self, "taken": taken})

    def heads(self, size: int) -> "Value":
        return self._reshaped((self.width // size, size))

    def flatten(self) -> "Value":
        return self._reshaped((self.width,))

    def _reshaped(self, shape: tuple[int, ...]) -> "Value":
        assert prod(shape) == self.width
        return Value("reshape", shape, {"x": self, "shape": shape})


Rule = Callable[[Value, Container[Value]], Value | None]
"""Replaces a value by one that fuses it with its inputs. It is told which values have more than one reader."""


@dataclass(frozen=True)
class Graph:
    inputs: Sequence[Value]
    outputs: Sequence[Value]

    @classmethod
    def record(cls, function: Callable[..., Value | Sequence[Value]], *widths: int) -> "Graph":
        inputs = [Value("input", (width,)) for width in widths]
        outputs = function(*inputs)
        return cls(inputs, [outputs] if isinstance(outputs, Value) else outputs)

    @cached_property
    def steps(self) -> list[Value]:
        """The operations that the outputs need, each after its inputs."""
        done = dict.fromkeys(self.inputs)
        pending = list(reversed(self.outputs))
        while pending:
            if missing := [value for value in pending[-1].inputs if value not in done and pending[-1] not in done]:
                pending += reversed(missing)
            else:
                done[pending.pop()] = None
        return list(done)[len(self.inputs) :]

    def fused(self, rules: Sequence[Rule]) -> "Graph":
        readers = Counter([*self.outputs, *(value for step in self.steps for value in step.inputs)])
        new = {value: value for value in self.inputs}
        shared = set[Value]()
        for step in self.steps:
            value = rewired(step, new)
            for rule in rules:
                value = rule(value, shared) or value
            new[step] = value
            if readers[step] > 1:
                shared.add(value)
        return Graph(self.inputs, [new[output] for output in self.outputs])

    def split(self, at: int) -> tuple["Graph", "Graph"]:
        """The steps before number `at`, and the rest, which take the first graph's outputs as their inputs."""
        early = {*self.inputs, *(step for step in self.steps[:at] if step.inputs)}
        wanted = [*(value for step in self.steps[at:] for value in step.inputs), *self.outputs]
        handed = {value: Value("input", value.shape) for value in wanted if value in early}
        new = dict(handed)
        for step in self.steps[at:]:
            new[step] = rewired(step, new)
        return Graph(self.inputs, list(handed)), Graph(list(handed.values()), [new[output] for output in self.outputs])


def rewired(step: Value, new: Mapping[Value, Value]) -> Value:
    return step.having(**{name: new.get(x, x) for name, x in step.arguments.items() if isinstance(x, Value)})


def fuse_gate(value: Value, _: Container[Value]) -> Value | None:
    """`activation(gate) * x`, as in SwiGLU, is one pass."""
    if value.op == "multiply":
        for gate, x in (value.inputs, reversed(value.inputs)):
            if gate.op == "activation" and gate.shape == x.shape and "times" not in gate.arguments:
                return gate.having(times=x)
    return None


def fuse_residual(value: Value, shared: Container[Value]) -> Value | None:
    """A matmul's sums start from the residual, where they would start from a bias."""
    if value.op == "add":
        residual, matmul = value.inputs
        is_free = matmul.op == "matmul" and matmul not in shared and "residual" not in matmul.arguments
        if is_free and not matmul.arguments["matrix"].biased:
            return matmul.having(residual=residual)
    return None
