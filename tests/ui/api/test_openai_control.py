"""Tools, parsing, logprobs, several choices and completions, through the official client."""

import enum
import json

import openai
import pydantic
import pytest

from tests.support.calling import GREETING, HELLO, WEATHER, client_of, encoded, picture_at, post, raw, xml_call


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop(server, stream):
    completions, messages = (
        client_of(server).chat.completions,
        [{"role": "user", "content": "Weather in Lima for 3 days?"}],
    )

    def choice():
        if not stream:
            return completions.create(model="m", messages=messages, tools=[WEATHER]).choices[0]
        with completions.stream(model="m", messages=messages, tools=[WEATHER]) as events:
            return events.get_final_completion().choices[0]

    first = choice()
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content or None, call.function.name) == (
        "tool_calls",
        None,
        "get_weather",
    )
    assert json.loads(call.function.arguments) == {"city": "Lima", "days": 3}
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "snowy"}]
    second = choice()
    assert (second.finish_reason, "snowy" in second.message.content) == ("stop", True)


def test_several_calls_are_streamed_with_their_indices(scripted_server, script):
    script.say(f"a</think>\n\nBoth.\n\n{xml_call(city='Oslo', days=1)}\n{xml_call(city='Lima', days=2)}")
    chunks = list(
        client_of(scripted_server).chat.completions.create(model="m", messages=HELLO, tools=[WEATHER], stream=True)
    )
    deltas = [chunk.choices[0].delta for chunk in chunks]
    calls = [call for delta in deltas for call in delta.tool_calls or ()]
    assert [(call.index, json.loads(call.function.arguments)["city"]) for call in calls] == [(0, "Oslo"), (1, "Lima")]
    assert ("".join(delta.content or "" for delta in deltas), chunks[-1].choices[0].finish_reason) == (
        "Both.",
        "tool_calls",
    )
    assert calls[0].id != calls[1].id


class Shade(enum.Enum):
    RED, BLUE = "red", "blue"


class Sighting(pydantic.BaseModel):
    colour: Shade
    count: int = pydantic.Field(ge=0, le=9)
    seen: bool


def test_parse_gives_a_pydantic_model_after_free_thought(server):
    messages = picture_at(encoded("red-top.png"))
    message = (
        client_of(server)
        .chat.completions.parse(model="m", messages=messages, response_format=Sighting)
        .choices[0]
        .message
    )
    assert isinstance(message.parsed, Sighting)
    assert (
        message.reasoning_content
        == post(server, messages=messages).json()["choices"][0]["message"]["reasoning_content"]
    )


def test_parse_gives_a_strict_tools_arguments(server):
    tools = [openai.pydantic_function_tool(Sighting)]
    reply = client_of(server).chat.completions.parse(
        model="m", messages=HELLO, tools=tools, tool_choice="required", parallel_tool_calls=False
    )
    assert isinstance(reply.choices[0].message.tool_calls[0].function.parsed_arguments, Sighting)


def test_logprobs_spell_the_content_streamed_or_not(server):
    create = client_of(server).chat.completions.create
    ask = {
        "model": "m",
        "messages": [{"role": "user", "content": "Say hello in Chinese."}],
        "logprobs": True,
        "top_logprobs": 3,
    }
    (choice,) = create(**ask).choices
    whole = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in whole).decode() == choice.message.content
    assert all(
        e.top_logprobs[0].logprob == e.logprob > e.top_logprobs[1].logprob > e.top_logprobs[2].logprob for e in whole
    )
    streamed = [e for chunk in create(**ask, stream=True) if (own := chunk.choices[0].logprobs) for e in own.content]
    assert [entry.bytes for entry in streamed] == [entry.bytes for entry in whole]


def test_several_choices_differ_and_count_their_prompt_once(server):
    create = client_of(server).chat.completions.create
    ask = {
        "model": "m",
        "messages": HELLO,
        "temperature": 5,
        "seed": 3,
        "max_tokens": 12,
        "extra_body": {"ignore_eos": True},
    }
    reply, alone = create(**ask, n=11), create(**ask)
    thoughts = [choice.message.reasoning_content for choice in reply.choices]
    assert (len(set(thoughts)), thoughts[0]) == (11, alone.choices[0].message.reasoning_content)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (alone.usage.prompt_tokens, 11 * 12)
    streamed = [""] * 11
    for chunk in create(**ask, n=11, stream=True):
        streamed[chunk.choices[0].index] += getattr(chunk.choices[0].delta, "reasoning_content", "")
    assert streamed == thoughts


def test_completions(server):
    create = client_of(server).completions.create
    reply = create(model="m", prompt=[raw("Hello"), raw("What is 2 + 3?")], logprobs=2)
    assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
        (0, GREETING, "stop"),
        (1, "It is 5.", "stop"),
    ]
    scores = reply.choices[1].logprobs
    assert "".join(scores.tokens) == "It is 5."
    assert all(
        top[token] == logprob
        for token, logprob, top in zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True)
    )
    assert "".join(chunk.choices[0].text for chunk in create(model="m", prompt=raw("Hello"), stream=True)) == GREETING


def test_echo_scores_the_prompt(server):
    (choice,) = (
        client_of(server)
        .completions.create(model="m", prompt=raw("Hello"), echo=True, logprobs=1, max_tokens=0)
        .choices
    )
    scores = choice.logprobs
    assert choice.text == "".join(scores.tokens) == raw("Hello")
    assert scores.token_logprobs[0] is None and all(logprob <= 0 for logprob in scores.token_logprobs[1:])
    assert all(choice.text[at:].startswith(token) for at, token in zip(scores.text_offset, scores.tokens, strict=True))


def test_a_suffix_makes_an_infill_prompt(scripted_server, script):
    script.say("b<|fim_pad|>more")
    assert client_of(scripted_server).completions.create(model="m", prompt="a", suffix="c").choices[0].text == "b"
    assert "<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>" in script.prompt()


@pytest.mark.parametrize(
    ("begun", "settings", "reasoning", "content"),
    [
        ({"content": "Hello! How"}, {"enable_thinking": False}, None, " can I help?"),
        ({"content": "Hello! How", "reasoning_content": "The user greets me."}, {}, None, " can I help?"),
        ({"content": "<think>\nThe user greets me.\n</think>\n\nHello!"}, {}, None, " How can I help?"),
        ({"reasoning_content": "The user"}, {}, " greets me.", GREETING),
        ({"content": ""}, {}, "The user greets me.", GREETING),
    ],
)
def test_a_last_assistant_message_is_continued(server, begun, settings, reasoning, content):
    message = post(server, messages=[*HELLO, {"role": "assistant", **begun}], **settings).json()["choices"][0][
        "message"
    ]
    assert (message["reasoning_content"], message["content"]) == (reasoning, content)


def test_notes_use_the_callers_names_and_suggest_ours(server):
    notes = post(server, temprature=1, random_seed=1, num_beams=2, max_tokens=1).json()["notes"]
    assert notes == [
        "'temprature' has no effect in Mull. Try temperature.",
        "random_seed has no effect: beams do not sample.",
    ]


def test_logprobs_that_are_off_stay_off(server):
    assert post(server, logprobs=False, top_logprobs=0).json()["choices"][0]["logprobs"] is None


@pytest.mark.parametrize(("bias", "banned"), [(0, False), (0.0, False), (False, True)])
def test_only_false_bans_a_token(server, bias, banned):
    assert (
        post(server, logit_bias={"0": bias}, max_tokens=20).json()["choices"][0]["message"]["content"] != GREETING
    ) == banned
