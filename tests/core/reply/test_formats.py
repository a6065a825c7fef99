"""Gemma 4, gpt-oss, Mistral, GLM and LFM2 each think and call in their own way, and a caller sees no difference."""

import json
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

import jsonschema
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from core import Answer, Message, Reasoning, Request, Returns, Structure, Thinking, ToolCall, ToolUse
from core.engine.local import LocalEngine
from core.prompt.chat import Template
from core.prompt.tokenizer import Tokenizer
from core.reply.formats import GemmaCalls, GlmCalls, MistralCalls, PythonCalls, format_of
from core.reply.harmony import Harmony
from core.reply.marks import find_marks
from core.reply.reader import ReplyReader, StopStrings
from core.reply.tools import functions_of
from core.system.settings import ModelSettings
from tests.support.calling import WEATHER
from tests.support.replies import DIGIT, PAINT, PAINT_SCHEMA, wild_replies
from tests.support.scripted import FOREVER, ScriptedModel
from tests.support.toy import GREEDY, TOY, asking


class Style(NamedTuple):
    """What a model writes after its published template, where {} stands for a thought."""

    template: str
    thought: str
    answer: str
    call: str


HARMONY_CALL = (
    '<|start|>assistant<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{"city":"Oslo"}'
)
MISTRAL_CALL = '[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}'
GLM_CALL = "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>"
LFM_CALL = '<|tool_call_start|>[get_weather(city="Oslo")]<|tool_call_end|>'
STYLES = {
    "Gemma 4": Style(
        "google-gemma-4-31B-it",
        "<|channel>thought\n{}<channel|>",
        "",
        '<|tool_call>call:get_weather{city:<|"|>Oslo<|"|>}<tool_call|>',
    ),
    "gpt-oss": Style("openai-gpt-oss-120b", "{}<|end|>", "<|start|>assistant<|channel|>final<|message|>", HARMONY_CALL),
    "Ministral 3": Style("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]{}[/THINK]", "", MISTRAL_CALL),
    "Devstral": Style("unsloth-mistral-Devstral-Small-2507", "", "", MISTRAL_CALL),
    "Mistral Small": Style(
        "Mistral-Small-3.2-24B-Instruct-2506", "", "", MISTRAL_CALL.replace("[ARGS]", "[CALL_ID]a1b2c3d4e[ARGS]")
    ),
    "Nemo": Style(
        "mistralai-Mistral-Nemo-Instruct-2407",
        "",
        "",
        '[TOOL_CALLS][{"name": "get_weather", "arguments": {"city": "Oslo"}}]',
    ),
    "GLM-4.6": Style("GLM-4.6", "<think>{}</think>\n", "", GLM_CALL),
    "GLM-4.7": Style("GLM-4.7-Flash", "{}</think>", "", GLM_CALL.replace("\n", "")),
    "LFM2": Style("LFM2-8B-A1B", "", "", LFM_CALL),
    "LFM2.5": Style("LFM2.5-8B-A1B", "<think>{}</think>", "", LFM_CALL),
}
SWITCHED = ["Gemma 4", "gpt-oss", "Ministral 3", "GLM-4.6", "GLM-4.7"]
FORMATS = [
    GemmaCalls(),
    Harmony(),
    MistralCalls(),
    MistralCalls(in_a_list=True),
    MistralCalls(writes_ids=True),
    GlmCalls(),
    PythonCalls(),
]
MARKERS = """<|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|think|> <|start|> <|channel|> <|message|> <|end|>
<|constrain|> <|call|> [THINK] [/THINK] [TOOL_CALLS] [ARGS] [CALL_ID] <arg_key> </arg_key> <arg_value> </arg_value>
<|tool_call_start|> <|tool_call_end|>"""
OSLO = ToolCall("get_weather", {"city": "Oslo"})
THINKING = Thinking(enable_thinking=True)


@pytest.fixture
def engine_with(loaded):
    with ExitStack() as engines:

        def start(reply_format, template=loaded.prompts.template, marked=True):
            """If it is `marked`, the format's markers are special tokens, as in the real vocabularies."""
            backend = tokenizers.Tokenizer.from_file(str(TOY / "model/tokenizer.json"))
            backend.add_special_tokens(MARKERS.split() if marked else [])
            prompts = replace(
                loaded.prompts, tokenizer=Tokenizer(backend), template=template, reply_format=reply_format
            )
            model = ScriptedModel(prompts.tokenizer, reply_format) if marked else loaded.model
            own = replace(loaded, model=model, prompts=prompts)
            return engines.enter_context(closing(LocalEngine(own, ModelSettings(cache_disk=0)))), model

        yield start


@pytest.fixture
def published(engine_with, llama_cpp, name):
    source = (llama_cpp / f"models/templates/{STYLES[name].template}.jinja").read_text("utf-8")
    return engine_with(format_of(source), Template(source, {"bos_token": "", "eos_token": "<|im_end|>"}))


def calls_of(reply):
    return [ToolCall(call.name, call.arguments) for call in reply.tool_calls]


@pytest.mark.parametrize("name", STYLES)
def test_a_thought_a_call_and_then_an_answer(published, name):
    (engine, script), style = published, STYLES[name]
    thought = "Hm." if style.thought else ""
    script.say(style.thought.format(thought) + style.call)
    first = engine.stream(asking("Weather?", tools=[WEATHER], thinking=THINKING)).result()
    assert (first.reasoning, first.answer, calls_of(first), first.finished.reason) == (
        thought,
        "",
        [OSLO],
        "tool_calls",
    )

    both = [ToolUse(OSLO.name, OSLO.arguments, "one"), ToolUse(OSLO.name, {"city": "Lima [ARGS]<|end|>"}, "two")]
    results = [Message("tool", "Fog.", tool_call_id="two"), Message("tool", "Snow.", tool_call_id="one")]
    messages = [Message("user", "Weather?"), Message("assistant", "Let me see.", thought, both), *results]
    script.say(style.thought.format(thought) + style.answer + "It snows.")
    request = Request(messages, GREEDY, THINKING, tools=[WEATHER], returns=Returns(return_input_ids=True))
    second = engine.stream(request).result()
    assert (second.reasoning, second.answer, second.finished.reason) == (thought, "It snows.", "stop")
    shown = second.finished.prompt.text.rpartition("Weather?")[2]
    assert thought in shown and 0 < shown.index("Oslo") < shown.index("Snow.") < shown.index("Fog.") and "Lima" in shown
    typed = engine.tokenizer.encode(engine.tokenizer.escape(" [ARGS]<|end|>"))
    assert str(typed)[1:-1] in str(list(second.finished.prompt.ids))

    later = [*messages, Message("assistant", "It snows.", thought), Message("user", "Thanks.")]
    assert "It snows." in engine.prompt_text(replace(request, messages=later), "")


@pytest.mark.parametrize("name", SWITCHED)
def test_a_budget_and_answer_now_close_the_thought(published, name):
    (engine, script), style = published, STYLES[name]
    script.say(style.thought.partition("{}")[0] + FOREVER + style.answer + "Four.", pause=0.002)
    reply = engine.stream(asking("Hello", thinking=Thinking(enable_thinking=True, reasoning_budget_tokens=12))).result()
    assert (reply.reasoning[:3], reply.answer) == ("hmm", "Four.") and "budget" in reply.finished.notes[0]
    stream = engine.stream(asking("Hello", thinking=Thinking(enable_thinking=True, reasoning_budget_tokens=-1)))
    next(event for event in stream if isinstance(event, Reasoning))
    stream.answer_now()
    assert stream.result().answer == "Four."


@pytest.mark.parametrize("name", SWITCHED)
def test_thinking_can_be_switched_off_or_had_inline(published, name):
    (engine, script), style = published, STYLES[name]
    script.say(style.answer + "Four.")
    reply = engine.stream(asking("Hello", thinking=Thinking(enable_thinking=False))).result()
    assert engine.info.switches_thinking and (reply.reasoning, reply.answer, reply.finished.notes) == ("", "Four.", ())
    script.say(style.thought.format("Hm.") + style.answer + "Four.")
    reply = engine.stream(asking("Hello", thinking=Thinking(enable_thinking=True, reasoning_format="none"))).result()
    assert reply.answer == "<think>\nHm.\n</think>\n\nFour."


@pytest.mark.parametrize("name", SWITCHED)
def test_a_schema_binds_the_answer_and_leaves_the_thought_free(published, name):
    (engine, script), style = published, STYLES[name]
    script.say(style.thought.format("Hm.").strip() + style.answer + '{"n": 4}')
    reply = engine.stream(asking("Hello", thinking=THINKING, structure=Structure(json_schema=DIGIT))).result()
    assert (reply.reasoning, json.loads(reply.answer)) == ("Hm.", {"n": 4})


@pytest.mark.parametrize("name", SWITCHED)
def test_a_stopped_answer_goes_on(published, name):
    (engine, script), style = published, STYLES[name]
    script.say(" snows.")
    request = Request([Message("user", "Hello"), Message("assistant", "It", "Hm.")], GREEDY, THINKING)
    reply = engine.stream(request).result()
    assert engine.prompt_text(request, "").endswith(style.answer + "It") and (reply.reasoning, reply.answer) == (
        "",
        " snows.",
    )


@pytest.mark.parametrize("reply_format", FORMATS, ids=lambda found: type(found).__name__)
def test_a_forced_call_fits_its_schema_whatever_the_model_would_write(engine_with, reply_format):
    template = Template("{{ tools }}{{ messages[-1].content }}")
    engine, _ = engine_with(reply_format, template, marked=False)
    replies = wild_replies(engine, [PAINT], tool_choice="paint")
    assert [reply.finished.reason for reply in replies] == ["tool_calls"] * len(replies)
    for reply in replies:
        jsonschema.validate(reply.tool_calls[0].arguments, PAINT_SCHEMA)


def read(reply_format, pieces, tools=()):
    calls = reply_format.call_parser(functions_of(tools))
    reader = ReplyReader(reply_format.thought_parser(thinking=False), StopStrings(), calls)
    events = [event for piece in pieces for event in reader.feed(piece)] + reader.finish()
    texts = ["".join(event.text for event in events if isinstance(event, kind)) for kind in (Reasoning, Answer)]
    return *texts, [event for event in events if isinstance(event, ToolCall)]


def bytewise(text):
    return [bytes([byte]) for byte in text.encode()]


WORDS = st.text("ab \n\"'\\{}[](),:=<|>é😀", max_size=8)
KEYS = st.from_regex(r"[a-c][a-c_.-]{0,3}", fullmatch=True)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=5,
)


@pytest.mark.unit
@pytest.mark.parametrize("reply_format", FORMATS, ids=lambda found: type(found).__name__)
@settings(max_examples=60)
@given(arguments=st.dictionaries(KEYS, VALUES, max_size=3), count=st.integers(1, 2))
def test_calls_come_back_as_written_whole_or_a_byte_at_a_time(reply_format, arguments, count):
    kinds = {key: {"type": "string"} if isinstance(value, str) else {} for key, value in arguments.items()}
    tools = [{"name": "my-tool.x", "parameters": {"properties": kinds}}]
    text = reply_format.opening + "Hm." + reply_format.closing
    text += reply_format.written(ToolUse("my-tool.x", arguments), str) * count
    expected = "Hm.", "", [ToolCall("my-tool.x", arguments)] * count
    assert read(reply_format, [text.encode()], tools) == read(reply_format, bytewise(text), tools) == expected


@pytest.mark.unit
@pytest.mark.parametrize("reply_format", FORMATS, ids=lambda found: type(found).__name__)
@given(
    st.lists(
        st.sampled_from(
            [
                *MARKERS.split(),
                "thought",
                "analysis",
                "final",
                " to=functions.f",
                "call:f",
                "f",
                "{}",
                "[f()]",
                "\n",
                "<tool_call>",
                "</tool_call>",
                "<think>",
                "</think>",
            ]
        ),
        max_size=12,
    )
)
def test_any_jumble_of_markers_reads_the_same_in_any_chunks(reply_format, pieces):
    text = "".join(pieces)
    assert read(reply_format, [text.encode()]) == read(reply_format, bytewise(text))


@pytest.mark.unit
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            '<|start|>assistant to=functions.get_weather<|channel|>commentary json<|message|>{"city":"Oslo"}',
            ("", "", [OSLO]),
        ),
        (f"<|channel|>commentary<|message|>Looking.<|end|>{HARMONY_CALL}<|call|>", ("", "Looking.", [OSLO])),
        (
            "<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>analysis<|message|>B<|end|><|start|>assistant<|chan",
            ("A\n\nB", "", []),
        ),
        ("to be or not", ("", "to be or not", [])),
    ],
)
def test_harmonys_other_headers(text, expected):
    assert read(Harmony(), bytewise(text)) == expected


@pytest.mark.unit
def test_a_python_call_is_never_run(tmp_path):
    text = f"<|tool_call_start|>[f(a=open({str(tmp_path / 'x')!r}, 'w'))]<|tool_call_end|>"
    assert read(PythonCalls(), [text.encode()]) == ("", text, []) and not (tmp_path / "x").exists()


@pytest.mark.unit
def test_gemmas_boxes_have_y_first():
    assert find_marks('{"box_2d": [100, 200, 300, 400]}') == find_marks('{"bbox_2d": [200, 100, 400, 300]}') != []
