"""Each CPU kernel against its PyTorch twin, and each GGUF type against the gguf library."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

from core.kernels.backend import AttentionWeights, DeltaWeights, MlpWeights, Norm
from core.kernels.batch import Batch
from core.kernels.cpu.backend import CpuBackend
from core.kernels.state import DeltaState
from core.kernels.twins import TorchBackend
from core.weights.forms import FLOAT_KINDS
from core.weights.random import random_matrix
from core.weights.stored import Stored

KERNELS, TWINS = CpuBackend(), TorchBackend(torch.device("cpu"), torch.float32)
QUANTISED = list(gguf.quants._type_traits.keys() - set(FLOAT_KINDS))
KINDS = sorted([*QUANTISED, *FLOAT_KINDS])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error(ours, reference):
    return float((ours - reference).norm() / reference.norm())


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_packing_keeps_the_weights(kind):
    stored = random_matrix(kind, 21, 512)
    assert error(KERNELS.matrix(stored).lookup(range(21)), torch.from_numpy(stored.floats())) < 0.008


@pytest.mark.parametrize(
    "kind", [Kind.Q4_0, Kind.Q4_1, Kind.Q5_0, Kind.Q5_1, Kind.Q8_0, Kind.IQ4_NL, Kind.MXFP4, *FLOAT_KINDS]
)
def test_types_with_plain_scales_are_packed_exactly(kind):
    stored = random_matrix(kind, 16, 64)
    assert np.array_equal(KERNELS.matrix(stored).lookup(range(16)), stored.floats())


@pytest.mark.parametrize(
    ("kind", "bits"),
    [
        (Kind.IQ1_S, 4.5),
        (Kind.IQ2_XS, 5),
        (Kind.IQ3_XXS, 4.5),
        (Kind.MXFP4, 4.5),
        (Kind.Q4_K, 5),
        (Kind.IQ4_XS, 4.5),
        (Kind.Q6_K, 7),
        (Kind.Q8_0, 8.5),
        (Kind.BF16, 16),
        (Kind.F16, 16),
    ],
)
def test_weights_are_not_widened(kind, bits):
    stored = random_matrix(kind, 16, 256)
    assert KERNELS.matrix(stored).runs[0].tiles.nbytes == KERNELS.bytes_for(stored) == stored.size * bits / 8


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
@pytest.mark.parametrize("tokens", [1, 7, 111])
def test_products_are_exact_for_inputs_that_bytes_can_hold(kind, tokens):
    matrix = KERNELS.matrix(random_matrix(kind, 21, 512))
    x = torch.randint(-127, 128, (tokens, 16, 32)).float()
    x[:, :, 5] = 127
    x[0, 0], x[0, 1] = 127, -127  # the sums that would overflow first
    x = (x * torch.rand(tokens, 16, 1)).flatten(1)
    assert error(matrix(x), x @ matrix.lookup(range(21)).T) < 1e-5


@pytest.mark.parametrize("kind", [Kind.Q4_0, Kind.Q5_0, Kind.Q8_0])
def test_the_largest_codes_do_not_overflow(kind):
    weights = np.ones((16, 32))
    weights[:, 0] = -1
    stored, x = Stored.of(weights).converted(kind), torch.ones(1, 32)
    assert error(KERNELS.matrix(stored)(x), TWINS.matrix(stored)(x)) < 1e-5


@pytest.mark.parametrize("byte", [0, 255])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_extreme_six_bit_codes_do_not_overflow(byte, sign):
    block = np.array([[*[byte] * 192, *[1] * 16, 0, 0x3C]], np.uint8)  # all scales are 1
    stored, x = Stored(1, 256, Kind.Q6_K, lambda *_: block), torch.full((1, 256), float(sign))
    assert float(KERNELS.matrix(stored)(x)) == pytest.approx(sign * 256 * (31 if byte else -32))


def test_outliers_cost_no_more_than_in_q8_0_and_silent_tokens_stay_silent():
    stored, x = random_matrix(Kind.Q4_K, 32, 1024), torch.randn(5, 1024)
    x[:, 77] *= 300
    x[3] = 0
    ours, twin = KERNELS.matrix(stored)(x), TWINS.matrix(stored)
    rounded = torch.from_numpy(Stored.of(x.numpy()).converted(Kind.Q8_0).floats())
    assert error(ours, twin(x)) < 1.1 * error(twin(rounded), twin(x))
    assert not ours[3].any()


def test_parts_of_mixed_types_and_odd_sizes_stack_with_a_bias():
    shapes = [(Kind.Q4_K, 32), (Kind.Q4_1, 20), (Kind.Q6_K, 16), (Kind.F16, 3), (Kind.F16, 3)]
    parts, bias, x = [random_matrix(kind, rows, 256) for kind, rows in shapes], torch.randn(74), torch.randn(9, 256)
    assert error(KERNELS.matrix(*parts, bias=bias)(x), TWINS.matrix(*parts, bias=bias)(x)) < 0.01


@pytest.mark.parametrize("kind", [Kind.Q4_K, Kind.Q6_K, Kind.BF16])
def test_experts_match(kind):
    stored, x = random_matrix(kind, 5 * 32, 256), torch.randn(110, 256)
    routes = 5, torch.tensor([0, *[3] * 100, *[4] * 9])
    assert error(KERNELS.matrix(stored).by_experts(x, *routes), TWINS.matrix(stored).by_experts(x, *routes)) < 0.01


def test_float_widths_need_not_be_multiples_of_anything():
    stored, x = random_matrix(Kind.BF16, 35, 113), torch.randn(3, 113)
    assert error(KERNELS.matrix(stored)(x), TWINS.matrix(stored)(x)) < 1e-5


@pytest.mark.parametrize("kind", [Kind.F16, Kind.BF16, Kind.Q8_0])
@pytest.mark.parametrize("tokens", [1, 223])
def test_bulk_products_match(kind, tokens):
    stored, bias, x = random_matrix(kind, 48, 1120), torch.randn(48), torch.randn(tokens, 1120)
    x[0, 7], x[1:2] = 300, 0
    ours, twin = KERNELS.bulk_matrix(stored, bias)(x), TWINS.bulk_matrix(stored, bias)(x)
    assert max(map(error, ours, twin)) < (0.02 if kind == Kind.Q8_0 else 1e-3)


@pytest.mark.parametrize("row", [np.ones(4304), -np.ones(4304), np.eye(4304)[5], np.arange(4304) < 2])
def test_a_row_times_itself_does_not_overflow_in_16_bits(row):
    stored = Stored.of(np.tile(row, (16, 1))).converted(Kind.F16)
    x = torch.from_numpy(stored.floats())
    assert error(KERNELS.bulk_matrix(stored, None)(x), x @ x.T) < 2e-3


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("rms_norm", lambda: (torch.randn(5, 3, 72), torch.randn(72), 1e-6)),
        ("layer_norm", lambda: (torch.randn(5, 72) + 3, torch.randn(72), torch.randn(72), 1e-6)),
        ("swiglu", lambda: (torch.randn(5, 150) * 40,)),
        ("gelu_tanh", lambda: (torch.randn(5, 75) * 10,)),
        ("rotary", lambda: (torch.randn(5, 3, 72), torch.randn(5, 18), torch.randn(5, 18))),
    ],
)
def test_small_steps_match(name, arguments):
    values = arguments()
    expected = getattr(TWINS, name)(*values)
    torch.testing.assert_close(getattr(KERNELS, name)(*values), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("threads", [1, 16])
def test_causal_attention_matches_across_pages(threads, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: threads)  # many threads share out the pages
    ours, theirs = KERNELS.attention_state(2, 64), TWINS.attention_state(2, 64)
    for tokens in (1, 130, 125, 1, 200, 3, 1):
        q, k, v = torch.randn(tokens, 6, 64) * 3, torch.randn(tokens, 2, 64), torch.randn(tokens, 2, 64)
        assert error(KERNELS.attend(q, k, v, ours), TWINS.attend(q, k, v, theirs)) < 2e-3


@pytest.mark.parametrize(("gated", "norms", "rotates"), [(False, 0, True), (False, 0, False), (True, 2, True)])
def test_a_layers_halves_match_over_a_ragged_batch(gated, norms, rotates):
    norm, head_norms = Norm(torch.rand(80) / 8, 1e-6), torch.randn(norms, 24)
    shapes = [(24 * (12 if gated else 6) + 2 * 48, 80), (80, 144), (2 * 50, 80), (80, 50)]
    stored = [random_matrix(Kind.F16, *shape) for shape in shapes]
    x, cos, sin = torch.randn(8, 80), torch.rand(8, 8), torch.rand(8, 8)
    results = []
    for ops in (KERNELS, TWINS):
        qkv, out, gate_up, down = map(ops.matrix, stored)
        attention = ops.attention_block(AttentionWeights(norm, qkv, out, head_norms, 6, 2, 24, gated, rotates))
        states = [attention.new_state(), attention.new_state()]
        attention.remember(x.flip(0), Batch([3, 5], cos, sin), states)
        results.append(ops.mlp_block(MlpWeights(norm, gate_up, down))(attention(x, Batch([7, 1], cos, sin), states)))
    assert error(*results) < 2e-3


def test_a_fine_head_loses_next_to_nothing_to_an_outlier():
    stored, x = random_matrix(Kind.Q8_0, 40, 256), torch.randn(3, 256)
    x[:, ::32] = 100
    exact, head = TWINS.matrix(stored)(x)[:, :35], KERNELS.matrix(stored)
    assert error(head.first_rows(35, fine=True)(x), exact) < error(head.first_rows(35)(x), exact) / 50


def test_full_attention_matches_with_heads_of_72():
    q, k, v = torch.randn(3, 300, 2, 72)
    assert error(KERNELS.attend(q, k, v, None), TWINS.attend(q, k, v, None)) < 2e-3


def test_the_delta_rule_matches_in_any_chunks():
    channels = 2 * 2 * 32 + 6 * 48
    weights = DeltaWeights(
        torch.randn(4, channels), -torch.rand(6) * 4, torch.randn(6), torch.randn(48), torch.arange(6) % 2, 2, 32, 1e-6
    )
    ours, theirs = (DeltaState(torch.zeros(3, channels), torch.zeros(6, 32, 48)) for _ in range(2))
    for tokens in (1, 2, 150, 1):
        x = torch.randn(tokens, channels + 6 * 48 + 12)
        assert error(KERNELS.gated_delta(x, weights, ours), TWINS.gated_delta(x, weights, theirs)) < 1e-4
