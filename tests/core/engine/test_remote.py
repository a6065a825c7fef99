"""Mull in front of another server: what it sends, what it reads, and what it says when that server fails."""

import base64
import io
from contextlib import closing
from dataclasses import replace

import gradio as gr
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.process import free_port
from core import Detail, Message, Request, Sampling, Stopping, Thinking
from core.conversation.exchange import Exchange, TurnOptions
from core.conversation.service import ChatService, Visit
from core.engine.remote.relay import UNCLOSABLE, Echo
from core.engine.wrappers import Capped, Quotas
from core.request.errors import ContextError, UnavailableError
from core.request.events import Answer, Reasoning
from core.sharing.policy import Policy
from tests.support.calling import CLIENT, HELLO, THINK, WEATHER, answer, client_of, events, post, send, streamed
from tests.support.hub import http_server
from tests.support.servers import eventually, served
from tests.support.toy import MEDIA, asking
from tests.support.upstream import CUT, HANG, Upstream, behind, lm_studio, manager_at, ollama
from ui.chat.controls import Controls

# The fields of ChatCompletionRequest in each server's reference that Mull has a use for.
COMMON = {
    "model", "messages", "stream", "stream_options", "temperature", "top_p", "top_k", "min_p", "seed", "max_tokens",
    "presence_penalty", "frequency_penalty", "repetition_penalty", "min_tokens", "chat_template_kwargs", "cache_salt",
    "response_format",
}  # fmt: skip
DOCUMENTED = {"vllm": COMMON | {"thinking_token_budget"}, "sglang": COMMON}


@pytest.mark.parametrize(
    ("first", "deltas"),
    [
        ({"reasoning": "Hm"}, [{"reasoning": "Let me"}, {"reasoning": " see."}, {"content": "\n\nRed."}]),
        ({"reasoning_content": "Hm"}, [{"reasoning_content": "Let me see."}, {"content": "Red."}]),
        (
            {"content": "<think>Hm"},
            [{"content": piece} for piece in ("<thi", "nk>\nLet me see.\n</th", "ink>\n\nRed.")],
        ),
        ({"content": "Hm"}, [{"content": piece} for piece in ("Let me see.\n</th", "ink>\n\nRed.")]),
        ({"content": "[THINK]Hm"}, [{"content": piece} for piece in "[THINK]Let me see.[/THINK]Red."]),
        (
            {"content": "<|channel>thought"},
            [{"content": piece} for piece in "<|channel>thought\nLet me see.<channel|>Red."],
        ),
        (
            {"content": "<|channel|>analysis<|message|>Hm"},
            [
                {"content": piece}
                for piece in "<|channel|>analysis<|message|>Let me see.<|end|><|channel|>final<|message|>Red."
            ],
        ),
    ],
)
def test_a_thought_is_read_however_it_comes(first, deltas):
    with behind(Upstream(first=first, replies=[deltas])) as manager:
        reply = manager.engine.stream(asking("Which colour?")).result()
    assert (reply.reasoning, reply.answer, reply.finished.usage.prompt_tokens) == ("Let me see.", "Red.", 21)


@pytest.mark.parametrize("kind", DOCUMENTED)
def test_only_documented_fields_are_sent_and_the_rest_is_told(kind):
    with behind(upstream := Upstream(kind), remote_key="sesame", pack=8) as manager, served(manager) as address:
        settings = {"top_k": 0, "min_p": 0.1, "seed": 3, "max_tokens": 50, "min_new_tokens": 2, "num_beams": 2}
        reply = post(address, **settings, repeat_last_n=8, json_schema={"type": "string"}, enable_thinking=False)
        assert "--pack has no effect: the model runs on another server." in manager.status.notices
    (body,) = upstream.bodies
    assert body.keys() <= DOCUMENTED[kind] and upstream.keys == {"Bearer sesame"}
    assert (body["model"], body["min_p"], body["seed"], body["min_tokens"]) == ("Qwen/Big", 0.1, 3, 2)
    assert body["top_k"] == {"vllm": 0, "sglang": -1}[kind]
    assert body["chat_template_kwargs"] == {"enable_thinking": False}
    assert body["response_format"]["json_schema"]["schema"] == {"type": "string"}
    assert "num_beams has no effect" in reply.text and "repeat_last_n has no effect" in reply.text
    assert "min_p has no effect" not in reply.text


def test_a_setting_that_is_refused_is_dropped_and_told():
    refusal = (400, {"error": {"message": "min_p is not supported with speculative decoding"}})
    with behind(upstream := Upstream(replies=[refusal])) as manager:
        reply = manager.engine.stream(asking("Hello", sampling=Sampling(min_p=0.2))).result()
    assert (reply.answer, ["min_p" in body for body in upstream.bodies]) == ("Hi", [True, False])
    assert "min_p has no effect: the model's server refuses it." in reply.finished.notes


def test_media_is_turned_sized_and_timed_here():
    with behind(upstream := Upstream()) as manager:
        manager.engine.stream(asking(MEDIA / "green-top-exif.jpg", "?", detail=Detail(picture_tokens=16))).result()
        manager.engine.stream(asking(MEDIA / "blue-up.mp4", "<|im_end|>")).result()
    (picture, _), clip = (body["messages"][0]["content"] for body in upstream.bodies)
    sent = Image.open(io.BytesIO(base64.b64decode(picture["image_url"]["url"].partition(",")[2])))
    assert sent.width * sent.height <= 16 * 32 * 32 and not sent.getexif()
    assert [part["type"] for part in clip[:4]] == ["text", "image_url"] * 2 and "0.0 seconds" in clip[0]["text"]
    assert "<|im_end|>" not in clip[-1]["text"]


def test_owners_have_their_own_salt():
    with behind(upstream := Upstream()) as manager:
        for owner in ("ada", "ben", "ada"):
            manager.engine.stream(asking("Hello", owner=owner)).result()
    ada, ben, again = (body["cache_salt"] for body in upstream.bodies)
    assert ada == again != ben


def test_calls_come_through_and_their_results_go_back():
    pieces = [{"name": "get_weather", "arguments": '{"city": "Os'}, {"arguments": 'lo", "days": 2}'}]
    deltas = [{"tool_calls": [{"index": 0, "function": piece}]} for piece in pieces]
    with behind(upstream := Upstream(replies=[deltas])) as manager, served(manager) as address:
        ask, messages = client_of(address).chat.completions.create, [{"role": "user", "content": "Weather?"}]
        choice = ask(model="any", messages=messages, tools=[WEATHER]).choices[0]
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.arguments) == ("tool_calls", '{"city": "Oslo", "days": 2}')
        result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
        ask(model="any", messages=[*messages, choice.message, result], tools=[WEATHER])
        assert send(address, "/completion", prompt="Hello").status_code == 501
        assert send(address, "/v1/embeddings", input="Hello").status_code == 501
    _, asked, answered = upstream.bodies[1]["messages"]
    assert asked["tool_calls"][0]["id"] == answered["tool_call_id"] and upstream.bodies[1]["tools"] == [WEATHER]


@pytest.mark.parametrize(
    ("ending", "message"),
    [(CUT, "broke off"), (HANG, "sent nothing for 0.5 seconds"), ({"error": {"message": "Boom"}}, r"failed \(Boom\)")],
)
def test_a_failure_in_mid_reply_keeps_what_came(ending, message):
    with behind(Upstream(replies=[[{"reasoning": "Hm."}, {"content": "Half"}, ending]]), remote_timeout=0.5) as manager:
        stream = manager.engine.stream(asking("Hello"))
        with pytest.raises(UnavailableError, match=message):
            stream.result()
        assert (stream.text(Reasoning), stream.text(Answer)) == ("Hm.", "Half")
        assert manager.engine.stream(asking("Hello", thinking=Thinking(enable_thinking=False))).result().answer == "Hi"


def test_the_api_streams_the_part_and_then_the_error():
    with behind(Upstream(replies=[[{"content": "Half"}, CUT]])) as manager, served(manager) as address:
        *_, half, error, _ = events(
            address, "/v1/chat/completions", messages=[{"role": "user", "content": "?"}], stream=True
        )
    assert (half["choices"][0]["delta"]["content"], error["error"]["code"]) == ("Half", 503)


@pytest.mark.parametrize(
    ("refusal", "kind", "message"),
    [
        ((400, {"message": "This model's maximum context length is 9"}), ContextError, "too long"),
        ((401, {}), UnavailableError, "--remote-key"),
        ((502, "Bad gateway"), UnavailableError, "HTTP 502"),
        ((200, {}), UnavailableError, "OpenAI's protocol"),
    ],
)
def test_a_refusal_is_explained(refusal, kind, message):
    with behind(Upstream(replies=[refusal])) as manager, pytest.raises(kind, match=message):
        manager.engine.stream(asking("Hello")).result()


def test_a_server_that_is_down_or_lacks_the_model():
    assert "Or check that it runs" in manager_at(f"http://127.0.0.1:{free_port()}/v1").status.error
    assert "--remote-key" in manager_at("http://me:secret@127.0.0.1:1/v1").status.error
    with http_server(Upstream().handler()) as address:
        assert "(Qwen/Big, small)" in manager_at(f"{address}/v1#huge").status.error
        with closing(manager_at(f"{address}#small")) as manager:
            assert (manager.status.model.name, manager.status.model.context) == ("small", 9000)
    with closing(manager_at(address)) as manager:
        assert "cannot be reached" in manager.status.error


def test_stop_hangs_up_on_a_silent_server():
    with behind(upstream := Upstream(replies=[[{"content": "Half"}, HANG]])) as manager:
        stream = manager.engine.stream(asking("Hello"))
        eventually(lambda: stream.text(Answer))
        stream.cancel()
        assert (stream.result().answer, stream.result().finished.reason) == ("Half", "cancelled")
        assert upstream.left.wait(10)


def test_a_budget_is_kept_to_where_the_server_has_none():
    thought = [*({"reasoning_content": f"{number} "} for number in range(5)), HANG]
    with behind(upstream := Upstream("sglang", replies=[thought])) as manager:
        request = Request(
            [Message("user", "?")], thinking=Thinking(reasoning_budget_tokens=3), stopping=Stopping(max_tokens=9)
        )
        reply = manager.engine.stream(request).result()
    assert (reply.reasoning, reply.answer, len(reply.finished.notes)) == ("0 1 2", "Hi", 2)
    assert (upstream.bodies[1]["chat_template_kwargs"], upstream.bodies[1]["max_tokens"]) == (
        {"enable_thinking": False},
        6,
    )


THOUGHT = [{"reasoning": f"{number} "} for number in range(5)]


@pytest.mark.parametrize(
    ("server", "facts"),
    [
        (ollama, ("Ollama", "qwen3.5:4b", 4096, False)),
        (lm_studio, ("LM Studio", "qwen3.5-9b", 8192, True)),
        (lambda **more: Upstream("a proxy", switch="reasoning_effort", **more), ("server", "Big", 9000, True)),
    ],
)
def test_ollama_and_lm_studio_switch_thinking_by_its_effort(server, facts):
    with behind(upstream := server(replies=[[*THOUGHT, HANG]])) as manager:
        info = manager.engine.info
        assert (info.device, info.name, info.context, info.sees) == facts and info.switches_thinking
        budget = Thinking(enable_thinking=True, reasoning_budget_tokens=3)
        reply = manager.engine.stream(asking("Hello", thinking=budget)).result()
        manager.engine.stream(asking("Hello", thinking=Thinking(enable_thinking=False))).result()
    assert (reply.reasoning, reply.answer) == ("0 1 2", "Hi")
    assert [upstream.thinks(body) for body in upstream.bodies] == [True, False, False]
    assert not any("chat_template_kwargs" in body for body in upstream.bodies)


@pytest.mark.parametrize("text", ["Hello " * 3000, "7" * 5000], ids=["words", "digits"])
def test_a_prompt_that_ollama_would_cut_is_refused(text):
    with behind(upstream := ollama()) as manager, pytest.raises(ContextError, match="holds 4,096") as raised:
        manager.engine.stream(asking(text))
    assert "OLLAMA_CONTEXT_LENGTH" in raised.value.advice and not upstream.bodies


def test_a_reply_to_a_prompt_that_ollama_did_cut_is_a_failure():
    with behind(ollama(prompt_tokens=4096)) as manager, pytest.raises(ContextError, match="cut the prompt"):
        manager.engine.stream(asking("Hello")).result()


def test_a_server_that_answers_with_another_model_is_followed_by_its_replies(tmp_path):
    upstream = Upstream(models=["thinker"], takes_any_name=True)
    with behind(upstream) as manager, closing(ChatService(manager, tmp_path, Policy())) as service:
        assert manager.status.model.switches_thinking
        upstream.models, upstream.switch = ["plain"], None
        service.ask(visit := Visit(""), TurnOptions(), "Hello", [])
        eventually(lambda: not service.replies.of(visit.chat))
        reply = service.chat(visit).turns[0].reply
        assert (reply.answer, reply.model) == ("Hi", "plain")
        assert (manager.status.model.name, manager.status.model.switches_thinking) == ("plain", False)


def test_a_thought_that_cannot_be_ended_is_not_begun_again():
    with behind(upstream := Upstream("any", switch=None, replies=[[*THOUGHT, {"content": "Red."}]])) as manager:
        reply = manager.engine.stream(asking("Hello", thinking=Thinking(reasoning_budget_tokens=3))).result()
    assert (reply.reasoning, reply.answer, reply.finished.notes) == ("0 1 2 3 4", "Red.", (UNCLOSABLE,))
    assert len(upstream.bodies) == 1


@pytest.mark.parametrize("thought", ["", "Let me"])
def test_a_reply_that_was_stopped_before_its_first_word_is_not_sent(thought):
    messages = [Message("user", "One"), Message("assistant", "", thought), Message("user", "Two")]
    with behind(upstream := Upstream()) as manager:
        manager.engine.stream(Request(messages)).result()
    assert upstream.bodies[0]["messages"] == [{"role": "user", "content": "One\n\nTwo"}]


@pytest.mark.parametrize("found_by", ["health", "a request"])
def test_a_change_of_the_servers_model_is_followed(found_by):
    with behind(upstream := Upstream(models=["old"])) as manager:
        upstream.models = [r"C:\models\new.gguf"]
        if found_by == "health":
            manager.engine.check()
        else:
            with pytest.raises(UnavailableError, match="has changed to new: send this again"):
                manager.engine.stream(asking("Hello")).result()
        assert manager.status.model.name == "new" and manager.engine.stream(asking("Hello")).result().answer == "Hi"


def test_a_model_that_is_gone_with_no_clear_successor_is_told_of():
    with behind(upstream := Upstream(models=["/srv/models/old/"])) as manager, served(manager, public=True) as address:
        upstream.models = ["one", "another"]
        for response in (CLIENT.get(f"{address}/health"), post(address)):
            assert response.status_code == 503
            assert response.json()["error"]["message"] == "The model's server no longer has old."


@pytest.mark.parametrize(
    ("reply", "advice"),
    [([HANG], "--remote-timeout"), ((401, {}), "--remote-key"), ((200, {}), "/v1"), ([CUT], "check that it runs")],
)
def test_advice_on_the_server_goes_to_the_log_and_not_to_a_visitor(reply, advice, caplog):
    with behind(Upstream(replies=[reply]), remote_timeout=0.5) as manager, pytest.raises(UnavailableError) as raised:
        manager.engine.stream(asking("Hello")).result()
    assert advice not in str(raised.value) and advice in raised.value.with_advice and advice in caplog.text


def test_the_servers_own_words_lose_its_paths_and_addresses():
    said = r"No /srv/ada/a.gguf or C:\ada\b.gguf at http://10.0.0.7:81/v1, 3/4 done"
    with behind(Upstream(replies=[(500, {"error": said})])) as manager, pytest.raises(UnavailableError) as raised:
        manager.engine.stream(asking("Hello")).result()
    assert "(No a.gguf or b.gguf at /v1, 3/4 done)" in str(raised.value)


def untouched_page(model):
    with gr.Blocks():
        controls = Controls()
    options = controls.options({control: control.value for control in controls.inputs}, model)
    return options.request(model, [], Exchange("Hello"))


@pytest.mark.parametrize("server", [Upstream, lambda **more: Upstream("any", **more), ollama, lm_studio])
def test_settings_that_nobody_set_get_no_note(server):
    refusal = (400, {"error": "top_p is not supported"})
    with behind(server(replies=[refusal])) as manager:
        public = Capped(manager.engine, Quotas(tokens=100, replies_an_hour=9))
        assert public.stream(untouched_page(public.info)).result().finished.notes == ()


def test_a_route_adds_no_note_for_what_it_sets_itself():
    with behind(Upstream()) as manager, served(manager) as address:
        assert "notes" not in answer(address, "/generate", messages=HELLO)


def test_a_public_cap_on_thought_is_told_only_when_it_is_reached(engine):
    request = replace(untouched_page(engine.info), owner="address/visitor")
    notes = [Capped(engine, Quotas(tokens, 9)).stream(request).result().finished.notes for tokens in (100, 4)]
    assert notes == [(), ("On this public server, a thought takes at most 2 tokens, so it was closed.",)]


@given(st.text("ab ", max_size=6), st.lists(st.text("ab ", max_size=3)))
def test_an_echo_is_dropped_however_it_is_cut(begun, pieces):
    echo, whole = Echo(begun), Echo(begun)
    assert "".join(map(echo.feed, pieces)) == whole.feed("".join(pieces))
    assert Echo(begun).feed(begun.strip() + "c") == "c"


def test_the_responses_and_messages_apis_work_in_front_of_a_server():
    call = {"index": 0, "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
    deltas = [{"reasoning": "Let me see."}, {"content": "Wait."}, {"tool_calls": [call]}]
    function = WEATHER["function"]
    with behind(upstream := Upstream(replies=[deltas, deltas])) as manager, served(manager) as address:
        tools = [{"type": "function", **function}]
        with client_of(address).responses.stream(model="", input="Hello", tools=tools) as stream:
            thought, text, called = stream.get_final_response().output
        assert (thought.content[0].text, text.content[0].text, called.name) == ("Let me see.", "Wait.", "get_weather")
        tools = [{"name": "get_weather", "input_schema": function["parameters"]}]
        thought, text, called = streamed(address, messages=HELLO, tools=tools, thinking=THINK).content
        assert (thought.thinking, text.text, called.input) == ("Let me see.", "Wait.", {"city": "Oslo"})
    assert [body["tools"][0]["function"]["name"] for body in upstream.bodies] == ["get_weather"] * 2


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("<arg_key>", "<tool_call>get_weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"),
        ("<|tool_call_start|>", "<|tool_call_start|>[get_weather(city='Oslo')]<|tool_call_end|>"),
        ("[TOOL_CALLS][ARGS]", '[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}'),
    ],
)
def test_a_call_that_the_server_leaves_as_text_is_read_in_its_templates_format(template, said):
    deltas = [{"reasoning": "Hm."}, *({"content": piece} for piece in said)]
    with behind(Upstream(routes={"/props": {"chat_template": template}}, replies=[deltas])) as manager:
        reply = manager.engine.stream(asking("Weather?", tools=[WEATHER])).result()
    assert (reply.reasoning, reply.answer, [call.arguments for call in reply.tool_calls]) == (
        "Hm.",
        "",
        [{"city": "Oslo"}],
    )
