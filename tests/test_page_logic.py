"""What the page relies on, where no browser is needed to see it."""

import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from core import Request
from tests.conftest import eventually, host_of, served
from tests.scripted import FOREVER
from tests.sharing.visitor import Visitor
from tests.toy import MEDIA
from ui.chat.desk import Desk, Visit


def wiring(address):
    """Each event's inputs and outputs, by their places on the page."""
    config = Visitor(address).get("/config").json()
    places = {part["id"]: place for place, part in enumerate(config["components"])}
    return [[places[part] for part in event["inputs"] + event["outputs"]] for event in config["dependencies"]]


def test_every_start_wires_the_page_alike_and_tells_of_damage_at_once(loaded, server, tmp_path, monkeypatch):
    """A page that stays open through a restart goes on with the wiring that it got first."""
    monkeypatch.setenv("MULL_HOME", str(tmp_path))
    (tmp_path / "preferences.json").write_text("{")
    with served(host_of(loaded)) as address:
        assert "preferences.json was empty or damaged" in Visitor(address).get("/page/who").json()["notices"][0]
        assert wiring(address) == wiring(server)


def test_continue_keeps_a_public_chat_from_expiring(loaded, script, tmp_path):
    def settings(_, messages):
        return Request(messages)

    script.say(f"a</think>{FOREVER}", pause=0.01)
    visit = Visit()
    visit.owner = "visitor/"
    with (
        closing(host_of(replace(loaded, model=script, identity="scripted"))) as host,
        closing(Desk(host, tmp_path, public=True)) as desk,
    ):
        desk.ask(visit, settings, "Hello", [])
        desk.replies.end(visit.chat)
        asked_at = time.time()
        desk.carry_on(visit, settings, desk.chat(visit).leaf)
        eventually(lambda: desk._used.get(visit.chat, 0) > asked_at)
        desk.expire(asked_at)
        assert desk.chat(visit)
        desk.replies.end(visit.chat)
        eventually(lambda: desk.expire(time.time()) or not desk.chat(visit))


def test_a_public_servers_drafts_take_no_space_beyond_their_uploads(loaded):
    with served(host_of(loaded), public=True) as address:
        visitor = Visitor(address)
        upload = visitor.upload(MEDIA / "red-top.png")
        assert visitor.post("page/drafts/a", json={"files": [{"path": upload}] * 2}).is_success
        restored = visitor.post("page/drafts/a/restore").json()["files"]
        assert [Path(file["path"]).samefile(upload) for file in restored] == [True, True]
        assert visitor.post("page/drafts/a", json={"files": [{"path": upload}] * 501}).status_code == 400
