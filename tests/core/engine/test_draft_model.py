"""A draft model changes the number of steps and nothing else, and a useless one costs little."""

import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import core
from core import Sampling, Speed, Stopping
from core.engine import draft_model
from core.engine.draft_model import DraftModel, ModelDrafter
from core.models.base import Chunk, Run
from core.request.errors import LoadError
from tests.support.models import ODD, SMOLLM, fetched, load_once
from tests.support.toy import TOY, asking

HEADLESS = str(TOY / "gguf/toy-BF16-00001-of-00002.gguf")


@pytest.mark.parametrize(("small", "share"), [("demo", 0.3), (str(ODD), 0)], ids=["good", "random"])
def test_the_text_is_the_one_without_drafts(monkeypatch, small, share):
    monkeypatch.setattr(draft_model, "ALLOWANCE", 100)
    monkeypatch.setattr(DraftModel, "pays", True)
    monkeypatch.setattr(DraftModel, "step", lambda *_: 1)
    monkeypatch.setattr(DraftModel, "time_guess", lambda self, *_: setattr(self, "guessing", 0.01))
    request = asking("Think hard.", sampling=Sampling(temperature=0.8, seed=1), stopping=Stopping(max_tokens=120))
    with closing(core.load(HEADLESS, draft_model=small)) as engine:
        drafted = engine.stream(request).result()
        plain = engine.stream(replace(request, speed=Speed(force_disable_sp_run=True))).result()
    usage = drafted.finished.usage
    assert (drafted.reasoning, drafted.answer) == (plain.reasoning, plain.answer)
    assert usage.drafted_tokens > 20 and usage.accepted_tokens >= share * usage.completion_tokens


def test_guessing_leaves_a_recurrent_state_as_it_was(loaded):
    model, tokens = loaded.model, loaded.prompts.tokenizer.encode("Count to 40. 1, 2, 3")
    guessed, plain = model.new_state(), model.new_state()
    with closing(model.guesses(guessed, tokens)) as guesses:
        assert all(0 < next(guesses)[1] <= 1 for _ in range(4))
    model.step([Run(Chunk(tokens), plain)])
    one, other = (model.step([Run(Chunk([7]), state)])[0].logits for state in (guessed, plain))
    assert np.array_equal(one, other)


class Simulation:
    """A plain step takes 1, a draft in it 0.1 more, and the small model a `guessing` for each guess."""

    def __init__(self, loaded, guessing, right):
        self.now, self.guessing, self.right, self.loaded = 0.0, guessing, right, loaded
        self.small = DraftModel(
            replace(loaded, bytes_per_token=guessing), replace(loaded, bytes_per_token=1), self.time
        )
        self.small.model = self
        self.new_state, self.random = loaded.model.new_state, random.Random(0)

    def time(self):
        return self.now

    def guesses(self, state, tokens):
        self.now += self.guessing / 4 * (len(tokens) - 1)
        state.position += len(tokens)
        while True:
            self.now += self.guessing
            yield (7 if self.random.random() < self.right else 8), 0.9

    def time_a_token(self, length):
        prompt = self.loaded.prompts.build(asking("Hello " * 200), 4096)
        drafter, reply, began = ModelDrafter(self.small, prompt, self.now, []), [], self.now
        while len(reply) < length:
            drafts = [*drafter.draft(reply, 11), 8]
            self.now += 1 + 0.1 * (len(drafts) - 1)
            reply += [7] * (drafts.index(8) + 1)
        return (self.now - began) / len(reply)


@pytest.mark.parametrize("guessing", [0.02, 0.2, 1])
@pytest.mark.parametrize("length", [20, 200, 2000])
def test_a_draft_model_that_is_sure_and_wrong_costs_under_three_percent(loaded, guessing, length):
    assert Simulation(loaded, guessing, right=0).time_a_token(length) < 1.03


def test_a_good_one_halves_the_time(loaded):
    assert Simulation(loaded, 0.05, right=0.85).time_a_token(1000) < 0.5


@pytest.mark.download
def test_tokens_are_carried_between_two_vocabularies(loaded):
    other = load_once(fetched(SMOLLM).weights.path)
    small = DraftModel(other, loaded)
    tokens = loaded.prompts.tokenizer.encode(text := "The top half is red, and 17 + 25 = 42.")
    assert other.prompts.tokenizer.decode([own for token in tokens for own in small.to_small(token)]) == text


def test_a_draft_model_that_cannot_load_is_named(tmp_path):
    with pytest.raises(LoadError, match=r"--draft-model.*gone\.gguf"):
        core.load("demo", draft_model=str(tmp_path / "gone.gguf"))
