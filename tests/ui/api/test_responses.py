"""The Responses API, through the `openai` package."""

import base64
import json
from itertools import groupby

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from core.request.request import Message
from tests.support.calling import CLIENT, GREETING, WEATHER, answer, as_url, client_of, events, send, xml_call
from tests.support.scripted import FOREVER
from tests.support.servers import manager_of, served
from tests.support.toy import DOCUMENTS, MEDIA
from ui.api.responses.store import NotStoredError, ResponseStore

PATH = "/v1/responses"
TOOL = {"type": "function", "strict": False, **WEATHER["function"]}
CALLING = f"I should ask.\n</think>\n\nLet me see.\n\n{xml_call(city='Oslo', days=2)}"
QUESTION = {
    "role": "user",
    "content": [
        {"type": "input_image", "image_url": as_url(MEDIA / "red-top.png")},
        {"type": "input_file", "filename": "fees.xlsx", "file_data": as_url(DOCUMENTS / "fees.xlsx")},
        {"type": "input_text", "text": "Weather here?"},
    ],
}


def streamed(address, **body):
    with client_of(address).responses.stream(model="any", **body) as stream:
        return stream.get_final_response()


@pytest.mark.parametrize("way", ["sent back", "sealed", "previous", "references"])
def test_a_streamed_turn_with_thinking_a_picture_a_call_and_its_result(scripted_server, script, way):
    script.say(CALLING, then=["Now I know.\n</think>\n\nRain."])
    settings = {"tools": [TOOL], "include": ["reasoning.encrypted_content"]}
    first = streamed(scripted_server, input=[QUESTION], instructions="Be brief.", **settings)
    thought, text, call = first.output
    assert (thought.content[0].text, text.content[0].text) == ("I should ask.", "Let me see.")
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo", "days": 2})
    assert "Be brief." in script.prompt()

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Wet."}
    earlier = {
        "sent back": [QUESTION, thought.model_copy(update={"encrypted_content": None}), text, call],
        "sealed": [QUESTION, thought.model_copy(update={"content": None}), text, call],
        "previous": [],
        "references": [QUESTION, *({"id": item.id} for item in first.output)],
    }[way]
    if not earlier:
        settings["previous_response_id"] = first.id
    assert streamed(scripted_server, input=[*earlier, result], **settings).output_text == "Rain."
    prompt = script.prompt()
    assert f"<think>\n{CALLING}<|im_end|>\n<|im_start|>user\n<tool_response>\nWet." in prompt
    assert "<|image_pad|>" in prompt and "| Gull |" in prompt and "Be brief." not in prompt


@pytest.mark.parametrize("summary", [None, "auto"])
def test_every_event_is_the_sdks_own_and_in_order(scripted_server, script, summary):
    script.say(CALLING)
    sent = events(scripted_server, PATH, input="Well?", tools=[TOOL], reasoning={"summary": summary}, stream=True)
    TypeAdapter(list[ResponseStreamEvent]).validate_python(sent)
    assert [event["sequence_number"] for event in sent] == list(range(len(sent)))

    def item(part, text):
        inside = [f"{part}.added", f"{text}.delta", f"{text}.done", f"{part}.done"]
        return ["output_item.added", *(inside if part else inside[1:3]), "output_item.done"]

    thought = (
        item("reasoning_summary_part", "reasoning_summary_text") if summary else item("content_part", "reasoning_text")
    )
    items = [*thought, *item("content_part", "output_text"), *item("", "function_call_arguments")]
    kinds = [kind.removeprefix("response.") for kind, _ in groupby(event["type"] for event in sent)]
    assert kinds == ["created", "in_progress", *items, "completed"]


def test_an_agents_hosted_namespaced_and_custom_tools(scripted_server, script):
    script.say(f"a\n</think>\n\n{xml_call('sky__get_weather', city='Oslo', days=2)}\n{xml_call('patch', input='+ a')}")
    tools = [
        {"type": "web_search"},
        {"type": "namespace", "name": "sky", "tools": [TOOL]},
        {"type": "custom", "name": "patch"},
    ]
    reply = answer(
        scripted_server,
        PATH,
        input=[{"type": "web_search_call", "id": "a"}, {"role": "user", "content": "?"}],
        tools=tools,
    )
    _, function, custom = reply["output"]
    assert (function["namespace"], function["name"]) == ("sky", "get_weather")
    assert (custom["type"], custom["input"]) == ("custom_tool_call", "+ a")
    assert reply["notes"] == [
        "The tool 'web_search' is of a hosted kind, and is left out.",
        "Items of type 'web_search_call' are left out.",
    ]


def test_a_schema_an_effort_logprobs_and_a_reply_that_is_cut_off(server):
    class Mood(BaseModel):
        friendly: bool

    responses = client_of(server).responses
    assert isinstance(responses.parse(model="", input="Hello", text_format=Mood).output_parsed, Mood)
    (text,) = responses.create(model="", input="Hello", reasoning={"effort": "none"}, top_logprobs=2).output
    assert "".join(token.token for token in text.content[0].logprobs) == text.content[0].text == GREETING
    cut = events(server, PATH, input="Hello", max_output_tokens=2, stream=True)[-1]
    assert (cut["type"], cut["response"]["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )
    assert cut["response"]["usage"]["input_tokens"] == responses.input_tokens.count(input="Hello").input_tokens


def test_a_store_is_its_owners_and_store_false_keeps_nothing(loaded):
    with served(manager_of(loaded), api_key="ada,bob") as address:
        ada, bob = client_of(address, "ada").responses, client_of(address, "bob").responses
        kept, unkept = ada.create(model="", input="Hello"), ada.create(model="", input="Hello", store=False)
        assert ada.retrieve(kept.id).output_text == GREETING
        for client, response in ((bob, kept), (ada, unkept)):
            with pytest.raises(openai.BadRequestError) as refused:
                client.create(model="", input="Hello", previous_response_id=response.id)
            assert refused.value.code == "previous_response_not_found"
            with pytest.raises(openai.NotFoundError):
                client.delete(response.id)
        ada.delete(kept.id)
        with pytest.raises(openai.NotFoundError):
            ada.retrieve(kept.id)


def test_an_owners_oldest_responses_make_room_and_no_others():
    store = ResponseStore()
    store.of("bob").keep({"id": "0"}, [])
    long_chat = [Message("user", "a" * 50_000_000) for _ in range(3)]
    assert all(store.of("ada").keep({"id": str(number)}, [long_chat[number]]) for number in range(3))
    assert store.of("bob").response("0") and store.of("ada").response("1")
    with pytest.raises(NotStoredError):
        store.of("ada").response("0")
    assert not store.of("ada").keep({"id": "3"}, long_chat)


def test_a_chains_media_count_once(server, monkeypatch):
    padded = (MEDIA / "red-top.png").read_bytes() + bytes(2_000_000)
    picture = {"type": "input_image", "image_url": base64.b64encode(padded).decode()}
    monkeypatch.setattr("ui.api.responses.store.MAX_BYTES_PER_OWNER", 3_000_000)
    other = answer(server, PATH, input="Hello")
    latest = answer(server, PATH, input=[{"role": "user", "content": [picture]}], max_output_tokens=1)
    for _ in range(3):
        latest = answer(server, PATH, input="Hello", previous_response_id=latest["id"], max_output_tokens=1)
    assert CLIENT.get(f"{server}{PATH}/{other['id']}").is_success


def test_an_overflow_and_a_failure_are_told_as_clients_expect(scripted_server, script):
    too_long = {"input": "Hello " * 40_000}
    assert send(scripted_server, PATH, **too_long).json()["error"]["code"] == "context_length_exceeded"
    failed = events(scripted_server, PATH, **too_long, stream=True)[-1]
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    script.say(FOREVER, pause=0.01)
    with pytest.raises(openai.APIError, match="took longer"):
        streamed(scripted_server, input="Well?", extra_body={"timeout_ms": 200})


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": 5}, "input"),
        ({"input": [{"type": "function_call", "call_id": "a", "name": "f", "arguments": "[]"}]}, "input.0.arguments"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]}, "input.0.content.0"),
        ({"input": "Hello", "background": True}, "background"),
        ({"input": "Hello", "tool_choice": {"type": "web_search"}}, "tool_choice"),
    ],
)
def test_a_wrong_request_gets_this_protocols_400(server, body, param):
    response = send(server, PATH, **body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
