"""The Models tab."""

import re
import shutil
import threading
import weakref

import pytest
from playwright.sync_api import expect

from core.engine.choice import CPU_MODEL
from core.engine.manager import ModelManager
from core.models.locate import locate
from core.system.preferences import read_preferences
from core.system.settings import ModelSettings
from tests.support.hub import GGUFS
from tests.support.servers import eventually, served
from tests.support.toy import MMPROJ, Q8_0
from tests.support.upstream import behind, ollama

OVERFLOWS = """[document.documentElement, ...document.querySelectorAll(".view, #scroller")].some(
    (part) => part.scrollWidth > part.clientWidth)"""


@pytest.fixture
def tab(visit, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("core.model_store.catalogue.room", lambda _: 4e9)
    (manager := ModelManager(ModelSettings(model="demo"))).load()
    with served(manager) as address:
        chat = visit(address)
        chat.page.get_by_role("tab", name="Models").click()
        yield chat, manager
        chat.page.goto("about:blank")


def press(chat, name, role="button"):
    chat.page.get_by_role(role, name=name, exact=True).click()


def answers(chat):
    chat.page.get_by_role("tab", name="Chat").click()
    chat.ask("What is 2 + 3?")
    expect(chat.answer).to_have_text("It is 5.")
    chat.page.get_by_role("tab", name="Models").click()


@pytest.mark.journey
def test_a_recommended_model_is_fetched_cancelled_used_and_remembered(tab, hub):
    chat, manager = tab
    page, old = chat.page, weakref.ref(manager.engine.inner._loaded.model)
    expect(page.locator(".offers li").nth(1)).to_contain_text("Q4_K_MAbout 1.9 GBFits in memory")
    expect(page.locator(".offers li").nth(3)).to_contain_text("Q4_K_MAbout 6.8 GBToo large")
    press(chat, "Download Qwen3.5-4B Q8_0")
    expect(page.locator(".downloads")).to_contain_text("The hub has no model unsloth/Qwen3.5-4B-GGUF")
    hub.add(CPU_MODEL.partition(":")[0], {"Qwen-Q4_K_M.gguf": Q8_0, "mmproj-F16.gguf": MMPROJ})
    hub.open.clear()
    press(chat, "Download Qwen3.5-2B Q4_K_M")
    expect(page.get_by_role("progressbar", name=CPU_MODEL)).to_be_visible()
    eventually(lambda: hub.downloads)
    press(chat, f"Cancel {CPU_MODEL}")
    expect(page.get_by_role("progressbar", name=CPU_MODEL)).to_have_count(0)
    hub.open.set()
    eventually(lambda: not any(thread.name == "download" for thread in threading.enumerate()))
    assert len(hub.downloads) == 1
    press(chat, "Download Qwen3.5-2B Q4_K_M")
    press(chat, "Use Qwen3.5-2B Q4_K_M")
    expect(page.locator("#header .model")).to_have_text("Qwen-Q4_K_M · CPU")
    expect(page.locator(".found li:has(.running)")).to_contain_text("The hub's cache")
    assert old() is None
    answers(chat)
    (restarted := ModelManager(ModelSettings())).load()
    assert (restarted.status.source, restarted.status.fallback) == (CPU_MODEL, None)
    restarted.close()


def test_the_hub_is_searched_and_when_it_does_not_answer_the_recommended_list_does(tab, hub):
    chat, _ = tab
    hub.add("a/<b>Toy-GGUF", {})
    hub.add("a/Toy-GGUF", GGUFS)
    box, results = chat.page.get_by_role("textbox", name="Search the hub"), chat.page.locator(".hub-results")
    box.fill("toy")
    box.press("Enter")
    expect(results.locator("summary b")).to_have_text(["a/<b>Toy-GGUF", "a/Toy-GGUF"])
    results.locator("summary").last.click()
    expect(results).to_contain_text("It runs on Mull's kernels.")
    press(chat, "Download a/Toy-GGUF:Q4_K_M")
    expect(chat.page.locator(".found")).to_contain_text("Toy-Q4_K_M")
    hub.damaged = True
    box.press("Enter")
    expect(results).to_contain_text("The hub would not supply the search")
    expect(chat.page.locator(".offers")).to_contain_text("gpt-oss-20b")


def test_a_folder_is_added_and_a_failed_load_leaves_a_working_app(tab, tmp_path):
    (chat, _), folder = tab, tmp_path / "my models" / "maker" / "repo"
    page, field = chat.page, chat.page.get_by_label("A folder that holds models")
    folder.mkdir(parents=True)
    shutil.copy(Q8_0, folder / "good.gguf")
    shutil.copy(MMPROJ, folder)
    (folder / "bad.gguf").write_bytes(Q8_0.read_bytes().replace(b"blk.1.ffn_up", b"blk.1.ffn_no"))
    field.fill(str(tmp_path / "nowhere"))
    press(chat, "Add folder")
    expect(page.locator("#models .problem")).to_contain_text("There is no folder")
    field.fill(f'"{tmp_path / "my models"}"')
    press(chat, "Add folder")
    expect(page.locator(".found b")).to_have_text(["bad", "good", "demo"])
    press(chat, "Use bad")
    expect(page.locator("#header .error")).to_contain_text("bad")
    expect(page.locator("#header .model")).to_have_text("demo · CPU")
    answers(chat)
    press(chat, "Use good")
    expect(page.locator("#header .model")).to_have_text("good · CPU")
    expect(page.locator("#header .banner")).to_be_hidden()
    press(chat, f"Remove {tmp_path / 'my models'}")
    expect(page.locator(".found b")).to_have_text(["good", "demo"])  # the model in use keeps its row


def test_the_picker_switches_and_retries_and_a_download_is_deleted(tab, hub):
    chat, manager = tab
    page, picker = chat.page, chat.page.get_by_role("dialog", name="Choose a model")
    hub.add("ada/toy", {"blind-Q8_0.gguf": Q8_0})
    locate("ada/toy:Q8_0")
    answers(chat)
    press(chat, "Chat", "tab")
    press(chat, "Other model")
    expect(picker.get_by_role("button")).to_have_text(
        ["blind-Q8_03 MBThinks · Calls toolsFits", re.compile("MBSees · Thinks · Calls toolsIn use"), "Get more models"]
    )
    page.keyboard.press("ArrowUp")
    page.keyboard.press("Enter")
    expect(chat.end.locator(".figures")).to_contain_text("blind-Q8_0")
    expect(page.locator("#history .branches")).to_contain_text("2 / 2")

    page.reload()
    expect(page.locator("#header .model")).to_have_text("blind-Q8_0")  # the chat's own, beside the default
    assert manager.status.source == "demo"
    chat.ask("What is 2 + 3?")
    expect(chat.end.locator(".figures")).to_contain_text("blind-Q8_0")

    press(chat, "blind-Q8_0")
    picker.get_by_role("button", name="demo").click()
    expect(page.locator("#header .model")).to_have_text("demo · CPU")
    press(chat, "Models", "tab")
    questions = []
    page.once("dialog", lambda dialog: (questions.append(dialog.message), dialog.accept()))
    press(chat, "Delete blind-Q8_0")
    expect(page.locator(".found b")).to_have_text(["demo"])
    assert "frees 3 MB" in questions[0]

    for typed, answer in (("lots", "cannot be lots"), ("1k", "The model in use has 1,024.")):
        page.get_by_label("Context length in tokens").fill(typed)
        press(chat, "Set and reload")
        expect(page.locator("#models")).to_contain_text(answer)
    assert manager.status.model.context == read_preferences().context == 1024


@pytest.mark.journey
def test_a_failed_download_can_be_tried_again_and_an_unfinished_one_resumed(tab, hub):
    def cancel(progress):
        if progress.fraction and progress.fraction > 0.6:
            raise KeyboardInterrupt

    chat, _ = tab
    page = chat.page
    press(chat, "Download Qwen3.5-4B Q8_0")
    expect(page.locator(".downloads")).to_contain_text("The hub has no model")
    expect(page.get_by_role("button", name="Download Qwen3.5-4B Q8_0")).to_be_enabled()
    for name in ("ada/one", "ada/two"):
        hub.add(name, GGUFS)
        with pytest.raises(KeyboardInterrupt):
            locate(f"{name}:BF16", report=cancel)
    page.reload()
    press(chat, "Delete ada/one:BF16")
    press(chat, "Resume ada/two:BF16")
    expect(page.locator(".found")).to_contain_text("The hub's cache: ada/two")
    expect(page.locator(".paused li")).to_have_count(0)
    expect(page.locator(".found")).not_to_contain_text("ada/one")


@pytest.mark.journey
def test_a_model_that_cannot_see_offers_one_that_can_and_its_name_has_room(visit):
    upstream = ollama()
    upstream.models[1] = upstream.routes["/api/ps"]["models"][0]["name"] = "a-model-with-a-very-long-name:4b-q4_K_M"
    with behind(upstream) as manager, served(manager) as address:
        chat = visit(address, viewport={"width": 1100, "height": 700})
        page = chat.page
        expect(page.get_by_text("This model cannot see pictures")).to_be_visible()
        expect(page.get_by_text("Drop a picture")).to_be_hidden()
        press(chat, "Settings")
        expect(page.locator("#system textarea")).to_be_in_viewport(ratio=1)
        assert page.locator("#header .model").bounding_box()["width"] > 100
        page.keyboard.press("Escape")
        press(chat, "Choose one that sees")
        expect(page.locator(".found")).to_contain_text("On the server at")
        page.set_viewport_size({"width": 360, "height": 700})
        for tab in ("Models", "Bench", "Chat"):
            press(chat, tab, "tab")
            page.wait_for_function(f"!{OVERFLOWS}")
        page.goto("about:blank")
