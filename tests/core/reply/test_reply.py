"""From tokens to thought and answer."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from core import Answer, Reasoning
from tests.support.replies import reader_of

pytestmark = pytest.mark.unit

CALL = "<tool_call>\n<function=f>\n</function>\n</tool_call>"
FRAGMENTS = [
    "<think>",
    "</think>",
    "</thi",
    "<tool_call>",
    "</tool_call>",
    "<function=",
    "{",
    "<",
    " ",
    "\n",
    "a",
    "END",
    "E",
    "🦊",
]


def read(pieces, thinking, stops=()):
    reader, events = reader_of(thinking, stops), []
    for piece in pieces:
        events += reader.feed(piece if isinstance(piece, bytes) else piece.encode())
    events += reader.finish()
    assert all(event.text for event in events)
    return tuple("".join(event.text for event in events if isinstance(event, kind)) for kind in (Reasoning, Answer))


@pytest.mark.parametrize(
    ("thinking", "output", "reasoning", "answer"),
    [
        (True, "a\n</think>\n\nb", "a", "b"),
        (True, "<think>\na\n</think>\n\nb", "a", "b"),
        (False, " \n<think>\na\n</think>\n\nb", "a", "b"),
        (True, "a", "a", ""),
        (True, "a</thi", "a</thi", ""),
        (False, "<think>a", "a", ""),
        (False, " <thi", "", " <thi"),
        (True, "a</think>", "a", ""),
        (True, "\n</think>\n\n  b", "", "  b"),
        (True, "a<think>b</think>c", "a<think>b", "c"),
        (True, "a</think>use <think>x</think>", "a", "use <think>x</think>"),
        (True, f"a\n{CALL}", "a", CALL),
        (True, f"a\n{CALL}\n{CALL}\n</think>", "a", f"{CALL}\n{CALL}"),
        (True, f"a{CALL} b</think>", "a", f"{CALL} b</think>"),
        (True, 'a<tool_call> {"name": 1}', "a", '<tool_call> {"name": 1}'),
        (True, "a <tool_call> b</think>c", "a <tool_call> b", "c"),
        (True, "a <tool_call>\n", "a <tool_call>", ""),
        (False, "b", "", "b"),
        (False, "b</think>c", "", "b</think>c"),
        (False, "x<think>a</think>b", "", "x<think>a</think>b"),
    ],
)
def test_the_split(thinking, output, reasoning, answer):
    assert read([output], thinking) == read(output, thinking) == (reasoning, answer)


@given(
    st.lists(st.sampled_from(FRAGMENTS)),
    st.booleans(),
    st.lists(st.sampled_from(["END", "a\n", "NDa", "N"])),
    st.data(),
)
def test_any_chunking_gives_the_same_result(fragments, thinking, stops, data):
    whole = "".join(fragments).encode()
    cuts = sorted({0, len(whole), *data.draw(st.lists(st.integers(0, len(whole))))})
    expected = read([whole], thinking, stops)
    assert read([whole[start:stop] for start, stop in pairwise(cuts)], thinking, stops) == expected
    assert read([bytes([byte]) for byte in whole], thinking, stops) == expected


@given(st.binary().filter(lambda data: b"<think>" not in data))
def test_only_invalid_bytes_are_replaced(data):
    assert read([bytes([byte]) for byte in data], False)[1] == data.decode(errors="replace")


def test_characters_come_whole():
    reader = reader_of(thinking=False)
    assert [event.text for byte in "🦊龘é".encode() for event in reader.feed(bytes([byte]))] == ["🦊", "龘", "é"]


def test_stop_strings_act_on_the_answer_only():
    assert read("say END later</think>Hi END x", True, ["END"]) == ("say END later", "Hi ")
    assert read("Hi EN", False, ["END"]) == ("", "Hi EN")


def test_only_what_may_become_a_tag_is_held_back():
    reader = reader_of(thinking=True)
    assert reader.feed(b"a < b </") == [Reasoning("a < b")]
    assert reader.feed(b"p>") == [Reasoning(" </p>")]


@pytest.mark.parametrize(
    ("thinking", "tokens", "count"),
    [
        (True, ["a", "\n", "</think>", "\n\n", "b"], 3),
        (True, ["a", "</th", "ink>b", "c"], 3),
        (True, ["a", "\n", "<tool_call>", "\n", "<function=", "f"], 2),
        (True, ["a", "b"], 2),
        (False, ["<think>", "a", "</think>", "b"], 3),
        (False, ["a", "b"], 0),
    ],
)
def test_reasoning_tokens(thinking, tokens, count):
    reader = reader_of(thinking=thinking)
    for token in tokens:
        reader.feed(token.encode())
    assert reader.reasoning_tokens == count
