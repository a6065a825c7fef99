"""The toy's known answers, through llama-server and through another Mull."""

import json
from contextlib import closing
from dataclasses import replace

import httpx2
import pytest

from core import Message, Request, Stopping, Thinking
from core.request.errors import UnavailableError
from core.request.events import Reasoning
from core.request.groups import Returns, Speed
from tests.support.calling import WEATHER, post
from tests.support.commands import mull
from tests.support.servers import eventually, served
from tests.support.toy import GREEDY, MEDIA, asking
from tests.support.upstream import llama_server, manager_at


@pytest.fixture(scope="module", params=["llama-server", "llama-server, inline", "Mull"])
def address(request):
    if request.param == "Mull":
        yield request.getfixturevalue("server") + "/v1"
        return
    with llama_server(*["--reasoning-format", "none"] * ("inline" in request.param)) as (address, _):
        yield address


@pytest.fixture
def remote(address):
    with closing(manager_at(address)) as manager:
        yield manager.engine


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("parts", [["Hello"], [MEDIA / "green-top-exif.jpg", "Describe the picture."]])
def test_it_says_what_the_local_engine_does(remote, engine, parts, thinking):
    request = asking(*parts, thinking=Thinking(enable_thinking=thinking))
    theirs, ours = remote.stream(request).result(), engine.stream(request).result()
    assert (theirs.reasoning, theirs.answer) == (ours.reasoning, ours.answer) and bool(theirs.reasoning) == thinking
    assert theirs.finished.usage.prompt_tokens == ours.finished.usage.prompt_tokens


def test_a_budget_closes_the_thought_and_the_answer_follows(remote):
    reply = remote.stream(asking("Hello", thinking=Thinking(reasoning_budget_tokens=2))).result()
    whole = remote.stream(asking("Hello")).result()
    assert whole.reasoning.startswith(reply.reasoning) and len(reply.reasoning) < len(whole.reasoning)
    assert reply.answer and "think>" not in reply.answer and "budget" in reply.finished.notes[0]


def test_a_reply_is_continued(remote):
    begun = Message("assistant", "Hello! How", reasoning="The user greets me.")
    assert remote.stream(Request([Message("user", "Hello"), begun], GREEDY)).result().answer == " can I help?"


def test_tokens_come_with_their_runners_up(remote):
    request = asking("Hello", thinking=Thinking(enable_thinking=False), returns=Returns(top_logprobs=2))
    assert {len(token.top) for token in remote.stream(request).result().tokens} == {2}


def test_the_api_the_bench_and_the_command_line(address, tmp_path):
    with served(manager_at(address)) as front:
        assert httpx2.get(f"{front}/health").is_success
        messages = [{"role": "user", "content": "Weather in Paris for 3 days?"}]
        message = post(front, messages=messages, tools=[WEATHER], temperature=0).json()["choices"][0]["message"]
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"city": "Paris", "days": 3}
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.png").write_bytes((MEDIA / "red-top.png").read_bytes())
    out = tmp_path / "out.jsonl"
    mull("batch", tmp_path / "in", "--prompt", "Describe the picture.", "--out", out, "--model", address)
    assert json.loads(out.read_text())["answer"] == "A red shape at the top."
    assert mull("inspect", MEDIA / "red-top.png", "--model", address).exit_code == 0


def test_a_killed_llama_server_leaves_the_part_and_another_owner_sees_no_count():
    with llama_server() as (address, process), closing(manager_at(address)) as manager:
        long = asking("Hello " * 300, stopping=Stopping(max_tokens=4))
        usages = [manager.engine.stream(replace(long, owner=owner)).result().finished.usage for owner in ("ada", "ben")]
        assert [usage.cached_tokens for usage in usages] == [0, 0]
        endless = asking("Think hard.", stopping=Stopping(ignore_eos=True), thinking=Thinking(loop_watch=False))
        stream = manager.engine.stream(replace(endless, speed=Speed(cache_prompt=False)))
        eventually(lambda: stream.text(Reasoning))
        process.kill()
        with pytest.raises(UnavailableError, match="broke off"):
            stream.result()
        assert stream.text(Reasoning)
        with served(manager) as front:
            assert "cannot be reached" in httpx2.get(f"{front}/health").text
            assert "mull_model_ready 0" in httpx2.get(f"{front}/metrics").text
