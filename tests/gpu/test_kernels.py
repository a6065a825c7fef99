"""Each GPU kernel against its PyTorch twin."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

from core.kernels.backend import AttentionWeights, DeltaWeights, MlpWeights, Norm
from core.kernels.batch import Batch
from core.kernels.check import TWINS, distance, trials_for
from core.models.layers.weights import Adapted
from core.weights.random import random_matrix
from tests.gpu.conftest import DEVICE, ON_CARD
from tests.test_kernels import KERNELS, KINDS

pytestmark = pytest.mark.triton
ONE_OF_EACH_FORM = [Kind.Q4_0, Kind.Q4_K, Kind.Q2_K, Kind.Q3_K, Kind.IQ4_XS, Kind.IQ2_XS, Kind.Q5_0, Kind.Q5_K]
ONE_OF_EACH_FORM += [Kind.Q6_K, Kind.Q8_0, Kind.F16, Kind.BF16, Kind.F32]


def error(ours, reference):
    return float((ours.cpu() - reference).norm() / reference.norm())


def named(kind):
    return kind.name


@pytest.mark.parametrize("kind", KINDS, ids=named)
def test_the_card_holds_the_same_weights_in_the_same_bytes_as_the_cpu(kernels, kind):
    stored, rows = random_matrix(kind, 21, 512), [20, *range(21)]
    matrix = kernels.matrix(stored)
    assert error(matrix.lookup(rows), KERNELS.matrix(stored).lookup(rows)) < 1e-6
    assert matrix.runs[0].tiles.nbytes * 21 // 32 == kernels.bytes_for(stored) == KERNELS.bytes_for(stored)


@pytest.mark.parametrize("tokens", [1, 2, 7, 37, 150])
@pytest.mark.parametrize("kind", ONE_OF_EACH_FORM, ids=named)
def test_products_match(kernels, kind, tokens):
    stored, x = random_matrix(kind, 37, 2304), torch.randn(tokens, 2304)
    x[:, 77] *= 30
    exact = x @ KERNELS.matrix(stored).lookup(range(37)).T
    assert error(kernels.matrix(stored)(x.to(DEVICE)), exact) < (2e-4 if tokens < 8 else 1e-3)


@pytest.mark.parametrize("tokens", [3, 37])
def test_huge_tiny_and_silent_tokens_keep_their_own_precision(kernels, tokens):
    stored, x = random_matrix(Kind.Q8_0, 32, 96), torch.randn(tokens, 96)
    x[:3] *= torch.tensor([[1e9], [1e-9], [0]])
    ours, twin = kernels.matrix(stored)(x.to(DEVICE)), TWINS.matrix(stored)(x)
    assert max(map(error, ours[:2], twin[:2])) < 1e-3
    assert not ours[2].any()


@pytest.mark.parametrize("tokens", [3, 37])
def test_parts_of_mixed_types_and_odd_sizes_stack_with_a_bias(kernels, tokens):
    shapes = [(Kind.Q4_K, 32), (Kind.Q4_1, 20), (Kind.Q6_K, 16), (Kind.F16, 3), (Kind.F16, 3)]
    parts = [random_matrix(kind, rows, 256) for kind, rows in shapes]
    bias, x, residual = torch.randn(74) * 100, torch.randn(tokens, 256), torch.randn(tokens, 74) * 100
    ours = kernels.matrix(*parts, bias=bias)(x.to(DEVICE), residual=residual.to(DEVICE))
    assert error(ours, residual + TWINS.matrix(*parts, bias=bias)(x)) < 2e-3


@pytest.mark.parametrize("tokens", [3, 37])
def test_float_widths_need_not_be_multiples_of_anything(kernels, tokens):
    stored, x = random_matrix(Kind.BF16, 35, 113), torch.randn(tokens, 113)
    assert error(kernels.matrix(stored).first_rows(33)(x.to(DEVICE)), TWINS.matrix(stored)(x)[:, :33]) < 1e-3


@pytest.mark.parametrize("routes", [[0, 3, 3, 4], [0, *[3] * 200, *[4] * 9]], ids=["few", "many"])
@pytest.mark.parametrize("kind", [Kind.Q4_K, Kind.Q6_K, Kind.BF16], ids=named)
def test_experts_match(kernels, kind, routes):
    stored, x, chosen = random_matrix(kind, 5 * 48, 256), torch.randn(len(routes), 256), torch.tensor(routes)
    ours = kernels.matrix(stored).by_experts(x.to(DEVICE), 5, chosen.to(DEVICE))
    assert error(ours, TWINS.matrix(stored).by_experts(x, 5, chosen)) < 2e-3


def test_a_layer_with_adapters_beside_its_matrices_matches(kernels):
    shapes = [(64, 48), (4, 48), (64, 4), (48, 32), (4, 32), (48, 4)]
    stored, norm, x = [random_matrix(Kind.F16, *shape) for shape in shapes], torch.rand(48) / 8, torch.randn(3, 48)
    results = []
    for ops in (kernels, TWINS):
        matrices = list(map(ops.matrix, stored))
        weights = MlpWeights(Norm(norm.to(ops.device), 1e-6), Adapted(*matrices[:3]), Adapted(*matrices[3:]))
        results.append(ops.mlp_block(weights)(x.to(ops.device)))
    assert error(*results) < 1e-3


def test_a_token_outside_the_embedding_is_refused(kernels):
    with pytest.raises(IndexError):
        kernels.matrix(random_matrix(Kind.F16, 20, 32)).lookup([3, 20])


@pytest.mark.parametrize(
    ("size", "gated", "norms", "rotates"), [(24, False, 0, True), (64, False, 0, False), (256, True, 2, True)]
)
def test_a_layers_halves_match_over_ragged_batches_and_across_pages(kernels, size, gated, norms, rotates):
    shapes = [(size * (16 if gated else 10), 80), (80, 6 * size), (2 * 50, 80), (80, 50)]
    stored = [random_matrix(Kind.F16, *shape) for shape in shapes]
    norm_weight, head_norms = torch.rand(80) / 4, torch.randn(norms, size)
    steps = [(lengths, torch.randn(sum(lengths), 80)) for lengths in ([3, 5], [250, 1], [7, 1], [1, 1], [1, 30])]
    angles = torch.randn(251, 8)
    results = []
    for ops in (kernels, TWINS):
        qkv, out, gate_up, down = map(ops.matrix, stored)
        norm = Norm(norm_weight.to(ops.device), 1e-6)
        weights = AttentionWeights(norm, qkv, out, head_norms.to(ops.device), 6, 2, size, gated, rotates)
        attention, mlp = ops.attention_block(weights), ops.mlp_block(MlpWeights(norm, gate_up, down))
        states = [attention.new_state(), attention.new_state()]
        batches = [
            (x.to(ops.device), Batch(lengths, angles[: len(x)].cos(), angles[: len(x)].sin())) for lengths, x in steps
        ]
        attention.remember(*batches[0], states)
        results.append([mlp(attention(x, batch, states)) for x, batch in batches[1:]])
    assert max(map(error, *results)) < 4e-3


@pytest.mark.parametrize(("taps", "key_size", "value_size"), [(4, 128, 128), (2, 48, 80), (6, 32, 48)])
def test_the_delta_rule_matches_in_any_chunks(kernels, taps, key_size, value_size):
    channels = 2 * 2 * key_size + 4 * value_size
    tensors = {
        "conv": torch.randn(taps, channels),
        "decay_rate": -torch.rand(4) * 4,
        "dt_bias": torch.randn(4),
        "norm": torch.randn(value_size),
        "key_head_of": torch.arange(4) % 2,
    }
    weights = DeltaWeights(**tensors, key_heads=2, key_size=key_size, eps=1e-6)
    on_card = replace(weights, **{name: tensor.to(DEVICE) for name, tensor in tensors.items()})
    ours, theirs = on_card.new_state(), weights.new_state()
    for tokens in (1, 2, 70 if ON_CARD else 9, 1):
        x = torch.randn(tokens, channels + 4 * value_size + 8)
        assert error(kernels.gated_delta(x.to(DEVICE), on_card, ours), TWINS.gated_delta(x, weights, theirs)) < 1e-4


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


def test_steps_go_on_without_graphs_once_a_capture_has_failed(kernels, monkeypatch, caplog):
    from core.kernels.gpu.stack import CardStack

    captures, make = [], CardStack.__init__

    def with_a_stream(stack, *arguments):
        make(stack, *arguments)
        stack._capture_stream = stack._capture_stream or object()

    def failing(*_):
        captures.append(1)
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(CardStack, "__init__", with_a_stream)
    monkeypatch.setattr(CardStack, "_captured", failing)
    assert distance(kernels, trials_for([])["layers"]) < 0.005
    assert len(captures) == 1 and "without graphs" in caplog.text


@pytest.mark.parametrize("name", trials_for([Kind.Q4_K]))
def test_the_self_check_passes_with_room_to_spare(kernels, large_tiles, name):
    assert distance(kernels, trials_for([Kind.Q4_K])[name]) < 0.005
