"""From a folder to a checked answer, in the browser."""

import re
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from tests.support.commands import mull
from tests.support.page import SRT, click, drop
from tests.support.projects import write_folder
from tests.support.servers import eventually, manager_of, served
from tests.support.toy import MEETING

TOP_OF_THIRD_LINE = 47 / 842
ANSWER = (
    'a</think>It is **1,150** euros, "due in gold" [lease.pdf, page 2]. "The ferry leaves" [notes.txt]. '
    "See [lease.pdf, page 9]."
)


@pytest.fixture
def chat(visit, loaded, script, mull_home, quick_encoders):
    with served(manager_of(replace(loaded, model=script, identity="scripted", name="scripted"))) as address:
        yield (chat := visit(address))
        chat.page.goto("about:blank")


def is_marked_at(page, kind, top):
    """On the page's picture, at about that share of its height."""
    mark = page.locator(f"#source figure mark.{kind}").first
    expect(mark).to_be_visible()
    eventually(lambda: page.locator("#source img").evaluate("(own) => own.naturalWidth"))
    own, whole = mark.bounding_box(), page.locator("#source img").bounding_box()
    return abs((own["y"] - whole["y"]) / whole["height"] - top) < 0.01


def test_a_folder_becomes_a_checked_answer(chat, script, tmp_path):
    page, folder = chat.page, write_folder(tmp_path / "folder")
    (folder / "<b>bad.pdf").write_bytes(b"%PDF-")
    page.get_by_role("tab", name="Projects").click()
    page.get_by_label("The new project's name").fill("Home")
    page.get_by_label("A folder to watch", exact=True).fill(str(folder / "gone"))
    click(chat, "New project")
    expect(page.locator("#projects .problem")).to_contain_text("There is no folder")
    page.get_by_label("A folder to watch", exact=True).fill(str(folder))
    click(chat, "New project")
    page.get_by_label("Instructions").fill("Be brief.")
    (tmp_path / "extra.txt").write_text("A zeppelin.")
    drop(page, tmp_path / "extra.txt")
    expect(page.locator("#projects .status")).to_have_text("4 files")
    page.get_by_text("1 file cannot be read").click()
    expect(page.locator("#projects .unreadable li b")).to_have_text("<b>bad.pdf")

    page.get_by_label("Search this project").fill("rent euros")
    page.keyboard.press("Enter")
    hit = page.locator("#projects .hits button").first
    expect(hit.locator("b")).to_have_text("papers/lease.pdf, page 2")
    eventually(lambda: hit.locator("img").evaluate("(own) => own.naturalWidth"))
    hit.click()
    expect(page.locator("#source h2")).to_have_text("papers/lease.pdf, page 2")
    click(chat, "Previous page")
    expect(page.locator("#source h2")).to_have_text("papers/lease.pdf, page 1")
    page.keyboard.press("Escape")

    click(chat, "Ask this project")
    expect(page).to_have_url(re.compile("project="))
    page.reload()
    expect(page.locator("#welcome h2:visible")).to_have_text("Ask Home")
    script.say(ANSWER)
    chat.ask("The rent?")
    assert "Be brief." in script.prompt()
    expect(chat.answer.locator(".finding")).to_have_text(["✓", "not found", "✓"])
    expect(chat.answer.locator("button.citation")).to_have_text(["lease.pdf, page 2", "notes.txt"])
    expect(chat.answer.locator("span.unshown")).to_have_text("lease.pdf, page 9 not shown")
    chat.answer.locator("strong .finding").click()
    assert is_marked_at(page, "claim", TOP_OF_THIRD_LINE)
    chat.answer.locator(".finding").last.click()
    expect(page.locator("#source mark.claim")).to_have_text("The ferry leaves")
    (folder / "notes.txt").write_text("Rewritten.")
    click(chat, "notes.txt")
    expect(page.locator("#source .inside")).to_contain_text("as it was.The ferry leaves at noon.")
    click(chat, "Close the source")

    page.locator("#header .project").click()
    expect(page.locator("#projects .its-chats li")).to_have_text(["The rent?"])
    page.once("dialog", lambda dialog: dialog.accept())
    click(chat, "Delete project")
    expect(page.get_by_role("button", name="New project")).to_be_visible()


def test_an_answer_that_cites_nothing_lists_what_it_was_given(chat, script, tmp_path):
    mull("projects", "add", "Home", write_folder(tmp_path / "folder", large=True))
    chat.page.set_viewport_size({"width": 390, "height": 800})
    chat.page.get_by_role("tab", name="Projects").click()
    chat.page.locator("#projects .listed button").click()
    click(chat, "Ask this project")
    expect(chat.page.locator("#header .project")).to_have_text("Home")
    script.say("a</think>A lot.")
    chat.ask("How many euros is the rent, and on which working day of a month is it due?")
    assert chat.page.locator("#scroller").evaluate("(own) => own.scrollWidth <= own.clientWidth")
    chat.end.locator(".uncited button").first.click()
    assert is_marked_at(chat.page, "passage", TOP_OF_THIRD_LINE - 28 / 842)


def test_an_attachments_citation_opens_its_page_or_its_second(chat, script, tmp_path):
    page = chat.page
    (tmp_path / "talk.srt").write_text(SRT.replace("00:0", "00:00:0").replace(":00,000", ",000").replace(":09,", ",9"))
    shutil.copy(MEETING, tmp_path / "talk.ogg")
    chat.attach(write_folder(tmp_path / "folder") / "papers/lease.pdf", tmp_path / "talk.ogg", tmp_path / "talk.srt")
    script.say('a</think>It is 1,150 [lease.pdf, page 2]. "The ferry is late" [talk.ogg, 0:02].')
    chat.ask("Well?")
    chat.answer.locator(".finding.found").first.click()
    assert is_marked_at(page, "claim", TOP_OF_THIRD_LINE)
    for button, second in (("button.citation", 2), (".finding.found", 3)):
        chat.answer.locator(button).last.click()
        expect(page.locator("#source h2")).to_have_text(f"talk.ogg, 0:0{second}")
        eventually(lambda: page.locator("#source audio").evaluate("(own) => own.played.length"))
        assert page.locator("#source audio").evaluate("(own) => own.played.start(0)") == pytest.approx(second, abs=0.2)
