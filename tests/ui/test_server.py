"""What the page relies on, where no browser is needed to see it."""

import json
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gradio as gr
import pytest

from core.conversation.exchange import TurnOptions
from core.conversation.service import ChatService, Visit
from core.engine.manager import ModelManager
from core.request.errors import RequestError
from core.sharing.policy import Policy, policy_for
from core.system.settings import ModelSettings, ServerSettings
from tests.support.commands import python
from tests.support.scripted import FOREVER
from tests.support.servers import eventually, manager_of, served
from tests.support.toy import MEDIA
from tests.support.visitor import Visitor
from ui.chat.controls import Controls
from ui.common.status import StatusView


def wiring(address):
    """Each event's inputs and outputs, by their places on the page."""
    config = Visitor(address).get("/config").json()
    places = {part["id"]: place for place, part in enumerate(config["components"])}
    return [[places[part] for part in event["inputs"] + event["outputs"]] for event in config["dependencies"]]


def test_every_start_wires_the_page_alike_and_tells_of_damage_at_once(loaded, server, tmp_path, monkeypatch):
    """A page that stays open through a restart goes on with the wiring that it got first."""
    monkeypatch.setenv("MULL_HOME", str(tmp_path))
    (tmp_path / "preferences.json").write_text("{")
    with served(manager_of(loaded)) as address:
        assert "preferences.json was empty or damaged" in Visitor(address).get("/page/who").json()["notices"][0]
        assert wiring(address) == wiring(server)


def test_continue_keeps_a_public_chat_from_expiring(loaded, script, tmp_path):
    settings = TurnOptions()
    script.say(f"a</think>{FOREVER}", pause=0.01)
    visit = Visit("visitor")
    with (
        closing(manager_of(replace(loaded, model=script, identity="scripted"))) as manager,
        closing(ChatService(manager, tmp_path, policy_for(ServerSettings(public=True)))) as service,
    ):
        service.ask(visit, settings, "Hello", [])
        service.replies.end(visit.chat)
        asked_at = time.time()
        service.continue_reply(visit, settings, service.chat(visit).leaf)
        eventually(lambda: service._last_used.get(visit.chat, 0) > asked_at)
        service.expire(asked_at)
        assert service.chat(visit)
        service.replies.end(visit.chat)
        eventually(lambda: service.expire(time.time()) or not service.chat(visit))


def test_a_public_servers_drafts_take_no_space_beyond_their_uploads(loaded):
    with served(manager_of(loaded), public=True) as address:
        visitor = Visitor(address)
        upload = visitor.upload(MEDIA / "red-top.png")
        assert visitor.post("page/drafts/a", json={"files": [{"path": upload}] * 2}).is_success
        restored = visitor.post("page/drafts/a/restore").json()["files"]
        assert [Path(file["path"]).samefile(upload) for file in restored] == [True, True]
        assert visitor.post("page/drafts/a", json={"files": [{"path": upload}] * 501}).status_code == 400


def test_only_whoever_started_mull_sees_why_a_model_did_not_load(tmp_path):
    with closing(ModelManager(ModelSettings(model=str(tmp_path / "nowhere")))) as manager:
        manager.load()
        policies = [policy_for(ServerSettings(**flags)) for flags in ({}, {"public": True}, {"sign_in": True})]
        errors = [StatusView(manager, policy).value(manager.status)["error"] for policy in policies]
    assert all(errors) and [str(tmp_path) in error for error in errors] == [True, False, False]


def test_the_server_says_when_the_model_has_changed_and_nothing_about_it(loaded):
    manager = manager_of(loaded)
    with served(manager) as address, Visitor(address).stream("GET", "/page/changes") as stream:
        messages = (json.loads(line[5:]) for line in stream.iter_lines() if line.startswith("data:"))
        first = next(messages)
        manager.load(name="/nowhere")
        second = next(messages)
    assert [topic for topic in first if first[topic] != second[topic]] == ["model"] and "nowhere" not in str(second)


def test_work_that_begins_and_ends_between_two_looks_is_told_of(loaded, monkeypatch):
    monkeypatch.setattr("core.model_store.downloads.fetch", lambda *_: "")
    manager = manager_of(loaded)
    manager.load(name="/nowhere")
    with served(manager) as address, Visitor(address).stream("GET", "/page/changes") as stream:
        messages = (json.loads(line[5:]) for line in stream.iter_lines() if line.startswith("data:"))
        first = next(messages)
        assert Visitor(address).post("/page/models/download", json={"text": "some/model"}).is_success
        assert next(messages)["downloads"] != first["downloads"]
        manager.load(name="/nowhere")
        assert any(message["model"] != first["model"] for message in messages)


def test_a_retry_with_a_model_that_cannot_load_is_not_answered_by_the_old_one(loaded, tmp_path):
    visit = Visit("")
    with closing(manager_of(loaded)) as manager, closing(ChatService(manager, tmp_path, Policy())) as service:
        service.ask(visit, TurnOptions(), "Hello", [])
        service.ask_another_model(visit, TurnOptions(), visit.last, str(tmp_path / "gone.gguf"))
        eventually(lambda: service.replies.of(visit.chat) is None)
        reply = service.chat(visit).branch[-1].reply
        assert (reply.state, reply.answer) == ("refused", "") and "gone.gguf" in reply.error
    shared = policy_for(ServerSettings(public=True))
    with closing(ChatService(manager, tmp_path, shared)) as service, pytest.raises(RequestError, match="shared server"):
        service.ask_another_model(visit, TurnOptions(), visit.last, "demo")


def test_an_imported_chats_settings_count_only_if_the_page_can_show_them():
    with gr.Blocks():
        controls = Controls()
    updates = controls.restoring({"think": "Deep", "system": 5, "temperature": 99, "top_k": 7, "other": 1})
    assert updates.keys() == {controls.sliders["top_k"], controls.defaults, controls.tools_off}


@pytest.mark.process
def test_the_api_answers_before_the_page_is_imported():
    code = """
import httpx2, sys
from tests.support.servers import *
manager = ModelManager(ModelSettings(model="demo"))
manager.load()
with served(manager) as address:
    httpx2.post(f"{address}/v1/completions", json={"prompt": "a", "max_tokens": 1}, timeout=60).raise_for_status()
    print("gradio" in sys.modules, httpx2.get(address, timeout=60).status_code, "gradio" in sys.modules)
"""
    assert python("-c", code).endswith("False 200 True\n")
