"""Ollama's API, through its own client and LangChain's."""

import json
from contextlib import closing

import numpy as np
import ollama
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_ollama import ChatOllama, OllamaEmbeddings
from pydantic import BaseModel

from core.engine.manager import ModelManager
from core.system.settings import ModelSettings
from tests.support.calling import CLIENT, HELLO, send
from tests.support.servers import eventually, served
from tests.support.toy import ANSWERS, MEDIA, TOY
from ui.api.ollama import seconds_in

SEEN = next(row for row in ANSWERS if "image" in row and "picture_tokens" not in row)
CALL = "a</think><tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"


def weather(city: str) -> str:
    """The weather in a city."""


class Verdict(BaseModel):
    fine: bool


def test_a_chat_with_a_picture_streams_as_it_comes_whole(server):
    client = ollama.Client(server)
    messages = [{"role": "user", "content": SEEN["question"], "images": [MEDIA / SEEN["image"]]}]
    whole = client.chat("llama3", messages, think=True)
    assert (whole.model, whole.message.thinking, whole.message.content) == ("demo", SEEN["reasoning"], SEEN["answer"])
    *pieces, last = client.chat("demo", messages, stream=True)
    assert "".join(piece.message.content for piece in pieces) == SEEN["answer"] and not any(p.done for p in pieces)
    assert (last.done_reason, last.eval_count, last.eval_duration > 0) == ("stop", whole.eval_count, True)
    plain = client.generate("demo", SEEN["question"], images=[MEDIA / SEEN["image"]], think=False, logprobs=True)
    assert (plain.response, plain.thinking, plain.logprobs[0].logprob < 0) == (SEEN["answer"], None, True)


def test_options_and_format_take_effect_and_an_unknown_option_is_named(server):
    client = ollama.Client(server)
    cut = client.generate("demo", "Count to 40.", think=False, options={"num_predict": 5, "temperature": 0})
    assert (cut.done_reason, cut.eval_count) == ("length", 5)
    assert client.generate("demo", "Count to 40.", think=False, options={"stop": ["4"]}).response == "1, 2, 3, "
    Verdict.model_validate_json(client.chat("demo", HELLO, format=Verdict.model_json_schema()).message.content)
    assert client.generate("demo", "1, 2, 3,", raw=True, options={"num_predict": 3}).response
    body = json.dumps({"model": "demo", "prompt": "Hello", "options": {"mirostat": 1}})
    form = {"Content-Type": "application/x-www-form-urlencoded"}  # as `curl -d` sends it
    assert "mirostat" in CLIENT.post(f"{server}/api/generate", content=body, headers=form).text.splitlines()[-1]
    with pytest.raises(ollama.ResponseError, match="temperature") as refusal:
        client.chat("demo", HELLO, options={"temperature": -1})
    assert refusal.value.status_code == 400


def test_a_call_comes_with_its_arguments_and_its_result_goes_back(scripted_server, script):
    client = ollama.Client(scripted_server)
    script.say(CALL)
    called = client.chat("any", HELLO, tools=[weather]).message
    assert [(call.function.name, call.function.arguments) for call in called.tool_calls] == [
        ("weather", {"city": "Oslo"})
    ]
    script.say(CALL)
    assert ChatOllama(model="any", base_url=scripted_server).bind_tools([weather]).invoke("Hi").tool_calls[0][
        "args"
    ] == {"city": "Oslo"}
    script.say("a</think>Rain.")
    messages = [
        *HELLO,
        called.model_dump(exclude_none=True),
        {"role": "tool", "content": "wet", "tool_name": "weather"},
    ]
    reply = send(scripted_server, "/api/chat", model="any", messages=messages, stream=False).json()
    assert reply["message"]["content"] == "Rain." and "notes" not in reply


def test_langchain_chats_streams_structures_and_embeds(server):
    model = ChatOllama(model="demo", base_url=server, reasoning=False, validate_model_on_init=True)
    assert model.invoke("Hello").content == "".join(piece.content for piece in model.stream("Hello")) != ""
    assert isinstance(model.with_structured_output(Verdict).invoke("Hello"), Verdict)
    vectors = OllamaEmbeddings(model="any", base_url=server).embed_documents(["a cat", "a dog"])
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), [1, 1], atol=1e-5)
    np.testing.assert_allclose(ollama.Client(server).embeddings("any", "a dog").embedding, vectors[1], atol=1e-5)


def test_a_model_is_pulled_listed_shown_loaded_and_unloaded(hub, monkeypatch, tmp_path):
    monkeypatch.setenv("MULL_HOME", str(tmp_path / "home"))
    hub.add("a/toy", {path.name: path for path in (TOY / "model").iterdir()})
    with closing(manager := ModelManager(ModelSettings(model="demo"))), served(manager) as address:
        manager.load()
        client = ollama.Client(address)
        for name, problem in (("llama3", "pulls from Hugging Face"), ("a/absent", "a/absent")):
            with pytest.raises(ollama.ResponseError, match=problem):
                client.pull(name)
        assert [step.status for step in client.pull("hf.co/a/toy", stream=True)][-1] == "success"
        assert [(model.model, model.size > 0) for model in client.list().models] == [("demo", True), ("toy", True)]
        assert (
            client.show("toy").capabilities
            == client.show("demo").capabilities
            == ["completion", "tools", "thinking", "vision"]
        )
        assert [model.model for model in client.ps().models] == ["demo"]
        assert client.generate("hf.co/a/toy:latest", keep_alive=-1).done_reason == "load"
        assert [(model.model, model.expires_at.year > 2100) for model in client.ps().models][1] == ("toy", True)
        assert client.generate("toy", keep_alive="0s").done_reason == "unload"
        eventually(lambda: len(client.ps().models) == 1)


@given(st.integers(0, 99), st.integers(0, 999), st.booleans())
def test_a_duration_is_read_as_go_writes_it(hours, milliseconds, is_negative):
    seconds = seconds_in(f"{'-' * is_negative}{hours}h1.5m{milliseconds}ms")
    assert seconds == pytest.approx((3600 * hours + 90 + milliseconds / 1000) * (-1) ** is_negative)
