import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from tests.support.clips import write_clip
from tests.support.page import drop
from tests.support.servers import manager_of, served
from tests.support.toy import MEDIA


@pytest.mark.parametrize("by", ["picker", "drop", "paste"])
def test_a_picture_and_a_clip_are_seen(chat, by):
    chat.attach(MEDIA / "green-top-exif.jpg", by=by)
    chat.ask("Describe the picture.")
    expect(chat.answer).to_have_text("A green shape at the top.")
    expect(chat.thumbnails).to_have_count(0)
    chat.page.get_by_role("button", name="New chat").click()
    expect(chat.page.locator("#welcome")).to_be_visible()
    chat.attach(MEDIA / "green-down.webm", by=by)
    chat.ask("Which way does it move?")
    expect(chat.answer).to_have_text("It moves down.")


def test_several_files_all_reach_the_prompt_and_show(scripted, script, tmp_path):
    script.say("a</think>b")
    scripted.attach(MEDIA / "sideways.heic", write_clip(tmp_path / "old.avi", 30, codec="mpeg4", sound=True), by="drop")
    scripted.attach(MEDIA / "red-top.png", by="drop")
    scripted.page.get_by_role("button", name="Settings").click()
    scripted.page.get_by_label("Listen to clips").uncheck()
    scripted.ask("Well?")
    assert (
        script.prompt().count("<|vision_start|><|image_pad|>")
        == script.prompt().count("<|vision_start|><|video_pad|>")
        == 2
    )
    expect(scripted.end).to_contain_text("does not hear its sound")
    expect(scripted.page.locator("#history img").first).to_have_js_property("naturalHeight", 96)
    expect(scripted.page.locator("#history video")).to_have_js_property("videoWidth", 64)


def test_a_bad_file_loses_neither_the_draft_nor_the_chat(chat, tmp_path):
    chat.ask("Hello")
    (tmp_path / "<b>notes.png").write_text("no picture")
    chat.attach(tmp_path / "<b>notes.png")
    chat.send("What is 2 + 3?")
    expect(chat.page.get_by_role("alert")).to_contain_text("notes.png is not a picture or a video")
    expect(chat.box).to_have_value("What is 2 + 3?")
    expect(chat.answer).to_have_text("Hello! How can I help?")
    expect(chat.thumbnails).to_contain_text("is not a picture")
    chat.thumbnails.get_by_label("Remove").click()
    chat.box.press("Enter")
    expect(chat.answer).to_have_text("It is 5.")
    expect(chat.page.locator("#problem [role=alert]")).to_be_hidden()


@pytest.mark.parametrize("by", ["key", "button"])
def test_a_message_waits_for_its_upload(chat, by):
    """Gradio holds it back itself, and Mull relies on that."""
    held = []
    chat.page.route("**/upload?*", lambda route: held.append(route))
    with chat.page.expect_request("**/upload?*"):
        chat.page.set_input_files("#message input[type=file]", MEDIA / "red-top.png")
    chat.box.fill("Describe the picture.")
    chat.box.press("Enter") if by == "key" else chat.page.get_by_label("Submit").click()
    chat.settle()
    expect(chat.questions).to_have_count(0)
    held[0].continue_()
    expect(chat.answer).to_have_text("A red shape at the top.")


@pytest.mark.journey
def test_every_example_of_the_demo_works(chat):
    for number, answer in enumerate(
        ["red shape at the top", "left", "moves up", "It is 5.", "def add", "finished thinking"]
    ):
        chat.page.locator("#welcome button").nth(number).click()
        expect(chat.answer).to_contain_text(answer)
        chat.page.get_by_role("button", name="New chat").click()


@pytest.mark.journey
def test_a_folder_gives_its_files_and_a_refusal_goes_once_the_file_fits(visit, loaded, tmp_path):
    for folder in ("papers/inner", "empty"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "papers" / "inner" / "report.txt").write_text("A long report.\n" * 900)
    (tmp_path / "papers" / ".DS_Store").write_bytes(b"\0")
    with served(manager_of(replace(loaded, context=4000))) as address:
        chat = visit(address)
        problem = chat.page.locator("#problem [role=alert]")
        chat.page.wait_for_function("mull.told.has('chats')")  # the chat's arrival clears a problem
        drop(chat.page, tmp_path / "empty")
        expect(problem).to_contain_text("holds no files")
        drop(chat.page, tmp_path / "papers")
        expect(chat.thumbnails).to_contain_text(["report.txt"])
        chat.send("Well?")
        expect(problem).to_contain_text("choose fewer parts of report.txt")
        chat.thumbnails.get_by_role("button", name=re.compile("^Use ")).click()
        expect(problem).to_be_hidden()
        chat.page.goto("about:blank")
