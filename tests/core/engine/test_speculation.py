"""Drafts change the number of steps, and nothing else."""

from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import core
from core import RequestError, Sampling, Speed, Stopping, Thinking
from core.engine.speculation import Drafter, Lookup
from tests.support.toy import ANSWERS, TOY, asking, request_for

OFF = Speed(force_disable_sp_run=True)
COUNT = ", ".join(map(str, range(1, 41))) + "."
PLAIN = Thinking(enable_thinking=False)


@pytest.fixture(scope="module")
def headless():
    """The toy without its draft head."""
    with closing(core.load(str(TOY / "gguf/toy-BF16-00001-of-00002.gguf"))) as engine:
        yield engine


def both_ways(engine, request):
    """The usage with speculation, having checked that the reply is the one without."""
    drafted, plain = (engine.stream(own).result() for own in (request, replace(request, speed=OFF)))
    assert (drafted.reasoning, drafted.answer, drafted.finished.reason) == (
        plain.reasoning,
        plain.answer,
        plain.finished.reason,
    )
    assert drafted.finished.usage.completion_tokens == plain.finished.usage.completion_tokens
    assert plain.finished.usage.drafted_tokens == 0
    return drafted.finished.usage


@pytest.mark.parametrize("model", ["demo", str(TOY / "model")], ids=["gguf", "safetensors"])
def test_the_draft_head_is_often_right(model):
    with closing(core.load(model, picture_tokens=100)) as engine:
        usages = [both_ways(engine, request_for(row)) for row in ANSWERS]
    accepted = sum(usage.accepted_tokens for usage in usages)
    assert accepted > 0.3 * sum(usage.completion_tokens for usage in usages)
    assert accepted < sum(usage.drafted_tokens for usage in usages)  # so rewinding was tried too


@pytest.mark.parametrize("edit", [False, True])
@pytest.mark.parametrize(
    ("advice", "share"), [(COUNT, 0.85), ("So: " + COUNT.replace("17, 18", "x").replace("30", "3"), 0.6)]
)
def test_good_advice_saves_most_steps(headless, advice, share, edit):
    usage = both_ways(
        headless, asking("Count to 40.", thinking=PLAIN, speed=Speed(sp_advice_prompt=advice, sp_edit=edit))
    )
    assert usage.accepted_tokens > share * usage.completion_tokens


def test_advice_as_ids_and_text_from_the_prompt(headless, loaded):
    speed = Speed(sp_advice_prompt_token_ids=loaded.prompts.tokenizer.encode(COUNT))
    assert both_ways(headless, asking("Count to 40.", thinking=PLAIN, speed=speed)).accepted_tokens > 100
    request = asking("Count to 40.", thinking=PLAIN)
    history = [*request.messages, core.Message("assistant", COUNT), *request.messages]
    assert both_ways(headless, replace(request, messages=history)).accepted_tokens > 50


@pytest.mark.parametrize(
    "settings",
    [
        {"stopping": Stopping(max_tokens=23)},
        {"stopping": Stopping(stop=["finished"])},
        {"thinking": Thinking(reasoning_budget_tokens=21)},
        {
            "sampling": Sampling(temperature=0, frequency_penalty=0.3, repeat_penalty=1.1),
            "stopping": Stopping(max_tokens=200),
        },
    ],
)
def test_limits_and_penalties_act_inside_a_draft(engine, settings):
    assert both_ways(engine, asking("Think hard.", speed=Speed(sp_advice_prompt=COUNT), **settings)).accepted_tokens


def test_sampling_draws_the_very_same_tokens(engine):
    """For each seed the text is the same, so the distribution is."""
    settings = {"stopping": Stopping(max_tokens=60), "speed": Speed(sp_advice_prompt=COUNT)}
    usages = [
        both_ways(engine, asking("Think hard.", sampling=Sampling(temperature=1.8, top_p=1, seed=n), **settings))
        for n in range(12)
    ]
    assert 0 < sum(usage.accepted_tokens for usage in usages) < sum(usage.drafted_tokens for usage in usages)


def test_advice_that_cannot_be_used_is_told(engine):
    with pytest.raises(RequestError, match="sp_advice_prompt_token_ids"):
        engine.stream(asking("Hello", speed=Speed(sp_advice_prompt_token_ids=[10**6])))
    for speed in (Speed(sp_edit=True), Speed(sp_advice_prompt="a").over(OFF)):
        assert "no effect" in engine.stream(asking("Hello", speed=speed)).result().finished.notes[0]


def test_a_source_that_always_misses_is_soon_left_alone():
    drafter = Drafter([lambda reply, count: [0] * count])
    for length in range(1, 257):
        if drafts := drafter.draft([1] * length, 11):
            drafter.learn(len(drafts), 0, length + 1)
    assert 4 < drafter.drafted < 12


def test_an_edit_only_searches_forward():
    text, reply = [1, 2, 3, 4, 5, 6, 7], [1, 2, 3, 4, 5, 9, 1, 2]
    assert Lookup(text, match=2, from_start=True)(reply, 2) == [3, 4]
    assert Lookup(text, match=2, from_start=True, forward_only=True)(reply, 2) == ()


@given(st.lists(st.integers(0, 3)), st.lists(st.integers(0, 3)))
def test_a_lookup_proposes_what_follows_the_replys_last_token(text, reply):
    lookup = Lookup(text, match=2)
    for length in range(1, len(reply) + 1):
        if draft := lookup(reply[:length], 3):
            assert bytes([reply[length - 1], *draft]) in bytes(text)
