"""What the user has written is never lost, and the page claims only what the server has confirmed."""

import re
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from tests.support.page import click, kept_on_disk, option
from tests.support.servers import eventually, manager_of, served
from tests.support.toy import MEDIA, RELEASED_HOME


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.mark.journey
def test_each_chat_has_its_draft_through_a_restart_but_a_temporary_one_has_none(visit, loaded, home, monkeypatch):
    with served(manager_of(loaded)) as address:
        chat = visit(address)
        chat.ask("Hello")
        chat.attach(MEDIA / "red-top.png")
        chat.box.fill("Describe the picture.")
        click(chat, "Temporary chat")
        expect(chat.box).to_have_value("")
        expect(chat.thumbnails).to_have_count(0)
        chat.box.fill("A secret")
        click(chat, "New chat")
        expect(chat.box).to_have_value("")
        chat.box.fill("Half a thought")
        chat.page.goto("about:blank")
        eventually(lambda: "Half a thought" in kept_on_disk(home))
        assert "secret" not in kept_on_disk(home)
    monkeypatch.setattr("core.conversation.service.UNDO_SECONDS", 0)
    with served(manager_of(loaded), port=address.rpartition(":")[2]):
        chat.page.goto(address)
        expect(chat.box).to_have_value("Half a thought")
        chat.page.locator("#chats .row a").click()
        expect(chat.box).to_have_value("Describe the picture.")
        expect(chat.thumbnails).to_contain_text("tokens")
        chat.box.press("Enter")
        expect(chat.page.locator("#history img")).to_have_count(1)
        expect(chat.box).to_have_value("")
        eventually(lambda: "Describe" not in kept_on_disk(home))
        chat.page.goto("about:blank")


def test_what_is_added_during_a_send_or_an_edit_is_kept(visit, loaded, script, home):
    script.say("a</think>b")
    with served(manager_of(replace(loaded, model=script, identity="scripted", context=600))) as address:
        chat, held = visit(address), []
        page, dialog = chat.page, chat.page.locator("#chats dialog")
        chat.attach(MEDIA / "red-top.png")
        expect(chat.thumbnails).to_contain_text("tokens")
        page.wait_for_function("mull.told.has('chats')")

        def hold_the_send(route):
            return held.append(route) if not held and '"First"' in route.request.post_data else route.continue_()

        page.route("**/queue/join*", hold_the_send)
        with page.expect_request(lambda request: "queue/join" in request.url and '"First"' in request.post_data):
            chat.send("First")
        chat.box.press_sequentially("Second")
        chat.attach(MEDIA / "blue-up.mp4", by="drop")
        held[0].continue_()
        expect(chat.box).to_have_value("Second")
        expect(chat.thumbnails).to_contain_text(["blue-up.mp4"])
        expect(chat.thumbnails).to_have_count(1)

        click(chat, "Edit")
        dialog.locator("textarea").fill(too_long := "7" * 2000)
        chat.transfer("paste", MEDIA / "green-top-exif.jpg")
        expect(dialog.locator("li")).to_contain_text("green-top-exif.jpg")
        click(chat, "Send")
        expect(dialog.locator(".problem")).to_contain_text("tokens")
        expect(page.locator("#problem [role=alert]")).to_be_hidden()
        expect(dialog.locator("textarea")).to_have_value(too_long)
        script.say('a</think>{"bbox_2d": [100, 200, 500, 800]}')
        dialog.locator("textarea").fill("Find it in the first picture.")
        click(chat, "Send")
        expect(page.locator("#history .question img")).to_have_count(2)
        expect(chat.thumbnails).to_have_count(1)

        expect(chat.end.locator("figcaption")).to_contain_text("red-top.png")
        click(chat, "2. green-top-exif.jpg")
        expect(chat.end.locator("figcaption")).to_contain_text("green-top-exif.jpg")

        chat.send(too_long)
        expect(page.get_by_role("alert")).to_contain_text("tokens")
        chat.box.fill("Short")
        expect(page.locator("#problem [role=alert]")).to_be_hidden()

        shutil.rmtree(next(home.glob("chats/media/*")))
        with page.expect_download():
            option(chat, "Export with media")
        expect(page.locator("#chats nav .problem")).to_contain_text(re.compile("leaves out.*-top"))
        chat.ask("Short")
        expect(chat.end).to_contain_text("the model was not shown it")
        page.goto("about:blank")


def test_an_import_spares_a_temporary_chat_and_each_deletion_has_its_time(visit, loaded):
    with served(manager_of(loaded)) as address:
        chat = visit(f"{address}?temporary=1")
        page, rows = chat.page, chat.page.locator("#chats .row")
        chat.ask("Hello")
        for count in (1, 2):
            page.get_by_role("tab", name="Bench").click()
            with page.expect_file_chooser() as chooser:
                page.locator("#chats .import").click()
            chooser.value.set_files(RELEASED_HOME / "export.zip")
            expect(rows).to_have_count(count)
            expect(chat.questions).to_have_text(["Hello"], use_inner_text=True)
            expect(chat.box).to_be_visible()
        click(chat, "Save as case")
        expect(page.locator("#chats dialog")).to_contain_text("a case is kept on disk")
        click(chat, "Cancel")

        page.clock.install()
        for said in ("Chat deleted", "2 chats deleted"):
            page.clock.fast_forward(10_000)
            rows.first.locator("button").click()
            click(chat, "Delete")
            expect(page.locator("#chats .undo")).to_contain_text(said)
        page.clock.fast_forward(8000)
        click(chat, "Undo")
        expect(rows).to_have_count(1)
        page.goto("about:blank")


def test_a_text_files_encoding_can_be_named_and_is_kept_with_the_draft(visit, loaded, home, tmp_path):
    (table := tmp_path / "towns.csv").write_bytes("miasto\r\nŁódź\r\n".encode("cp1250"))
    with served(manager_of(loaded)) as address:
        chat = visit(address)
        chat.attach(table)
        expect(chat.thumbnails).to_contain_text("looks wrong")
        chat.page.get_by_label("Encoding of towns.csv").select_option("windows-1250")
        expect(chat.thumbnails).not_to_contain_text("looks wrong")
        expect(chat.thumbnails).to_contain_text("Reads as “Łódź”")
        eventually(lambda: "windows-1250" in kept_on_disk(home))
        chat.page.reload()
        expect(chat.page.get_by_label("Encoding of towns.csv")).to_have_value("windows-1250")
        chat.ask("Hello")
        assert "Łódź" in next(home.glob("chats/media/*/original")).read_text("utf-8")
        chat.page.goto("about:blank")
