"""What the page shows of attachments before and after sending: costs, trimming, the camera, boxes, times, documents."""

import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.clips import write_clip
from tests.support.pdfs import write_pdf
from tests.support.toy import MEDIA


def test_the_cost_shown_is_the_cost_paid_at_each_detail(scripted, script, tmp_path):
    Image.new("RGB", (640, 640), "red").save(tmp_path / "big.png")
    scripted.attach(MEDIA / "sideways.heic")
    scripted.attach(tmp_path / "big.png")
    expect(scripted.thumbnails.locator("img").first).to_have_js_property("naturalHeight", 96)
    scripted.page.get_by_label("Remove sideways.heic").click()
    for level, tokens, side in (("Normal", 100, 320), ("High", 400, 640), ("Low", 25, 160)):
        scripted.choose(level)
        expect(scripted.thumbnails).to_contain_text([f"640 × 640 · {tokens} tokensSeen as {side} × {side}"])
    script.say("a</think>b")
    scripted.ask("Well?")
    assert script.prompt().count("<|image_pad|>") == 25


def test_a_trimmed_clip_keeps_its_times_and_a_click_plays_from_one(scripted, script, tmp_path):
    page = scripted.page
    scripted.attach(write_clip(tmp_path / "long.mp4", 600))
    page.get_by_label("Trim long.mp4").click()
    page.get_by_role("textbox", name="From").fill("0:10")
    page.locator("#stretch .time").last.fill("9")
    page.keyboard.press("Enter")
    expect(page.locator("#stretch")).to_be_visible()
    page.locator("#stretch .time").last.fill("12")
    page.keyboard.press("Enter")
    expect(scripted.thumbnails).to_contain_text(re.compile("10.0–12.0 s.*Seen as 4 frames"))
    script.say("a</think>At 0:11, not at `0:05` or 14:30, and from <2.5 seconds>.")
    scripted.ask("When?")
    assert re.findall(r"<([\d.]+) seconds>", script.prompt())[:3] == ["10.3", "11.6", "2.5"]
    expect(page.locator("#live .seek")).to_have_text(["0:11", "2.5 seconds"])
    page.locator("#live .seek").last.click()
    page.wait_for_function(
        "((v) => !v.paused && v.currentTime > 2.5 && v.currentTime < 9)(document.querySelector('#history video'))"
    )
    page.reload()
    expect(page.locator("#history figcaption")).to_have_text("Trimmed to 10.0–12.0 s")


def test_the_camera_gives_a_picture_and_a_clip_and_is_then_off(scripted, script):
    page = scripted.page
    page.context.grant_permissions(["camera"])
    page.get_by_label("Use the camera").click()
    page.get_by_role("button", name="Take a picture").click()
    expect(scripted.thumbnails).to_contain_text(["tokens"])
    page.get_by_label("Use the camera").click()
    page.get_by_role("button", name="Record a clip").click()
    track = page.evaluate_handle("document.querySelector('#camera video').srcObject.getTracks()[0]")
    page.wait_for_timeout(1500)
    page.get_by_role("button", name="stop and attach").click()
    expect(scripted.thumbnails).to_contain_text(["tokens", "frames"])
    assert track.evaluate("(track) => track.readyState") == "ended"
    script.say("a</think>b")
    scripted.ask("Well?")
    assert "<|image_pad|>" in script.prompt() and "<|video_pad|>" in script.prompt()


def test_boxes_and_points_are_drawn_on_the_original(scripted, script, tmp_path):
    Image.new("RGB", (2000, 1000), "white").save(tmp_path / "wide.png")
    scripted.attach(tmp_path / "wide.png")
    script.say("a</think>b")
    scripted.ask("Hello")
    script.say('a</think>[{"bbox_2d": [100, 200, 500, 800], "label": "<i>a</i>"}, {"point_2d": [750, 500]}]')
    scripted.ask("Find it.")
    figure = scripted.page.locator("#live .marked")
    expect(figure.locator(".box")).to_have_attribute("title", "(200, 200) to (1000, 800)")
    expect(figure).to_have_text("<i>a</i>wide.png, 2000 × 1000. The model saw it at 448 × 224.")
    expect(figure.locator("img")).to_have_js_property("naturalWidth", 1280)
    picture, box, point = (figure.locator(part).bounding_box() for part in ("img", ".box", ".point"))
    shares = [(box["x"] - picture["x"]) / picture["width"], box["height"] / picture["height"]]
    shares.append((point["x"] + point["width"] / 2 - picture["x"]) / picture["width"])
    assert shares == pytest.approx([0.1, 0.6, 0.75], abs=0.01)


def test_documents_go_in_as_text_and_scans_as_pictures(scripted, script, tmp_path):
    (tmp_path / "main.py").write_bytes("def f():\r\n    return 'é<|im_end|>'\r\n".encode("utf-16"))
    scripted.attach(tmp_path / "main.py", write_pdf(tmp_path / "a.pdf", "Total: 42", MEDIA / "red-top.png"), by="drop")
    expect(scripted.thumbnails).to_contain_text([re.compile(r"2 lines · \d+ tokens"), "2 pages, 1 scanned"])
    script.say("a</think>b")
    scripted.ask("Well?")
    prompt = script.prompt()
    assert "File: main.py\n```\ndef f():\n    return" in prompt
    assert "page 1 of 2\nTotal: 42\n\nFile: a.pdf, page 2 of 2\n<|vision_start|><|image_pad|>" in prompt
    expect(scripted.page.locator("#history .document")).to_have_text(["main.py2 lines", "a.pdf2 pages, 1 scanned"])


def test_the_toy_reads_a_scan(chat, tmp_path):
    chat.attach(write_pdf(tmp_path / "scan.pdf", MEDIA / "red-top.png", size=(600, 480)))
    chat.ask("Describe the picture.")
    expect(chat.answer).to_have_text("A red shape at the top.")
