"""Operations on any backend, so that its results can be held to the reference's."""

import gguf
import numpy as np
import torch

from core.kernels import ops
from core.kernels.backend import Span
from core.kernels.check import Randoms
from core.kernels.cpu.backend import CpuBackend
from core.kernels.graph import Graph
from core.kernels.reference import TorchBackend
from core.kernels.state import to_numpy
from core.weights.forms import FLOAT_KINDS

CPU, REFERENCE = CpuBackend(), TorchBackend()
KINDS = sorted({*gguf.quants._type_traits, *FLOAT_KINDS})


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def error(ours, exact):
    return float(np.linalg.norm(to_numpy(ours) - to_numpy(exact)) / np.linalg.norm(to_numpy(exact)))


def compiled(backend, function, *inputs):
    return backend.compile(Graph.record(function, *(x.shape[1] for x in inputs)))


def computed(backend, function, *inputs, **others):
    return to_numpy(compiled(backend, function, *inputs)(*inputs, **others)[0])


def times(backend, x, *parts, rows=None, fine=False, residual=None, **others):
    matrix = backend.matrix(*parts, **others)
    rows = rows or sum(part.rows for part in parts)
    if residual is None:
        return computed(backend, lambda x: ops.matmul(x, matrix, rows, fine=fine), x)
    return computed(backend, lambda x, residual: residual + ops.matmul(x, matrix, rows), x, residual)


def through_experts(backend, stored, x, chosen):
    """Of five experts, token i goes to `chosen[i]` alone."""

    def forward(x, scores):
        routes = ops.route(scores, 1, normalize=True)
        results = ops.expert_matmul(ops.dispatch(x, routes), backend.matrix(stored), stored.rows // 5, routes)
        return ops.combine(results, routes)

    return computed(backend, forward, x, np.eye(5, dtype=np.float32)[chosen])


def attended(backend, steps, cache, mutual_steps=()):
    """One request's results for steps of so many tokens, with six query heads."""
    size = cache.size

    def forward(x):
        heads = x.heads(size)
        return ops.attention(heads[:6] * 3, heads[6:8], heads[8:], cache)

    program = backend.compile(Graph.record(forward, 10 * size))
    states = program.new_states()
    inputs = np.split(normal(sum(steps), 10 * size), np.cumsum(steps)[:-1])
    return [program(x, spans=[Span(len(x), states, mutual=n in mutual_steps)])[0] for n, x in enumerate(inputs)]


def layer_results(backend, batches, size, gated, norms, rotates):
    """A layer of attention and an MLP, for two requests. The first batch only stores keys and values."""
    random, cache = Randoms(backend), ops.KvCache("", 2, size)
    rotary = ops.Rotary(random(8))
    queries = 12 if gated else 6

    def forward(x):
        heads = random.linear(random.rms_norm(x), (queries + 4) * size).heads(size)
        q, k, v = heads[: queries : queries // 6], heads[-4:-2], heads[-2:]
        if norms:
            q, k = random.rms_norm(q), random.rms_norm(k)
        if rotates:
            q, k = ops.rope(q, rotary), ops.rope(k, rotary)
        y = ops.attention(q, k, v, cache)
        x = x + random.linear((y * ops.sigmoid(heads[1:queries:2]) if gated else y).flatten(), 80)
        gate_up = random.linear(random.rms_norm(x), 100)
        return x + random.linear(ops.silu(gate_up[:50]) * gate_up[50:], 80), ops.store(k, v, cache)

    graph = Graph.record(forward, 80)
    whole, storing = (backend.compile(Graph(graph.inputs, [output])) for output in graph.outputs)
    states = whole.new_states(), whole.new_states()
    results = []
    for program, lengths in zip([storing, *[whole] * (len(batches) - 1)], batches, strict=True):
        spans = list(map(Span, lengths, states))
        results += program(random(sum(lengths), 80), positions=random(sum(lengths), 1), spans=spans)
    return results[1:]


def delta_results(backend, memory, steps):
    random, heads = Randoms(backend), memory.value_heads
    weights = random.vector(memory.taps, memory.channels), backend.vector(-2 * abs(random(heads))), random.vector(heads)
    widths = memory.channels, heads, heads
    program = backend.compile(Graph.record(lambda *inputs: ops.gated_delta(*inputs, *weights, memory), *widths))
    states = program.new_states()
    return [program(*(random(n, width) for width in widths), spans=[Span(n, states)])[0] for n in steps]


def both(backend, scenario, *arguments, **others):
    """The largest error among a scenario's results."""
    ours, exact = (scenario(each, *arguments, **others) for each in (backend, REFERENCE))
    return max(map(error, ours, exact)) if isinstance(ours, list) else error(ours, exact)


ON_GPU = torch.cuda.is_available()


DEVICE = "cuda" if ON_GPU else "cpu"
