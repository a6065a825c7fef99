"""OpenAI's protocol, through a real server and the official client."""

import base64
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx2
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.engine.manager import ModelManager
from core.media.urls import UrlReader
from core.request.errors import MediaError
from core.system.settings import ModelSettings
from tests.support.calling import HELLO, about, client_of, encoded, picture_at, post
from tests.support.hub import Handler, http_server
from tests.support.scripted import FOREVER
from tests.support.servers import eventually, manager_of, served
from tests.support.toy import ANSWERS, MEDIA


def messages_for(row):
    for kind in row.keys() & {"image", "video"}:
        return about(
            {"type": f"{kind}_url", f"{kind}_url": {"url": f"data:{kind}/any;base64,{encoded(row[kind])}"}},
            row["question"],
        )
    return [*row.get("history", []), {"role": "user", "content": row["question"]}]


def test_a_whole_reply(server):
    reply = client_of(server).chat.completions.create(model="anything", messages=HELLO)
    (choice,), usage = reply.choices, reply.usage
    assert (choice.message.reasoning_content, choice.message.content) == (
        "The user greets me.",
        "Hello! How can I help?",
    )
    assert (reply.object, reply.model, choice.finish_reason) == ("chat.completion", "demo", "stop")
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    assert (
        0 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens == reply.timings["predicted_n"]
    )


def test_every_row_streamed_to_many_users_at_once(server):
    def streamed(row):
        chunks = list(client_of(server).chat.completions.create(model="m", messages=messages_for(row), stream=True))
        assert len({chunk.id for chunk in chunks}) == 1
        assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
        deltas = [chunk.choices[0].delta for chunk in chunks]
        return [
            "".join(getattr(delta, key, None) or "" for delta in deltas) for key in ("reasoning_content", "content")
        ]

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(streamed, ANSWERS)) == [[row["reasoning"], row["answer"]] for row in ANSWERS]


def test_a_stream_cut_by_the_limit_still_has_its_usage(server):
    *_, last, usage, done, _ = post(
        server, stream=True, stream_options={"include_usage": True}, max_completion_tokens=3
    ).text.split("\n\n")
    assert json.loads(last[6:])["choices"] == [{"index": 0, "delta": {}, "finish_reason": "length"}]
    assert (json.loads(usage[6:])["choices"], json.loads(usage[6:])["usage"]["completion_tokens"]) == ([], 3)
    assert done == "data: [DONE]"


def test_one_seed_gives_one_text_streamed_or_not(server):
    create, settings = client_of(server).chat.completions.create, {"temperature": 4, "seed": 7, "max_tokens": 40}
    chunks = create(model="m", messages=HELLO, stream=True, **settings)
    streamed = "".join(getattr(chunk.choices[0].delta, "reasoning_content", "") for chunk in chunks)
    assert (
        streamed
        == create(model="m", messages=HELLO, **settings).choices[0].message.reasoning_content
        != "The user greets me."
    )


@pytest.mark.parametrize(
    ("body", "reasoning", "content"),
    [
        ({"enable_thinking": False}, None, "Hello! How can I help?"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, None, "Hello! How can I help?"),
        ({"reasoning_effort": "none"}, None, "Hello! How can I help?"),
        ({"stop": " can", "top_k": -1, "max_tokens": -1, "seed": None}, "The user greets me.", "Hello! How"),
        ({"max_tokens": 2}, "The user", None),
        (
            {"messages": [{"role": "user", "content": "Think hard."}], "thinking_budget_tokens": 1},
            "1",
            "I have finished thinking.",
        ),
        ({"logit_bias": {"32": 100}, "max_tokens": 3}, "AAA", None),
    ],
)
def test_settings_reach_the_engine(server, body, reasoning, content):
    message = post(server, **body).json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == (reasoning, content)


def test_a_field_without_effect_is_named(server):
    assert post(server, keys=2).json()["notes"] == ["'keys' has no effect in Mull."]


@pytest.mark.parametrize("key", ["data", "url"])
def test_llama_cpps_video_part_with_bare_base64(server, key):
    messages = about(
        {"type": "input_video", "input_video": {key: encoded("red-left.mp4")}, "image_url": None},
        "Which way does it move?",
    )
    assert post(server, messages=messages).json()["choices"][0]["message"]["content"] == "It moves left."


def test_roles_and_tool_history_reach_the_prompt(scripted_server, script):
    def prompt(arguments):
        script.say("a")
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        roles = [("developer", "One."), ("user", "q"), ("system", "Two."), ("assistant", None), ("tool", "r")]
        messages = [{"role": role, "content": text, "tool_calls": None if text else [call]} for role, text in roles]
        post(scripted_server, messages=messages).raise_for_status()
        return script.prompt()

    assert prompt('{"n": 2}') == prompt({"n": 2})
    assert "system\nOne.\n\nTwo.<" in script.prompt()
    assert "<parameter=n>\n2\n" in script.prompt()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "messages.0.content is missing"),
        ({"messages": [{"role": "system", "content": "a"}]}, "at least one user message"),
        ({"messages": about({"type": "input_smell"})}, "messages.0.content.0.type"),
        ({"messages": about({"type": "image_url"})}, "needs the key image_url"),
        ({"messages": picture_at("data:image/png;base64,AAAA")}, "messages.0.content.0 is not a picture"),
        ({"messages": picture_at("file:///picture.png")}, "--media-folder"),
        ({"messages": [{"role": "user", "content": "Hello " * 40000}]}, "the context holds 32,768"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"stop": [""]}, "stop.0"),
        (
            {"tools": [{"function": {"name": "f", "parameters": json.loads('{"a":' * 600 + "1" + "}" * 600)}}]},
            "nested more than 64",
        ),
        (
            {
                "messages": [
                    {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "[" * 10**5}}]}
                ]
            },
            "JSON object (too deep)",
        ),
        ({"json_schema": {}, "response_format": {"type": "json_object"}}, "send only one"),
        ({"n": 17, "return_logits": True}, "ask for at most 16"),
        ({"select_tokens_str": ["q~" * 500] * 100, "return_logits": True}, "select fewer"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_a_400_that_names_the_cause(server, body, message, stream):
    response = post(server, **body, stream=stream)
    assert response.status_code == response.json()["error"]["code"] == 400
    assert message in response.json()["error"]["message"]


def test_a_body_that_is_no_json_and_a_route_that_is_none(server):
    response = httpx2.post(f"{server}/v1/chat/completions", content="{", headers={"Content-Type": "application/json"})
    assert "not valid JSON" in response.json()["error"]["message"]
    assert httpx2.get(f"{server}/v1/nothing").json()["error"]["type"] == "not_found_error"


def test_models_and_health(server):
    assert client_of(server).models.list().data[0].id == "demo"
    assert client_of(server).models.retrieve("any/name").id == "demo"
    assert httpx2.get(f"{server}/health").json() == {"status": "ok"}


def test_until_the_model_is_ready_the_page_is_up_and_the_api_says_so():
    with served(ModelManager(ModelSettings())) as address:
        assert httpx2.get(address).status_code == 200
        for response in (httpx2.get(f"{address}/health"), post(address)):
            assert response.json()["error"] == {"code": 503, "message": "Loading model", "type": "unavailable_error"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("content", ["Hello", "Hello " * 7000], ids=["decode", "prefill"])
def test_a_client_that_leaves_ends_the_work(loaded, script, stream, content):
    script.say(FOREVER, pause=0.05)
    manager = manager_of(replace(loaded, model=script, identity="scripted"))
    with served(manager) as address:
        body = {"messages": [{"role": "user", "content": content}], "stream": stream}
        with (
            contextlib.suppress(httpx2.ReadTimeout),
            httpx2.stream("POST", f"{address}/v1/chat/completions", json=body, timeout=1),
        ):
            eventually(lambda: script.steps)
        eventually(lambda: not manager.engine.inner._scheduler.jobs)
        assert 0 < script.steps < 60


def test_a_failure_in_mid_stream_reaches_the_client(scripted_server, script):
    script.say(FOREVER, pause=0.002)
    chunks = client_of(scripted_server).chat.completions.create(model="m", messages=HELLO, stream=True)
    next(chunks)
    script.failure = MemoryError()
    with pytest.raises(openai.APIError, match="Memory ran out"):
        list(chunks)


class Pictures(Handler):
    def do_GET(self):
        if self.path == "/red":
            self.respond(200, (MEDIA / "red-top.png").read_bytes())
        elif self.path == "/huge":
            self.respond(200, b"x", {"Content-Length": 10**10})
        else:
            self.respond(
                *{"/moved": (302, b"", {"Location": "/red"}), "/loop": (302, b"", {"Location": "/loop"})}.get(
                    self.path, [404]
                )
            )


def test_a_key_and_the_operators_permission_to_fetch(loaded, server):
    with (
        http_server(Pictures) as web,
        served(manager_of(loaded), api_key="k", allow_private_urls=True, media_folder=MEDIA) as address,
    ):
        assert "private network" in post(server, messages=picture_at(f"{web}/red")).text
        assert (post(address).status_code, httpx2.get(f"{address}/health").status_code) == (401, 200)
        create = client_of(address, "k").chat.completions.create
        for url in (f"{web}/moved", "file://red-top.png", (MEDIA / "red-top.png").as_uri()):
            assert create(model="m", messages=picture_at(url)).choices[0].message.content == "A red shape at the top."
        refused = {
            f"{web}/huge": "past 512 MB",
            f"{web}/loop": "redirects",
            f"{web}/no": "HTTP 404",
            "file://../answers.json": "outside",
        }
        for url, message in refused.items():
            with pytest.raises(openai.BadRequestError, match=message):
                create(model="m", messages=picture_at(url))


@given(
    st.binary(min_size=1),
    st.sampled_from([base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes]),
    st.booleans(),
)
def test_base64_as_programs_write_it(data, encode, padded):
    text = encode(data).decode()
    assert UrlReader().read("data:image/png;base64," + (text if padded else text.replace("=", "")), "a").source == data


def test_a_path_is_not_mistaken_for_base64():
    with pytest.raises(MediaError, match="not valid base64"):
        UrlReader().read("pictures/cat.jpg", "a")
