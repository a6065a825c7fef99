"""Each GPU kernel against the PyTorch reference."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

from core.kernels import ops
from core.kernels.check import checks_for, distance, random_matrix
from core.kernels.ops import DeltaMemory, KvCache
from core.models.layers import gated_mlp
from core.models.weights import Weights
from core.weights.lora import LowRank
from tests.support.operations import (
    CPU,
    DEVICE,
    KINDS,
    ON_GPU,
    REFERENCE,
    attended,
    both,
    computed,
    delta_results,
    error,
    layer_results,
    normal,
    through_experts,
    times,
)

pytestmark = pytest.mark.triton
ONE_OF_EACH_FORM = [Kind.Q4_0, Kind.Q4_K, Kind.Q2_K, Kind.Q3_K, Kind.IQ4_XS, Kind.IQ2_XS, Kind.Q5_0, Kind.Q5_K]
ONE_OF_EACH_FORM += [Kind.Q6_K, Kind.Q8_0, Kind.F16, Kind.BF16, Kind.F32]


def named(kind):
    return kind.name


@pytest.mark.parametrize("kind", KINDS, ids=named)
def test_the_gpu_holds_the_same_weights_as_the_cpu_in_the_bytes_that_it_planned(kernels, kind):
    stored, rows = random_matrix(kind, 21, 512), [20, *range(21)]
    matrix = kernels.matrix(stored)
    is_rounded = kind in (Kind.Q4_K, Kind.Q5_K, Kind.Q6_K)  # the GPU multiplies their two scales into one half
    assert error(matrix.lookup(rows), CPU.matrix(stored).lookup(rows)) < (5e-4 if is_rounded else 1e-6)
    assert matrix.runs[0].tiles.nbytes * 21 // 32 == kernels.bytes_for(stored)


@pytest.mark.parametrize("tokens", [1, 2, 7, 37, 150])
@pytest.mark.parametrize("kind", ONE_OF_EACH_FORM, ids=named)
def test_matmuls_match(kernels, kind, tokens):
    stored, x = random_matrix(kind, 37, 2304), normal(tokens, 2304)
    x[:, 77] *= 30
    weights = kernels.matrix(stored).lookup(list(range(37))).cpu().numpy()
    assert error(times(kernels, x, stored), x @ weights.T) < (2e-4 if tokens < 8 else 1e-3)


@pytest.mark.parametrize("tokens", [3, 37])
def test_huge_tiny_and_silent_tokens_keep_their_own_precision(kernels, tokens):
    stored, x = random_matrix(Kind.Q8_0, 32, 96), normal(tokens, 96)
    x[:3] *= [[1e9], [1e-9], [0]]
    ours = times(kernels, x, stored)
    assert max(map(error, ours[:2], times(REFERENCE, x, stored))) < 1e-3
    assert not ours[2].any()


@pytest.mark.parametrize("tokens", [3, 37])
@pytest.mark.parametrize("bias", [None, normal(74) * 100], ids=["", "biased"])
def test_parts_of_mixed_types_and_odd_sizes_stack_with_a_residual(kernels, tokens, bias):
    shapes = [(Kind.Q4_K, 32), (Kind.Q4_1, 20), (Kind.Q6_K, 16), (Kind.F16, 3), (Kind.F16, 3)]
    parts = [random_matrix(kind, rows, 256) for kind, rows in shapes]
    assert both(kernels, times, normal(tokens, 256), *parts, bias=bias, residual=normal(tokens, 74) * 100) < 2e-3


@pytest.mark.parametrize("tokens", [3, 37])
def test_float_widths_need_not_be_multiples_of_anything(kernels, tokens):
    assert both(kernels, times, normal(tokens, 113), random_matrix(Kind.BF16, 35, 113), rows=33) < 1e-3


@pytest.mark.parametrize("routes", [[3, 0, 3, 4], [0, *[3] * 200, *[4] * 9]], ids=["few", "many"])
@pytest.mark.parametrize("kind", [Kind.Q4_K, Kind.Q6_K, Kind.BF16], ids=named)
def test_experts_match(kernels, kind, routes):
    assert both(kernels, through_experts, random_matrix(kind, 5 * 48, 256), normal(len(routes), 256), routes) < 2e-3


@pytest.mark.parametrize("activation", [ops.silu, ops.gelu, lambda x: ops.gelu(x, tanh=True)])
def test_a_layer_with_adapters_beside_its_matrices_matches(kernels, activation):
    shapes = {"gate_proj": (32, 48), "up_proj": (32, 48), "down_proj": (48, 32)}
    tensors = {f"{name}.weight": random_matrix(Kind.F16, *shape) for name, shape in shapes.items()}
    changes = {"up_proj": LowRank(normal(4, 48), normal(32, 4))}

    def result(backend):
        weights = Weights("m", tensors, backend, changes=changes)
        return computed(backend, lambda x: x + gated_mlp(weights, x * 0.1, 32, activation), normal(3, 48))

    assert both(kernels, result) < 1e-3


def test_a_layer_takes_no_launch_for_its_norms_rotations_gates_and_residuals(kernels, monkeypatch):
    graphs = []
    compile_graph = kernels.compile
    monkeypatch.setattr(kernels, "compile", lambda graph: graphs.append(compile_graph(graph)) or graphs[-1])
    layer_results(kernels, [[1, 1]], 16, True, True, True)
    launched = [step.op for step in graphs[0].graph.steps if step.op not in ("slice", "reshape", "angles")]
    assert launched == ["matmul", "attention", "matmul", "matmul", "matmul"]


def test_a_token_outside_the_embedding_is_refused(kernels):
    with pytest.raises(IndexError):
        kernels.matrix(random_matrix(Kind.F16, 20, 32)).lookup([3, 20])


@pytest.mark.parametrize(
    ("size", "gated", "norms", "rotates"),
    [(24, False, False, True), (64, False, False, False), (256, True, True, True)],
)
def test_a_layer_matches_over_ragged_batches_and_across_pages(kernels, size, gated, norms, rotates):
    batches = [3, 5], [250, 1], [7, 1], [1, 1], [1, 30]
    assert both(kernels, layer_results, batches, size, gated, norms, rotates) < 4e-3


@pytest.mark.parametrize("window", [0, 5, 70])
def test_windows_and_tokens_that_see_each_other_match(kernels, large_tiles, window):
    steps = 1, 130, 150, 1, 250, 3, 20
    assert both(kernels, attended, steps, KvCache("", 2, 32, window), mutual_steps=(2, 6)) < 4e-3


@pytest.mark.parametrize(("taps", "key_size", "value_size"), [(4, 128, 128), (2, 48, 80), (6, 32, 48)])
def test_the_delta_rule_matches_in_any_chunks(kernels, taps, key_size, value_size):
    memory = DeltaMemory("", 2, key_size, 4, value_size, taps, tiled=taps == 4)
    assert both(kernels, delta_results, memory, (1, 2, 70 if ON_GPU else 9, 1)) < 1e-4


def test_candidates_hold_every_token_above_their_floor(kernels):
    logits = torch.randn(3, 20_001)
    logits[1, :300] += 10  # likely tokens have low ids
    logits[2, ::256] += 10  # all in one group
    found = kernels.candidates(logits.to(DEVICE))
    for row, ids, scores, floor in zip(logits.numpy(), *found, strict=True):
        assert np.array_equal(row[ids], scores) and len(set(ids)) == len(ids)
        assert np.delete(row, ids).max() <= floor
    assert ((found.logits > found.floor[:, None]).sum(1)[:2] > 40).all()


def test_an_overflow_reaches_the_candidates(kernels):
    logits = torch.randn(1, 5000)
    logits[0, 1234] = torch.nan
    assert not np.isfinite(kernels.candidates(logits.to(DEVICE)).logits).all()


def test_steps_go_on_without_graphs_once_a_capture_has_failed(kernels, large_tiles, monkeypatch, caplog):
    from core.kernels.gpu.program import GpuProgram

    captures, make = [], GpuProgram.__init__

    def with_a_stream(program, *arguments):
        make(program, *arguments)
        program._capture_stream = program._capture_stream or object()

    def failing(*_):
        captures.append(1)
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(GpuProgram, "__init__", with_a_stream)
    monkeypatch.setattr(GpuProgram, "_captured", failing)
    assert distance(kernels, checks_for([])["attention"]) < 0.005
    assert len(captures) == 1 and "without graphs" in caplog.text


@pytest.mark.parametrize("name", checks_for([Kind.Q4_K]))
def test_the_self_check_passes_with_room_to_spare(kernels, large_tiles, name):
    assert distance(kernels, checks_for([Kind.Q4_K])[name]) < 0.005
