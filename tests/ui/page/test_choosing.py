"""The dialogs that choose a stretch, pages or a region, and listening in the page."""

import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from core import Attachment
from core.media.sound import open_sound
from tests.support.clips import combined, lecture, write_clip, write_show, write_sound
from tests.support.models import fetched
from tests.support.page import FAKE_CAMERA, SRT, Chat, chromium
from tests.support.servers import eventually
from tests.support.toy import DOCUMENTS, MEETING


def test_a_stretch_is_found_in_the_transcript_and_asked_about(scripted, script, tmp_path):
    page = scripted.page
    (tmp_path / "talk.srt").write_text(SRT)
    clip = write_show(tmp_path / "talk.mp4", lambda time: lecture(0) // (1 + int(time > 100)), 300, rate=1, key_every=5)
    scripted.attach(clip, tmp_path / "talk.srt")
    expect(scripted.thumbnails).to_contain_text(["With subtitles: “Welcome, all.”", "Subtitles for talk.mp4"])
    page.get_by_label("Transcript and trim talk.mp4").click()
    expect(page.locator("#stretch .scenes button")).to_have_text(["0:00", "1:45"])
    page.get_by_label("Search the transcript").fill("IS the")
    lines = page.locator("#stretch .lines li:visible")
    expect(lines).to_have_text(["2:00The pier is closed.", "3:00The ferry is late."])
    lines.first.click()
    expect(page.locator("#stretch video")).to_have_js_property("currentTime", 120)
    lines.last.click(modifiers=["Shift"])
    page.get_by_role("button", name="Trim", exact=True).click()
    expect(scripted.thumbnails.first).to_contain_text("2:00–3:09")
    script.say("a</think>b")
    scripted.ask("Well?")
    assert re.findall(r"\[\d:00\] .*", script.prompt()) == ["[2:00] The pier is closed.", "[3:00] The ferry is late."]


def test_pages_are_seen_as_the_model_gets_them_and_a_choice_outlasts_a_reload(scripted, script):
    page = scripted.page
    scripted.attach(DOCUMENTS / "chromium.pdf")
    held = []
    page.route("**/uploads/page", lambda route: held.append(route), times=1)
    page.get_by_label("Choose pages of chromium.pdf").click()
    page.get_by_label("Next", exact=True).click()  # before the first has come
    eventually(lambda: page.title() and held)[0].continue_()
    expect(page.locator("#pages .sheet")).to_contain_text("| 2 May | Refund |  | 250.00 |")
    expect(page.locator("#pages .sheet img")).to_have_count(1)
    page.get_by_role("textbox", name="Pages").fill("2, 9")
    expect(page.locator("#pages .problem")).to_have_text("chromium.pdf has no page 9: it has 6.")
    page.get_by_role("textbox", name="Pages").fill("2, 4")
    page.get_by_label("Send as").select_option("text")
    with page.expect_response(
        lambda response: '"pages":[2,4]' in (response.request.post_data or "") and "drafts" in response.url
    ):
        page.get_by_role("button", name="Use these").click()
    page.reload()
    expect(scripted.thumbnails).to_contain_text("Pages 2, 4 of 6")
    script.say("a</think>b")
    scripted.ask("Well?")
    scripted.ask("And?")
    assert re.findall(r"page (\d) of 6", script.prompt()) == ["2", "4"] and "image_pad" not in script.prompt()


def test_a_region_is_dragged_in_a_picture_that_was_already_sent(scripted, script, tmp_path):
    page = scripted.page
    Image.new("RGB", (2000, 1000), "red").save(tmp_path / "big.png")
    scripted.attach(tmp_path / "big.png")
    script.say("a</think>b")
    scripted.ask("Well?")
    page.get_by_role("button", name="Ask about a region").click()
    expect(page.get_by_role("spinbutton", name="Right")).to_have_value("2000")
    box = page.locator("#region img").bounding_box()
    page.mouse.move(box["x"] + 0.84 * box["width"], box["y"] + 0.68 * box["height"])
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] + 9, box["y"] + box["height"] + 9)
    page.mouse.up()
    assert int(page.get_by_role("spinbutton", name="Left").input_value()) == pytest.approx(1680, abs=4)
    page.get_by_role("spinbutton", name="Left").fill("1680")
    page.get_by_role("spinbutton", name="Top").fill("680")
    page.get_by_role("button", name="Use this region").click()
    expect(scripted.thumbnails).to_contain_text("320 × 320 region · 100 tokensSeen as 320 × 320")
    scripted.ask("And here?")
    expect(page.locator("#history img").last).to_have_js_property("naturalWidth", 320)


def test_what_does_not_fit_is_offered_in_part(chat, tmp_path):
    (tmp_path / "long.txt").write_text("Hello there.\n" * 30_000)
    chat.attach(tmp_path / "long.txt")
    expect(chat.thumbnails).to_contain_text(re.compile(r"more than the context.* parts 1–\d+ would fit"))
    chat.page.get_by_role("button", name="Use parts 1–").click()
    expect(chat.thumbnails).to_contain_text(re.compile(r"Parts 1–\d+ of 98 · [\d,]+ tokens"))


@pytest.mark.download
def test_listening_shows_its_progress_and_can_be_stopped_and_a_time_plays_a_recording(scripted, script, tmp_path):
    fetched("openai/whisper-base")
    page = scripted.page
    scripted.attach(combined(tmp_path / "talk.mkv", write_clip(tmp_path / "a.mp4", 30), MEETING))
    page.get_by_label("Stop listening to talk.mkv").click()
    expect(scripted.thumbnails).to_contain_text("does not hear its sound")
    page.get_by_label("Listen to talk.mkv").click()
    expect(scripted.thumbnails).to_contain_text("With speech: “Good morning", timeout=120_000)
    page.get_by_label("Remove talk.mkv").click()
    scripted.attach(MEETING)
    script.say("a</think>At 1:10.")
    scripted.send("When?")
    expect(page.locator("#live .waiting")).to_contain_text("Listening")
    page.locator("#live .seek").click(timeout=120_000)
    page.wait_for_function("document.querySelector('#history audio').currentTime > 70")
    assert "purple elephant" in script.prompt()


@pytest.mark.download
def test_dictation_adds_to_the_message(browser, server, tmp_path):
    fetched("openai/whisper-base")
    samples = np.concatenate(list(open_sound(Attachment.from_path(MEETING)).samples(0, 5)))[:, 0].copy()
    voice = write_sound(tmp_path / "voice.wav", samples, "pcm_s16le")
    arguments = [*FAKE_CAMERA, f"--use-file-for-fake-audio-capture={voice}"]
    with browser.browser_type.launch(executable_path=chromium(), args=arguments) as speaking:
        chat = Chat(speaking.new_page(), server)
        chat.box.fill("Note:")
        chat.page.get_by_label("Dictate").click()
        chat.page.wait_for_timeout(5000)  # for which the voice speaks
        chat.page.get_by_label("Stop dictating").click()
        expect(chat.box).to_have_value(re.compile("^Note: .*welcome to the quarterly meeting"), timeout=120_000)
