"""Beams, n-grams, losses and returned numbers, held to transformers; and many sequences from one prompt."""

from contextlib import closing

import numpy as np
import pytest
import torch

import core
from core import Choices, Request, Returns, Sampling, Speed, Stopping, Structure
from core.request.errors import TimeLimitError
from tests.support import reference
from tests.support.calling import raw
from tests.support.scripted import FOREVER
from tests.support.servers import eventually
from tests.support.toy import GREEDY, MEDIA, TOY, asking

ENDS, IDS = [789, 790], Returns(return_output_ids=True, return_cum_log_probs=True)


@pytest.fixture(scope="module", params=["model", "odd"])
def pair(request):
    with closing(core.load(str(TOY / request.param), dtype="float32")) as engine:
        yield engine, reference.model(TOY / request.param)


def generated(model, prompt, **settings):
    return model.generate(
        torch.tensor([prompt]), do_sample=False, eos_token_id=ENDS, pad_token_id=790, return_dict_in_generate=True,
        output_scores=True, suppress_tokens=list(range(808, model.config.text_config.vocab_size)), **settings,
    )  # fmt: skip


def ids(reply):
    return [token.id for token in reply.tokens]


@pytest.mark.parametrize(("question", "beams", "most"), [("What is 2 + 2?", 4, 12), ("Who?", 3, 5), ("Hello", 2, 1)])
def test_beams_equal_transformers(question, beams, most):
    with closing(core.load(str(TOY / "model"), dtype="float32")) as engine:
        prompt = engine.tokenizer.encode(raw(question))
        request = Request(
            raw=prompt,
            sampling=GREEDY,
            stopping=Stopping(max_tokens=most),
            returns=IDS,
            choices=Choices(n=beams, num_beams=beams),
        )
        ours = [stream.result() for stream in engine.streams(request)]
    theirs = generated(
        reference.model(TOY / "model"),
        prompt,
        num_beams=beams,
        num_return_sequences=beams,
        max_new_tokens=most,
        length_penalty=0.0,
    )
    for reply, row, score in zip(
        ours, theirs.sequences[:, len(prompt) :].tolist(), theirs.sequences_scores, strict=True
    ):
        assert ids(reply) == row[: len(reply.tokens)] and set(row[len(reply.tokens) :]) <= set(ENDS)
        assert sum(token.logprob for token in reply.tokens) == pytest.approx(float(score), abs=2e-3)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"no_repeat_ngram_size": 2}, {"no_repeat_ngram_size": 2}),
        ({"repetition_penalty": 3}, {"repetition_penalty": 3.0}),
        ({"min_new_tokens": 20}, {"min_new_tokens": 20}),
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_greedy_text_under_bans_equals_transformers(pair, ours, theirs):
    engine, model = pair
    prompt = engine.tokenizer.encode(raw("Hello") + "Hello! How can I help?<|im_end|>\n" + raw("Hello"))
    request = Request(raw=prompt, sampling=Sampling(**ours).over(GREEDY), stopping=Stopping(max_tokens=24), returns=IDS)
    expected = generated(model, prompt, max_new_tokens=24, **theirs).sequences[0, len(prompt) :].tolist()
    assert ids(engine.stream(request).result()) == expected


@torch.inference_mode()
def test_losses_logits_and_hidden_states_equal_transformers(pair):
    engine, model = pair
    prompt = engine.tokenizer.encode(raw("Count to 40. " * 20))
    returns = Returns(calculate_loss=2, return_logits=True, return_hidden_states=True, return_all_probs=True)
    request = Request(
        raw=prompt, sampling=Sampling(logit_bias={5: 9}).over(GREEDY), stopping=Stopping(max_tokens=3), returns=returns
    )
    engine.stream(Request(raw=prompt, stopping=Stopping(max_tokens=0))).wait()  # so that the cache could serve
    reply = engine.stream(request).result()
    theirs = model(torch.tensor([prompt + ids(reply)[:-1]]), output_hidden_states=True)
    logits, vectors = theirs.logits[0, :, : engine.tokenizer.size], reply.tokens[-1].vectors
    losses = torch.nn.functional.cross_entropy(logits[: len(prompt) - 1], torch.tensor(prompt[1:]), reduction="none")
    np.testing.assert_allclose([-token.logprob for token in reply.finished.prompt.scored], losses, atol=2e-3)
    np.testing.assert_allclose(vectors["logits"], logits[-1], atol=1e-3)
    np.testing.assert_allclose(vectors["all_probs"], logits[-1].softmax(0), atol=1e-4)
    np.testing.assert_allclose(vectors["hidden_states"], theirs.hidden_states[-1][0, -1], atol=1e-3)
    assert (reply.finished.usage.cached_tokens, reply.tokens[0].vectors) == (0, {})


@pytest.mark.parametrize("pooling", ["mean", "last", "cls", "none"])
@torch.inference_mode()
def test_pooled_states_equal_transformers(pair, pooling):
    engine, model = pair
    prompt = list(range(300))
    ours = (
        engine.stream(Request(raw=prompt, pooling=pooling, stopping=Stopping(max_tokens=0)))
        .result()
        .finished.prompt.embedding
    )
    rows = model(torch.tensor([prompt]), output_hidden_states=True).hidden_states[-1][0]
    np.testing.assert_allclose(
        ours, {"mean": rows.mean(0)[None], "last": rows[-1:], "cls": rows[:1], "none": rows}[pooling], atol=2e-3
    )


def test_speculation_changes_no_returned_number(engine):
    def tokens(**speed):
        returns = Returns(top_logprobs=2, return_hidden_states=True)
        return engine.stream(asking("Count to 40.", returns=returns, speed=Speed(**speed), every_step=True)).result()

    drafted, plain = tokens(), tokens(force_disable_sp_run=True)
    assert drafted.finished.usage.accepted_tokens > 0
    assert drafted.tokens == plain.tokens
    assert all(
        np.array_equal(a.vectors["hidden_states"], b.vectors["hidden_states"])
        for a, b in zip(drafted.tokens, plain.tokens, strict=True)
    )


def test_each_sequence_equals_its_own_run_alone(engine):
    own = [Sampling(temperature=3, seed=seed) for seed in range(10)]
    parts, short = (MEDIA / "red-top.png", "Describe the picture."), Stopping(max_tokens=15)
    together = engine.streams(asking(*parts, stopping=short, returns=IDS, choices=Choices(n=10, per_sequence=own)))
    alone = [engine.stream(asking(*parts, sampling=s.over(GREEDY), stopping=short, returns=IDS)).result() for s in own]
    assert [ids(stream.result()) for stream in together] == list(map(ids, alone))


def test_the_prompt_is_read_once_and_one_sequence_can_leave(scripted_engine, script):
    script.say(FOREVER, pause=0.002)
    streams = scripted_engine.streams(asking("Hello", choices=Choices(n=3)))
    eventually(lambda: all(stream.text(core.Reasoning) for stream in streams))
    streams[1].cancel()
    assert streams[1].result().finished.reason == "cancelled"
    assert (len(script.states), streams[0].done, streams[2].done) == (1, False, False)


def test_beams_follow_a_grammar_and_can_be_cancelled(engine):
    request = asking("Hello", structure=Structure(grammar="root ::= [a-c]"), choices=Choices(n=3, num_beams=3))
    assert all(stream.result().answer in ("a", "b", "c") for stream in engine.streams(request))
    stream = engine.stream(asking("Hello", choices=Choices(num_beams=3), stopping=Stopping(ignore_eos=True)))
    stream.cancel()
    assert stream.result().finished.reason == "cancelled"


def test_a_time_out_counts_the_wait_and_harms_no_other(scripted_engine, script):
    script.say(FOREVER, pause=0.002)
    running = [stream for _ in "ab" for stream in scripted_engine.streams(asking("Hello", choices=Choices(n=4)))]
    with pytest.raises(TimeLimitError, match="timeout_ms of 50"):
        scripted_engine.stream(asking("Hello", stopping=Stopping(timeout_ms=50))).result()
    assert len(script.states) == 2 and not any(stream.done for stream in running)


@pytest.mark.parametrize("choices", [Choices(n=64), Choices(num_beams=16)])
def test_one_wide_request_leaves_room_for_others(engine, choices):
    wide = engine.streams(asking("Hello", choices=choices, stopping=Stopping(ignore_eos=True)))
    assert engine.stream(asking("Hello", stopping=Stopping(max_tokens=2))).result().reasoning == "The user"
    assert not any(stream.done for stream in wide)
    for stream in wide:
        stream.cancel()


def test_a_party_of_many_prompts_takes_turns_with_others(scripted_engine, script):
    script.say(FOREVER, pause=0.002)
    party = [scripted_engine.stream(asking("Hello", party="a")) for _ in range(12)]
    eventually(lambda: len(script.states) == 8)
    other = scripted_engine.stream(asking("Hello", party="b"))
    party[0].cancel()
    eventually(lambda: other.text(core.Reasoning))
    assert not party[8].text(core.Reasoning)


def test_the_models_default_penalty_does_not_reorder_beams():
    request = Request(raw=["a a a a"], stopping=Stopping(max_tokens=25), returns=IDS, choices=Choices(n=4, num_beams=4))
    with closing(core.load("demo", sampling={"presence_penalty": 1.5})) as engine:
        sums = [sum(token.logprob for token in stream.result().tokens) for stream in engine.streams(request)]
    assert sums == sorted(sums, reverse=True)
