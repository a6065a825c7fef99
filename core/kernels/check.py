"""Hold a backend to the reference on this machine, before a model is trusted to it."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from core.kernels import ops
from core.kernels.backend import Backend, Span
from core.kernels.graph import Graph, Value
from core.kernels.ops import DeltaMemory, KvCache, Rotary
from core.kernels.state import Array, to_numpy
from core.kernels.threads import dismiss_threads, turn_at_kernels
from core.request.events import Progress, Report, silent
from core.system.logs import log
from core.weights.affine import Affine
from core.weights.forms import FLOAT_KINDS
from core.weights.stored import Stored

TOLERANCE = 0.03  # of the result's length. Rounding inputs to bytes costs a third of it, and a fault far more.
WIDTH = 256

Check = Callable[[Backend], list[Array]]
"""Computes the same results on any backend."""


def random_matrix(kind: Kind | Affine, rows: int, columns: int) -> Stored:
    """A quantized one is of random blocks, kept if their scales are of a size that real weights have."""
    rng = np.random.default_rng(kind.bits if isinstance(kind, Affine) else int(kind))
    if isinstance(kind, Affine) or kind in FLOAT_KINDS:
        return Stored.of(rng.normal(size=(rows, columns))).converted(kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = rows * columns // weights
    blocks = rng.integers(0, 256, (200 * count, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(-1)
    data = blocks[(largest > 0.05) & (largest < 50)][:count].reshape(rows, count // rows * size)
    return Stored(rows, columns, kind, lambda start, stop: data[start:stop])


class Randoms:
    """Seeded inputs and weights for one backend."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._rng = np.random.default_rng(0)

    def __call__(self, *shape: int) -> np.ndarray:
        return self._rng.standard_normal(shape, np.float32)

    def vector(self, *shape: int) -> Array:
        return self._backend.vector(self(*shape))

    def linear(self, x: Value, rows: int, *, bulk: bool = False) -> Value:
        """It keeps the size of its input's numbers. One for `bulk` has a bias, as in a vision tower."""
        stored = Stored.of(self(rows, x.width) / math.sqrt(x.width)).converted(Kind.F16)
        return ops.matmul(x, self._backend.matrix(stored, bias=self(rows) if bulk else None, bulk=bulk), rows)

    def rms_norm(self, x: Value) -> Value:
        return ops.rms_norm(x, self.vector(x.shape[-1]), 1e-6)

    def steps(self, forward: Callable[[Value], Value], *, mutual: bool = True) -> list[Array]:
        """For two requests. The last shape comes three times, so that a GPU captures it as a graph."""
        program = self._backend.compile(Graph.record(forward, WIDTH))
        first, second = program.new_states(), program.new_states()
        results = []
        for one, other in ((140, 3), (1, 1), (1, 1), (1, 1)):
            spans = [Span(one, first), Span(other, second, mutual=mutual)]
            x, positions = self(one + other, WIDTH), self(one + other, 1)
            results += program(x, positions=positions if one > 1 else np.array([[9], [5]]), spans=spans)
        return results


def _matmul(kind: Kind | Affine, backend: Backend) -> list[Array]:
    random = Randoms(backend)
    matrix = backend.matrix(random_matrix(kind, 32, WIDTH))
    graph = Graph.record(lambda x: [ops.matmul(x, matrix, 32), ops.matmul(x, matrix, 20, fine=True)], WIDTH)
    program = backend.compile(graph)
    return [matrix.lookup([31, 2]), *(y for tokens in (1, 3, 20, 150) for y in program(random(tokens, WIDTH)))]


def _attention(heads: int, cache: KvCache, backend: Backend) -> list[Array]:
    random = Randoms(backend)
    rotary = Rotary(random(cache.size // 4))

    def forward(x: Value) -> Value:
        all_heads = random.linear(random.rms_norm(x), 2 * (heads + cache.heads) * cache.size).heads(cache.size)
        queries, k, v = all_heads[: 2 * heads], all_heads[2 * heads : -cache.heads], all_heads[-cache.heads :]
        q, k = (ops.rope(random.rms_norm(own), rotary) for own in (queries[0::2], k))
        y = ops.attention(q, k, v, cache, sinks=random.vector(heads)) * ops.sigmoid(queries[1::2])
        return x + random.linear((y + ops.shared_attention(y, cache, 0.2)).flatten(), WIDTH)

    return random.steps(forward)


def _history(backend: Backend) -> list[Array]:
    """Few groups are left out, so that rounding cannot well change which."""
    random = Randoms(backend)

    def forward(x: Value) -> Value:
        x = ops.causal_convolution(x, random.vector(3, WIDTH), 3, 2, "convolution")
        q, k, v = (x[first : first + 64].heads(32) for first in (0, 64, 128))
        norm, rotary = (random.vector(32), 1e-6), Rotary(random(4))
        selection = ops.select(x.heads(32), x[:32], rotary, norm=norm, groups=(30, 4), name="indexer")
        return ops.signed_sqrt(ops.attention(q * 0.3, k, v, KvCache.of("attention", k), selection=selection))

    return random.steps(lambda x: forward(x).flatten(), mutual=False)


def _delta_rule(memory: DeltaMemory, backend: Backend) -> list[Array]:
    random = Randoms(backend)
    heads = memory.value_heads

    def forward(x: Value) -> Value:
        qkv, b, a = (random.linear(x, rows) for rows in (memory.channels, heads, heads))
        conv, decay_rate = random.vector(memory.taps, memory.channels), backend.vector(-abs(random(heads)))
        y = random.rms_norm(ops.gated_delta(qkv, b, a, conv, decay_rate, random.vector(heads), memory)).flatten()
        return x * 0.5 + random.linear(ops.silu(random.linear(x, y.width)) * y, WIDTH)

    return random.steps(forward)


def _encoder(backend: Backend) -> list[Array]:
    random = Randoms(backend)

    def forward(x: Value) -> Value:
        x = ops.layer_norm(x, random.vector(WIDTH), random.vector(WIDTH), 1e-6)
        qkv = ops.gelu(random.linear(x, 192, bulk=True), tanh=True).heads(32)
        y = ops.full_attention(ops.rope(qkv[:2], Rotary(random(16))), qkv[2:4], qkv[4:]).flatten()
        return ops.concat(y + ops.gelu(y), ops.tanh(ops.clamp(y * x[:1], -1, 0.5) + 0.3))

    return backend.compile(Graph.record(forward, WIDTH))(random(150, WIDTH), positions=random(150, 1))


def _experts(backend: Backend) -> list[Array]:
    random = Randoms(backend)
    matrix = backend.matrix(random_matrix(Kind.Q4_K, 4 * 16, WIDTH))

    def forward(x: Value) -> Value:
        routes = ops.route(x[:4], 2, normalize=True)
        bias = ops.expert_rows(random.vector(4, 16), 16, routes)
        return ops.combine(bias + ops.expert_matmul(ops.dispatch(x, routes), matrix, 16, routes), routes)

    program = backend.compile(Graph.record(forward, WIDTH))
    return [*program(random(1, WIDTH)), *program(random(210, WIDTH))]


def _candidates(backend: Backend) -> list[Array]:
    """The ids of the likeliest tokens."""
    logits = Randoms(backend)(1, 20_000)
    found = backend.candidates(backend.joined([logits]))
    ids, scores = (found.ids[0], found.logits[0]) if found else (np.arange(logits.shape[1]), logits[0])
    return [ids[(-scores).argsort()[:8]].astype(np.float32)]


def _screen(backend: Backend) -> list[Array]:
    """The best logit for each of some hidden states."""
    random = Randoms(backend)
    head, x = Stored.of(random(8000, 64)).converted(Kind.Q8_0), random(5, 64)
    matrix = backend.matrix(head)
    if screen := backend.screen(matrix, head, head.rows, lambda y: y):
        return [np.array([own.floor if own else 0]) for own in screen(x, [(1, np.empty(0, np.int64))] * len(x))]
    (logits,) = backend.compile(Graph.record(lambda y: ops.matmul(y, matrix, head.rows), 64))(x)
    return list(to_numpy(logits).max(1, keepdims=True))


def checks_for(kinds: Collection[Kind | Affine], steps: Iterable[Value] = ()) -> dict[str, Check]:
    """By name, for a model whose weights are of these types. Its `steps` add checks with its own shapes of heads."""
    checks: dict[str, Check] = {f"{kind.name} matmul": partial(_matmul, kind) for kind in sorted(kinds, key=str)}
    checks |= {
        "attention": partial(_attention, 2, KvCache("", 1, 64)),
        "sliding attention": partial(_attention, 2, KvCache("", 1, 64, window=9)),
        "delta rule": partial(_delta_rule, DeltaMemory("", 1, 64, 2, 64, 4)),
        "experts": _experts,
        "candidates": _candidates,
        "screening": _screen,
        "vision tower's steps": _encoder,
    }
    for step in steps:
        if step.op == "attention":
            cache = step.arguments["state"]
            checks[f"attention of {step.shape[0]} heads on {cache[1:]}"] = partial(_attention, step.shape[0], cache)
        elif step.op == "select":
            checks["indexer"] = _history
        elif step.op == "gated_delta":
            checks[f"delta rule on {step.arguments['state'][1:]}"] = partial(_delta_rule, step.arguments["state"])
    return checks


def distance(backend: Backend, check: Check) -> float:
    """The largest distance of a result from the reference's, as a share of that one's length."""
    from core.kernels.reference import TorchBackend  # only a machine's first start pays for PyTorch

    pairs = zip(map(to_numpy, check(backend)), map(to_numpy, check(TorchBackend())), strict=True)
    with np.errstate(all="ignore"):
        return float(np.max([np.linalg.norm(ours - exact) / np.linalg.norm(exact) for ours, exact in pairs]))


def fault_of(
    backend: Backend,
    kinds: Collection[Kind | Affine],
    record: Path | None,
    report: Report = silent,
    steps: Iterable[Value] = (),
) -> str | None:
    """Says what is wrong with the backend, if anything. Checks that the `record` lists as passed are skipped."""
    passed = set(record.read_text(errors="replace").splitlines()) if record and record.is_file() else set()
    checks = {name: check for name, check in checks_for(kinds, steps).items() if name not in passed}
    for done, (name, check) in enumerate(checks.items()):
        report(Progress(f"Checking {backend.name}, once", done / len(checks)))
        try:
            with turn_at_kernels():
                found = distance(backend, check)
        except Exception as error:  # whatever a compiler or a driver raises
            log.warning("%s failed on the %s", backend.name, name, exc_info=error)
            return f"the {name} could not run ({_last_line(error)})"
        finally:
            dismiss_threads()
        if not found < TOLERANCE:
            return f"the {name} came out wrong" + (f" by {found:.0%}" if math.isfinite(found) else "")
        if record:
            with contextlib.suppress(OSError):  # then it is checked again at the next start
                record.parent.mkdir(parents=True, exist_ok=True)
                with record.open("a") as file:
                    print(name, file=file)
    return None


def _last_line(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return lines[-1].rstrip(".")[:200] if lines else type(error).__name__
