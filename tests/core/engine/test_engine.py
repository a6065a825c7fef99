"""Limits, budgets, cancelling and failures, on the toy and on scripted output."""

import gc
from contextlib import closing
from dataclasses import replace

import pytest

import core
from core import Message, MullError, Progress, Request, RequestError, Sampling, Stopping, Thinking
from core.engine.local import LocalEngine
from core.engine.scheduler import MAX_RUNNING
from core.models.native import State
from core.request.errors import ContextError, UnavailableError
from core.system.settings import ModelSettings
from tests.support.scripted import FOREVER
from tests.support.servers import eventually
from tests.support.toy import MEDIA, TOY, asking


def test_a_limit_in_mid_thought_leaves_only_reasoning(engine):
    reply = engine.stream(asking("Think hard.", stopping=Stopping(max_tokens=5))).result()
    assert (reply.answer, reply.finished.reason) == ("", "length")
    assert reply.reasoning.startswith("1, 2")
    assert reply.finished.usage.completion_tokens == reply.finished.usage.reasoning_tokens == 5


@pytest.mark.parametrize("budget", [1, 10, 33])
def test_a_budget_closes_the_thought_and_the_answer_follows(engine, budget):
    reply = engine.stream(asking("Think hard.", thinking=Thinking(reasoning_budget_tokens=budget))).result()
    assert (reply.answer, reply.finished.reason) == ("I have finished thinking.", "stop")
    assert reply.finished.usage.reasoning_tokens == budget + 2  # a newline and the tag
    assert reply.finished.notes == ("The thought reached its budget, and was closed.",)


def test_a_budget_that_is_not_reached_changes_nothing(engine):
    reply = engine.stream(asking("Hello", thinking=Thinking(reasoning_budget_tokens=30))).result()
    assert (reply.reasoning, reply.finished.notes) == ("The user greets me.", ())


@pytest.mark.parametrize("count", range(1, 7))
def test_a_cut_never_leaves_half_a_character(engine, count):
    for settings in ({"stopping": Stopping(max_tokens=count)}, {"thinking": Thinking(reasoning_budget_tokens=count)}):
        assert engine.stream(asking("Say hello in Chinese.", **settings)).result().reasoning == "用中"[: count // 3]


def test_answer_now(scripted_engine, script):
    script.say(f"Well {FOREVER}Done.", pause=0.002)
    stream = scripted_engine.stream(asking("Hello"))
    eventually(lambda: "hmm" in stream.text(core.Reasoning))
    stream.answer_now()
    assert (stream.result().answer, stream.result().finished.notes) == ("Done.", ())


def test_the_prompt_decides_where_the_parser_starts(scripted_engine, script):
    script.say("Oslo.")
    assert scripted_engine.stream(asking("Hello", thinking=Thinking(enable_thinking=False))).result().answer == "Oslo."
    assert script.prompt().startswith(
        "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    assert scripted_engine.stream(asking("Hello")).result().reasoning == "Oslo."


@pytest.mark.parametrize("end", ["<|im_end|>", "<|endoftext|>"])
def test_either_end_token_ends_even_in_first_place(scripted_engine, script, end):
    script.say(end + "more")
    assert scripted_engine.stream(asking("Hello")).result().finished.usage.completion_tokens == 1


def test_ignore_eos_writes_to_the_limit(engine):
    finished = engine.stream(asking("Hello", stopping=Stopping(max_tokens=60, ignore_eos=True))).result().finished
    assert (finished.reason, finished.usage.completion_tokens) == ("length", 60)


def test_one_seed_gives_one_text_whoever_else_is_asking(engine):
    def start(seed):
        return engine.stream(
            asking("Hello", sampling=Sampling(temperature=5, seed=seed), stopping=Stopping(max_tokens=30))
        )

    alone = start(1).result().reasoning
    same, other, random = (stream.result().reasoning for stream in [start(1), start(2), start(None)])
    assert alone == same
    assert len({same, other, random}) == 3


def test_defaults_are_qwens_for_the_mode_under_the_servers():
    with closing(core.load(str(TOY / "model"), sampling={"top_k": 5})) as engine:
        thinking, plain = engine.info.sampling.thinking, engine.info.sampling.plain
    assert [(s.temperature, s.top_p, s.presence_penalty, s.top_k) for s in (thinking, plain)] == [
        (1, 0.95, 1.5, 5),
        (0.7, 0.8, 1.5, 5),
    ]


def test_the_context_bounds_prompt_and_reply():
    with closing(core.load("demo", context=40)) as engine:
        finished = engine.stream(asking("Count to 40.")).result().finished
        assert (finished.reason, finished.usage.prompt_tokens + finished.usage.completion_tokens) == ("length", 40)
        with pytest.raises(ContextError, match=r"has \d+ tokens, and the context holds 40"):
            engine.stream(asking("Hello " * 50))
        with pytest.raises(ContextError, match="about 2,990,000 tokens"):
            engine.stream(asking("Hello " * 10**6))


def test_a_bias_outside_the_vocabulary_is_refused(engine):
    with pytest.raises(RequestError, match="logit_bias: there is no token 1000"):
        engine.stream(asking("Hello", sampling=Sampling(logit_bias={1000: 1})))


def test_cancelling_a_long_prompt_costs_at_most_one_more_chunk(scripted_engine, script):
    script.say("a</think>b", pause=0.02)
    stream = scripted_engine.stream(asking("Hello " * 5000))
    eventually(lambda: script.steps >= 2)
    stream.cancel()
    steps = script.steps
    assert stream.result().finished.reason == "cancelled"
    assert script.steps <= steps + 1
    assert 0 < [event for event in stream if isinstance(event, Progress)][-1].fraction < 1
    assert scripted_engine.stream(asking("Hello")).result().answer == "b"


def test_a_long_prompt_does_not_hold_up_a_short_one(scripted_engine, script):
    script.say("a</think>b", pause=0.005)
    with scripted_engine.stream(asking("Hello " * 9000)) as long:
        assert scripted_engine.stream(asking("Hello")).result().answer == "b"
        assert not long.done


def test_the_queue_is_bounded_and_a_waiting_request_can_leave(scripted_engine, script, monkeypatch):
    monkeypatch.setattr("core.engine.scheduler.MAX_WAITING", 1)
    script.say(FOREVER, pause=0.002)
    for _ in range(MAX_RUNNING + 1):
        waiting = scripted_engine.stream(asking("Hello"))
        waiting.wait(0)
    assert waiting.events == [Progress("Waiting for other replies: number 1 in the queue")]
    with pytest.raises(UnavailableError, match="try again"):
        scripted_engine.stream(asking("Hello"))
    waiting.cancel()
    assert waiting.result().finished.reason == "cancelled"
    assert len(script.states) == MAX_RUNNING


@pytest.mark.parametrize(("failure", "message"), [(MemoryError(), "Memory ran out"), (KeyError(1), "The model failed")])
def test_a_failure_is_told_and_the_engine_lives(scripted_engine, script, failure, message):
    script.say("a</think>b")
    script.failure = failure
    with pytest.raises(MullError, match=message):
        list(scripted_engine.stream(asking("Hello")))
    script.failure = None
    assert scripted_engine.stream(asking("Hello")).result().answer == "b"


def test_closing_ends_every_reply(loaded, script):
    script.say(FOREVER, pause=0.002)
    engine = LocalEngine(replace(loaded, model=script, identity="scripted"), ModelSettings())
    stream = engine.stream(Request([Message("user", "Hello")]))
    engine.close()
    assert stream.result().finished.reason == "cancelled"
    with pytest.raises(UnavailableError):
        engine.stream(asking("Hello"))


def test_a_free_place_goes_to_the_owner_who_holds_fewest(scripted_engine, script):
    script.say(FOREVER, pause=0.002)
    greedy = [scripted_engine.stream(asking("Hello", owner="a")) for _ in range(MAX_RUNNING + 3)]
    eventually(lambda: len(script.states) == MAX_RUNNING)
    modest = scripted_engine.stream(asking("Hello", owner="b"))
    greedy[0].cancel()
    eventually(lambda: modest.text(core.Reasoning))
    assert [stream.text(core.Reasoning) for stream in greedy[MAX_RUNNING:]] == [""] * 3


def test_a_finished_reply_frees_its_state_without_the_garbage_collector(engine):
    def states():
        return sum(type(own) is State for own in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = states()
        engine.stream(asking(MEDIA / "red-top.png", "Describe the picture.")).result()
        eventually(lambda: states() <= before, 10)
    finally:
        gc.enable()
