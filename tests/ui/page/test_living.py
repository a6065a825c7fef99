"""Levels of thinking, long chats, remembered settings, and the finish."""

import re
from dataclasses import replace

import httpx2
import pytest
from playwright.sync_api import expect

from core.system.preferences import read_preferences
from tests.support.page import chromium
from tests.support.scripted import FOREVER
from tests.support.servers import eventually, manager_of, served


@pytest.mark.journey
def test_each_level_of_thinking_has_its_budget(scripted, script):
    for level, budget in (("Brief", 256), ("Auto", 2048)):
        scripted.choose(level)
        script.say(f"{FOREVER}Done.")
        scripted.ask("Hello")
        expect(scripted.end).to_contain_text("reached its budget")
        assert budget < script.steps < budget + 12
    scripted.choose("Long")
    script.say(f"{FOREVER}Done.")
    scripted.send("Hello")
    eventually(lambda: script.steps > 2500)
    scripted.answer_now.click()
    expect(scripted.answer).to_have_text("Done.")
    script.say(f"{FOREVER}Done.", filler="Wait, check again. ")
    scripted.ask("Hello")
    expect(scripted.end).to_contain_text("circles")


@pytest.mark.journey
def test_a_full_context_loses_its_oldest_turns_in_one_large_step(visit, loaded, script):
    with served(manager_of(replace(loaded, model=script, identity="scripted", context=1000))) as address:
        chat, firsts = visit(address), []
        meter = chat.page.get_by_role("meter")
        for number in range(9):
            script.say("a</think>b")
            chat.ask(f"Turn{number} " + "7" * 90)
            firsts.append(int(re.search(r"Turn(\d)", script.prompt())[1]))
        assert firsts == [0] * 7 + [5] * 2
        expect(meter).to_have_attribute("aria-valuenow", str(len(script.states[0].read) + 1))
        expect(meter).to_contain_text("of 1,000 tokens")
        chat.page.reload()
        expect(chat.questions).to_have_count(9)
        expect(chat.page.locator(".left-out .typed")).to_contain_text([f"Turn{number}" for number in range(5)])
        expect(chat.page.locator(".gap")).to_contain_text("no longer sees the messages above")
        chat.page.goto("about:blank")


@pytest.mark.journey
def test_settings_and_named_prompts_outlive_the_server(visit, loaded, script):
    with served(manager_of(loaded)) as address:
        chat = visit(address)
        page = chat.page
        page.get_by_role("button", name="Settings").click()
        for name, text in (("<b>Terse", "Be brief."), ("Kind", "Be kind."), ("Spare", "Be.")):
            page.get_by_label("System prompt", exact=True).fill(text)
            page.get_by_label("Name to save it under").fill(name)
            page.keyboard.press("Enter")
            expect(page.get_by_role("button", name=name, exact=True)).to_be_visible()
        page.get_by_label("Name to save it under").fill("Kind")
        page.keyboard.press("Enter")
        expect(page.locator("#prompts .undoable")).to_contain_text("The earlier Kind was replaced.")
        page.get_by_role("button", name="Undo").click()
        eventually(lambda: read_preferences().people[""].prompts["Kind"] == "Be kind.")
        page.get_by_label("Delete Spare").click()
        expect(page.locator("#prompts .undoable")).to_contain_text("Spare was deleted.")
        page.get_by_label("number input for Temperature").fill("9")
        page.keyboard.press("Tab")
        eventually(lambda: read_preferences().people[""].settings.get("temperature") == 2)
        expect(page.locator(".toast-body")).to_have_count(0)
        page.get_by_label("number input for Temperature").fill("1")
        chat.choose("Off")
        eventually(
            lambda: read_preferences().people[""].settings == {"system": "Be.", "temperature": 1, "think": "Off"}
        )
    with served(manager_of(replace(loaded, model=script, identity="scripted"))) as address:
        page.goto(address)
        expect(page.get_by_role("radio", name="Off")).to_be_checked()
        page.get_by_role("button", name="Settings").click()
        expect(page.get_by_label("number input for Top-p")).to_have_value("0.8")
        expect(page.get_by_label("number input for Temperature")).to_have_value("1")
        expect(page.locator("#prompts li")).to_have_count(2)
        page.get_by_role("button", name="<b>Terse", exact=True).click()
        expect(page.get_by_label("System prompt", exact=True)).to_have_value("Be brief.")
        script.say("b")
        chat.ask("Hello")
        assert script.prompt().startswith("<|im_start|>system\nBe brief.")
        page.goto("about:blank")


def test_quick_clicks_on_named_prompts_all_count_and_a_double_one_keeps_undo(visit, server):
    page = visit(server).page
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt", exact=True).fill("Be.")
    for name in "abc":
        page.get_by_label("Name to save it under").fill(name)
        page.keyboard.press("Enter")
        expect(page.get_by_label(f"Delete {name}", exact=True)).to_be_visible()
    page.locator("#prompts li [aria-label]").evaluate_all(
        """async ([a, b]) => {
            for (const button of [a, b, b]) await new Promise((done) => setTimeout(done, 15, button.click()));
        }"""
    )
    expect(page.locator("#prompts li")).to_have_text(["c✕"])
    page.get_by_role("button", name="Undo").click()
    expect(page.locator("#prompts li")).to_have_text(["b✕", "c✕"])


@pytest.mark.journey
def test_two_windows_keep_each_others_settings(visit, server):
    """The other window changes a setting while the first one's is still on its way to it."""
    one, other, held = visit(server), visit(server), []
    one.choose("Long")
    eventually(lambda: read_preferences().people)
    other.page.route("**/queue/data*", lambda route: held.append(route))
    with other.page.expect_request("**/queue/data*"):
        other.page.reload()
    other.choose("High")
    eventually(lambda: read_preferences().people[""].settings == {"think": "Long", "detail": "High"})


def test_a_screen_reader_finds_a_name_for_everything_and_hears_the_answer(chat):
    chat.ask("What is 2 + 3?")
    expect(chat.page.locator("#announcer")).to_have_text("It is 5.")
    expect(chat.page.get_by_role("article", name="You")).to_contain_text("What is 2 + 3?")
    chat.page.get_by_role("button", name="Settings").click()
    nodes = chat.page.context.new_cdp_session(chat.page).send("Accessibility.getFullAXTree")["nodes"]
    controls = ("button", "textbox", "searchbox", "radio", "slider", "spinbutton", "link", "tab", "meter", "article")
    names = [node["name"]["value"] for node in nodes if not node["ignored"] and node["role"]["value"] in controls]
    assert len(names) > 30 and all(name.strip() and "<div" not in name for name in names)


def test_the_view_follows_only_from_the_bottom(scripted, script):
    script.say(f"a</think>{FOREVER}", pause=0.005, filler="{}\n\n")
    scripted.send("Hello")
    page, scroller = scripted.page, "document.querySelector('#scroller')"
    page.wait_for_function(f"{scroller}.scrollTop > 300")
    page.mouse.move(700, 300)
    page.mouse.wheel(0, -100000)
    page.wait_for_function(f"{scroller}.scrollTop === 0")
    height = page.evaluate(f"{scroller}.scrollHeight")
    page.wait_for_function(f"{scroller}.scrollHeight > {height + 300}")
    assert page.evaluate(f"{scroller}.scrollTop") == 0
    top = page.evaluate(f"{scroller}.scrollTop = {scroller}.scrollHeight")
    page.wait_for_function(f"{scroller}.scrollTop > {top}")
    scripted.stop.click()


def test_the_page_can_be_installed(browser, server, tmp_path):
    context = browser.browser_type.launch_persistent_context(tmp_path, executable_path=chromium())  # not incognito
    with context:
        (page := context.new_page()).goto(server)
        expect(page.locator("#message")).to_be_visible()
        session = context.new_cdp_session(page)
        assert '"name":"Mull"' in session.send("Page.getAppManifest")["data"]
        assert session.send("Page.getInstallabilityErrors")["installabilityErrors"] == []


def test_opening_the_page_does_not_copy_the_model(server, monkeypatch):
    copies = []
    monkeypatch.setattr("core.engine.manager.ModelManager.__deepcopy__", lambda *_: copies.append(1), raising=False)
    assert httpx2.get(server).status_code == 200 and not copies
