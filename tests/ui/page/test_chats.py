"""Kept chats, branches, and replies that outlive their page."""

import os
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import httpx2
import pytest
from playwright.sync_api import expect

from benchmarks.process import free_port
from core import Attachment
from tests.support.page import click, option
from tests.support.scripted import FOREVER
from tests.support.servers import eventually, manager_of, served
from tests.support.toy import MEDIA


@pytest.fixture
def manager(loaded, tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path))
    return manager_of(loaded)


@pytest.fixture
def own_home(manager, tmp_path, monkeypatch):
    """A server that has no chats yet, and its MULL_HOME."""
    monkeypatch.setattr("core.conversation.service.UNDO_SECONDS", 5)
    with served(manager) as address:
        yield address, tmp_path


def fill_dialog(chat, text):
    chat.page.locator("dialog textarea").fill(text)
    chat.page.keyboard.press("Enter")
    expect(chat.page.locator("#chats dialog")).to_be_hidden()


@pytest.mark.journey
def test_chats_are_listed_found_renamed_and_have_addresses(visit, own_home):
    chat = visit(own_home[0])
    page, titles = chat.page, chat.page.locator("#chats .row a")
    chat.ask("My name is Ada.")
    address = page.url
    page.keyboard.press("Control+Shift+O")
    expect(chat.questions).to_have_count(0)
    chat.ask("Say hello in Chinese.")
    option(chat, "Rename")
    expect(page.locator("dialog textarea")).to_have_js_property("selectionEnd", len("Say hello in Chinese."))
    expect(page.locator("dialog textarea")).to_have_js_property("selectionStart", 0)
    fill_dialog(chat, "<b>${1+1}</b>")
    expect(titles).to_have_text(["<b>${1+1}</b>", "My name is Ada."])
    for typed, found in (("世界", ["<b>${1+1}</b>"]), ("zebra", []), ("ada", ["My name is Ada."])):
        page.get_by_label("Search chats").fill(typed)
        expect(titles).to_have_text(found)
    titles.click()
    expect(page).to_have_url(address)
    page.go_back()
    expect(chat.answer).to_have_text("你好，世界！🌍")
    page.goto(address)
    expect(chat.questions).to_have_text(["My name is Ada."])
    chat.ask("What is my name?")
    expect(chat.answer).to_have_text("Your name is Ada.")


@pytest.mark.journey
def test_a_chat_is_exported_deleted_with_all_its_traces_and_imported(visit, own_home, tmp_path_factory):
    (address, home), saved = own_home, tmp_path_factory.mktemp("saved")
    chat = visit(address)
    chat.attach(MEDIA / "red-top.png")
    chat.ask("Describe the picture.")
    for name, file in (("Export as Markdown", "a.md"), ("Export with media", "a.zip")):
        with chat.page.expect_download() as download:
            option(chat, name)
        download.value.save_as(saved / file)
    assert (saved / "a.md").read_text().endswith("A red shape at the top.\n")
    eventually(lambda: list(home.glob("cache/*.state")))
    option(chat, "Delete")
    expect(chat.questions).to_have_count(0)
    click(chat, "Undo")
    expect(chat.answer).to_have_text("A red shape at the top.")
    old = chat.page.url
    option(chat, "Delete")
    eventually(lambda: not [*home.glob("cache/*"), *home.glob("chats/media/*")])
    chat.page.goto(old)
    expect(chat.page.get_by_role("alert")).to_contain_text("no chat at this address")
    with chat.page.expect_file_chooser() as chooser:
        chat.page.locator("#chats .import").click()
    chooser.value.set_files(saved / "a.zip")
    expect(chat.page.locator("#history img")).not_to_have_js_property("naturalWidth", 0)
    click(chat, "Retry")
    expect(chat.page.locator(".branches span")).to_have_text("2 / 2")
    expect(chat.answer).to_have_text("A red shape at the top.")


def test_a_temporary_chat_leaves_nothing(visit, own_home, manager, tmp_path_factory):
    (address, home), picture = own_home, tmp_path_factory.mktemp("own") / "fleeting.png"
    picture.write_bytes((MEDIA / "red-top.png").read_bytes())
    chat = visit(address)
    click(chat, "Temporary chat")
    expect(chat.page.locator(".temporary-mark")).to_be_visible()
    chat.page.reload()
    expect(chat.page.locator(".temporary-mark")).to_be_visible()
    chat.attach(picture)
    chat.ask("Describe the picture.")
    source = f"{address}/{chat.page.locator('#history img').get_attribute('src')}"
    eventually(lambda: not manager.engine.inner.store.unwritten)  # a kept chat's cache would be on disk now
    assert (httpx2.get(source).status_code, "chat=" in chat.page.url) == (200, False)
    click(chat, "New chat")
    eventually(lambda: httpx2.get(source).status_code == 404)
    assert not [
        *home.glob("cache/*"),
        *home.glob("chats/media/*"),
        *Path(os.environ["GRADIO_TEMP_DIR"]).rglob("fleeting*"),
    ]
    assert not any(b"Describe" in path.read_bytes() for path in home.glob("chats/*"))


def test_a_temporary_reply_does_not_outlive_its_page(visit, loaded, script):
    script.say(f"a</think>{FOREVER}", pause=0.02)
    with served(manager := manager_of(replace(loaded, model=script, identity="scripted"))) as address:
        chat = visit(f"{address}?temporary=1")
        chat.send("Hello")
        expect(chat.answer).to_contain_text("hmm")
        chat.page.goto("about:blank")
        eventually(lambda: not manager.engine.inner._scheduler.jobs)


@pytest.mark.journey
def test_a_temporary_chat_lasts_while_its_page_is_open(visit, own_home, monkeypatch):
    server, _ = own_home
    chat = visit(f"{server}?temporary=1")
    expect(chat.page.locator(".temporary-mark")).to_be_visible()
    chat.attach(MEDIA / "black-bottom.webp")
    chat.ask("Describe the picture.")
    source = f"{server}/{chat.page.locator('#history img').get_attribute('src')}"
    closed = visit(f"{server}?temporary=1")
    expect(closed.page.locator(".temporary-mark")).to_be_visible()
    closed.attach(MEDIA / "blue-up.mp4")
    closed.ask("Hello")
    of_closed = f"{server}/media/{Attachment.from_path(MEDIA / 'blue-up.mp4').digest}/original.mp4"
    assert httpx2.get(of_closed).is_success
    closed.page.goto("about:blank")
    monkeypatch.setattr("core.conversation.service.SILENT_SECONDS", 2)
    eventually(lambda: httpx2.get(of_closed).status_code == 404)
    assert httpx2.get(source).is_success  # though its page has done nothing for longer
    chat.page.goto("about:blank")
    eventually(lambda: httpx2.get(source).status_code == 404)


def test_an_edit_or_a_retry_makes_a_branch_that_search_finds(visit, own_home):
    chat = visit(own_home[0])
    counts = chat.page.locator(".branches span")
    chat.ask("My name is Ada.")
    chat.ask("What is my name?")
    chat.page.get_by_role("button", name="Edit").first.click()
    expect(chat.page.locator("dialog textarea")).to_have_value("My name is Ada.")
    fill_dialog(chat, "My name is Ben.")
    expect(chat.questions).to_have_text(["My name is Ben."])
    expect(chat.stop).to_be_hidden()
    expect(chat.end).to_be_visible()
    chat.ask("What is my name?")
    expect(chat.answer).to_have_text("Your name is Ben.")
    click(chat, "Previous branch")
    expect(chat.answer).to_have_text("Your name is Ada.")
    click(chat, "Retry")
    expect(counts).to_have_text(["1 / 2", "2 / 2"])
    chat.page.get_by_role("button", name="Retry").first.click()
    expect(counts).to_have_text(["3 / 3"])
    expect(chat.end).to_be_visible()
    chat.page.get_by_label("Search chats").fill("your Eve")
    expect(chat.page.locator("#chats .row")).to_have_count(0)
    chat.page.get_by_label("Search chats").fill("your Ben")
    expect(chat.page.locator("#chats .row")).to_have_count(1)
    chat.page.locator("#chats .row a").click()
    expect(chat.answer).to_have_text("Your name is Ben.")
    chat.page.wait_for_function("CSS.highlights.get('match')?.size === 2")


def test_a_reply_goes_on_without_its_page_and_is_continued_after_escape(scripted, script):
    script.say(f"a</think>So {FOREVER}", pause=0.02)
    scripted.send("Hello")
    expect(scripted.answer).to_contain_text("So hmm")
    address = scripted.page.url
    click(scripted, "New chat")
    expect(scripted.stop).to_be_hidden()
    scripted.page.goto("about:blank")
    steps = script.steps
    eventually(lambda: script.steps > steps + 20)
    scripted.page.goto(address)
    expect(scripted.answer).not_to_have_text(scripted.answer.inner_text())
    scripted.page.keyboard.press("Escape")
    expect(scripted.end).to_contain_text("Stopped.")
    before = scripted.answer.inner_text()
    script.say("The end.")
    click(scripted, "Continue")
    expect(scripted.answer).to_contain_text("The end.")
    assert scripted.answer.inner_text().startswith(before)
    assert f"<think>\na\n</think>\n\n{before}" in script.prompt()


def test_shift_enter_and_an_ime_do_not_send(chat):
    chat.box.fill("a")
    chat.box.press("Shift+Enter")
    for kind in ("keydown", "keypress"):
        chat.box.dispatch_event(kind, {"key": "Enter", "isComposing": True})
    chat.settle()
    expect(chat.box).to_have_value("a\n")
    expect(chat.questions).to_have_count(0)


@pytest.mark.journey
def test_each_of_two_windows_goes_on_from_what_it_shows(visit, server):
    one, other = visit(server), visit(server)
    one.ask("My name is Ada.")
    other.page.goto(one.page.url)
    expect(other.end).to_be_visible()
    click(one, "Edit")
    fill_dialog(one, "My name is Ben.")
    expect(one.questions).to_have_text(["My name is Ben."])
    expect(one.end).to_be_visible()
    other.ask("What is my name?")
    expect(other.answer).to_have_text("Your name is Ada.")
    one.page.goto(other.page.url)
    expect(one.answer).to_have_text("Your name is Ada.")
    other.ask("Hello")
    one.ask("What is 2 + 3?")
    expect(one.page.locator(".toast-body")).to_contain_text("starts a new branch")
    option(one, "Delete")
    expect(one.questions).to_have_count(0)
    for chat in (one, other):
        chat.attach(MEDIA / "red-top.png")
    one.ask("Describe the picture.")
    other.send("Where is the shape?")
    expect(other.page.get_by_role("alert")).to_contain_text("deleted in another window")
    other.box.press("Enter")
    expect(other.answer).to_contain_text("top")


@pytest.mark.journey
def test_an_open_page_keeps_its_chat_through_a_restart(visit, loaded):
    with served(manager_of(loaded)) as address:
        chat = visit(address)
        chat.ask("My name is Ada.")
        temporary = visit(f"{address}?temporary=1")
        expect(temporary.page.locator(".temporary-mark")).to_be_visible()
        temporary.settle()  # a page whose first events are cut off is reloaded, and this one is to stay
        temporary.page.get_by_label("Search chats").fill("")
        expect(temporary.page.locator("#chats .list")).to_contain_text("My name is Ada.")
    with served(manager_of(loaded), port=address.rpartition(":")[2]):
        for window in (chat, temporary):
            window.page.get_by_label("Search chats").fill("zebra")
            expect(window.page.locator("#chats .list")).to_have_text("No chat has these words.")
        expect(temporary.page.locator(".temporary-mark")).to_be_visible()
        temporary.page.goto("about:blank")
        chat.ask("What is my name?")
        expect(chat.answer).to_have_text("Your name is Ada.")
        chat.page.goto("about:blank")


@pytest.mark.journey
def test_a_setting_that_is_changed_while_the_server_is_down_holds_for_the_next_question(visit, loaded):
    with served(manager_of(loaded)) as address:
        chat = visit(address)
        chat.choose("Off")
        chat.ask("Hello")
        chat.settle()
    chat.choose("Long")
    expect(chat.page.locator("body")).to_contain_text("Mull does not answer")
    with served(manager_of(loaded), port=address.rpartition(":")[2]):
        chat.ask("What is 2 + 3?")
        expect(chat.page.get_by_role("radio", name="Long")).to_be_checked()
        expect(chat.pane).to_contain_text("Thought")
        chat.page.goto("about:blank")


@pytest.mark.journey
def test_a_page_whose_event_was_cut_off_turns_to_the_next_server(visit, loaded, monkeypatch):
    began, may_end = threading.Event(), threading.Event()

    def stuck_search(*_):
        began.set()
        may_end.wait(30)
        return []

    with served(manager_of(loaded)) as address:
        chat = visit(address)
        chat.settle()
        loads = []
        chat.page.on("load", lambda page: loads.append(page))
        monkeypatch.setattr("core.chats.store.ChatStore.listed", stuck_search)
        chat.page.get_by_label("Search chats").fill("")
        eventually(lambda: chat.page.evaluate("true") and began.is_set())
    monkeypatch.undo()
    may_end.set()
    with served(manager_of(loaded), port=address.rpartition(":")[2]):
        eventually(lambda: chat.page.wait_for_timeout(20) or loads)  # Gradio reloads a page whose stream broke
        expect(chat.page.locator("#welcome button").first).to_be_visible()
        chat.ask("What is 2 + 3?")
        chat.page.goto("about:blank")


ENDLESS = """
import sys, time
from dataclasses import replace
from tests.conftest import ModelSettings, ScriptedModel, load_model, manager_of, os
from core.system.settings import ServerSettings
from ui.server import serving
os.environ["MULL_HOME"], loaded = sys.argv[1], load_model("demo", ModelSettings())
(script := ScriptedModel(loaded.prompts.tokenizer)).say("a</think>∞", pause=0.02)
manager = manager_of(replace(loaded, model=script, identity="scripted"))
with serving(manager, ServerSettings(port=sys.argv[2], no_browser=True)) as (address, _):
    print(address, flush=True)
    time.sleep(120)
"""


@pytest.mark.process
def test_a_killed_server_has_lost_under_two_seconds(visit, loaded, tmp_path, monkeypatch):
    command = [sys.executable, "-c", ENDLESS, str(tmp_path), str(free_port())]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as server:
        try:
            chat = visit(server.stdout.readline().strip())
            chat.send("Go on.")
            expect(chat.answer).to_contain_text("hmm")
            seen, query = chat.answer.inner_text(), chat.page.url.partition("?")[2]
            chat.page.goto("about:blank")
            chat.page.wait_for_timeout(2000)
        finally:
            server.kill()
    monkeypatch.setenv("MULL_HOME", str(tmp_path))
    with served(manager_of(loaded)) as address:
        chat.page.goto(f"{address}/?{query}")
        expect(chat.questions).to_have_text(["Go on."])
        expect(chat.answer).to_contain_text(seen)
        expect(chat.end).to_contain_text("closed before this reply was finished")
        chat.page.goto("about:blank")


def test_a_search_that_was_overtaken_is_made_again(chat):
    """The box is filled without an event, so the server does not hear of it."""
    chat.page.get_by_label("Search chats").evaluate("(box) => (box.value = 'zyzzyva')")
    click(chat, "New chat")
    expect(chat.page.locator("#chats .list")).to_have_text("No chat has these words.")
