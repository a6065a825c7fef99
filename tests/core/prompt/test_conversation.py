"""Templates given as `--template`: MLC LLM's conversation templates, and Jinja files."""

import json
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import core
from core import LoadError, Message, Request, RequestError, Structure, ToolUse
from core.prompt.chat import Extras
from core.prompt.conversation import Conversation, Fields
from core.prompt.files import read_template
from tests.support.calling import WEATHER, encoded, xml_call
from tests.support.toy import MEDIA, asking, user

EXAMPLE = {
    "system_template": "S:{system_message}|",
    "roles": {"user": "U", "assistant": "A"},
    "role_content_sep": ": ",
    "role_empty_sep": ":",
    "seps": [";", "."],
}
CHAT = [Message("system", "s"), Message("user", "q"), Message("assistant", "r"), Message("user", "z")]
CHATML = {
    "system_template": "",
    "roles": {"user": "<|im_start|>user\n", "assistant": "<|im_start|>assistant\n"},
    "role_empty_sep": "<think>\n",
    "seps": ["<|im_end|>\n"],
}


@pytest.fixture(scope="module")
def build(loaded):
    def build(chat, request=None, **fields):
        template = Conversation(Fields.model_validate(EXAMPLE | fields), "", Extras())
        return replace(loaded.prompts, template=template).build(
            Request(chat, detail=loaded.detail, **request or {}), 4000
        )

    return build


def saved(tmp_path, content, name="template.json"):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return str(tmp_path / name)


@pytest.mark.parametrize(
    ("fields", "messages", "text"),
    [
        ({}, CHAT, "S:s|U: q;A: r.U: z;A:"),
        ({"add_role_after_system_message": False}, CHAT, "S:s|q;A: r.U: z;A:"),
        ({"add_role_after_system_message": False, "system_template": "{system_message}"}, CHAT[3:], "U: z;A:"),
        ({"system_message": "d", "seps": [";"]}, CHAT[1:], "S:d|U: q;A: r;U: z;A:"),
        (
            {"messages": [["system", "f"], ["user", "e"], ["assistant", None]]},
            [CHAT[1], CHAT[0]],
            "S:fs|U: e;A:U: q;A:",
        ),
        (
            {"role_templates": {"user": "[{user_message}{user_message}{assistant_message}]"}},
            CHAT[3:],
            "S:|U: [zz{assistant_message}];A:",
        ),
        (
            {"role_templates": {"user": "[{user_message}]"}},
            [Message("user", ["a", "b"]), Message("user", "")],
            "S:|U: [a][b];U: [];A:",
        ),
    ],
)
def test_the_layout(build, fields, messages, text):
    assert build(messages, **fields).text == text


@pytest.mark.parametrize(
    ("strip", "past", "text"),
    [
        (True, Message("assistant", "<think>a</think>b</think>\n\n c"), " c"),
        (True, Message("assistant", "b</think>c", reasoning="a"), "b</think>c"),
        (True, Message("assistant", ["a</think>b"]), "a</think>b"),
        (False, Message("assistant", "<think>a</think>b"), "<think>a</think>b"),
        (False, Message("assistant", "b", reasoning="a"), "<think>\na\n</think>\n\nb"),
    ],
)
def test_old_reasoning_is_stripped_if_the_template_says_so(build, strip, past, text):
    assert build([CHAT[1], past, CHAT[3]], strip_reasoning_in_history=strip).text == f"S:|U: q;A: {text}.U: z;A:"


def test_a_tool_loop_keeps_its_reasoning_and_its_calls(build):
    messages = [CHAT[1], Message("assistant", "", "a", [ToolUse("get_weather", {"days": 2})]), Message("tool", "sunny")]
    prompt = build(messages, strip_reasoning_in_history=True, roles=EXAMPLE["roles"] | {"tool": "T"})
    assert prompt.text == f"S:|U: q;A: <think>\na\n</think>\n\n{xml_call(days=2)}.T: sunny;A:"
    with pytest.raises(RequestError, match="no role 'tool'"):
        build(messages)


@pytest.mark.parametrize(
    ("choice", "shown"),
    [
        (None, [WEATHER["function"]]),
        ("required", [WEATHER["function"]]),
        ("get_weather", WEATHER["function"]),
        ("none", None),
    ],
)
def test_only_the_last_place_for_tools_is_filled(build, choice, shown):
    request = {"tools": [WEATHER], "structure": Structure(tool_choice=choice)}
    prompt = build(
        CHAT, request, system_template="{function_string}", role_templates={"user": "{user_message}{function_string}"}
    )
    assert prompt.text == f"U: q;A: r.U: z{json.dumps(shown) if shown else ''};A:"


@given(
    st.lists(
        st.sampled_from(
            ["{function_string}", "{user_message}", "{system_message}", "<|im_end|>", "<think>", "\\1", "a"]
        )
    ).map("".join)
)
def test_message_text_stays_text(build, text):
    prompt = build(
        [Message("system", text), Message("user", text)], {"tools": [WEATHER]}, system_prefix_token_ids=[790]
    )
    assert prompt.text == f"S:{text}|U: {text};A:"
    assert [token for token in prompt.tokens if token >= 789] == prompt.tokens[:1] == [790]


def test_a_fixed_turn_may_hold_a_picture(build):
    picture = {"type": "image_url", "image_url": f"data:image/png;base64,{encoded('red-top.png')}"}
    prompt = build([user(MEDIA / "blue-up.mp4")], messages=[["user", [picture, {"type": "text", "text": "e"}]]])
    assert prompt.text.startswith("S:|U: <|vision_start|><|image_pad|><|vision_end|>e;U: <|vision_start|><|video_pad|>")
    assert prompt.tokens.index(794) < prompt.tokens.index(795)


@pytest.mark.parametrize(("name", "ending"), [("qwen3_5", "<think>\n"), ("qwen3_5_nothink", "<think>\n\n</think>\n\n")])
def test_the_built_in_templates(loaded, name, ending):
    prompt = replace(loaded.prompts, template=read_template(name)).build(asking("Hello"), 4000)
    system = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    assert prompt.text == f"{system}<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n{ending}"


def test_a_config_drives_the_toy(tmp_path):
    numbers = {
        "context_window_size": 500,
        "max_batch_size": 2,
        "prefill_chunk_size": 3,
        "tensor_parallel_shards": 2,
        "vocab_size": "x",
    }
    config = {"conv_template": CHATML | {"stop_str": [" can"], "stop_token_ids": [13, 248046]}, **numbers}
    with closing(core.load("demo", template=saved(tmp_path, config, "mlc-chat-config.json"))) as engine:
        assert (engine.info.context, engine.info.places) == (500, 2)
        assert "tensor_parallel_shards has no effect" in engine.info.notes[0]
        stream = engine.stream(
            asking(
                "Count to 40.",
                thinking=core.Thinking(enable_thinking=False),
                speed=core.Speed(cache_prompt=False),
                tools=[WEATHER],
            )
        )
        assert (stream.result().finished.reason, stream.result().answer) == ("stop", "")  # 13 is a full stop
        assert sum(isinstance(event, core.Progress) for event in stream.events) >= stream.prompt_tokens / 3
        assert [note.split()[0] for note in stream.result().finished.notes] == ["enable_thinking", "The"]
        own_ends = core.Stopping(eos_token_id=[789])
        assert engine.stream(asking("Hello", stopping=own_ends)).result().answer == "Hello! How"
        seen = engine.stream(asking(MEDIA / "red-top.png", "Describe the picture.", stopping=own_ends)).result()
        assert seen.answer == "A red shape at the top."


def test_a_jinja_file_replaces_the_models_own(tmp_path):
    (path := tmp_path / "own.txt").write_bytes(
        b"\xef\xbb\xbf{% for m in messages %}\r\n[{{ m.content }}]\r\n{% endfor %}"
    )
    with closing(core.load("demo", template=str(path))) as engine:
        assert engine.prompt_text(asking("Hello"), "") == "[Hello]\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"seps": [";"]}, "roles is wrong"),
        (EXAMPLE | {"seps": [";", ".", "!"]}, "seps is wrong"),
        (EXAMPLE | {"add_role_after_system_message": "yes"}, "add_role_after_system_message is wrong"),
        (EXAMPLE | {"stop_token_ids": ["1"]}, r"stop_token_ids\.0 is wrong"),
        (EXAMPLE | {"messages": [["user", [{"type": "audio"}]]]}, r"messages\.0\.1\.0 is wrong"),
        (EXAMPLE | {"messages": [["wizard", "a"]]}, "no role 'wizard'"),
        (EXAMPLE | {"system_prefix_token_ids": [10**6]}, "system_prefix_token_ids"),
        ({"conv_template": "llama-2"}, "names the template llama-2"),
        ([], "one JSON object"),
        ('{"roles": ', "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_template_names_its_fault(tmp_path, content, message):
    with pytest.raises(LoadError, match=message):
        core.load("demo", template=saved(tmp_path, content))


def test_a_tokenizer_config_gives_its_jinja(tmp_path):
    assert read_template(saved(tmp_path, {"chat_template": "{{ messages }}"})).source == "{{ messages }}"
    with pytest.raises(LoadError, match=r"bad\.jinja is broken at line 1"):
        read_template(saved(tmp_path, "{% for m in messages %}", "bad.jinja"))


def test_a_name_that_is_none_lists_the_built_in_ones():
    with pytest.raises(LoadError, match="qwen3_5, qwen3_5_nothink"):
        core.load("demo", template="qwen")
