"""Models that run through transformers. The toy and two real models are such too, if they are sent that way."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from core import Detail, Message, Request, Speed, Stopping, Thinking
from core.engine.local import LocalEngine
from core.models.base import Run
from core.models.locate import locate
from core.models.others.loading import load_other
from core.system.settings import ModelSettings
from tests.support import reference
from tests.support.clips import write_clip
from tests.support.models import SMOLLM, SMOLVLM, downloaded, through_transformers
from tests.support.toy import ANSWERS, GREEDY, MEDIA, TOY, asking, request_for, user
from ui.chat.page import FOLDER


@pytest.fixture(scope="module")
def toy():
    return load_other(locate(str(TOY / "model")), ModelSettings(), ())


@pytest.fixture(scope="module", params=["through transformers", "native"])
def smolvlm(request):
    """The same must hold either way."""
    if request.param == "native":
        return downloaded(SMOLVLM)
    return replace(through_transformers(SMOLVLM), identity="through transformers")


def test_requests_at_once_keep_their_own_state(toy):
    rows = [row for row in ANSWERS if "video" not in row and len(row["answer"] + row["reasoning"]) < 100]
    with closing(LocalEngine(toy, ModelSettings())) as engine:
        replies = [stream.result() for stream in [engine.stream(request_for(row)) for row in rows]]
    assert [(reply.reasoning, reply.answer) for reply in replies] == [(row["reasoning"], row["answer"]) for row in rows]


def test_pictures_read_one_at_a_time_equal_one_pass(toy):
    parts = ["See ", MEDIA / "red-top.png", " and ", MEDIA / "black-bottom.webp", "Well?"]
    ours = reference.our_logits(toy.model, toy.prompts.build(asking(*parts, detail=toy.detail), 1000), 5)
    assert np.abs(ours - reference.logits(TOY / "model", parts)[:, : ours.shape[1]]).max() < 1e-3


@torch.inference_mode()
def test_a_picture_can_be_abandoned_half_way(toy):
    _, picture, _ = toy.prompts.build(asking(MEDIA / "red-top.png", detail=toy.detail), 1000).segments
    answers, state = iter([False, True]), toy.model.new_state()
    toy.model.step([Run(next(toy.model.chunks(picture, None, 10)), state, abandoned=lambda: next(answers))])
    assert (list(answers), state.length) == ([], 0)


def test_a_model_with_free_sizes_is_held_to_the_budget(toy):
    view = toy.prompts.processor.view(
        user(MEDIA / "blue-left-large.jpg").attachments[0], Detail(picture_tokens=40).over(toy.detail)
    )
    assert 25 <= view.tokens <= 40


@pytest.mark.download
def test_smolvlm_is_held_to_the_budgets(smolvlm, tmp_path):
    def view(path, **detail):
        return smolvlm.prompts.processor.view(user(path).attachments[0], Detail(**detail).over(smolvlm.detail))

    picture = MEDIA / "blue-left-large.jpg"
    assert (
        view(picture, picture_tokens=100).tokens
        < 100
        < view(picture).tokens
        <= 384
        < view(picture, picture_tokens=2000).tokens
    )
    assert "it took 67" in view(picture, picture_tokens=10).notes[0]
    assert 300 < view(write_clip(tmp_path / "a.mp4", 600), video_tokens=400).tokens <= 400


@pytest.mark.download
def test_smolvlm_sees_a_photograph_and_a_typed_placeholder_stays_text(smolvlm):
    settings = {"detail": Detail(picture_tokens=100), "stopping": Stopping(max_tokens=12)}
    with closing(LocalEngine(smolvlm, ModelSettings())) as engine:
        reply = engine.stream(asking(FOLDER / "cat.jpg", "What animal is in the <image>?", **settings)).result()
    assert "cat" in reply.answer.lower()
    assert not reply.answer.startswith(" ")


@pytest.mark.parametrize("load", [through_transformers, downloaded])
@pytest.mark.download
def test_smollm_writes_what_transformers_writes(load):
    loaded, question = load(SMOLLM), "What is the capital of France?"
    request = Request([Message("user", question)], GREEDY, Thinking(enable_thinking=True), Stopping(max_tokens=16))
    with closing(LocalEngine(loaded, ModelSettings())) as engine:
        reply = engine.stream(request).result()
    chat = transformers.pipeline("text-generation", str(locate(SMOLLM).weights.path), dtype=torch.float32)
    expected = chat([{"role": "user", "content": question}], max_new_tokens=16, do_sample=False)
    assert reply.answer == expected[0]["generated_text"][-1]["content"]
    assert "enable_thinking has no effect" in reply.finished.notes[0]


@pytest.mark.download
def test_a_follow_up_does_not_read_the_picture_again(smolvlm):
    settings = {"sampling": GREEDY, "detail": Detail(picture_tokens=100), "stopping": Stopping(max_tokens=8)}
    first = [user(FOLDER / "coffee.jpg", "What is this?")]
    second = Request([*first, Message("assistant", "A cup."), user("What colour is it?")], **settings)
    with closing(LocalEngine(smolvlm, ModelSettings())) as engine:
        length = engine.stream(Request(first, **settings)).result().finished.usage.prompt_tokens
    with closing(LocalEngine(smolvlm, ModelSettings())) as engine:
        warm, cold = (engine.stream(replace(second, speed=Speed(cache_prompt=on))).result() for on in (True, False))
    assert (warm.finished.usage.cached_tokens, warm.answer) == (length - 1, cold.answer)
