"""MCP servers, approval, and looking again, in the page."""

import json
import re
import subprocess
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from tests.support.calling import CLIENT
from tests.support.servers import manager_of, served
from tests.support.tooling import DONE, calling, counted, entry
from tests.support.toy import MEDIA


@pytest.fixture
def address(loaded, script, tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path / "home"))
    with served(manager_of(replace(loaded, model=script, identity="scripted", name="scripted"))) as address:
        yield address


@pytest.mark.journey
def test_a_server_is_pasted_allowed_and_switched_off(visit, address, script, tmp_path):
    chat = visit(address)
    page = chat.page
    page.get_by_role("button", name="Settings").click()
    page.get_by_text("Edit MCP servers").click()
    page.get_by_label("MCP servers").fill('"test": {"args": []}')
    page.get_by_role("button", name="Save servers").click()
    expect(page.locator("#tools")).to_contain_text("give it either a command or a url")
    page.get_by_label("MCP servers").fill(f'"test": {json.dumps(entry(tmp_path / "log"))}')
    page.get_by_role("button", name="Save servers").click()
    expect(page.locator("#tools .servers")).to_contain_text("Starts at first need")

    script.say(calling("count", word="<b>one</b>"), then=[calling("misbehave", how="forge"), DONE])
    chat.send("Well?")
    expect(page.locator("#tools .servers")).to_contain_text(re.compile(r"Running · \d+ tokens"))
    expect(page.locator("#live .approval")).to_contain_text('"word": "<b>one</b>"')
    page.reload()
    assert not counted(tmp_path / "log")
    page.get_by_role("button", name="Allow once").click()
    expect(page.locator("#live .approval")).to_contain_text("Run misbehave, of the MCP server test?")
    page.get_by_role("button", name="Always").click()
    expect(chat.answer).to_have_text("Done.")
    steps = ["Thought for", "Count · <b>one</b>", "Thought for", "Misbehave · forge", "Thought for"]
    expect(chat.pane).to_contain_text(steps)
    chat.pane.nth(1).click()
    expect(chat.thought.filter(visible=True)).to_contain_text("counted <b>one</b>")
    expect(page.locator("#live button[name=always]")).to_have_count(0)
    assert counted(tmp_path / "log") == ["<b>one</b>"]

    page.get_by_role("button", name="Settings").click()
    expect(page.locator("#tools")).to_contain_text("Always allowed")
    older = visit(page.url, beside=chat, welcomed=False)
    page.get_by_role("checkbox", name="count").uncheck()
    chat.settle()
    page.reload()
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_role("checkbox", name="count")).not_to_be_checked()
    script.say(DONE)
    older.ask("And?")
    assert "Counts." not in script.prompt() and "photograph" in script.prompt()
    older.page.get_by_role("button", name="Settings").click()
    expect(older.page.get_by_role("checkbox", name="count")).not_to_be_checked()
    page.get_by_role("button", name="New chat").click()
    expect(page.get_by_role("checkbox", name="count")).to_be_checked()


def test_a_look_needs_no_approval_and_is_shown_as_a_thumbnail(scripted, script):
    scripted.attach(MEDIA / "red-top.png")
    scripted.page.get_by_label("Look again").check()
    script.say(calling("image_zoom_in_tool", bbox_2d=[0, 0, 250, 250], label="it", img_idx=0), then=[DONE])
    scripted.ask("Well?")
    expect(scripted.page.locator("#live .looks img")).to_have_js_property("naturalWidth", 80)
    expect(scripted.page.locator("#live .looks")).to_have_text("80 × 64 region")


def test_connects_snippets_run_as_they_are_copied(chat, server, capfd):
    page = chat.page
    page.get_by_role("button", name="Settings").click()
    page.get_by_text("Connect", exact=True).click()
    expect(page.locator("#connect .address")).to_have_text(f"{server}/v1")
    for client in ("curl", "OpenAI's SDK", "Anthropic's SDK"):
        page.get_by_label("Client").select_option(client)
        page.get_by_label("Copy the snippet").click()
        snippet = page.evaluate("navigator.clipboard.readText()")
        subprocess.run(["bash", "-c", snippet], check=True) if client == "curl" else exec(snippet)
        assert "Hello! How can I help?" in capfd.readouterr().out
    context = CLIENT.get(f"{server}/props").json()["default_generation_settings"]["n_ctx"]
    for client, setting in (("Codex", "model_context_window"), ("Claude Code", "CLAUDE_CODE_MAX_CONTEXT_TOKENS")):
        page.get_by_label("Client").select_option(client)
        expect(page.locator("#connect pre")).to_contain_text(f"{setting}={context} ")
