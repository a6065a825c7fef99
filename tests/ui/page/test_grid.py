"""A table in the Bench tab, corrected from the keyboard."""

import json
import shutil

import openpyxl
import pytest
from playwright.sync_api import expect

from core.system.paths import home
from tests.support.page import Bench
from tests.support.toy import MEDIA

FILES = [MEDIA / name for name in ("black-bottom.webp", "green-top-exif.jpg", "red-top.png")]


@pytest.fixture(autouse=True)
def _no_runs_yet():
    shutil.rmtree(home() / "bench", ignore_errors=True)


def test_marked_cells_are_corrected_from_the_keyboard_and_exported(scripted, script):
    page, bench = scripted.page, Bench(scripted, "Batch")
    cells, summary = page.get_by_role("gridcell"), page.locator("#bench .summary")
    first, *others = (json.dumps({"shop": "<b>A", "total": total}) for total in (1, 8, 7))
    script.say(first, then=others, doubts={"7": 0.3, "8": 0.5})
    bench.drop(*FILES)
    page.get_by_label("Columns", exact=True).fill("shop, total: numbr")
    bench.run()
    expect(bench.problem).to_contain_text("Write them as: shop, date: date")
    page.get_by_label("Columns", exact=True).fill("")
    page.keyboard.type("shop, total\n")
    expect(cells).to_have_text(["<b>A", "7", "<b>A", "8", "<b>A", "1"])
    expect(summary).to_have_text("2 unsure cells")
    expect(page.locator(".grid-side")).to_contain_text("red-top.pngThe model was 30% sure.")
    expect(page.get_by_role("img", name="red-top.png")).to_be_visible()

    page.get_by_role("grid").focus()
    page.keyboard.type("1,234\n")
    expect(page.locator(".grid-place [role=alert]")).to_contain_text("may mean 1234 or 1.234")
    bench.press("Next unsure cell")
    expect(page.get_by_label("total of red-top.png")).to_be_focused()
    expect(page.get_by_label("total of red-top.png")).to_have_value("1,234")
    page.keyboard.press("Escape")
    page.keyboard.type("17.5\n28\n")  # the second value is typed before the server has taken the first
    expect(summary).to_have_text("0 unsure cells · 2 checked")
    expect(cells).to_have_text(["<b>A", "17.5", "<b>A", "28", "<b>A", "1"])
    page.keyboard.press("Control+z")
    expect(summary).to_have_text("1 unsure cell · 1 checked")
    page.keyboard.type("\n\n")
    expect(page.locator(".grid-side")).to_contain_text("You confirmed this.")
    page.keyboard.type("9")  # the editor is still open when the export is asked for
    with bench.export("Excel").open("rb") as file:
        assert [row[2] for row in openpyxl.load_workbook(file).worksheets[0].values] == ["total", 1, 9, 17.5]

    bench.press("Make a suite")
    expect(page.get_by_label("Expected of case 2")).to_have_value('{"total": 17.5}')
    bench.open("Batch")
    script.say("A shape.")
    page.get_by_label("Columns", exact=True).fill("")
    bench.setting(0, "Thinking").select_option("Off")
    page.get_by_label("Question", exact=True).press_sequentially("Describe it.\n")
    expect(page.get_by_role("link", name="Captions")).to_be_visible()
    bench.press("Edit captions")
    page.get_by_label("Prefix").fill("ohwx, ")
    cells.first.click()
    page.keyboard.type("A square.\n")
    page.keyboard.press("ArrowUp")
    expect(page.locator(".grid-side")).to_contain_text("ohwx, A square.")
