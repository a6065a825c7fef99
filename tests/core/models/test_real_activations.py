"""The kernels on real matrices and the activations that really reach them, which have outliers that the toy lacks."""

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

from core import Detail
from core.weights.stored import Stored
from tests.support.models import SMOLLM, SMOLVLM, through_transformers
from tests.support.operations import CPU, REFERENCE, both, error, times
from tests.support.reference import our_logits
from tests.support.toy import asking
from ui.chat.page import FOLDER

pytestmark = pytest.mark.real


def traffic(name, wanted, *parts):
    """The weight and the input of some linear layers, as the model reads a prompt."""
    loaded, seen = through_transformers(name), []
    for key, module in loaded.model._module.named_modules():
        if isinstance(module, torch.nn.Linear) and any(piece in key for piece in wanted):
            module.register_forward_pre_hook(lambda own, x: seen.append((own.weight, x[0].flatten(0, -2)[:64])))
    our_logits(
        loaded.model, loaded.prompts.build(asking(*parts, detail=Detail(picture_tokens=100).over(loaded.detail)), 1000)
    )
    return seen


@pytest.fixture(scope="module", params=["language", "vision"])
def layers(request):
    if request.param == "language":
        return traffic(SMOLLM, ["layers.2.", "layers.11.", "layers.28."], "Why is the sky blue?")
    return traffic(SMOLVLM, ["encoder.layers.0.", "encoder.layers.11."], FOLDER / "cat.jpg")


def test_the_activations_do_have_outliers(layers):
    assert max(float((x.abs().amax(1) / x.square().mean(1).sqrt()).max()) for _, x in layers) > 15


@pytest.mark.parametrize("kind", [Kind.Q4_0, Kind.Q5_1, Kind.Q8_0, Kind.F16])
def test_matmuls_lose_no_more_than_rounding_to_q8_0(layers, kind):
    for weight, x in layers:
        stored = Stored.of(weight.numpy()).converted(kind)
        rounded = gguf.dequantize(gguf.quantize(x.numpy(), Kind.Q8_0), Kind.Q8_0)
        allowed = 1.1 * error(times(REFERENCE, rounded, stored), times(REFERENCE, x, stored))
        assert both(CPU, times, x, stored) < (1e-5 if kind == Kind.F16 else allowed)


def test_16_bit_matmuls_lose_under_half_of_what_bfloat16_would(layers):
    for weight, x in layers:
        stored = Stored.of(weight.numpy()).converted(Kind.F16)
        in_bfloat16 = error(times(REFERENCE, x.bfloat16().float(), stored), times(REFERENCE, x, stored))
        assert both(CPU, times, x, stored, bulk=True) < in_bfloat16 / 2
