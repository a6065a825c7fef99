"""Chats that release 1bd2380 stored: a database of format 2, and an export of format 1."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from core.chats.archive import read_archive, write_archive
from core.chats.drafts import Drafts
from core.chats.store import ChatStore
from core.system.paths import ASSETS
from tests.support.toy import TOY

pytestmark = pytest.mark.unit

RELEASED = TOY / "chats-1bd2380"
WRITTEN = json.loads((RELEASED / "written.json").read_bytes())  # each chat as that release read it back, by owner

KILLED_HALFWAY = """
import os, pathlib, sys
from core.chats import database
upgrade, count = database._reply_with_parts, iter(range(99))
database._reply_with_parts = lambda reply: os._exit(9) if next(count) == 3 else upgrade(reply)
database.connect(pathlib.Path(sys.argv[1]))
"""


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED / "chats", tmp_path / "chats")


def as_released(chat):
    """Its turns in the old form, with places in the chat for ids."""
    if not isinstance(chat, dict):
        replies = [turn.reply for turn in chat.turns]
        chat = chat.model_dump(mode="json")
        for turn, reply in zip(chat["turns"], replies, strict=True):
            seconds = sum(part.get("seconds", 0) for part in turn["reply"].pop("parts"))
            turn["reply"] |= {"reasoning": reply.reasoning, "answer": reply.answer, "thought_seconds": seconds}
            del turn["reply"]["boxes_on"], turn["reply"]["box_scale"]
    places = {turn["id"]: place for place, turn in enumerate(chat["turns"])} | {None: None}
    turns = [turn | {"id": places[turn["id"]], "parent": places[turn["parent"]]} for turn in chat["turns"]]
    return chat["title"], places[chat["leaf"]], turns


def check_whole(store):
    for owner, written in WRITTEN.items():
        (listed,) = store.listed(owner)
        chat = store.chat(owner, listed.id)
        assert as_released(chat) == as_released(written) and chat.updated == written["updated"]
        assert all(store.files.path(file.digest).exists() for turn in chat.turns for file in turn.files)
    assert [len(store.listed(owner, "zebra")) for owner in ("user:ada", "user:ben", "")] == [1, 0, 0]
    assert len(store.listed("user:ben", "世界")) == 1


def rows(folder):
    with closing(sqlite3.connect(folder / "chats.sqlite")) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        return version, [json.loads(reply) for (reply,) in database.execute("SELECT reply FROM turns")]


def test_branches_files_search_and_owners_come_through(folder):
    with closing(ChatStore(folder)) as store:
        check_whole(store)
    version, replies = rows(folder)
    assert version == 7 and all("parts" in reply and "answer" not in reply for reply in replies)


def test_an_upgrade_that_is_killed_halfway_loses_nothing(folder):
    before = rows(folder)
    killed = subprocess.run([sys.executable, "-c", KILLED_HALFWAY, folder / "chats.sqlite"], cwd=ASSETS.parent)
    assert killed.returncode == 9 and rows(folder) == before
    with closing(ChatStore(folder)) as store:
        check_whole(store)


@pytest.mark.parametrize(
    ("damaged", "state", "answer"),
    [(b'{"state": "stop", "answer": "a\xffb"}', "stop", "a\ufffdb"), (b'{"state": "st', "failed", "")],
)
def test_a_damaged_reply_costs_neither_the_upgrade_nor_its_chat(folder, damaged, state, answer):
    with closing(sqlite3.connect(folder / "chats.sqlite")) as database, database:
        database.execute("UPDATE turns SET reply = CAST(? AS TEXT)", (damaged,))
    with closing(ChatStore(folder)) as store:
        (listed,) = store.listed("user:ada")
        turns = store.chat("user:ada", listed.id).turns
    assert {(turn.reply.state, turn.reply.answer) for turn in turns} == {(state, answer)}
    assert [turn.question for turn in turns] == [turn["question"] for turn in WRITTEN["user:ada"]["turns"]]


def test_a_damaged_old_database_is_carried_over(folder, monkeypatch):
    monkeypatch.setattr("core.chats.database._is_damaged", lambda _: True)
    with closing(ChatStore(folder)) as store:
        check_whole(store)


def test_the_old_export_imports_whole(tmp_path):
    with closing(ChatStore(tmp_path / "chats")) as store:
        chat = store.chat("", read_archive(store, "", RELEASED / "export.zip"))
        assert as_released(chat) == as_released(WRITTEN["user:ada"])
        assert store.listed("", "zebra") and store.files.path(chat.turns[0].files[1].digest).exists()


def test_a_released_chat_takes_a_pin_and_settings_that_travel_in_its_export(folder, tmp_path):
    with closing(ChatStore(folder)) as store:
        (old,) = store.listed("user:ada")
        assert (old.pinned, store.chat("user:ada", old.id).settings) == (False, None)
        store.add("user:ada", "newer", None, "Hello", [])
        store.set_pinned("user:ada", old.id, pinned=True)
        store.set_pinned("user:ben", "newer", pinned=True)
        store.change_settings("user:ada", old.id, lambda _: {"system": "Be brief."})
        assert [chat.id for chat in store.listed("user:ada")] == [old.id, "newer"]
        write_archive(store, store.chat("user:ada", old.id), tmp_path / "chat.zip")
        imported = store.chat("", read_archive(store, "", tmp_path / "chat.zip"))
        assert (imported.pinned, imported.settings) == (True, {"system": "Be brief."})


def test_the_second_releases_tool_switches_and_drafts_come_through(tmp_path):
    home = shutil.copytree(TOY / "home-243fda2", tmp_path / "home")
    switched = {"system": "Be brief.", "tool:test/count": False, "tool:wiki": False}
    with closing(ChatStore(home / "chats")) as store:
        chats = {listed.title: store.chat("", listed.id) for listed in store.listed("")}
        assert (chats["Switched"].settings, chats["Plain"].settings) == (switched, {"system": "Be brief."})
        assert store.chat("", read_archive(store, "", home / "export.zip")).settings == switched
    assert all(chat.turns[0].reply.answer == "Hi" for chat in chats.values())
    assert Drafts(home / "drafts").read("", chats["Plain"].id).text == "Half a thought"
