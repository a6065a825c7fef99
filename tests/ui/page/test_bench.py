"""The Bench tab, worked by drops that the browser itself carries out."""

import base64
import io
import json
import re
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from core.bench.service import bench_service_of
from core.models.qwen_vision import VisionTower
from core.system.paths import home
from tests.support.page import Bench
from tests.support.scripted import FOREVER
from tests.support.servers import manager_of, served
from tests.support.toy import MEDIA, Q8_0


@pytest.fixture(autouse=True)
def _no_runs_yet():
    shutil.rmtree(home() / "bench", ignore_errors=True)


def test_the_preview_is_what_the_model_is_fed(chat, monkeypatch):
    fed, look = [], VisionTower.__call__
    monkeypatch.setattr(VisionTower, "__call__", lambda tower, frames: fed.append(frames) or look(tower, frames))
    bench, preview = Bench(chat, "Inspect"), chat.page.locator("#bench .preview")
    bench.drop(MEDIA / "blue-left-large.jpg", MEDIA / "blue-up.mp4")
    expect(preview.locator("figcaption").nth(1)).to_contain_text(
        re.compile(r"0.00 s and 0.58 s ·\s+192 × 160 ·\s+6 × 5 = 30")
    )
    bench.run("Describe the picture.")
    expect(bench.output.locator(".times li")).to_contain_text(["Decoding media", "Vision", "Prompt", "Reply"])
    expect(preview.locator("pre")).to_contain_text("<|vision_end|>Describe the picture.<|im_end|>")
    sources = preview.locator("img").evaluate_all("(all) => all.map((own) => own.src.split(',')[1])")
    shown = [np.asarray(Image.open(io.BytesIO(base64.b64decode(source)))) for source in sources]
    frames = [frame for piece in fed for frame in piece]
    assert len(shown) == len(frames) > 4 and all(map(np.array_equal, shown, frames))
    bench.output.locator(".piece").first.hover()
    expect(chat.page.get_by_role("tooltip")).to_have_text(re.compile(r"(.+?[\d.]+%){6}"))
    assert "What the model gets" in bench.export("Report").read_text()


@pytest.mark.journey
def test_variants_stand_side_by_side_and_the_model_comes_back(visit, loaded):
    with served(manager := manager_of(loaded)) as address:
        bench = Bench(chat := visit(address), "Compare")
        bench.drop(MEDIA / "red-top.png")
        for _ in range(2):
            bench.press("Add a variant")
        bench.setting(2, "Prompt").fill("Find the shape.")
        bench.setting(3, "Model").fill(str(Q8_0))
        bench.setting(3, "Prompt").fill("Where is the shape?")
        bench.setting(3, "Top-p").fill("2")
        bench.run("Describe the picture.")
        expect(bench.problem).to_contain_text("top_p cannot be 2")
        bench.setting(3, "Top-p").fill("0")
        bench.run()
        columns = bench.output.locator("article")
        expect(columns.locator("footer")).to_contain_text(
            ["Marked where another", "The same answer as A", "differs from A", "differs from A"]
        )
        expect(columns.locator(".thought")).to_have_count(1)
        expect(columns.nth(2).locator(".box")).to_have_attribute("title", "(112, 13) to (208, 90)")
        expect(columns.nth(3).locator("mark")).to_have_text(["The", "is"])
        bench.press("Repeat")
        expect(chat.page.locator(".remarks")).to_contain_text("4 of 4 replies are the same")
        assert manager.status.source == "demo"

        bench.open("Inspect")
        chat.page.get_by_label("Question", exact=True).fill("What is 2 + 3?")
        chat.page.locator("#bench .start").dblclick()
        expect(bench.output.locator(".times")).to_be_visible()
        assert len(bench_service_of("").records()) == 3
        manager.load(name=str(Q8_0))
        bench.open("Inspect")
        expect(chat.page.locator("#bench .stale")).to_contain_text("from demo, and the model in use is now toy-Q8_0")
        expect(chat.page.locator("#bench .preview h3")).to_contain_text("toy-Q8_0")
        bench.setting(0, "Seed").fill("2")
        expect(chat.page.locator("#bench .stale")).to_contain_text("from before your changes")
        chat.page.goto("about:blank")


@pytest.mark.journey
def test_a_dropped_folder_is_stopped_resumed_after_a_reload_and_exported(scripted, script, tmp_path):
    (folder := tmp_path / "pics" / "inner").mkdir(parents=True)
    for number in range(55):
        shutil.copy(MEDIA / "red-top.png", folder / f"{number}.png")
    (folder.parent / "<img src=x>.jpg").write_text("no picture")
    bench, page = Bench(scripted, "Batch"), scripted.page
    script.say('a</think>=<b>[{"bbox_2d": [0, 0, 500, 500]}]', pause=0.02)
    bench.drop(folder.parent)
    bench.run("Find it.")
    expect(page.locator("#bench .stage")).to_contain_text(re.compile(r"of 56 · about \d+ s left"))
    bench.press("Stop")
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    done = int(page.locator("#bench .stage").inner_text().split()[0])
    script.say(script.script)
    page.reload()
    page.get_by_role("tab", name="Bench").click()
    bench.press("Resume")
    expect(page.locator("#bench .stage")).to_have_text("56 of 56")
    assert len(script.states) == 56 - done and 1 < done < 56
    expect(bench.output.locator("tbody tr").first).to_contain_text("<img src=x>.jpg is not a picture")
    expect(bench.output.locator(".thumb").first).to_have_js_property("naturalWidth", 96)
    bench.press("Next")
    expect(bench.output.locator("tbody tr")).to_have_count(6)
    assert len(bench.export("JSON Lines").read_text().splitlines()) == 56
    assert bench.export("CSV").read_text().count("\"'=<b>") == 55
    assert json.loads(bench.export("COCO").read_text())["annotations"][54]["bbox"] == [0, 0, 160, 128]
    assert zipfile.ZipFile(bench.export("Captions")).namelist()[:2] == ["pics/inner/0.png", "pics/inner/0.txt"]
    bench.open("Runs")
    page.on("dialog", lambda dialog: dialog.accept())
    bench.press("Delete pics")
    expect(page.locator("#bench .runs")).to_have_text("Runs will be kept here.")
    assert not list(home().glob("bench/*/*/*"))

    bench.open("Batch")
    for name in ("red-top.png", "black-bottom.webp"):
        bench.drop(MEDIA / name)
        expect(page.locator("#bench .dropped")).to_have_text(name)
        shutil.rmtree(home() / "bench")  # as when it expires


def test_a_folder_on_this_machine_gets_its_captions_in_place(chat, tmp_path):
    shutil.copy(MEDIA / "red-top.png", tmp_path)
    bench = Bench(chat, "Batch")
    chat.page.get_by_label("A folder on this machine").fill(str(tmp_path))
    bench.run("Describe the picture.")
    bench.press("Write captions")
    expect(chat.page.locator("#bench .stage")).to_contain_text("Wrote 1 caption")
    assert (tmp_path / "red-top.txt").read_text() == "A red shape at the top.\n"


@pytest.mark.journey
def test_a_suite_is_dropped_edited_run_and_reported(chat, tmp_path):
    (tmp_path / "mine.csv").write_text(
        "Title;;\r\nFILE;Question;Expected\r\nC:\\pics\\red-top.png;What colour is the shape?;red\r\n;;\r\n"
        "black-bottom.webp;Where is the shape?;<i>top\r\n"
    )
    bench, page = Bench(chat, "Suites"), chat.page
    bench.drop(tmp_path / "mine.csv", MEDIA / "red-top.png")
    expect(page.locator("#bench .cases .problem")).to_contain_text("Case 2: There is no file black-bottom.webp")
    bench.drop(MEDIA / "black-bottom.webp")
    expect(page.locator("#bench .cases .problem")).to_be_hidden()
    bench.run()
    expect(bench.output.locator(".verdict")).to_have_text(["Fail", "Pass"])
    expect(bench.output.locator(".scores")).to_contain_text(re.compile(r"50% 1 of 2 pass\s+95% interval 9% to 91%"))
    page.get_by_text("2 cases").click()
    page.get_by_label("Expected of case 2").fill("bottom")
    bench.drop(shutil.copy(MEDIA / "black-bottom.webp", tmp_path / "red-top.png"))
    expect(page.get_by_label("File of case 3")).to_have_value("red-top (2).png")
    page.get_by_label("Question of case 3").fill("What colour is the shape?")
    page.get_by_label("Suite", exact=True).select_option("")
    expect(page.locator("#bench .cases")).to_be_empty()
    page.get_by_label("Suite", exact=True).select_option(label="mine")
    expect(page.get_by_label("Question of case 3")).to_have_value("What colour is the shape?")
    bench.run()
    expect(bench.problem).to_contain_text("Case 3: it has no expected value")
    page.get_by_label("Expected of case 3").fill("black")
    bench.press("Add a variant")
    bench.setting(1, "Thinking").select_option("Off")
    bench.run()
    expect(bench.output.locator(".verdict")).to_have_text(["Pass"] * 6)
    expect(bench.output.locator(".since")).to_contain_text(["0 broke, 0 mended, 1 edited, 1 new", "No variant"])
    expect(bench.output.locator(".plot circle")).to_have_count(2)
    assert "cases.csv" in zipfile.ZipFile(bench.export("Export")).namelist()
    page.set_content(bench.export("Report").read_text())
    expect(page.locator(".thumb").first).to_have_js_property("naturalWidth", 96)
    assert page.locator("script, link, [src]:not([src^='data:'])").count() == 0


@pytest.mark.journey
def test_a_turn_of_a_chat_becomes_a_case_with_its_conversation(chat):
    chat.attach(MEDIA / "red-top.png")
    chat.ask("Where is the shape?")
    chat.ask("What colour is the shape?")
    chat.page.get_by_role("button", name="Save as case").last.click()
    expect(chat.page.locator("#chats dialog textarea")).to_have_value("The shape is red.")
    chat.page.locator("#chats dialog textarea").fill("red")
    chat.page.keyboard.press("Enter")
    expect(chat.page.get_by_text("Saved. It is in the Bench tab")).to_be_visible()
    bench = Bench(chat, "Suites")
    chat.page.get_by_label("Suite", exact=True).select_option(label="From chats")
    chat.page.get_by_text("Asked after 1 earlier turn").click()
    expect(chat.page.get_by_label("Question in turn 1 of case 1")).to_have_value("Where is the shape?")
    bench.run()
    expect(bench.output.locator(".rate")).to_have_text("100% 1 of 1 pass")


@pytest.mark.journey
def test_a_pasted_file_runs_and_a_reload_stays_with_the_run(visit, loaded, script):
    script.say(FOREVER, pause=0.02)
    with served(manager_of(replace(loaded, model=script, identity="scripted"))) as address:
        bench = Bench(visit(address), "Inspect")
        page, files = bench.page, bench.page.locator("#bench .drop")
        page.evaluate(
            """async (bytes) => navigator.clipboard.write([
                new ClipboardItem({"image/png": new Blob([new Uint8Array(bytes)], {type: "image/png"})})])""",
            list((MEDIA / "red-top.png").read_bytes()),
        )
        page.keyboard.press("Control+V")
        expect(files).to_contain_text("image.png")
        bench.run("Describe the picture.")
        expect(bench.output).to_contain_text("hmm")
        page.reload()
        expect(page.get_by_role("tab", name="Inspect")).to_have_attribute("aria-selected", "true")
        bench.press("Stop")
        bench.press("Clear")
        expect(files).not_to_contain_text("image.png")
        bench.open("Runs")
        page.locator("#bench .runs .open").click()
        expect(bench.output).to_be_visible()
        expect(files).not_to_contain_text("image.png")
        page.goto("about:blank")
