"""Tool calls, from a reply's text to typed arguments."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from core import Answer, Reasoning, ToolCall
from core.reply.calls import CallParser
from core.reply.format import JSON_CALLS
from core.reply.tools import Function
from tests.support.calling import xml_call
from tests.support.replies import reader_of

pytestmark = pytest.mark.unit

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "size": {"type": "number"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"type": ["string", "integer"]},
    "code": {"$ref": "#/$defs/Code"},
    "loop": {"$ref": "#/properties/loop"},
}
FUNCTIONS = {"f": Function("f", {"properties": PROPERTIES, "$defs": {"Code": {"enum": ["1", "2"]}}})}
GOOD, CALL = xml_call("f", count=1), ToolCall("f", {"count": 1})
BAD = "<tool_call>\n<function=f>\n<parameter=count>\n1\n</function>\n</tool_call>"


def read(pieces, *, thinking=False, skip=False, stops=()):
    reader = reader_of(thinking, stops, calls=CallParser(FUNCTIONS, skip_failures=skip))
    events = [event for piece in pieces for event in reader.feed(piece.encode())] + reader.finish()
    thought, content = ("".join(e.text for e in events if isinstance(e, kind)) for kind in (Reasoning, Answer))
    return *[thought] * thinking, content, [event for event in events if isinstance(event, ToolCall)]


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "00731", "00731"),
        ("text", "false", "false"),
        ("text", "\n  two lines\n", "\n  two lines\n"),
        ("text", "a </parameter> b", "a </parameter> b"),
        ("text", "", ""),
        ("count", "7.0", 7),
        ("count", "seven", "seven"),
        ("size", "7.5", 7.5),
        ("size", "NaN", "NaN"),
        ("size", "1e999", "1e999"),
        ("flag", "True", True),
        ("items", "['a', None]", ["a", None]),
        ("items", "[" * 5000, "[" * 5000),
        ("maybe", "None", None),
        ("maybe", "12", "12"),
        ("either", "12", 12),
        ("code", "1", "1"),
        ("loop", "1", 1),
        ("unknown", "1", "1"),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_the_declared_schema_sets_the_type(key, written, value):
    (call,) = read([xml_call("f", **{key: written})])[1]
    assert json.dumps(call.arguments) == json.dumps({key: value})


@pytest.mark.parametrize("arguments", ['{"count": 7.0, "text": 5}', json.dumps('{"count": "7", "text": "5"}')])
def test_a_call_in_json_is_typed_too(arguments):
    (call,) = read([f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'])[1]
    assert json.dumps(call.arguments) == '{"count": 7, "text": "5"}'


@pytest.mark.parametrize(
    ("output", "kept", "skipped", "calls"),
    [
        (f"Look.\n\n{GOOD}\n{GOOD}\n", "Look.", "Look.", 2),
        (f"{GOOD}\n\nDone.", "Done.", "Done.", 1),
        (f"A\n{GOOD}\nB", "A\nB", "A\nB", 1),
        (f"A\n{BAD}\n{GOOD}", f"A\n{BAD}", "A", 1),
        ("A <tool_call>\n<function=f>", "A <tool_call>\n<function=f>", "A", 0),
        ('<tool_call>{"name": 5}</tool_call> B', '<tool_call>{"name": 5}</tool_call> B', "B", 0),
        (f"I use <tool_call> so:\n{GOOD}", "I use <tool_call> so:", "I use", 1),
        ("No call <tool \n", "No call <tool \n", "No call <tool \n", 0),
    ],
)
def test_a_failed_block_is_kept_or_skipped(output, kept, skipped, calls):
    assert read([output]) == (kept, [CALL] * calls)
    assert read([output], skip=True) == (skipped, [CALL] * calls)


@pytest.mark.parametrize("after", ["", "</think>", "\n</think>\n\n"])
def test_a_call_ends_an_open_thought(after):
    assert read([f"Hm.\n{GOOD}{after}"], thinking=True) == ("Hm.", "", [CALL])


def test_a_mention_in_a_thought_is_no_call():
    assert read(["I could use <tool_call> here but no.</think>Hello"], thinking=True) == (
        "I could use <tool_call> here but no.",
        "Hello",
        [],
    )


def test_a_stop_string_does_not_cut_a_call():
    assert read([f"A{GOOD}B\nC{GOOD}"], stops=["\n"]) == ("AB", [CALL])


UNTAGGED = GOOD.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (UNTAGGED, "", [CALL]),
        (f"I will.\n\n{UNTAGGED}\n</tool_call>\n{UNTAGGED}\n{GOOD}", "I will.", [CALL] * 3),
        ("<function=f>\n</function>", "", [ToolCall("f", {})]),
        (
            "<function=f><parameter=text>a </function> b</parameter></function>",
            "",
            [ToolCall("f", {"text": "a </function> b"})],
        ),
        (other := UNTAGGED.replace("=f>", "=g>"), other, []),
        (f"Write <function=f> to call it. {UNTAGGED}", "Write <function=f> to call it.", [CALL]),
    ],
)
def test_a_call_without_its_opening_tag_counts_if_it_names_a_declared_tool(text, content, calls):
    assert read([text]) == read(text) == (content, calls)


@pytest.mark.parametrize(("name", "is_call"), [("f", True), ("Ada", False)])
def test_a_json_call_without_its_tags_counts_if_it_names_a_declared_tool(name, is_call):
    parser = JSON_CALLS.call_parser(FUNCTIONS)
    text = json.dumps({"name": name, "arguments": {"count": 1}})
    assert parser.feed(text) + parser.finish() == [CALL if is_call else Answer(text)]


FRAGMENTS = [
    UNTAGGED,
    "<function=f>",
    "</function>",
    GOOD,
    BAD,
    "<tool_call>",
    "</tool_call>",
    "<tool",
    "</think>",
    "<function=f>",
    "</function>",
    "{",
    "a",
    " ",
    "\n",
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join), st.integers(1, 9), st.booleans(), st.booleans())
def test_any_chunking_gives_the_same(text, size, thinking, skip):
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    assert read(pieces, thinking=thinking, skip=skip) == read([text], thinking=thinking, skip=skip)


@given(st.text(st.characters(codec="utf-8")), st.integers(), st.lists(st.none() | st.booleans() | st.floats(-9, 9)))
def test_values_come_back_as_the_template_wrote_them(text, count, items):
    values = {"text": text, "count": count, "items": items}
    assert read([xml_call("f", **values)]) == ("", [ToolCall("f", values)])
