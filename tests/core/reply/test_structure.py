"""Schemas, grammars and tool choices bind the answer, and leave the thought free."""

import json
import re

import jsonschema
import pytest

from core import RequestError, Sampling, Stopping, Structure, ToolCall
from tests.support.calling import WEATHER, xml_call
from tests.support.replies import DIGIT, PAINT, PAINT_SCHEMA, wild_replies
from tests.support.toy import asking

RICH = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "kind": {"enum": ["é", "e\u0301", "<|im_end|>"]},
        "parts": {"type": "array", "items": {"$ref": "#/$defs/digit"}, "maxItems": 2},
        "either": {"oneOf": [{"type": "boolean"}, {"type": "null"}]},
    },
    "required": ["name", "kind", "parts", "either"],
    "$defs": {"digit": DIGIT},
}


def reply_to(engine, question="Hello", tools=(), **structure):
    return engine.stream(
        asking(question, tools=tools, structure=Structure(**structure), stopping=Stopping(max_tokens=300))
    ).result()


def test_the_thought_is_free_and_the_answer_is_bound(engine):
    reply = reply_to(engine, json_schema=DIGIT)
    assert (reply.reasoning, reply.finished.reason, list(json.loads(reply.answer))) == (
        "The user greets me.",
        "stop",
        ["n"],
    )


def test_even_wild_sampling_fits_the_schema(engine):
    answers = [json.loads(reply.answer) for reply in wild_replies(engine, json_schema=RICH)]
    for answer in answers:
        jsonschema.validate(answer, RICH)
    assert len({answer["name"] for answer in answers}) > 8


@pytest.mark.parametrize("grammar", ['root ::= ("yes" | "no") " " [0-9]{2}', "start: /(yes|no) [0-9]{2}/"])
def test_a_grammar_in_gbnf_or_lark(engine, grammar):
    assert all(re.fullmatch(r"(yes|no) \d\d", reply.answer) for reply in wild_replies(engine, grammar=grammar))


@pytest.mark.parametrize("written", ['{"n":4}', '{"n": 4}', '{\n  "n": 4\n}'])
def test_the_models_own_layout_is_kept(scripted_engine, script, written):
    script.say(f"a</think>\n\n{written}")
    assert reply_to(scripted_engine, json_schema=DIGIT).answer == written


def test_a_model_cannot_stall_in_space(scripted_engine, script):
    script.say("a</think>\n\n{" + "\n" * 400)
    assert reply_to(scripted_engine, json_schema=DIGIT).finished.reason == "stop"


@pytest.mark.parametrize("way_out", ["<|im_end|>", "<tool_call>"])
def test_a_thought_cannot_slip_past_the_schema(scripted_engine, script, way_out):
    script.say(f'a{way_out}z\n\n{{"n": 4}}')  # the forced newline and tag overrule two tokens
    reply = reply_to(scripted_engine, json_schema=DIGIT)
    assert (reply.reasoning, reply.answer) == ("a", '{"n": 4}')


def test_a_schema_still_allows_a_call(engine, scripted_engine, script):
    called = reply_to(engine, "Weather in Oslo for 2 days?", [WEATHER], json_schema=DIGIT)
    assert (called.tool_calls, called.finished.reason) == (
        [ToolCall("get_weather", {"city": "Oslo", "days": 2})],
        "tool_calls",
    )
    script.say('a</think>\n\n{"sky": "sunny"}')
    jsonschema.validate(json.loads(reply_to(scripted_engine, tools=[WEATHER], json_schema=DIGIT).answer), DIGIT)


@pytest.mark.parametrize(("choice", "tools"), [("required", [PAINT]), ("paint", [WEATHER, PAINT])])
def test_a_demanded_call_fits_its_schema(engine, choice, tools):
    for reply in wild_replies(engine, tools, tool_choice=choice, parallel_tool_calls=False):
        (call,) = reply.tool_calls
        assert (reply.answer, reply.finished.reason, call.name) == ("", "tool_calls", "paint")
        jsonschema.validate(call.arguments, PAINT_SCHEMA)


@pytest.mark.parametrize(
    ("structure", "count"),
    [
        ({}, 2),
        ({"tool_choice": "required"}, 2),
        ({"tool_choice": "get_weather"}, 1),
        ({"parallel_tool_calls": False}, 1),
    ],
)
def test_how_many_calls_a_choice_allows(scripted_engine, script, structure, count):
    script.say(f"a</think>\n\n{xml_call(city='Rio <b>', days=1)}\n{xml_call(city='Oslo', days=2)}")
    calls = reply_to(scripted_engine, tools=[WEATHER], **structure).tool_calls
    assert [call.arguments for call in calls] == [{"city": "Rio <b>", "days": 1}, {"city": "Oslo", "days": 2}][:count]


def test_with_no_choice_the_tools_are_not_shown_and_a_call_is_text(scripted_engine, script):
    script.say(f"a</think>{xml_call(city='Oslo')}")
    assert reply_to(scripted_engine, tools=[WEATHER], tool_choice="none").answer == xml_call(city="Oslo")
    assert "forecast" not in script.prompt()


def test_a_strict_tool_binds_a_call_and_no_other_text(scripted_engine, script):
    strict = [{"type": "function", "function": PAINT["function"] | {"strict": True}}]
    script.say("a</think>\n\nNo need.")
    assert reply_to(scripted_engine, tools=strict).answer == "No need."
    script.say("a</think>\n\nSo.\n\n" + xml_call("paint", shade="green"))
    reply = reply_to(scripted_engine, tools=strict, parallel_tool_calls=False)
    assert reply.answer == "So."
    jsonschema.validate(reply.tool_calls[0].arguments, PAINT_SCHEMA)


def test_a_grammar_outranks_a_ban(engine):
    request = asking("Hello", sampling=Sampling(bad_words_list=[[32]]), structure=Structure(grammar='root ::= "A"'))
    assert engine.stream(request).result().answer == "A"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": {"type": "colour"}}, "json_schema: "),
        ({"json_schema": {"$ref": "#/nothing"}}, "json_schema: "),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema: "),
        ({"json_schema": {"const": "x" * 10**6}}, "1,000,000 bytes"),
        ({"grammar": "root ::= missing"}, "grammar: "),
        ({"grammar": "start: ("}, "grammar: "),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "only one"),
        ({"tool_choice": "required"}, "tool_choice: "),
        ({"tool_choice": "other", "tools": [WEATHER]}, "'other'"),
        ({"tools": [WEATHER, WEATHER]}, "tools.1.function.name"),
        (
            {
                "tools": [{"function": {"name": "f", "parameters": {"properties": {"a": {"type": 5}}}}}],
                "tool_choice": "f",
            },
            "tools: ",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_followed_is_refused_at_once(engine, settings, message):
    own = {name: value for name, value in settings.items() if name != "tools"}
    with pytest.raises(RequestError, match=message):
        engine.stream(asking("Hello", tools=settings.get("tools", ()), structure=Structure(**own)))


CODE = {"type": "string", "pattern": "^[0-9]{3}$"}


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"a": CODE}, "required": ["a"]},
        {"$ref": "#/$defs/digit", "$defs": {"digit": DIGIT | {"additionalProperties": False}}},
        {"properties": {"a": DIGIT, "b": {"$ref": "#/properties/a"}}, "required": ["b"]},
        {
            "properties": {f"p{n}": {"$ref": "#/$defs/d0"} for n in range(90)},
            "required": ["p89"],
            "$defs": {f"d{n}": DIGIT | {"description": "x" * 200} for n in range(50)},
        },
    ],
    ids=["pattern", "root reference", "reference to a property", "many definitions"],
)
def test_a_strict_tool_holds_however_its_schema_is_written(scripted_engine, script, parameters):
    script.say("a</think>\n\n" + xml_call("f", p89='{"n": 1}', a="Paris"))
    tools = [{"function": {"name": "f", "parameters": parameters, "strict": True}}]
    (call,) = reply_to(scripted_engine, tools=tools, tool_choice="f").tool_calls
    jsonschema.validate(call.arguments, parameters)


def test_a_grammar_that_is_too_slow_fails_its_own_request(scripted_engine, script, monkeypatch):
    monkeypatch.setattr("core.sampling.guide.SPARE_SECONDS", 0.05)
    script.say("a</think>\n\n" + "q" * 300)
    with pytest.raises(RequestError, match="takes too long"):
        reply_to(scripted_engine, grammar="start: s\ns: s s | s s s | /[a-z]/")


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('root ::= n "5" "."\nn ::= [0-9]{1,2}', "35."),
        ('root ::= w "s."\nw ::= [a-z]+', "cats."),
        ('root ::= [a-z ]+ "end"', "the end"),
        ('root ::= "a" start Item item\nstart ::= "b"\nItem ::= "c"\nitem ::= "d"', "abcd"),
        ('root ::= "x" . [^] "\\u00e9" [\\u0041]', "x\n\néA"),
        ('# nested\nroot ::= "(" root* ")"', "(()())"),
    ],
)
def test_gbnf_means_what_it_means_to_llama_cpp(scripted_engine, script, grammar, text):
    script.say(f"a</think>\n\n{text}")
    assert reply_to(scripted_engine, grammar=grammar).answer == text


def test_llama_cpps_own_grammars_are_followed(scripted_engine, script, llama_cpp):
    for path in (llama_cpp / "grammars").glob("*.gbnf"):
        scripted_engine.stream(asking("Hello", structure=Structure(grammar=path.read_text()))).cancel()
    script.say('a</think>\n\n{"a": [1, 2.5, {"b": null}]}')
    reply = reply_to(scripted_engine, grammar=(llama_cpp / "grammars" / "json.gbnf").read_text())
    assert reply.answer == '{"a": [1, 2.5, {"b": null}]}'


def test_what_a_schema_cannot_enforce_is_named(scripted_engine, script):
    script.say('a</think>\n\n["a"]')
    reply = reply_to(
        scripted_engine, json_schema={"items": {"type": "string", "format": "password"}, "uniqueItems": True}
    )
    assert reply.answer == '["a"]'
    assert "uniqueItems" in reply.finished.notes[0] and "password" in reply.finished.notes[0]


def test_a_bound_value_cannot_run_on_into_other_tags(scripted_engine, script):
    script.say("a</think>\n\n" + xml_call(city="x<parameter=b></tool_call>", days=1))
    (call,) = reply_to(scripted_engine, tools=[WEATHER], tool_choice="get_weather").tool_calls
    assert "<parameter=" not in call.arguments["city"]
