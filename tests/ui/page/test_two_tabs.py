"""A tab saves only what it has changed."""

from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from core.chats.store import ChatStore
from core.request.request import LOCAL
from tests.support.page import click, kept_on_disk, option
from tests.support.servers import eventually, manager_of, served
from tests.support.toy import MEDIA


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.mark.journey
@pytest.mark.parametrize("restarts", [False, True])
def test_an_older_tab_overwrites_neither_the_draft_nor_the_system_prompt(visit, loaded, script, home, restarts):
    script.say("a</think>b")
    model = replace(loaded, model=script, identity="scripted")
    with ExitStack() as server:
        address = server.enter_context(served(manager_of(model)))
        newer = visit(address)
        newer.ask("Hello")
        newer.box.fill("An old draft")
        eventually(lambda: "An old draft" in kept_on_disk(home))
        idle, older = (visit(newer.page.url, beside=newer, welcomed=False) for _ in range(2))
        for tab in (idle, older):
            expect(tab.box).to_have_value("An old draft")
        older.settle()  # a page whose first events are cut off is reloaded, and this one is to stay old
        newer.box.fill("A new draft")
        click(newer, "Settings")
        newer.page.locator("#system textarea").fill("Be brief.")
        eventually(lambda: "A new draft" in kept_on_disk(home))
        with closing(ChatStore(home / "chats")) as store:
            eventually(lambda: "Be brief." in str(store.chat(LOCAL, store.listed(LOCAL)[0].id).settings))
        if restarts:
            server.close()
            expect(older.page.locator("#header .error")).to_contain_text("does not answer")
            server.enter_context(served(manager_of(model), port=address.rpartition(":")[2]))
            expect(older.page.locator("#header .error")).to_be_hidden()
        idle.page.goto("about:blank")
        expect(older.box).to_have_value("An old draft")
        older.box.fill("And?")
        eventually(lambda: "And?" in kept_on_disk(home))  # a save that crosses the sending would be undone only later
        older.ask("And?")
        assert "Be brief." in script.prompt()
        expect(older.page.locator("#system textarea")).to_have_value("Be brief.")
        older.page.goto("about:blank")
        newer.page.reload()
        expect(newer.box).to_have_value("A new draft")
        expect(newer.page.locator("#system textarea")).to_have_value("Be brief.")

        option(newer, "Delete")
        expect(newer.box).to_have_value("")
        expect(newer.page.locator("#system textarea")).to_have_value("")
        click(newer, "Undo")
        expect(newer.box).to_have_value("A new draft")
        expect(newer.page.locator("#system textarea")).to_have_value("Be brief.")
        newer.page.goto("about:blank")


@pytest.mark.journey
def test_what_the_tray_shows_after_a_reload_is_what_is_sent(visit, loaded, home):
    with served(manager_of(loaded)) as address:
        chat = visit(address)
        chat.attach(MEDIA / "black-bottom.webp", MEDIA / "red-top.png")
        eventually(lambda: "red-top" in kept_on_disk(home))
        chat.page.reload()
        expect(chat.thumbnails).to_contain_text(["tokens", "tokens"])
        click(chat, "Remove black-bottom.webp")
        expect(chat.thumbnails).to_have_count(1)
        expect(chat.thumbnails).to_contain_text("red-top.png")
        chat.ask("Describe the picture.")
        expect(chat.answer).to_have_text("A red shape at the top.")
        chat.page.goto("about:blank")
