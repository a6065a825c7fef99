"""Thinking that ends in an answer."""

from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

import core
from core import RequestError, Stopping, Thinking
from core.reply.reader import LoopWatch
from core.sampling.budget import CIRCLING, CROWDED
from tests.support.scripted import FOREVER
from tests.support.toy import asking

PARAGRAPH = "The user wants a total. I should add the numbers. But wait, is that right? Let me look at it again.\n"
POEM = "The rain falls softly on the hill,\nThe river runs and then is still.\n" * 2
LOOPS = {
    "one sentence": "Wait, check again. " * 40,
    "no punctuation": "and then again " * 100,
    "one word": "ha" * 800,
    "a paragraph": PARAGRAPH * 10,
    "in turns": "".join(["Hmm, no. ", "Let me see. ", "Wait, maybe so. "][n * n % 7 % 3] for n in range(90)),
    "Chinese": "等等，我再检查一下。" * 60,
    "a sum": "Wait, so 2 + 2 = 4, is that right? " * 30,
    "one draft with new remarks": "".join(
        f'{doubt} "The leaves lie wet along the garden wall." {verdict} '
        for doubt in ("Maybe", "Or", "Try", "What about", "Perhaps")
        for verdict in ("No.", "Too long.", "Hmm.", "Not that.", "I am stuck.")
    ),
    "zeros without end": "0, " * 2000,
}
HONEST = {
    "counting": ", ".join(map(str, range(2000))),
    "counting aloud": "".join(f"Is {n} prime? No. Try the next one. " for n in range(300)),
    "a table": "| a | b |\n|---|---|\n" + "| yes | not known |\n" * 100,
    "a matrix": "[0, 0, 0, 0, 0, 0, 0, 0],\n" * 100,
    "fenced code": "```python\n" + "yield from nothing\n" * 100 + "```\n",
    "bare code": 'print("hello world")\n' * 100,
    "drafts of a poem": "".join(f"Draft {n}:\n{POEM}" for n in range(12)),
    "a rule": "=" * 600,
}


def circles(text, size=3):
    watch = LoopWatch()
    for at in range(0, len(text), size):
        watch.feed(text[at : at + size])
    return watch.circling


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_noticed(name):
    assert circles("Let me think about it. " + LOOPS[name])


@pytest.mark.parametrize("name", HONEST)
def test_honest_repetition_is_spared(name):
    assert not circles(HONEST[name])


@given(st.lists(st.sampled_from(["Wait. ", "again ", "\n", "0", "```"]), min_size=1, max_size=5), st.integers(1, 300))
def test_the_watch_does_not_depend_on_the_chunks(words, count):
    text = "".join(words) * count
    assert circles(text, 7) == circles(text, len(text))


def test_a_circling_thought_is_closed_and_the_answer_follows(scripted_engine, script):
    script.say(f"{FOREVER}Four.", filler="Wait, check again. ")
    reply = scripted_engine.stream(asking("Hello")).result()
    assert (reply.answer, reply.finished.notes) == ("Four.", (CIRCLING,))
    assert reply.reasoning.count("Wait") < 30
    unwatched = asking("Hello", thinking=Thinking(loop_watch=False), stopping=Stopping(max_tokens=900))
    assert scripted_engine.stream(unwatched).result().finished.reason == "length"


def test_a_repetitive_answer_is_left_alone(scripted_engine, script):
    script.say("a</think>" + "Say it again. " * 60)
    assert scripted_engine.stream(asking("Hello")).result().answer == "Say it again. " * 60


def test_the_last_part_of_the_context_is_kept_for_the_answer_unless_a_budget_is_set():
    with closing(core.load("demo", context=72)) as engine:
        kept, unlimited = (
            engine.stream(asking("Think hard.", thinking=Thinking(reasoning_budget_tokens=budget))).result()
            for budget in (None, -1)
        )
    assert (kept.answer, kept.finished.notes) == ("I have finished thinking.", (CROWDED,))
    assert (unlimited.answer, unlimited.finished.reason) == ("", "length")


@pytest.mark.parametrize(
    ("settings", "most", "answer"),
    [
        ({}, None, "<think>\nThe user greets me.\n</think>\n\nHello! How can I help?"),
        ({}, 2, "<think>\nThe user\n</think>\n\n"),
        ({"enable_thinking": False}, None, "Hello! How can I help?"),
    ],
)
def test_inline_tags_are_balanced(engine, settings, most, answer):
    request = asking(
        "Hello", thinking=Thinking(reasoning_format="none", **settings), stopping=Stopping(max_tokens=most)
    )
    reply = engine.stream(request).result()
    assert (reply.reasoning, reply.answer) == ("", answer)


def test_a_callers_own_ending_closes_a_thought_whether_forced_or_written(scripted_engine, script):
    ending = scripted_engine.tokenizer.encode("END\n")
    script.say("aaEND\nb")
    written = scripted_engine.stream(asking("Hello", thinking=Thinking(end_think_token_ids=ending))).result()
    script.say("a" + "z" * len(ending) + "b")
    forced = scripted_engine.stream(
        asking("Hello", thinking=Thinking(end_think_token_ids=ending, reasoning_budget_tokens=1))
    ).result()
    assert [(reply.reasoning, reply.answer) for reply in (written, forced)] == [("aa", "b"), ("a", "b")]
    with pytest.raises(RequestError, match="spell no text"):
        scripted_engine.stream(asking("Hello", thinking=Thinking(end_think_token_ids=[791])))
