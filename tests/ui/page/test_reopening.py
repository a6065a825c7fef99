"""Files that have been sent can be opened again."""

import pytest
from playwright.sync_api import expect

from tests.support.calling import CLIENT
from tests.support.models import fetched
from tests.support.page import SRT
from tests.support.toy import DOCUMENTS, MEETING


def test_a_sent_transcript_is_corrected_and_saved_and_a_sent_pdf_is_read(scripted, scripted_server, script, tmp_path):
    page = scripted.page
    (tmp_path / "meeting.srt").write_text(SRT.replace("00:04:", "00:00:"))
    script.say("a</think>b")
    scripted.attach(MEETING, tmp_path / "meeting.srt", DOCUMENTS / "chromium.pdf")
    scripted.ask("Well?")
    page.get_by_role("button", name="Transcript", exact=True).click()
    page.get_by_label("Said at 1:00").fill("Welcome, <b>Ada</b>.")
    with page.expect_request("**/page/sent/correct") as correction:
        page.keyboard.press("Enter")
    expect(page.locator("#correcting .state")).to_contain_text("Saved.")
    for kind, wanted in (
        ("Text", "[1:00] Welcome, <b>Ada</b>."),
        ("SRT", "00:01:00,000 --> "),
        ("VTT", "&lt;b&gt;Ada"),
    ):
        with page.expect_download() as saving:
            page.get_by_role("button", name=kind, exact=True).click()
        assert wanted in saving.value.path().read_text()
    page.get_by_role("button", name="Done").click()
    scripted.ask("And?")
    assert "[1:00] Welcome, <b>Ada</b>." in script.prompt()
    elsewhere = correction.value.post_data_json | {"chat": "0" * 32}
    assert "That message is gone" in CLIENT.post(f"{scripted_server}/page/sent/correct", json=elsewhere).text

    page.get_by_role("button", name="chromium.pdf").click()
    page.get_by_label("Next", exact=True).click()
    expect(page.locator("#pages .sheet")).to_contain_text("| 2 May | Refund |")
    original = page.request.get(page.get_by_role("link", name="Open the PDF").evaluate("link => link.href"))
    assert (original.headers["content-type"], original.body()[:5]) == ("application/pdf", b"%PDF-")


@pytest.mark.download
def test_trim_shows_the_whole_transcript_as_it_comes(scripted, tmp_path):
    fetched("openai/whisper-base")
    page = scripted.page
    (unheard := tmp_path / "meeting.ogg").write_bytes(MEETING.read_bytes() + b"\0")
    scripted.attach(unheard)
    page.get_by_label("Trim meeting.ogg").click()
    page.locator("#stretch .time").last.fill("0:10")
    page.get_by_role("button", name="Trim", exact=True).click()
    page.get_by_label("rim meeting.ogg").click()
    expect(page.locator("#stretch .state")).to_contain_text("…")
    page.get_by_label("Search the transcript").fill("elephant", timeout=120_000)  # it appears with the first line
    expect(page.locator("#stretch .lines li:visible")).to_contain_text("purple", timeout=120_000)
