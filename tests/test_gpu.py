"""The CUDA path: graphs for short runs, and flash-linear-attention for long ones where it is installed."""

from contextlib import closing

import numpy as np
import pytest
import torch

import core
from core.models.base import Chunk, Run
from tests import reference
from tests.reference import our_logits
from tests.test_logits import PARTS, load, prompt_of
from tests.toy import ANSWERS, Q8_0, TOY, request_for

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.mark.parametrize("chunk", [10**6, 7, 1])
@pytest.mark.parametrize("kind", ["text", "picture"])
@pytest.mark.parametrize("name", ["model", "odd"])
def test_logits_match_transformers(name, kind, chunk):
    prompt, exact = prompt_of(TOY / name, PARTS[kind]), reference.logits(TOY / name, PARTS[kind])
    single, brain, half = (
        our_logits(load(TOY / name, device="cuda", dtype=dtype).model, prompt, chunk)
        for dtype in ("float32", "bfloat16", "float16")
    )
    assert np.abs(single - exact[:, : single.shape[1]]).max() < 1e-3
    assert reference.divergence(brain, exact) < 0.01
    assert reference.divergence(half, exact) < 0.001


@pytest.mark.parametrize("name", ["model", "odd"])
@torch.inference_mode()
def test_requests_that_share_graphs_keep_their_own_states(name):
    model = load(TOY / name, device="cuda", dtype="float32").model
    texts = [[*range(first, first + 6)] for first in (10, 50, 90)]
    states = [model.new_state() for _ in texts]
    model.step([Run(Chunk([*text[:4], 9, 9]), s, rewindable=True) for text, s in zip(texts[:2], states, strict=False)])
    model.step([Run(Chunk(texts[2][:4]), states[2])])
    for state in states[:2]:
        model.rewind(state, 2)
    for at in (4, 5):
        outputs = model.step([Run(Chunk([text[at]]), state) for text, state in zip(texts, states, strict=True)])
    on_cpu = load(TOY / name, device="cpu", dtype="float32").model
    for text, output in zip(texts, outputs, strict=True):
        (expected,) = on_cpu.step([Run(Chunk(text), on_cpu.new_state())])
        np.testing.assert_allclose(output.logits, expected.logits, atol=1e-3)


@pytest.mark.parametrize("path", [TOY / "model", Q8_0], ids=["safetensors", "gguf"])
def test_known_answers_come_out_together_and_alone(path):
    rows = [row for row in ANSWERS if "video" not in row]
    with closing(core.load(str(path), device="cuda")) as engine:
        together = [stream.result() for stream in [engine.stream(request_for(row)) for row in rows]]
        alone = [engine.stream(request_for(row)).result() for row in rows]
    assert [reply.answer for reply in together] == [reply.answer for reply in alone] == [row["answer"] for row in rows]
    assert sum(reply.finished.usage.accepted_tokens for reply in alone) > 0
