"""Each CPU kernel against the PyTorch reference, and each GGUF type against the gguf library."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from core.kernels import ops
from core.kernels.backend import Span
from core.kernels.check import random_matrix
from core.kernels.cpu.calls import Calls
from core.kernels.cpu.jit import kernel
from core.kernels.ops import DeltaMemory, KvCache, Rotary
from core.weights.forms import FLOAT_KINDS
from core.weights.stored import Stored
from tests.support.operations import (
    CPU,
    KINDS,
    REFERENCE,
    attended,
    both,
    compiled,
    computed,
    delta_results,
    error,
    layer_results,
    normal,
    through_experts,
    times,
)

PLAIN_KINDS = Kind.Q4_0, Kind.Q4_1, Kind.Q5_0, Kind.Q5_1, Kind.Q8_0, Kind.IQ4_NL, Kind.MXFP4


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_tiling_keeps_the_weights(kind):
    stored = random_matrix(kind, 21, 512)
    assert error(CPU.matrix(stored).lookup(range(21)), stored.floats()) < 0.008


@pytest.mark.parametrize("kind", [*PLAIN_KINDS, Kind.Q4_K, Kind.Q5_K, Kind.Q6_K, *FLOAT_KINDS])
def test_the_usual_types_are_tiled_exactly(kind):
    stored = random_matrix(kind, 16, 256)
    assert np.array_equal(CPU.matrix(stored).lookup(range(16)), stored.floats())


@pytest.mark.parametrize(
    ("kind", "bits"),
    [
        (Kind.IQ1_S, 4.5),
        (Kind.IQ2_XS, 5),
        (Kind.IQ3_XXS, 4.5),
        (Kind.MXFP4, 4.5),
        (Kind.Q4_K, 4.625),
        (Kind.IQ4_XS, 4.5),
        (Kind.Q6_K, 6.5625),
        (Kind.Q8_0, 8.5),
        (Kind.BF16, 16),
        (Kind.F16, 16),
    ],
)
def test_weights_are_not_widened(kind, bits):
    stored = random_matrix(kind, 16, 256)
    assert CPU.matrix(stored).runs[0].tiles.nbytes == CPU.bytes_for(stored) == stored.size * bits / 8


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
@pytest.mark.parametrize("tokens", [1, 7, 111])
def test_matmuls_are_exact_for_inputs_that_bytes_can_hold(kind, tokens):
    stored, rng = random_matrix(kind, 21, 512), np.random.default_rng(0)
    x = rng.integers(-127, 128, (tokens, 16, 32)).astype(np.float32)
    x[:, :, 5] = 127
    x[0, 0], x[0, 1] = 127, -127  # the sums that would overflow first
    x = (x * rng.random((tokens, 16, 1), np.float32)).reshape(tokens, -1)
    assert error(times(CPU, x, stored), x @ CPU.matrix(stored).lookup(range(21)).T) < 1e-5


@pytest.mark.parametrize("kind", [Kind.Q4_0, Kind.Q5_0, Kind.Q8_0])
def test_the_largest_codes_do_not_overflow(kind):
    weights = np.ones((16, 32))
    weights[:, 0] = -1
    assert both(CPU, times, np.ones((1, 32), np.float32), Stored.of(weights).converted(kind)) < 1e-5


@pytest.mark.parametrize("byte", [0, 255])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_extreme_six_bit_codes_do_not_overflow(byte, sign):
    block = np.array([[*[byte] * 192, *[1] * 16, 0, 0x3C]], np.uint8)  # all scales are 1
    stored, x = Stored(1, 256, Kind.Q6_K, lambda *_: block), np.full((1, 256), sign, np.float32)
    assert times(CPU, x, stored).item() == pytest.approx(sign * 256 * (31 if byte else -32))


@pytest.mark.parametrize(("byte", "value"), [(0x77, 6), (0xFF, -6)])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_extreme_mxfp4_codes_do_not_overflow(byte, value, sign):
    block = np.array([[127, *[byte] * 16]], np.uint8)  # its scale is 1
    stored, x = Stored(1, 32, Kind.MXFP4, lambda *_: block), np.full((1, 32), sign, np.float32)
    assert times(CPU, x, stored).item() == pytest.approx(sign * 32 * value)


def test_outliers_cost_no_more_than_in_q8_0_and_silent_tokens_stay_silent():
    stored, x = random_matrix(Kind.Q4_K, 32, 1024), normal(5, 1024)
    x[:, 77] *= 300
    x[3] = 0
    ours, exact = times(CPU, x, stored), times(REFERENCE, x, stored)
    rounded = Stored.of(x).converted(Kind.Q8_0).floats()
    assert error(ours, exact) < 1.1 * error(times(REFERENCE, rounded, stored), exact)
    assert not ours[3].any()


@pytest.mark.parametrize("start", [{"bias": normal(74)}, {"residual": 30 * normal(9, 74)}], ids=["bias", "residual"])
def test_parts_of_mixed_types_and_odd_sizes_stack_with_a_bias_or_a_residual(start):
    shapes = [(Kind.Q4_K, 32), (Kind.Q4_1, 20), (Kind.Q6_K, 16), (Kind.F16, 3), (Kind.F16, 3)]
    assert both(CPU, times, normal(9, 256), *(random_matrix(kind, rows, 256) for kind, rows in shapes), **start) < 0.01


@pytest.mark.parametrize("kind", [Kind.Q4_K, Kind.Q6_K, Kind.BF16])
def test_experts_match(kind):
    assert (
        both(CPU, through_experts, random_matrix(kind, 5 * 32, 256), normal(110, 256), [4] * 9 + [3] * 100 + [0]) < 0.01
    )


def test_float_widths_need_not_be_multiples_of_anything():
    assert both(CPU, times, normal(3, 113), random_matrix(Kind.BF16, 35, 113)) < 1e-5


@pytest.mark.parametrize("kind", [Kind.F16, Kind.BF16, Kind.Q8_0])
@pytest.mark.parametrize("tokens", [1, 223])
def test_bulk_matmuls_match(kind, tokens):
    stored, x = random_matrix(kind, 48, 1120), normal(tokens, 1120)
    x[0, 7], x[1:2] = 300, 0
    ours, exact = (times(backend, x, stored, bias=normal(48), bulk=True) for backend in (CPU, REFERENCE))
    assert max(map(error, ours, exact)) < (0.02 if kind == Kind.Q8_0 else 1e-3)


@pytest.mark.parametrize("row", [np.ones(4304), -np.ones(4304), np.eye(4304)[5], np.arange(4304) < 2])
def test_a_row_times_itself_does_not_overflow_in_16_bits(row):
    stored = Stored.of(np.tile(row, (16, 1))).converted(Kind.F16)
    x = stored.floats()
    assert error(times(CPU, x, stored, bulk=True), x @ x.T) < 2e-3


SMALL_OPERATIONS = {
    "rms_norm": lambda x, vector: ops.rms_norm(x.heads(72), vector(72), 1e-6),
    "layer_norm": lambda x, vector: ops.layer_norm(x + ops.sigmoid(x) * 6, vector(216), vector(216), 1e-6),
    "swiglu": lambda x, _: ops.silu(x[:75] * 40) * (x[75:150] * 40),
    "gelu_tanh": lambda x, _: ops.gelu(x * 10, tanh=True),
    "gelu": lambda x, _: ops.gelu(x * 3),
    "rope": lambda x, _: ops.rope(x.heads(72)[1:], Rotary(normal(18))),
    "heads times a number": lambda x, _: x.heads(72) * x[:1],
    "concat": lambda x, _: ops.concat(x[5:] * x[:1], x[:3] * x[3:6]),
}


@pytest.mark.parametrize("name", SMALL_OPERATIONS)
def test_small_operations_match(name):
    def on(backend):
        def forward(x):
            return SMALL_OPERATIONS[name](x, lambda size: backend.vector(normal(size)))

        return computed(backend, forward, normal(5, 216), positions=normal(5, 1))

    np.testing.assert_allclose(on(CPU), on(REFERENCE), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("threads", [1, 16])
@pytest.mark.parametrize("window", [0, 5, 200])
def test_attention_matches_across_pages(threads, window, monkeypatch):
    monkeypatch.setattr("numba.get_num_threads", lambda: threads)  # many threads share out the pages
    assert both(CPU, attended, (1, 130, 125, 1, 200, 3, 1, 20), KvCache("", 2, 64, window), mutual_steps=(2, 7)) < 2e-3


@pytest.mark.parametrize("backend", [CPU, REFERENCE], ids=lambda backend: backend.key)
def test_a_sliding_cache_keeps_little_more_than_its_window_and_resumes_from_that(backend):
    x = normal(3000, 16)
    program = compiled(backend, lambda x: ops.attention(*[x.heads(16)] * 3, KvCache("own", 1, 16, 100)), x)
    states, resumed = program.new_states(), program.new_states()
    *_, last = (program(chunk, spans=[Span(50, states)])[0] for chunk in np.split(x, 60))
    assert len(states["own"].keys) * states["own"].page <= 512
    resumed["own"].restore(states["own"].save(back=20))
    assert error(program(x[-20:], spans=[Span(20, resumed)])[0], last[-20:]) < 1e-5


@pytest.mark.parametrize(
    ("gated", "norms", "rotates"), [(False, False, True), (False, False, False), (True, True, True)]
)
def test_a_layer_matches_over_a_ragged_batch(gated, norms, rotates):
    assert both(CPU, layer_results, [[3, 5], [7, 1]], 24, gated, norms, rotates) < 2e-3


def test_a_fine_head_loses_next_to_nothing_to_an_outlier():
    stored, x = random_matrix(Kind.Q8_0, 40, 256), normal(3, 256)
    x[:, ::32] = 100
    assert both(CPU, times, x, stored, rows=35, fine=True) < both(CPU, times, x, stored, rows=35) / 50


def test_full_attention_matches_with_heads_of_72():
    def forward(*qkv):
        return ops.full_attention(*(x.heads(72) for x in qkv))

    assert both(CPU, computed, forward, *normal(3, 300, 144)) < 2e-3


def test_the_delta_rule_matches_in_any_chunks():
    assert both(CPU, delta_results, DeltaMemory("", 2, 32, 6, 48, 4, tiled=True), (1, 2, 150, 1)) < 1e-4


@kernel
def allocate(thread, threads, size, out):
    out[thread] = np.ones(size).sum()


def test_a_kernel_that_finds_no_memory_stops_the_step():
    calls, out = Calls(), np.zeros((2, 2))
    calls.add(allocate, 2**50, out[0], threads_from=0)
    calls.add(allocate, 1, out[1], threads_from=0)
    with pytest.raises(MemoryError):
        calls.run(tokens=1, capacity=1, arena=0, slots=0, requests=0, threads=2, scratch=0)
    assert not out.any()


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_a_tokens_products_are_the_same_to_the_bit_alone_and_among_many(kind):
    stored, x = random_matrix(kind, 16, 512), normal(50, 512)
    assert np.array_equal(times(CPU, x[:1], stored), times(CPU, x, stored)[:1])
