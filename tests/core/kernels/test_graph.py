"""Recording, fusing and splitting keep a graph's results, on random graphs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.kernels import ops
from core.kernels.check import Randoms
from core.kernels.graph import Graph
from tests.support.operations import CPU, REFERENCE, normal

pytestmark = pytest.mark.unit

STEPS = {
    "add": lambda random, x, y: x + y,
    "residual": lambda random, x, y: x + random.linear(y, 40),
    "gate": lambda random, x, y: ops.silu(x) * y,
    "gate after": lambda random, x, y: x * ops.sigmoid(y),
    "linear": lambda random, x, y: random.linear(x, 40),
    "norm of heads": lambda random, x, y: random.rms_norm(x.heads(8)).flatten(),
    "halves": lambda random, x, y: ops.concat(x[15:], y[:15]),
    "view": lambda random, x, y: random.linear(x, 100)[33:73],
}
RECIPES = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 3), st.integers(0, 9)), min_size=1, max_size=14
)


def recorded(backend, recipe):
    """Each step reads two earlier values. The last result and one from the middle are the outputs."""
    random = Randoms(backend)

    def forward(x):
        values = [x]
        for name, first, second in recipe:
            values.append(STEPS[name](random, values[-1 - first % len(values)], values[second % len(values)]))
        return values[-1], values[len(values) // 2]

    return Graph.record(forward, 40)


@given(RECIPES, st.sampled_from([1, 5]))
@settings(max_examples=100)
def test_fusing_and_reusing_memory_change_no_result(recipe, tokens):
    ours, exact = (backend.compile(recorded(backend, recipe))(normal(tokens, 40)) for backend in (CPU, REFERENCE))
    np.testing.assert_allclose(ours, exact, rtol=1e-3, atol=1e-4 * np.abs(exact).max())


@given(RECIPES, st.integers(0, 30))
@settings(max_examples=50)
def test_a_graph_split_anywhere_gives_the_same_results(recipe, at):
    graph, x = recorded(REFERENCE, recipe), normal(3, 40)
    early, late = map(REFERENCE.compile, graph.split(at))
    np.testing.assert_array_equal(late(*early(x)), REFERENCE.compile(graph)(x))


def test_a_deep_model_needs_the_memory_of_one_layer():
    def width(layers):
        return CPU.compile(recorded(CPU, [("gate", 0, 0), ("residual", 0, 0)] * layers))._arena.width

    assert width(600) <= width(4) + 64
