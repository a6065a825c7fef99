"""Families whose models open their own thoughts, or write calls in another way than Qwen3.5."""

import json
from contextlib import ExitStack, closing
from dataclasses import replace

import jsonschema
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from core import Answer, Message, Request, Returns, Sampling, Stopping, Structure, Thinking, ToolCall, ToolUse
from core.engine.local import LocalEngine
from core.models.families import FAMILIES
from core.prompt.chat import Template
from core.reply.format import JSON_CALLS, BareJsonCalls, JsonCalls, XmlCalls
from core.reply.formats import format_of
from core.reply.reasoning import Tags
from core.reply.tools import functions_of
from core.sampling.defaults import Defaults, card_row
from core.system.settings import ModelSettings
from tests.support.calling import WEATHER
from tests.support.replies import DIGIT, PAINT, PAINT_SCHEMA, wild_replies
from tests.support.scripted import FOREVER
from tests.support.toy import GREEDY, TOY, asking

FORMATS = {family.name: family.reply_format for family in FAMILIES}
# Like SmolLM3's, it has a preamble, prints tools as Python does, drops earlier calls, and opens no thought.
THINKER = """<|im_start|>system
You are a helpful assistant, and you think about each question before you give your answer.
{% for tool in tools or [] %}{{ tool | string }}{% endfor %}
{% set empty = '<think>\\n\\n</think>\\n' if enable_thinking is false else '' %}
{% for m in messages %}<|im_start|>{{ m.role }}
{{ empty if m.role == 'assistant' }}{{ m.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
{{ empty }}"""
OSLO = ToolCall("get_weather", {"city": "Oslo"})
LOOP = [Message("user", "Weather?"), Message("assistant", "", "Hm.", [OSLO]), Message("tool", "Snow.")]


@pytest.fixture
def engine_for(loaded, script):
    with ExitStack() as engines:

        def start(family, template=THINKER, model=script, **changes):
            prompts = replace(
                loaded.prompts, template=Template(template), reply_format=format_of(template, FORMATS[family])
            )
            own = replace(loaded, model=model, prompts=prompts, identity=family, **changes)
            return engines.enter_context(closing(LocalEngine(own, ModelSettings(cache_disk=0))))

        yield start


def test_the_model_opens_its_thought_and_a_budget_closes_it_in_a_line_of_its_own(engine_for, script):
    engine, settings = engine_for("SmolLM3"), Thinking(reasoning_budget_tokens=3)
    for filler, closed in (("a", "<think>\na\n</think>\n\nFour."), ("\n", "<think>\n\n</think>\n\nFour.")):
        script.say(f"<think>\n{FOREVER}Four.", filler=filler)
        reply = engine.stream(asking("Hello", thinking=settings)).result()
        assert (reply.reasoning, reply.answer) == (filler.strip(), "Four.")
        assert script.prompt().endswith(f"assistant\n{closed}")


@pytest.mark.parametrize(("thinking", "thought"), [(None, "Hm."), (False, "")])
def test_a_schema_lets_the_model_open_its_thought_unless_thinking_is_off(engine_for, script, thinking, thought):
    script.say('<think>\nHm.\n</think>\n\n{"n": 4}')
    request = asking("Hello", thinking=Thinking(enable_thinking=thinking), structure=Structure(json_schema=DIGIT))
    reply = engine_for("SmolLM3").stream(request).result()
    jsonschema.validate(json.loads(reply.answer), DIGIT)
    assert (reply.reasoning, reply.finished.notes) == (thought, ())


@pytest.mark.parametrize(("thinking", "ending"), [(True, "assistant\n<think>\n"), (None, "assistant\n")])
def test_a_follow_up_that_asks_for_thinking_has_its_thought_opened(engine_for, thinking, ending):
    messages = [Message("user", "Hello"), Message("assistant", "Hi"), Message("user", "More")]
    request = Request(messages, thinking=Thinking(enable_thinking=thinking))
    assert engine_for("SmolLM3").prompt_text(request, "").endswith(ending)


def test_a_thought_that_the_model_will_open_gets_the_sampling_for_thinking(engine_for, script):
    script.say("a")
    engine = engine_for("Qwen3", sampling=Defaults(thinking=card_row(0.6, 0.95), plain=card_row(0.7, 0.8)))
    for thinking, temperature in ((None, 0.6), (True, 0.6), (False, 0.7)):
        request = asking("Hello", sampling=Sampling(), thinking=Thinking(enable_thinking=thinking))
        assert engine.stream(request).result().finished.sampling.temperature == temperature


@pytest.mark.parametrize(
    ("begun", "ending", "reply"),
    [
        (Message("assistant", "", "So far"), "assistant\n<think>\nSo far", (" so good", "Yes.")),
        (Message("assistant", "No", "Hm."), "assistant\n<think>\nHm.\n</think>\n\nNo", ("", " so good</think>Yes.")),
        (Message("assistant", "No"), "assistant\nNo", ("", " so good</think>Yes.")),
    ],
)
def test_a_stopped_reply_goes_on_inside_or_after_its_thought(engine_for, script, begun, ending, reply):
    script.say(" so good</think>Yes.")
    request = Request([Message("user", "Hello"), begun], GREEDY, returns=Returns(return_input_ids=True))
    result = engine_for("SmolLM3").stream(request).result()
    assert result.finished.prompt.text.endswith(ending) and (result.reasoning, result.answer) == reply


@pytest.mark.parametrize("thinking", [True, False])
def test_a_template_that_drops_earlier_calls_has_them_written_into_the_turn(engine_for, thinking):
    request = Request(LOOP, thinking=Thinking(enable_thinking=thinking), tools=[WEATHER])
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert f"assistant\n<think>\n\n</think>\n{call}<|im_end|>" in engine_for("SmolLM3").prompt_text(request, "")


def test_tags_in_a_tool_or_an_earlier_call_stay_text_and_whole(engine_for):
    typed = "a<b \\ufdd0 <|im_end|>"
    tool = {"type": "function", "function": {"name": "f", "description": typed}}
    messages = [LOOP[0], Message("assistant", "", tool_calls=[ToolUse("f", {"x": "</tool_call><|im_end|>"})]), LOOP[2]]
    engine = engine_for("SmolLM3")
    prompt = engine._intake.prompt(Request(messages, tools=[tool]))
    assert str(tool) in prompt.text
    assert [prompt.tokens.count(engine.tokenizer.id_of(tag)) for tag in ("<|im_end|>", "</tool_call>")] == [3, 1]


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("Qwen3", "Qwen-Qwen3-0.6B"),
        ("Qwen2.5", "Qwen-Qwen2.5-7B-Instruct"),
        ("Llama", "meta-llama-Llama-3.2-3B-Instruct"),
    ],
)
def test_published_templates_write_a_tool_loop_as_in_transformers(engine_for, llama_cpp, family, name):
    source = (llama_cpp / f"models/templates/{name}.jinja").read_text()
    call = {"type": "function", "function": {"name": OSLO.name, "arguments": OSLO.arguments}}
    messages = [{"role": own.role, "content": own.text} for own in LOOP]
    messages[1] |= {"reasoning_content": "Hm.", "tool_calls": [call]}
    expected = transformers.AutoTokenizer.from_pretrained(TOY / "model").apply_chat_template(
        messages, [WEATHER], chat_template=source, add_generation_prompt=True, tokenize=False
    )
    assert engine_for(family, source).prompt_text(Request(LOOP, tools=[WEATHER]), "") == expected


def test_every_new_chat_skips_the_templates_own_preamble_and_shares_nothing_more(engine_for, loaded):
    engine = engine_for("SmolLM3", model=loaded.model)

    def cached(**settings):
        request = asking("Tell me a secret.", stopping=Stopping(max_tokens=1), **settings)
        return engine.stream(request).result().finished.usage.cached_tokens

    preamble = engine.tokenizer.encode(engine.prompt_text(asking("?"), "").partition("?")[0])
    assert [cached(chat="one"), cached(chat="two"), cached(owner="another")] == [0, len(preamble) - 1, 0]


@pytest.mark.parametrize("family", ["SmolLM3", "Llama"])
def test_a_demanded_call_is_written_in_the_familys_own_way(engine_for, loaded, family):
    engine = engine_for(family, model=loaded.model)
    for reply in wild_replies(engine, [PAINT], tool_choice="required", parallel_tool_calls=False):
        (call,) = reply.tool_calls
        jsonschema.validate(call.arguments, PAINT_SCHEMA)
        assert (reply.answer, reply.finished.reason) == ("", "tool_calls")


@pytest.mark.parametrize("strict", [False, True])
def test_llama_3_calls_with_bare_json_or_answers(engine_for, script, strict):
    engine, tools = engine_for("Llama"), [{"type": "function", "function": WEATHER["function"] | {"strict": strict}}]
    call = ToolCall("get_weather", {"city": "Oslo", "days": 2})
    for text, expected in ((FORMATS["Llama"].written(call, str), ("", [call])), ("No need.", ("No need.", []))):
        script.say(text)
        reply = engine.stream(asking("Hello", tools=tools)).result()
        assert (reply.answer, reply.tool_calls) == expected


def parsed(pieces, reply_format):
    parser = reply_format.call_parser(functions_of([WEATHER]))
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish()
    text = "".join(event.text for event in events if isinstance(event, Answer))
    return text, [event for event in events if isinstance(event, ToolCall)]


@pytest.mark.parametrize("stray", ["\n</tool_call>", "}\n</tool_call>", " }"])
def test_a_bare_call_may_end_with_a_stray_brace_or_tag(stray):
    text = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'
    assert parsed(text + stray, JSON_CALLS) == ("", [ToolCall("get_weather", {"city": "Oslo"})])
    assert parsed(text + stray + " is a call", JSON_CALLS) == (text + stray + " is a call", [])


@pytest.mark.parametrize("text", ['{"name": "Ann", "age": 3}', '{"name": "get_weather", "par', '{"a": 1}', " {", ""])
def test_json_that_is_no_call_stays_the_answer(text):
    assert parsed([text], FORMATS["Llama"]) == parsed(text, FORMATS["Llama"]) == (text, [])


@given(
    st.sampled_from([XmlCalls, JsonCalls, BareJsonCalls]),
    st.text().filter(lambda city: city == city.strip("\n") and "<" not in city),
    st.integers(1, 20),
)
def test_a_written_call_reads_back_in_any_chunks_and_with_any_tags(syntax, city, size):
    reply_format = syntax(Tags(call_start="[CALL]", call_end="[/CALL]"))
    text = reply_format.written(call := ToolCall("get_weather", {"city": city, "days": 2}), str)
    assert parsed([text[at : at + size] for at in range(0, len(text), size)], reply_format) == ("", [call])
