"""A correction belongs to a file's content, a question and a column."""

import json
import shutil
import threading
from contextlib import closing
from dataclasses import replace

import pytest

from core.bench.extraction.columns import parse_columns
from core.bench.extraction.values import typed_value
from core.bench.service import bench_service_of
from core.engine.manager import ModelManager
from core.sharing.policy import Policy
from core.system.settings import ModelSettings
from tests.support.bench import BLACK, COLUMNS, RED, SURE, Page, answering, correct, files_of, texts
from tests.support.commands import mull
from tests.support.servers import manager_of
from tests.support.toy import TOY
from tests.support.upstream import Upstream, behind
from ui.bench.bench import Bench

UNTHINKING = [{"think": "Off"}]


@pytest.fixture
def page(loaded, script, tmp_path):
    manager = manager_of(replace(loaded, model=script, identity="scripted"))
    with closing(manager), closing(Bench(manager, tmp_path / "home", Policy())) as bench:
        yield Page(bench)


def cells(page, run, name=RED.name):
    return texts(files_of(page, run)[name])


def test_a_correction_follows_the_content_and_the_columns_name(page, script):
    answering(script, SURE)
    correct(page, first := page.run(tray=page.tray(RED), question="", columns=COLUMNS), RED.name, "total", "17.4")
    page.drop(tray := page.tray(), "again/b.png", RED)
    answering(script, {"TOTAL": 3, "tip": 1})
    second = page.run(tray=tray, question="", columns="TOTAL, tip")
    assert cells(page, second, "again/b.png") == [["17.4", "1"]]
    for run in (first, second):
        assert page.bench.service("").corrections.read().files
        page.post(f"runs/{run}/delete")
    assert not page.bench.service("").corrections.read().files


def test_an_items_correction_finds_it_in_another_answer(page, script):
    tea, bag = {"item": "Tea", "price": 2}, {"item": "Bag", "price": 7}
    answering(script, {"[items]": [tea, bag]})
    correct(page, page.run(tray=(tray := page.tray(RED)), columns="[item, price]"), RED.name, "price", "8", 1)
    answering(script, {"shop": "A", "[items]": [bag, tea]})
    assert cells(page, page.run(tray=tray, columns="shop, [item, price]")) == [["A", "Bag", "8"], ["A", "Tea", "2"]]


def test_an_edited_caption_is_in_every_export_and_answers_only_its_own_question(page, script):
    script.say("A shape.")
    run = page.run(tray=(tray := page.tray(RED)), variants=UNTHINKING)
    correct(page, run, RED.name, "answer", "My own words")
    for export in ("results.csv", "results.jsonl", "report.html"):
        assert "My own words" in page.get(f"runs/{run}/export/{export}").text
    assert page.rows(run)[0]["model_answer"] == "A shape."
    other = page.run(tray=tray, question="Which colour?", variants=UNTHINKING, run=run)
    assert cells(page, other) == [["A shape."]]


def test_only_mulls_own_captions_are_replaced(page, script, tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    for picture in (RED, BLACK):
        shutil.copy(picture, folder)
    script.say("A shape.")
    page.post(f"runs/{(run := page.run(folder=str(folder), variants=UNTHINKING))}/captions")
    (folder / "black-bottom.txt").write_text("Mine")
    for words in ("First edit", "Second edit"):
        correct(page, run, RED.name, "answer", words)
        page.post(f"runs/{run}/captions")
        assert [(folder / f"{file.stem}.txt").read_text() for file in (RED, BLACK)] == [f"{words}\n", "Mine"]


def test_a_suite_of_corrections_is_judged_by_its_cells_each_time(page, script):
    answering(script, SURE)
    correct(page, run := page.run(tray=page.tray(RED), question="", columns=COLUMNS), RED.name, "date", "2026-05-04")
    suite = page.post(f"runs/{run}/suite").json()
    page.run("suite", tray=suite)
    answering(script, SURE | {"date": "5 May 2026"})
    assert "1 broke, 0 mended" in page.view(page.run("suite", tray=suite))["html"]


def test_the_corrections_of_the_second_release_open_whole(page, tmp_path):
    shutil.copytree(TOY / "home-243fda2" / "bench", tmp_path / "home" / "bench", dirs_exist_ok=True)
    service = bench_service_of("", tmp_path / "home")
    for record in service.folder.glob("runs/*/*.run.json"):
        record.write_text(record.read_text().replace("/srv/mull", str(tmp_path / "home")))
    captions, table = sorted(service.records(), key=lambda run: service.records()[run].plan.is_table)
    assert cells(page, table) == [["A", "11", "Tea", "2"], ["A", "11", "Bag", "8"], ["A", "11", "Egg", ""]]
    assert cells(page, captions) == [["A red shape."]]
    assert page.get(f"runs/{captions}/grid").json()["affixes"]["prefix"] == "ohwx, "


@pytest.mark.parametrize(
    ("written", "number"),
    [("₹1,23,456.00", 123456), ("R$ 12,50", 12.5), ("12,50 zł", 12.5), ("99 kr", 99), ("Rs. 450", 450), ("$5 USD", 5)],
)
def test_a_price_is_a_number(written, number):
    assert typed_value(parse_columns("total")[0], written) == number


@pytest.mark.parametrize("written", ["$1,234", "5 apples", "2 or 3 kr", "kr"])
def test_a_price_is_not_guessed(written):
    with pytest.raises(ValueError, match=r"number|may mean"):
        typed_value(parse_columns("total")[0], written)


def test_a_file_that_makes_the_server_fail_fails_alone(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.md").write_text(name)
    upstream = Upstream(fails_on="File: b.md")
    with behind(upstream) as manager:
        page = Page(Bench(manager, tmp_path / "home", Policy()))
        rows = page.rows(page.run(tray=page.tray(*sorted(tmp_path.glob("*.md")))))
    assert [row["answer"] for row in rows] == ["Hi", "", "Hi"] and "b.md" in rows[1]["error"]


def test_a_run_waits_for_a_model_that_loads(loaded, tmp_path, monkeypatch):
    may_end = threading.Event()
    monkeypatch.setattr("core.models.loading.load_model", lambda *_: may_end.wait(30) and loaded)
    with (
        closing(ModelManager(ModelSettings(model="demo"))) as manager,
        closing(Bench(manager, tmp_path, Policy())) as bench,
    ):
        manager.load_in_background()
        started = (page := Page(bench)).start(tray=page.tray(RED))
        may_end.set()
        assert page.rows(page.ended(started))[0]["answer"] == "A red shape at the top."


def test_an_inspect_runs_report_keeps_its_pixels_and_prompt(page, script, tmp_path):
    script.say("a</think>b")
    run = page.run("inspect", tray=page.tray(RED))
    page.bench.manager.close()
    report = page.get(f"runs/{run}/export/report.html").text
    assert "im_start" in report and 'class="shots"' in report


def test_compare_shows_its_picture_and_two_variants_that_differ(tmp_path):
    (template := tmp_path / "plain.jinja").write_text("{% for m in messages %}{{ m.content[-1].text }}{% endfor %}")
    flags = ("--model", "demo", "--template", template, "--max-tokens", 2, "--out", tmp_path / "out.jsonl")
    assert mull("compare", "Hello", *flags).exit_code == 0
    first, second = (used["settings"] for used in json.loads((tmp_path / "out.run.json").read_text())["used"].values())
    assert first["sampling"]["temperature"] != second["sampling"]["temperature"]
    mull("compare", "Describe the picture.", RED, "--model", "demo", "--report", tmp_path / "report.html")
    assert '<img src="data:image' in (tmp_path / "report.html").read_text()
