"""SmolLM3-3B, as the banner offers it, through a real server and the `openai` client."""

import json

import jsonschema
import pytest

from core.engine.choice import QUANTIZED_BITS, THINKER
from tests.support.calling import WEATHER, client_of
from tests.support.models import downloaded
from tests.support.servers import manager_of, served

pytestmark = pytest.mark.real
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


@pytest.fixture(scope="module")
def chat():
    with served(manager_of(downloaded(THINKER, pack=QUANTIZED_BITS[THINKER]))) as address:

        def ask(*messages, budget=40, thinking=None, **settings):
            listed = [{"role": "user", "content": own} if isinstance(own, str) else own for own in messages]
            extra = {"reasoning_budget_tokens": budget, "enable_thinking": thinking}
            reply = client_of(address).chat.completions.create(
                model="", messages=listed, seed=1, max_tokens=150, extra_body=extra, **settings
            )
            return reply.choices[0].message

        yield ask


def test_the_budget_closes_the_thought_and_no_second_tag_follows(chat):
    reply = chat("What is the capital of Peru? Answer in one sentence.")
    assert reply.reasoning_content and "Lima" in reply.content and "think>" not in reply.content


def test_the_switch_turns_thinking_off(chat):
    reply = chat("What is the capital of Peru? Answer in one sentence.", thinking=False)
    assert not getattr(reply, "reasoning_content", None) and "Lima" in reply.content


def test_it_thinks_about_a_follow_up_too(chat):
    earlier = ["Name the capital of Peru in one word.", {"role": "assistant", "content": "Lima"}]
    reply = chat(*earlier, "And of Chile, in one word?", thinking=True, budget=120)  # it recalls Peru first
    assert reply.reasoning_content and "Santiago" in reply.content and "think>" not in reply.content


def test_a_schema_follows_a_thought(chat):
    reply = chat(
        "The capital of Peru?", response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}}
    )
    jsonschema.validate(answer := json.loads(reply.content), CITY)
    assert reply.reasoning_content and "Lima" in answer["city"]


@pytest.mark.parametrize("thinking", [True, False])
def test_a_call_is_parsed_and_its_result_is_used(chat, thinking):
    question, settings = "What is the weather in Oslo for 1 day?", {"tools": [WEATHER], "thinking": thinking}
    called = chat(question, **settings)
    (call,) = called.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)["city"]) == ("get_weather", "Oslo")
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"temperature": -17, "sky": "snow"}'}
    answer = chat(question, called.model_dump(exclude_none=True), result, **settings)
    assert "17" in answer.content and not answer.tool_calls
