"""What clients send back in a chat's messages: results pair with their calls, and no field is dropped silently."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.request.request import in_call_order
from tests.support.calling import HELLO, answer, encoded, media_reader
from ui.api.messages import ChatRequest, read_messages

CITIES = ["Oslo", "Lima", "Pune", "Kiev"]


def call(city, **more):
    return {"type": "function", "function": {"name": f"in_{city}", "arguments": f'{{"city": "{city}"}}'}, **more}


def result(city, **more):
    return {"role": "tool", "content": f"Rain in {city}", **more}


def asked(*cities):
    return {"role": "assistant", "tool_calls": [call(city, id=city.lower()) for city in cities]}


def shown(server, *messages):
    return answer(server, "/apply-template", messages=[*HELLO, *messages])


def test_results_pair_by_id_whatever_their_order(server):
    oslo, lima = result("Oslo", tool_call_id="oslo"), result("Lima", tool_call_id="lima")
    assert shown(server, asked("Oslo", "Lima"), lima, oslo) == shown(server, asked("Oslo", "Lima"), oslo, lima)
    prompt = shown(server, asked("Oslo", "Lima"), lima, oslo)["prompt"]
    assert prompt.index("Rain in Oslo") < prompt.index("Rain in Lima")


TURN = st.tuples(st.permutations(CITIES), st.integers(1, 4), st.lists(st.booleans(), min_size=4, max_size=4))


@given(st.lists(TURN, min_size=1, max_size=3))
def test_each_result_stands_where_its_call_does(turns):
    """Ids repeat from turn to turn, some calls get no result, and some results name only their function."""
    messages = list(HELLO)
    for order, count, by_id in turns:
        messages.append(asked(*CITIES))
        for city, has_id in zip(order[:count], by_id, strict=False):
            messages.append(result(city, **{"tool_call_id": city.lower()} if has_id else {"name": f"in_{city}"}))
    read = in_call_order(read_messages(ChatRequest(messages=messages).messages, media_reader()))
    assert [message.role for message in read] == [message["role"] for message in messages]
    for message in read[1:]:
        if message.role == "assistant":
            waiting = [use.arguments["city"] for use in message.tool_calls]
            assert sorted(waiting) == sorted(CITIES)
        else:
            assert message.text == f"Rain in {waiting.pop(0)}"


def test_without_ids_results_pair_by_order(server):
    unnamed = {"role": "assistant", "tool_calls": [call("Oslo"), call("Lima")]}
    prompt = shown(server, unnamed, result("Oslo", tool_call_id="z"), result("Lima", tool_call_id="a"))["prompt"]
    assert prompt.index("Rain in Oslo") < prompt.index("Rain in Lima")


@pytest.mark.parametrize("second", ["oslo", "nowhere"])
def test_a_result_whose_id_finds_no_open_call_takes_the_one_that_is_left(server, second):
    results = [result("Oslo", tool_call_id="oslo"), result("Lima", tool_call_id=second)]
    found = shown(server, asked("Oslo", "Lima"), *results)
    clean = shown(server, asked("Oslo", "Lima"), results[0], result("Lima", tool_call_id="lima"))
    assert found["prompt"] == clean["prompt"]
    assert found["notes"] == ["messages.3.tool_call_id is that of no open call, so the result pairs by order."]


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning", "reasoning_text", "thinking", "refusal"])
def test_a_thought_or_a_refusal_is_read_under_each_usual_name(server, name):
    found = shown(server, asked("Oslo") | {name: "Zebras."}, result("Oslo", tool_call_id="oslo"))
    assert "Zebras." in found["prompt"] and "notes" not in found


@pytest.mark.parametrize("field", ["reasoning", "thinking", "name", "refusal", "tool_call_id"])
def test_a_field_of_an_unusual_shape_is_taken_with_a_note(server, field):
    message = {"role": "assistant", "content": [{"type": "text", "text": "Hi", "fps": 0}], field: {"a": 1}}
    assert shown(server, message, *HELLO)["notes"] == [
        f"'{field}' in a message of role assistant has no effect in Mull."
    ]


def test_any_other_field_that_holds_something_gets_a_note(server):
    picture = {"type": "image_url", "image_url": {"url": encoded("red-top.png"), "detail": "lavish"}}
    messages = [
        {"role": "user", "content": [picture], "name": "ada", "reasoning": "Hm."},
        {"role": "assistant", "function_call": {"name": "f"}, "audio": None, "annotations": []},
        {"role": "assistant", "tool_calls": [call("Oslo", id="a", index=0, signature="x")]},
        result("Oslo", tool_call_id="a", name="in_Oslo"),
    ]
    for path in ("/v1/chat/completions", "/generate"):
        notes = answer(server, path, messages=messages, max_tokens=1)["notes"]
        fields = {note.split("'")[1] for note in notes}
        assert fields == {"reasoning", "name", "content.image_url.detail", "function_call", "tool_calls.signature"}
