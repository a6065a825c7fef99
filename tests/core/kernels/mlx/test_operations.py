"""Each operation in MLX against the PyTorch reference, and how a Mac is planned for."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from core.kernels import ops
from core.kernels.check import checks_for, distance, random_matrix
from core.kernels.ops import DeltaMemory, KvCache, Rotary
from core.models import placement, planning
from core.request.errors import LoadError
from core.system.settings import ModelSettings
from core.weights.affine import Affine
from core.weights.stored import Stored
from tests.support.models import load
from tests.support.operations import (
    CPU,
    KINDS,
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

pytestmark = pytest.mark.mlx
AFFINE = [Affine(2, 32), Affine(3, 64), Affine(4, 64), Affine(5, 32), Affine(6, 128), Affine(8, 64)]
UNCHANGED = [Kind[name] for name in ("Q4_0", "Q4_1", "Q4_K", "Q5_0", "Q5_1", "Q5_K", "Q8_0", "IQ4_XS", "MXFP4", "F16")]


@pytest.mark.parametrize("kind", [*KINDS, *AFFINE], ids=lambda kind: kind.name)
def test_each_type_keeps_its_weights_and_multiplies(kernels, kind):
    stored = random_matrix(kind, 21, 512)
    matrix = kernels.matrix(stored)
    assert error(matrix.lookup(range(21)), stored.floats()) < (1e-6 if kind in (*UNCHANGED, *AFFINE) else 0.007)
    assert sum(x.nbytes for x in matrix.runs[0].arrays) == kernels.bytes_for(stored)
    assert both(kernels, times, normal(5, 512), stored) < 0.007


@pytest.mark.parametrize("kind", AFFINE, ids=lambda kind: kind.name)
def test_mlxs_own_types_run_on_the_cpu_too(kind):
    stored = random_matrix(kind, 21, 512)
    assert error(CPU.matrix(stored).lookup(range(21)), stored.floats()) < (0.007 if kind.bits == 8 else 1e-6)
    assert max(both(CPU, times, normal(tokens, 512), stored) for tokens in (1, 40)) < 0.01


def test_parts_of_mixed_types_stack_with_a_bias(kernels):
    parts = [random_matrix(kind, rows, 256) for kind, rows in [(Kind.Q4_K, 32), (Kind.Q8_0, 20), (Kind.F16, 3)]]
    assert both(kernels, times, normal(3, 256), *parts, bias=normal(55), rows=54) < 1e-5


@pytest.mark.parametrize("routes", [[3, 0, 3, 4], [4, *[3] * 200, *[0] * 9]], ids=["few", "many"])
@pytest.mark.parametrize("kind", [Kind.Q4_K, Kind.MXFP4, Kind.BF16], ids=lambda kind: kind.name)
def test_experts_match(kernels, kind, routes):
    assert both(kernels, through_experts, random_matrix(kind, 5 * 48, 256), normal(len(routes), 256), routes) < 1e-5


def test_a_layer_matches_over_ragged_batches_as_its_cache_grows(kernels):
    assert both(kernels, layer_results, ([3, 5], [250, 1], [7, 1], [1, 1], [1, 30]), 64, True, True, True) < 1e-5


@pytest.mark.parametrize("window", [0, 5, 70])
def test_windows_and_tokens_that_see_each_other_match(kernels, window):
    steps = 1, 130, 150, 1, 250, 3, 20
    assert both(kernels, attended, steps, KvCache("", 2, 32, window), mutual_steps=(2, 6)) < 1e-5


@pytest.mark.parametrize(("taps", "key_size", "value_size"), [(4, 128, 128), (2, 48, 80)])
def test_the_delta_rule_matches_in_any_chunks(kernels, taps, key_size, value_size):
    memory = DeltaMemory("", 2, key_size, 4, value_size, taps, tiled=taps == 4)
    assert both(kernels, delta_results, memory, (1, 2, 70, 1)) < 1e-4


@pytest.mark.parametrize("positions", [[[7, 7]], [[900, 900], [3, 3]], [[4, 1], [4, 2]]], ids=["one", "two", "axes"])
@pytest.mark.parametrize(("pairs", "magnitude"), [(16, 1), (4, 1), (16, 1.3), (4, 1.3)])
def test_rotations_match(kernels, positions, pairs, magnitude):
    rotary = Rotary(ops.frequencies(1e4, 2 * pairs), np.arange(pairs) % 2, magnitude)
    x, at = normal(len(positions), 96), np.array(positions)
    assert both(kernels, computed, lambda x: ops.rope(x.heads(32), rotary), x, positions=at) < 1e-4


def test_candidates_hold_every_token_above_their_floor(kernels):
    logits = normal(2, 20_003)
    logits[1, :300] += 10
    logits[1, -1] = 20
    for row, ids, scores, floor in zip(logits, *kernels.candidates(kernels.joined([logits])), strict=True):
        assert np.array_equal(row[ids], scores) and len(set(ids)) == len(ids)
        assert np.delete(row, ids).max() <= floor and (scores >= floor).sum() >= 128
    logits[0, 1234] = np.nan
    assert not np.isfinite(kernels.candidates(kernels.joined([logits])).logits).all()


@pytest.mark.parametrize("name", checks_for([Kind.Q4_K]))
def test_the_self_check_passes_with_room_to_spare(kernels, name):
    assert distance(kernels, checks_for([Kind.Q4_K])[name]) < 1e-3


def test_a_token_outside_the_embedding_is_refused(kernels):
    with pytest.raises(IndexError):
        kernels.matrix(random_matrix(Kind.F16, 20, 32)).lookup([3, 20])


@pytest.fixture
def mac(mx, monkeypatch):
    """With 64 GB free, of which macOS lets the GPU use 3."""
    monkeypatch.setattr(placement, "_is_apple_silicon", lambda: True)
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 3 * 10**9})
    monkeypatch.setattr(placement, "gpu", placement.gpu.__wrapped__)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("", (), {"available": 64 * 10**9}))


@pytest.mark.usefixtures("mac")
def test_a_mac_takes_mlx_for_what_fits_in_the_gpus_share(mx):
    def plan(rows, **settings):
        tensors = {"layers.0.weight": Stored(rows, 2**15, Kind.Q4_K, None)}
        return planning.plan_for("m", tensors, ModelSettings(**{"device": "auto"} | settings), replacing=False)

    fitting, larger = plan(2**15), plan(2**17)
    assert (fitting.backend.key, fitting.backend.dtype, fitting.notes) == ("mlx", mx.float16, ())
    assert larger.backend.key == "cpu" and "so it runs on the CPU" in larger.notes[0]
    assert [plan(9, **own).backend.key for own in ({"device": "mps"}, {"dtype": "float32"})] == ["mlx", "pytorch"]
    with pytest.raises(LoadError, match="GPU memory"):
        plan(2**17, device="mlx")


def test_the_cpus_kernels_take_over_if_the_self_check_fails(mx, monkeypatch, tmp_path):
    monkeypatch.setenv("MULL_HOME", str(tmp_path))
    monkeypatch.setattr("core.kernels.mlx.operations.combine", lambda x, routes: x[:, 0, 0])
    loaded = load("demo", device="mlx")
    assert loaded.backend == "cpu" and "the experts came out wrong" in loaded.notes[0]
