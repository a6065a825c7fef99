"""A reply drawn from each step's likeliest tokens is the one that all the logits give."""

import numpy as np
import pytest

from core import Returns, Sampling, Stopping, Structure, Thinking
from core.kernels.backend import Candidates
from core.kernels.cpu.backend import CpuBackend
from core.sampling.sampler import Sampler
from tests.support.toy import asking

HOT = Sampling(temperature=6, top_k=20, top_p=0.95, presence_penalty=0, seed=1)
CASES = {
    "greedy": (Sampling(temperature=0), {}, "settled"),
    "hot": (HOT, {}, "settled"),
    "min-p": (Sampling(min_p=0.4).over(HOT), {}, "settled"),
    "penalties": (Sampling(presence_penalty=2, frequency_penalty=2, repetition_penalty=2).over(HOT), {}, "fetched"),
    "bans": (Sampling(no_repeat_ngram_size=1, logit_bias={5: -3}).over(HOT), {}, "fetched"),
    "a forced close": (HOT, {"thinking": Thinking(reasoning_budget_tokens=4)}, "settled"),
    "no top-k": (Sampling(top_k=0).over(HOT), {}, "unused"),
    "a raised token": (Sampling(logit_bias={5: 30}).over(HOT), {}, "unused"),
    "a rewarded repeat": (Sampling(presence_penalty=-2).over(HOT), {}, "unused"),
    "a grammar": (HOT, {"structure": Structure(json_schema={"type": "array"})}, "unused"),
    "probabilities": (HOT, {"returns": Returns(top_logprobs=2)}, "unused"),
}


def best_24(_, logits):
    ids = np.argsort(-logits)[:, :24]
    scores = np.take_along_axis(logits, ids, 1)
    return Candidates(ids, scores, scores[:, -1])


@pytest.mark.parametrize("case", CASES)
def test_shortlists_change_no_token(engine, monkeypatch, case):
    sampling, settings, expected = CASES[case]
    request = asking("Count to 40.", sampling=sampling, stopping=Stopping(max_tokens=60, ignore_eos=True), **settings)
    whole = engine.stream(request).result()
    draws, draw_above = [], Sampler.draw_above
    monkeypatch.setattr(CpuBackend, "candidates", best_24)
    monkeypatch.setattr(Sampler, "draw_above", lambda *given: draws.append(draw_above(*given)) or draws[-1])
    cut = engine.stream(request).result()
    assert (cut.reasoning, cut.answer) == (whole.reasoning, whole.answer)
    assert ("unused" if not draws else "fetched" if None in draws else "settled") == expected
