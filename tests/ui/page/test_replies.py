import re

import pytest
from playwright.sync_api import expect

from benchmarks.soak import metrics
from core.engine.choice import CPU_MODEL, STAND_IN, THINKER
from core.engine.manager import ModelManager
from core.system.preferences import read_preferences
from core.system.settings import ModelSettings
from tests.support import random_models
from tests.support.scripted import FOREVER
from tests.support.servers import served
from tests.support.toy import MMPROJ, Q8_0, TOY


@pytest.mark.journey
def test_two_visitors_keep_their_own_chats(visit, server):
    chats = {name: visit(server) for name in ("Ada", "Ben")}
    for name, chat in chats.items():
        chat.ask(f"My name is {name}.")
    for name, chat in chats.items():
        chat.ask("What is my name?")
        expect(chat.answer).to_have_text(f"Your name is {name}.")
        expect(chat.end).to_contain_text(re.compile(r"\d+ tokens · [\d.]+ s to first token · [\d.,]+ tokens/s"))


def test_the_pane_streams_and_folds_at_answer_now(scripted, script):
    script.say(f"Well {FOREVER}Done.", pause=0.02)
    scripted.send("Hello")
    expect(scripted.thought).to_contain_text("Well hmm hmm")
    expect(scripted.pane).to_contain_text(re.compile(r"Thinking… [1-9] s"))
    scripted.answer_now.click()
    expect(scripted.answer).to_have_text("Done.")
    expect(scripted.thought).to_be_hidden()
    expect(scripted.pane).to_contain_text(re.compile(r"Thought for [1-9]\d*\.\d s"))
    expect(scripted.answer_now).to_be_hidden()


def test_the_pane_respects_a_click(scripted, script):
    script.say(f"{FOREVER}Done.", pause=0.02)
    scripted.send("Hello")
    scripted.pane.click()
    expect(scripted.pane).to_contain_text(re.compile(r"Thinking… [2-9] s"))
    expect(scripted.thought).to_be_hidden()
    scripted.pane.click()
    scripted.answer_now.click()
    expect(scripted.end).to_be_visible()
    expect(scripted.thought).to_be_visible()


def test_stop_ends_the_work_and_keeps_the_reply_and_the_next_draft(scripted, script, scripted_server):
    script.say(f"a</think>So {FOREVER}", pause=0.02)
    scripted.send("Hello")
    expect(scripted.answer).to_contain_text("So hmm")
    scripted.box.fill("Next")
    scripted.stop.click()
    expect(scripted.end).to_contain_text("Stopped.")
    assert metrics(scripted_server)["mull_replies_open"] == 0
    expect(scripted.box).to_have_value("Next")
    script.say("a</think>New.")
    scripted.ask("Next")
    expect(scripted.answer).to_have_text("New.")
    expect(scripted.page.locator("#history")).to_contain_text("So hmm")
    assert "assistant\nSo hmm" in script.prompt()


def test_a_message_in_mid_reply_is_kept_and_ends_nothing(scripted, script):
    script.say(f"a</think>So {FOREVER}", pause=0.02)
    scripted.send("Hello")
    expect(scripted.answer).to_contain_text("So hmm")
    scripted.send("Next")
    expect(scripted.page.get_by_role("alert")).to_contain_text("still replying")
    expect(scripted.box).to_have_value("Next")
    expect(scripted.stop).to_be_visible()


def test_typing_on_at_once_loses_nothing(scripted, script):
    script.say("a</think>")
    scripted.send("Hello")
    scripted.box.press_sequentially("What is 2 + 3?", delay=40)
    expect(scripted.end).to_contain_text("ended without an answer")
    expect(scripted.box).to_have_value("What is 2 + 3?")


def test_a_long_prompt_shows_progress(scripted, script):
    script.say("a", pause=0.1)
    scripted.send("Hello " * 9000)
    expect(scripted.page.locator(".waiting")).to_contain_text(re.compile(r"Reading the prompt… \d+%"))
    scripted.stop.click()
    expect(scripted.end).to_contain_text("Stopped.")


def test_a_failure_shows_in_the_chat_and_retry_replaces_it(scripted, script):
    script.say("a</think>Fine.")
    script.failure = MemoryError()
    scripted.ask("Hello")
    expect(scripted.end).to_contain_text("Memory ran out")
    script.failure = None
    scripted.page.get_by_role("button", name="Retry").click()
    expect(scripted.answer).to_have_text("Fine.")
    assert script.prompt().count("Hello") == scripted.questions.count() == 1


def test_the_switch_and_the_panel_have_their_effect(scripted, script):
    page = scripted.page
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("Thinking budget")).to_have_value("2048")
    page.get_by_label("Thinking budget").fill("4")
    page.get_by_label("System prompt").fill("Be brief.")
    script.say(f"{FOREVER}Done.")
    scripted.ask("Hello")
    expect(scripted.end).to_contain_text("reached its budget")
    assert script.prompt().startswith("<|im_start|>system\nBe brief.")
    page.get_by_label("number input for Min-p").fill("0.5")
    scripted.choose("Off")
    expect(page.get_by_label("number input for Top-p")).to_have_value("0.8")
    expect(page.get_by_label("number input for Min-p")).to_have_value("0.5")
    script.say("Oslo.")
    scripted.ask("Hello")
    expect(scripted.answer).to_have_text("Oslo.")
    expect(scripted.pane).to_have_count(0)
    page.get_by_role("button", name="Use the model's defaults").click()
    expect(page.get_by_label("number input for Min-p")).to_have_value("0")
    expect(page.get_by_label("Thinking budget")).to_have_value("2048")


def test_sampling_reaches_the_model(chat):
    chat.page.get_by_role("button", name="Settings").click()
    expect(chat.page.get_by_label("number input for Temperature")).to_have_value("0")  # the toy's defaults have come
    for name, value in {"Presence penalty": "2", "Frequency penalty": "2", "Repeat penalty": "2"}.items():
        chat.page.get_by_label(f"number input for {name}").fill(value)
    chat.send("Count to 40.")
    expect(chat.answer).to_contain_text("1, 2")
    expect(chat.end).to_be_visible()
    assert "36, 37, 38, 39, 40." not in chat.answer.inner_text()


def test_a_phone_shows_everything_without_scrolling_sideways(visit, scripted_server, script):
    chat = visit(scripted_server, viewport={"width": 360, "height": 640})
    script.say("a</think>" + "x" * 200 + "\n\n```\n" + "y" * 200 + "\n```\n" + "z\n\n" * 30)
    chat.ask("w" * 200)
    expect(chat.box).to_be_in_viewport(ratio=1)
    expect(chat.end).to_be_in_viewport()
    assert chat.page.evaluate("['html', '#scroller'].map((s) => document.querySelector(s).scrollWidth)") == [360, 360]
    new_chat, settings = (chat.page.locator(name).bounding_box() for name in (".new-chat", ".open-settings"))
    assert new_chat["y"] == settings["y"]
    chat.page.get_by_role("tab", name="Models").click()
    assert chat.page.locator("#models .choice button").last.bounding_box()["height"] < 40  # one line


@pytest.mark.journey
def test_the_banner_tells_of_a_fallback_and_tries_again(visit, hub):
    manager = ModelManager(ModelSettings(device="cpu"))
    with served(manager) as address:
        chat = visit(address)
        banner = chat.page.get_by_role("status").first
        chat.send("Hello")
        expect(chat.page.locator(".waiting")).to_contain_text("Waiting for the model")
        manager.load()
        expect(chat.answer).to_have_text("Hello! How can I help?")
        expect(banner).to_contain_text("Running demo in place of Qwen3.5. The hub has no model")
        expect(banner).to_contain_text("toy that knows only its examples")
        hub.add(CPU_MODEL.partition(":")[0], {"Qwen-Q4_K_M.gguf": Q8_0, "mmproj-F16.gguf": MMPROJ})
        hub.open.clear()
        chat.page.get_by_role("button", name="Try Qwen3.5 again").click()
        expect(banner.get_by_role("progressbar")).to_be_visible()
        hub.open.set()
        expect(chat.page.locator("#header .model")).to_have_text("Qwen-Q4_K_M · CPU")
        expect(chat.page.locator("#header .banner")).to_be_hidden()


def test_the_stand_ins_banner_offers_a_thinker_and_the_header_says_what_runs_each(visit, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path / "home"))
    random_models.text_model(tmp_path / "other", "granite")
    for name, folder in ((STAND_IN, TOY / "model"), (THINKER, tmp_path / "other")):
        hub.add(name, {path.name: path for path in folder.iterdir()})
    (manager := ModelManager(ModelSettings(device="cpu"))).load()
    with served(manager) as address:
        page = visit(address).page
        expect(page.locator("#header .runtime")).to_have_text("Mull's kernels")
        page.get_by_role("button", name="Watch SmolLM3-3B think (6.2 GB download, text only)").click()
        expect(page.locator("#header .model")).to_have_text("SmolLM3-3B · CPU")
        expect(page.locator("#header .runtime")).to_have_text("transformers")
        expect(page.locator("#header .thinker")).to_be_hidden()
        assert read_preferences().model == THINKER
