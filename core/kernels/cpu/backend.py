"""The CPU backend. It turns a graph into calls of Numba kernels, with each result at a place in one arena."""

import math
import threading
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numba
import numpy as np
from gguf import GGMLQuantizationType as Kind

from core.kernels import ops
from core.kernels.backend import SLOT, Program, Screen, Span
from core.kernels.cpu import attention, delta, history, matmul, pointwise, screening
from core.kernels.cpu.calls import Calls, Strided
from core.kernels.cpu.jit import EMITTER
from core.kernels.cpu.matmul import SHORT_BATCH, ShortMatrix, TiledMatrix
from core.kernels.cpu.tiles import STEP_WORDS
from core.kernels.graph import Graph, Value, fuse_gate, fuse_residual
from core.kernels.layout import BLOCK, LANES, aligned, tiled_bytes
from core.kernels.ops import ACTIVATIONS, DeltaMemory, KvCache
from core.kernels.state import Array, KvState, to_numpy
from core.weights.forms import EIGHT_BITS, FLOAT_KINDS, FORMS, Form
from core.weights.stored import Stored

# The tokens from which a call uses all threads. For fewer, a small one is done before they would have started on it.
ALWAYS, WORTH_THREADS, NEVER = 0, 4, 2**62
KEPT_FLOATS = 2**24
_VIEWS = ("slice", "reshape")
_THREAD = threading.local()


class CpuBackend:
    key = device = "cpu"
    name = "Mull's kernels"

    def __init__(self, weight_kind: Kind | None = None) -> None:
        """Weights keep their stored type, unless `weight_kind` names another."""
        self._weight_kind = weight_kind

    def matrix(self, *parts: Stored, bias: np.ndarray | None = None, bulk: bool = False) -> TiledMatrix | ShortMatrix:
        if bulk and ShortMatrix.suits(whole := Stored.stacked(parts)):
            return ShortMatrix(whole, bias)
        return TiledMatrix.of([part.converted(self._weight_kind or part.kind) for part in parts], bias)

    def vector(self, values: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(values, np.float32)

    def bytes_for(self, stored: Stored) -> int:
        return tiled_bytes(stored.converted(self._weight_kind or stored.kind))

    def empty(self, shape: tuple[int, ...], like: np.ndarray | None = None) -> np.ndarray:
        return aligned(shape, np.float32 if like is None else like.dtype, np.empty)

    def array(self, values: Array, like: np.ndarray) -> np.ndarray:
        return to_numpy(values)

    def address(self, x: np.ndarray) -> int:
        return x.ctypes.data

    def clear(self, keys: np.ndarray, values: np.ndarray, first: int) -> None:
        group, lane = divmod(first, LANES)
        keys[:, group, :, lane:] = keys[:, group + 1 :] = values[:, :, first:] = 0

    def joined(self, parts: Sequence[Array]) -> np.ndarray:
        return np.concatenate(list(map(to_numpy, parts)))

    def empty_cache(self, cache: KvCache) -> tuple[np.ndarray, np.ndarray, int]:
        page = attention.PAGE
        keys = np.empty((0, cache.heads, page // LANES, cache.size, LANES), np.uint16)
        return keys, np.empty((0, cache.heads, math.ceil(cache.size / LANES), page, LANES), np.uint16), page

    def compile(self, graph: Graph) -> "CpuProgram":
        return CpuProgram(self, graph.fused([fuse_gate, fuse_residual]).fused([_in_two_terms]))

    def settle(self) -> None:
        pass

    def candidates(self, logits: np.ndarray) -> None:
        return None

    def screen(self, matrix: Any, head: Stored, rows: int, logits: Callable[[Value], Value]) -> Screen | None:
        head = head.converted(self._weight_kind or head.kind)
        if matrix.biased:
            return None
        sketch = screening.sketch_of(head).tiles[: math.ceil(rows / LANES)]
        picked = np.zeros(screening.PICKED_TILES, np.int64)
        some = replace(matrix, picked=picked, bias=aligned((LANES * len(picked),), np.float32))

        def bounds(x: Value) -> Value:
            if matrix.runs[0].layout in (EIGHT_BITS, *FLOAT_KINDS):  # for which the input is hardly rounded
                x = Value("two_terms", (2, x.width), {"x": x})
            return Value("peaks", (len(sketch),), {"x": x, "sketch": sketch})

        def exact(x: Value) -> list[Value]:
            products = ops.matmul(x, some, LANES * len(picked), fine=True)
            return [products, logits(products)]

        programs = (self.compile(Graph.record(function, head.columns)) for function in (bounds, exact))
        return screening.ScreenedHead(
            rows, sketch.nbytes / self.bytes_for(head), next(programs), next(programs), picked
        )


def _in_two_terms(value: Value, _: Container[Value]) -> Value | None:
    """A `fine` matmul takes its input as rounded to bytes, and also what the rounding left over.

    On real models, two fifths of all that rounding costs arise in the output head. It matters only beside 8-bit
    weights, since coarser ones lose far more by themselves. The weights are still read only once.
    """
    matrix = value.arguments.get("matrix")
    if not value.arguments.get("fine") or not matrix or matrix.biased or matrix.runs[0].layout != EIGHT_BITS:
        return None
    x = value.arguments["x"]
    terms = Value("two_terms", (2, x.width), {"x": x})
    both = Value("matmul", (2, value.width), {"x": terms, "matrix": matrix, "rows": value.width})
    total = (both[:1] + both[1:]).flatten()
    return value.arguments["residual"] + total if "residual" in value.arguments else total


class Place(NamedTuple):
    """Where a value lies in the arena. All count floats. A block of the arena holds all tokens of one result."""

    block: int  # each token's floats in the blocks before this one
    offset: int
    head_count: int
    size: int
    token_stride: int
    head_stride: int

    @property
    def _address(self) -> dict[str, int]:
        return {"arena": 1, "capacity": 4 * self.block, "one": 4 * self.offset}

    @property
    def heads(self) -> Strided:
        shape = {"tokens": 1}, self.head_count, self.size
        return Strided(self._address, shape, (4 * self.token_stride, 4 * self.head_stride, 4))

    @property
    def rows(self) -> Strided:
        """Each head of each token is a row."""
        assert self.token_stride == self.head_count * self.head_stride or self.head_count == 1
        return Strided(
            self._address, ({"tokens": self.head_count}, self.size), (4 * self.token_stride // self.head_count, 4)
        )

    def columns(self, first: int, stop: int | None = None) -> "Place":
        return self._replace(offset=self.offset + first, size=(self.size if stop is None else stop) - first)

    def within(self, arena: np.ndarray, tokens: int, capacity: int) -> np.ndarray:
        strides = 4 * self.token_stride, 4 * self.head_stride, 4
        offset = 4 * (self.block * capacity + self.offset)
        return np.ndarray((tokens, self.head_count, self.size), np.float32, arena, offset, strides)


class Arena:
    """Gives each result a block, and reuses those that nothing will read again."""

    def __init__(self) -> None:
        self.width = 0
        self._taken: dict[int, tuple[int, int]] = {}  # by start: its stop, and the last step that reads it

    def place(self, shape: tuple[int, ...], now: int, until: int, *, padded: bool = True) -> Place:
        """Padding takes a matmul's last tile, and keeps rows from lying a multiple of 4 KB apart, where they would
        push each other out of the nearest cache."""
        count, size = (1, *shape)[-2:]
        head_stride = _whole_vectors(size) + LANES if padded else size
        width = _whole_vectors(count * head_stride)
        self._taken = {start: held for start, held in self._taken.items() if held[1] >= now}
        block = 0
        for start, (stop, _) in sorted(self._taken.items()):
            if start - block >= width:
                break
            block = stop
        if width:
            self._taken[block] = block + width, until
        self.width = max(self.width, block + width)
        return Place(block, 0, count, size, count * head_stride, head_stride)


def _working_memory(floats: int) -> np.ndarray:
    """Each thread keeps its own, since fresh pages are slow. What a large image needed is not kept for long."""
    held = getattr(_THREAD, "memory", ())
    if not floats <= len(held) <= max(4 * floats, KEPT_FLOATS):
        _THREAD.memory = held = ()
        _THREAD.memory = held = aligned((floats,), np.float32, np.empty)
    return np.asarray(held[:floats])


def _whole_vectors(floats: int) -> int:
    return math.ceil(floats / LANES) * LANES


class CpuProgram(Program):
    """Each method that is named after an operation adds the calls that compute it into `out`."""

    backend: CpuBackend

    def __init__(self, backend: CpuBackend, graph: Graph) -> None:
        super().__init__(backend, graph)
        self._calls = Calls()
        self._arena = Arena()
        self._spare_rows = 0
        self._partial_width = 0
        self._encoder_cache: KvCache | None = None
        self._places: dict[Value, Place] = {}
        self._now = 0
        self._lower()

    def run(self, inputs: Sequence[Array], spans: Sequence[Span]) -> list[Array]:
        tokens = len(inputs[0])
        capacity = tokens + self._spare_rows
        slots = self.slots(spans)
        if self._encoder_cache:  # all of the step's tokens, as one request that is then forgotten
            cache = KvState(self.backend, *self.backend.empty_cache(self._encoder_cache))
            cache.extend(tokens, False)
            slots = np.array([[(0, tokens, 1, *cache.slot())]], np.int64)
        requests, threads = slots.shape[1], numba.get_num_threads()
        # Kernels may read a little past a block, so the scratch comes after the last.
        scratch = requests * threads * attention.PARTIAL_ROWS * self._partial_width + self._arena.width
        arena = _working_memory(capacity * self._arena.width + scratch)
        for value, given in zip([*self.graph.inputs, *self.angles], inputs, strict=True):
            self._view(value, arena, tokens, capacity)[:] = to_numpy(given)
        address = arena.ctypes.data
        sizes = {"tokens": tokens, "capacity": capacity, "requests": requests, "threads": threads}
        self._calls.run(arena=address, slots=slots.ctypes.data, scratch=address + arena.nbytes - 4 * scratch, **sizes)
        return [self._view(value, arena, tokens, capacity).copy() for value in self.graph.outputs]

    def _view(self, value: Value, arena: np.ndarray, tokens: int, capacity: int) -> np.ndarray:
        heads = self._places[value].within(arena, tokens, capacity)
        return heads if len(value.shape) == 2 else heads[:, 0]

    def _lower(self) -> None:
        steps = self.graph.steps
        last_read = dict.fromkeys(self.graph.outputs, len(steps))
        flattened = set[Value]()
        for number, step in reversed(list(enumerate(steps))):
            for value in step.inputs:  # a view keeps its source alive
                last_read[value] = max(last_read.get(value, 0), last_read[step] if step.op in _VIEWS else number)
            if step.op == "reshape" and len(step.inputs[0].shape) == 2 and step.inputs[0].shape[0] > 1:
                flattened.add(step.inputs[0])
        for value in (*self.graph.inputs, *self.angles):
            self._places[value] = self._arena.place(value.shape, 0, last_read.get(value, 0))
        for self._now, step in enumerate(steps):
            arguments = {name: self._places[x] if isinstance(x, Value) else x for name, x in step.arguments.items()}
            if step.op in _VIEWS:
                self._places[step] = _viewed(step, arguments["x"])
            elif step.op != "angles":
                out = self._arena.place((step.width,) if step in flattened else step.shape, self._now, last_read[step])
                self._places[step] = out = _as_shape(out, step.shape) if step in flattened else out
                if step in self.stateful:
                    arguments["slots"] = _slots(self.stateful.index(step))
                getattr(self, step.op)(out=out, **arguments)

    def _temporary(self, count: int, size: int, dtype: Any = np.float32) -> Strided:
        """Rows without gaps, which last for this operation."""
        rows = self._arena.place((count, size), self._now, self._now, padded=False).rows
        return rows._replace(dtype=dtype, layout="C")

    def _small(self, kernel: Any, *arguments: Any) -> None:
        operands = (x.heads if isinstance(x, Place) else x for x in arguments)
        self._calls.add(kernel, *operands, threads_from=WORTH_THREADS)

    # Operations

    def add(self, x: Place, y: Place, out: Place) -> None:
        self._small(pointwise.add, x, y, out)

    def multiply(self, x: Place, y: Place, out: Place) -> None:
        self._small(pointwise.multiply, x, y, out)

    def scale(self, x: Place, factor: float, out: Place, offset: float = 0.0) -> None:
        self._small(pointwise.scale, x, factor, offset, out)

    def clamp(self, x: Place, low: float, high: float, out: Place) -> None:
        self._small(pointwise.clamp, x, low, high, out)

    def concat(self, x: Place, y: Place, out: Place) -> None:
        self.scale(x, 1.0, out.columns(0, x.size))
        self.scale(y, 1.0, out.columns(x.size))

    def activation(self, x: Place, kind: str, out: Place, times: Place | None = None) -> None:
        self._small(pointwise.activation, ACTIVATIONS.index(kind), x, times is not None, times or x, out)

    def rms_norm(self, x: Place, weight: np.ndarray, eps: float, out: Place) -> None:
        assert weight.shape == (x.size,)
        self._small(pointwise.rms_norm, x, weight, float(eps), out)

    def layer_norm(self, x: Place, weight: np.ndarray, bias: np.ndarray, eps: float, out: Place) -> None:
        assert weight.shape == bias.shape == (x.size,)
        self._small(pointwise.layer_norm, x, weight, bias, float(eps), out)

    def rope(self, x: Place, angles: Place, out: Place) -> None:
        self._small(pointwise.rope, x, angles, out)

    def two_terms(self, x: Place, out: Place) -> None:
        self._small(matmul.two_terms, x.rows, out)

    def peaks(self, x: Place, sketch: np.ndarray, out: Place) -> None:
        inputs = self._rounded(x)
        self._calls.add(screening.prepare, x.rows, screening.dither(x.size), *inputs, threads_from=WORTH_THREADS)
        self._calls.add(screening.peaks, sketch, *inputs, out.rows, threads_from=ALWAYS)

    def _rounded(self, x: Place) -> list[Strided]:
        """Space for its codes, and for each block's words."""
        return [self._temporary(x.head_count, size) for size in (x.size // 4, x.size // BLOCK * STEP_WORDS)]

    def matmul(
        self,
        x: Place,
        matrix: TiledMatrix | ShortMatrix,
        rows: int,
        out: Place,
        fine: bool = False,
        routes: Place | None = None,
        residual: Place | None = None,
    ) -> None:
        if isinstance(matrix, ShortMatrix):
            self._short_matmul(x, matrix, out)
            return
        routed = routes.rows if routes else Strided({}, (0, 3), (0, 4))
        first = 0
        for run in matrix.runs:  # in order, so that each overwrites the padding of the one before
            own = rows if routes or matrix.picked is not None else min(run.rows, rows - first)
            tiles = run.tiles.reshape(-1, rows // LANES, run.tiles.shape[1]) if routes else run.tiles[None]
            picked = np.arange(math.ceil(own / LANES)) if matrix.picked is None else matrix.picked
            target = out.columns(first, first + own).rows
            bias = target._replace(address={"one": matrix.bias[first:].ctypes.data}, strides=(0, 4))
            start = residual.columns(first, first + own).rows if residual else bias
            if isinstance(run.layout, Form):
                form = FORMS.index(run.layout.compiled)
                zero = 0 if EMITTER.signed_codes and run.layout.value_bits == 8 else run.layout.zero
                table = (np.array(run.layout.table or [0] * 16) + zero).astype(np.uint8)
                inputs = self._rounded(x)
                self._calls.add(matmul.quantize_rows, form, x.rows, *inputs, threads_from=math.ceil(2 / x.head_count))
                call: tuple[Any, ...] = matmul.multiply_codes, form, table, tiles, picked, routed, *inputs
            else:
                call = matmul.multiply_floats, FLOAT_KINDS.index(run.layout), tiles, picked, routed, x.rows
            self._calls.add(*call, start, target, threads_from=ALWAYS)
            first += own

    def _short_matmul(self, x: Place, matrix: ShortMatrix, out: Place) -> None:
        assert (out.size, x.size // 2) == matrix.tiles.shape
        self._spare_rows = SHORT_BATCH
        pairs, steps = (
            rows._replace(shape=({"capacity": 1}, rows.shape[1]))
            for rows in (self._temporary(1, x.size // 2, np.int32), self._temporary(1, 1))
        )
        weights = matrix.tiles, matrix.scales, matrix.bias
        self._calls.add(matmul.shorten, x.rows, SHORT_BATCH, pairs, steps, threads_from=ALWAYS)
        self._calls.add(matmul.multiply_shorts, *weights, pairs, steps, out.rows, threads_from=ALWAYS)

    def store(self, k: Place, v: Place, state: KvCache, slots: Strided, out: Place) -> None:
        self._small(attention.append, k, v, slots)

    def cross_attention(
        self,
        q: Place,
        state: KvCache,
        scale: float,
        slots: Strided,
        out: Place,
        sinks: np.ndarray | None = None,
        selection: Place | None = None,
        group: int = 0,
    ) -> None:
        sinks = np.full(q.head_count, attention.LOWEST, np.float32) if sinks is None else sinks
        assert sinks.shape == (q.head_count,)
        width = attention.partial_width(q.size)
        self._partial_width = max(self._partial_width, width)
        shape = {"requests": 1}, {"threads": attention.PARTIAL_ROWS}, width
        strides = {"threads": 4 * attention.PARTIAL_ROWS * width}, 4 * width, 4
        partials = Strided({"scratch": 1}, shape, strides, layout="C")
        shaping = state.heads, float(scale), state.window, sinks, (selection or q).heads, group
        self._calls.add(attention.attend, q.heads, slots, *shaping, partials, out.heads, threads_from=ALWAYS)
        merging = state.heads, {"threads": 1}, sinks
        self._calls.add(attention.merge, slots, *merging, partials, out.heads, threads_from=NEVER)

    shared_attention = cross_attention  # they differ only in their slots

    def attention(self, k: Place, v: Place, state: KvCache, slots: Strided, out: Place, **others: Any) -> None:
        """Whether a token sees those after it is up to its slot."""
        self.store(k, v, state, slots, out)
        self.cross_attention(state=state, slots=slots, out=out, **others)

    def select(
        self,
        q: Place,
        x: Place,
        weight: np.ndarray,
        eps: float,
        count: int,
        group: int,
        state: KvCache,
        slots: Strided,
        out: Place,
    ) -> None:
        self.store(x, x, state, slots, out)
        pairs = (x.size - q.size) // 2
        self._calls.add(history.select, q.heads, slots, group, pairs, weight, float(eps), out.heads, threads_from=2)

    def causal_convolution(
        self, x: Place, weights: np.ndarray, dilation: int, state: KvCache, slots: Strided, out: Place
    ) -> None:
        self.store(x, x, state, slots, out)
        self._small(history.convolve, slots, weights, dilation, out)

    def full_attention(self, q: Place, k: Place, v: Place, out: Place) -> None:
        cache = KvCache("", k.head_count, k.size)
        assert not self.stateful and self._encoder_cache in (None, cache)
        self._encoder_cache = cache
        self.attention(k, v, cache, _slots(0), out, q=q, scale=k.size**-0.5)

    def gated_delta(
        self,
        qkv: Place,
        b: Place,
        a: Place,
        conv: np.ndarray,
        decay_rate: np.ndarray,
        dt_bias: np.ndarray,
        state: DeltaMemory,
        slots: Strided,
        out: Place,
    ) -> None:
        assert state.key_size % 2 == 0 and state.value_size % LANES == 0
        scratch = self._temporary(1, 2 * state.key_heads * state.key_size)
        shared = state.key_heads, slots, scratch
        weights = conv, decay_rate, dt_bias, state.key_head_of
        self._calls.add(delta.queries_and_keys, qkv.rows, conv, *shared, threads_from=ALWAYS)
        self._calls.add(delta.recur, qkv.rows, b.rows, a.rows, *weights, *shared, out.heads, threads_from=ALWAYS)

    def route(self, scores: Place, active: int, normalize: bool, out: Place) -> None:
        chosen = self._arena.place((active, 3), self._now, self._now)
        self._small(pointwise.choose_experts, scores, normalize, chosen)
        self._calls.add(pointwise.sort_routes, chosen.rows, scores.size, out.rows, threads_from=NEVER)

    def dispatch(self, x: Place, routes: Place, out: Place) -> None:
        self._small(pointwise.dispatch, x.rows, routes.rows, pointwise.TOKEN, out.rows)

    def expert_rows(self, table: np.ndarray, routes: Place, out: Place) -> None:
        self._small(pointwise.dispatch, table, routes.rows, pointwise.EXPERT, out.rows)

    def combine(self, x: Place, routes: Place, out: Place) -> None:
        self._small(pointwise.combine, x.rows, routes.rows, out.rows)


def _slots(number: int) -> Strided:
    """Those of the stateful step with this number."""
    row = 8 * len(SLOT)
    return Strided({"slots": 1, "requests": number * row}, ({"requests": 1}, len(SLOT)), (row, 8), np.int64, "C")


def _as_shape(place: Place, shape: tuple[int, ...]) -> Place:
    assert place.head_count == 1 or place.head_stride == place.size, "heads with gaps between them cannot be flattened"
    count, size = (1, *shape)[-2:]
    return place._replace(head_count=count, size=size, head_stride=size)


def _viewed(step: Value, source: Place) -> Place:
    if step.op == "reshape":
        return _as_shape(source, step.shape)
    taken: range = step.arguments["taken"]
    if len(step.shape) == 1:
        return source.columns(taken.start, taken.start + len(taken))
    offset = source.offset + taken.start * source.head_stride
    return source._replace(offset=offset, head_count=len(taken), head_stride=taken.step * source.head_stride)
