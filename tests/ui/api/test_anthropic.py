"""The Messages API, through the `anthropic` package."""

import re

import anthropic
import pytest

from tests.support.calling import (
    CLIENT,
    GREETING,
    HELLO,
    THINK,
    WEATHER,
    answer,
    as_url,
    encoded,
    events,
    messages_of,
    send,
    streamed,
    xml_call,
)
from tests.support.scripted import FOREVER
from tests.support.servers import manager_of, served
from tests.support.toy import DOCUMENTS

PATH = "/v1/messages"
TOOL = {"name": "get_weather", "description": "Get the forecast.", "input_schema": WEATHER["function"]["parameters"]}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded("red-top.png")}}
CALLING = f"I should ask.\n</think>\n\nLet me see.\n\n{xml_call(city='Oslo', days=2)}"


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_streamed_turn_with_thinking_a_picture_a_call_and_its_result(scripted_server, script, display):
    script.say(CALLING, then=["Now I know.\n</think>\n\nRain."])
    chat = [{"role": "user", "content": [PICTURE, {"type": "text", "text": "Weather here?"}]}]
    settings = {"tools": [TOOL], "thinking": THINK | {"display": display}, "system": "Be brief."}
    first = streamed(scripted_server, messages=chat, **settings)
    thought, text, call = first.content
    assert (thought.thinking, text.text) == ("I should ask." * (display != "omitted"), "Let me see.")
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Oslo", "days": 2})

    result = {"type": "tool_result", "tool_use_id": call.id, "is_error": True}
    result["content"] = [{"type": "text", "text": "No sky."}, PICTURE]
    chat += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = streamed(scripted_server, messages=chat, **settings)
    assert (second.stop_reason, second.content[1].text) == ("end_turn", "Rain.")
    assert f"<think>\n{CALLING}<|im_end|>" in script.prompt() and "Be brief.<|im_end|>" in script.prompt()
    assert "<tool_response>\nError: No sky.<|vision_start|><|image_pad|>" in script.prompt()


def test_thinking_is_off_unless_asked_for_and_usage_counts_the_cache(server):
    create = messages_of(server).create
    system = "You are the harbour's own assistant."
    cold, warm = (create(model="any", max_tokens=99, messages=HELLO, system=system) for _ in range(2))
    assert [block.type for block in cold.content] == ["text"] and warm.usage.cache_read_input_tokens > 0
    counted = messages_of(server).count_tokens(model="any", messages=HELLO, system=system).input_tokens
    assert warm.usage.input_tokens + warm.usage.cache_read_input_tokens == counted
    assert streamed(server, messages=HELLO, system=system).usage == warm.usage
    assert streamed(server, messages=HELLO, thinking={"type": "adaptive"}).content[1].text == GREETING


def test_stop_reasons_a_budget_a_chosen_tool_and_a_schema(server):
    stopped = streamed(server, messages=HELLO, stop_sequences=["can"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == (
        "stop_sequence",
        "can",
        "Hello! How ",
    )
    assert answer(server, PATH, messages=HELLO, max_tokens=2)["stop_reason"] == "max_tokens"
    brief = answer(server, PATH, messages=HELLO, thinking=THINK | {"budget_tokens": 1})
    assert "reached its budget" in brief["notes"][0]
    place = {
        "type": "object",
        "properties": {"city": {"enum": ["Lima"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    chosen = streamed(server, messages=HELLO, tools=[TOOL | {"input_schema": place}], tool_choice={"type": "any"})
    assert chosen.content[0].input == {"city": "Lima"}
    bound = streamed(server, messages=HELLO, output_config={"format": {"type": "json_schema", "schema": place}})
    assert "Lima" in bound.content[0].text


def test_what_an_agent_varies_or_adds_leaves_the_prompts_beginning_alone(scripted_server, script):
    def prompt(billing, *later):
        script.say("Hi.")
        system = [{"type": "text", "text": f"x-anthropic-billing-header: {billing}"}, {"type": "text", "text": "Code."}]
        body = {"system": system, "messages": [*HELLO, *later], "context_management": {"edits": []}}
        reply = answer(scripted_server, f"{PATH}?beta=true", tools=[{"type": "web_search_1", "name": "web"}], **body)
        assert "The tool 'web' is Anthropic's own, and is left out." in reply["notes"]
        return script.prompt()

    later = {"role": "assistant", "content": "Hi."}, {"role": "system", "content": "It is late."}
    first = prompt("a").partition("<think>")[0]
    assert (
        prompt("b", *later).startswith(f"{first}Hi.<|im_end|>\n<|im_start|>user\nIt is late.")
        and "billing" not in first
    )


def test_documents_of_each_source(scripted_server, script):
    script.say("Hi.")
    sources = [
        {
            "type": "base64",
            "media_type": "application/pdf",
            "data": as_url(DOCUMENTS / "chromium.pdf").partition(",")[2],
        },
        {"type": "text", "media_type": "text/plain", "data": "A plain one."},
        {"type": "content", "content": [{"type": "text", "text": "One of blocks."}]},
    ]
    streamed(
        scripted_server, messages=[{"role": "user", "content": [{"type": "document", "source": s} for s in sources]}]
    )
    assert all(words in script.prompt() for words in ("| 2 May | Refund |", "A plain one.\n\nOne of blocks."))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "messages: Field required"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "needs tool_use_id"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {"type": "file"}}]}]}, "source.type"),
        ({"messages": HELLO, "tool_choice": {"type": "tool"}}, "needs name"),
        ({"messages": HELLO, "n": 2}, "room for one reply"),
        (
            {"messages": [{"role": "user", "content": "Hello " * 40_000}]},
            r"^prompt is too long: \d+ tokens > 32768 maximum$",
        ),
    ],
)
def test_a_wrong_request_gets_this_protocols_400(server, body, message):
    response = send(server, PATH, **body)
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert re.search(message, response.json()["error"]["message"])


def test_the_key_may_come_as_x_api_key(loaded):
    with served(manager_of(loaded), api_key="secret") as address:
        assert (
            messages_of(address, "secret").create(model="", max_tokens=99, messages=HELLO).content[0].text == GREETING
        )
        with pytest.raises(anthropic.AuthenticationError) as refused:
            messages_of(address, "wrong").create(model="", max_tokens=99, messages=HELLO)
        assert refused.value.body["error"]["type"] == "authentication_error"
        assert CLIENT.get(f"{address}/slots").status_code == 401


def test_a_silent_stream_gets_pings_and_a_failure_is_an_event(scripted_server, script, monkeypatch):
    monkeypatch.setattr("ui.api.agents.HEARTBEAT_SECONDS", 0.01)
    script.say("Hi.", pause=0.1)
    assert [event["type"] for event in events(scripted_server, PATH, messages=HELLO, stream=True)][:2] == [
        "message_start",
        "ping",
    ]
    script.say(FOREVER, pause=0.01)
    assert events(scripted_server, PATH, messages=HELLO, stream=True, timeout_ms=200)[-1]["error"][
        "message"
    ].startswith("The reply took")
