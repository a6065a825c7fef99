"""From a folder to a table: the grid's cells, corrections, and what is exported."""

import csv
import datetime
import io
import json
import shutil
import zipfile
from contextlib import closing
from dataclasses import replace

import openpyxl
import pytest

from core.bench.suites import read_suite
from core.sharing.policy import Policy
from tests.support.bench import BLACK, COLUMNS, RED, SURE, Page, answering, correct, files_of, texts
from tests.support.commands import mull
from tests.support.servers import eventually, manager_of
from tests.support.toy import DOCUMENTS, MEDIA
from tests.support.upstream import Upstream, behind
from ui.bench.bench import Bench

DOUBTED = {"shop": "{=A1}\x01", "date": None, "total": 7, "paid": False}


@pytest.fixture
def page(loaded, script, tmp_path):
    manager = manager_of(replace(loaded, model=script, identity="scripted"))
    with closing(manager), closing(Bench(manager, tmp_path, Policy())) as bench:
        yield Page(bench)


@pytest.fixture
def table(page, script, tmp_path):
    """The tray and the run of two receipts and a broken file."""
    (tmp_path / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    tray = page.tray(BLACK, tmp_path / "broken.jpg", RED)
    answering(script, SURE, DOUBTED)
    return tray, page.run(tray=tray, question="", columns=COLUMNS)


def workbook(page, run):
    return openpyxl.load_workbook(io.BytesIO(page.get(f"runs/{run}/export/results.xlsx").content))


def test_a_workbook_has_real_numbers_and_dates_and_text_that_stays_text(page, table):
    _, run = table
    sheet = workbook(page, run).worksheets[0]
    heading, black, broken, red = sheet.values
    assert heading == ("file", "shop", "date", "total", "paid", "unsure", "error", "notes")
    assert black == (BLACK.name, "=1+1", datetime.datetime(2026, 5, 4), 12.5, True, None, None, None)
    assert broken[:-2] == ("broken.jpg", *[None] * 5) and "broken.jpg" in broken[-2]
    assert red[2:] == (None, 7, False, "total", None, None) and red[1].startswith("{=A1}")
    assert {sheet["B2"].data_type, sheet["B4"].data_type} == {"s"}
    assert [sheet[place].fill.fill_type for place in ("D2", "D4")] == [None, "solid"]
    lines = list(csv.reader(io.StringIO(page.get(f"runs/{run}/export/results.csv").content.decode("utf-8-sig"))))
    assert lines[1] == [BLACK.name, "'=1+1", "2026-05-04", "12.5", "yes", "", "", ""]
    assert "<mark>7</mark>" in page.get(f"runs/{run}/export/report.html").text


def test_a_table_is_read_greedily_and_without_a_thought_unless_one_is_asked_for(page, script, table):
    tray, run = table
    used = page.get(f"runs/{run}/export/results.run.json").json()["used"]["0"]["settings"]
    assert (used["think"], used["sampling"]["temperature"], used["sampling"]["presence_penalty"]) == ("Off", 0, 0)
    script.say(f'"total": 7</think>\n\n{json.dumps(SURE)}', doubts={"7": 0.3})
    thought = page.run(tray=tray, question="Prices are in euros.", columns=COLUMNS, variants=[{"think": "Brief"}])
    assert "Prices are in euros." in script.prompt()
    assert page.rows(thought)[0]["reasoning"] and page.rows(thought)[0]["probabilities"]["total"] == [1]


def test_corrections_lie_apart_and_outlast_a_resume_and_another_run(page, script, table):
    tray, run = table
    rows = (journal := page.bench.run("", run).journal.path).read_bytes()
    assert files_of(page, run)[RED.name]["lines"][0][2]["probability"] == 0.3
    assert "may mean" in correct(page, run, RED.name, "total", "1,234").json()["problem"]
    cell = correct(page, run, RED.name, "total", "17,40 €").json()["lines"][0][2]
    assert (cell["text"], cell["model"], cell["unsure"]) == ("17.4", "7", False)
    assert journal.read_bytes() == rows
    assert list(workbook(page, run)["Corrections"].values)[1] == (RED.name, "total", 7, 17.4)

    page.drop(tray, "z.png", MEDIA / "yellow-right-transparent.png")
    script.say(json.dumps(SURE), pause=0.05)
    second = page.start(tray=tray, question="", columns=COLUMNS, run=run).json()
    eventually(lambda: script.states)
    page.post(f"runs/{second}/stop")
    eventually(lambda: page.view(second)["resumes"])
    script.say(json.dumps(SURE))
    page.ended(page.post(f"runs/{second}/resume"))
    files = files_of(page, second)
    assert (texts(files[RED.name])[0][2], texts(files["z.png"])[0][2]) == ("17.4", "12.5")

    repeated = page.ended(page.post(f"runs/{run}/repeat"))
    assert [texts(files_of(page, name)[RED.name])[0][2] for name in (run, repeated)] == ["17.4", "17.4"]
    assert correct(page, second, RED.name, "total", None).json()["lines"][0][2]["unsure"]


def test_a_correction_does_not_pass_to_another_file_of_the_same_name(page, script, tmp_path):
    (folder := tmp_path / "in place").mkdir()
    shutil.copy(RED, folder / "a.png")
    answering(script, SURE)
    run = page.run(folder=str(folder), columns=COLUMNS)
    correct(page, run, "a.png", "total", "99")
    shutil.copy(MEDIA / "yellow-right-transparent.png", folder / "a.png")
    again = page.run(folder=str(folder), columns=COLUMNS, run=run)
    assert texts(files_of(page, again)["a.png"])[0][2] == "12.5"


def test_corrections_become_a_suite_that_scores_the_next_model(page, script, table, tmp_path):
    _, run = table
    assert "No cell" in page.post(f"runs/{run}/suite").json()["problem"]
    correct(page, run, RED.name, "total", "17.4")
    correct(page, run, BLACK.name, "date", "2026-05-04")
    tray = page.post(f"runs/{run}/suite").json()
    answering(script, SURE, DOUBTED)
    assert [row.get("why") for row in page.rows(page.run("suite", tray=tray))] == [None, "total is 7.0."]
    answering(script, SURE | {"total": 17.4})
    assert [row["passed"] for row in page.rows(page.run("suite", tray=tray))] == [True, True]
    exported = zipfile.ZipFile(io.BytesIO(page.get(f"suites/{tray}/export").content))
    cases = read_suite(tmp_path / exported.extract("cases.csv", tmp_path))
    assert [(case.columns, case.expected) for case in cases] == [
        (COLUMNS, '{"date": "2026-05-04"}'),
        (COLUMNS, '{"total": 17.4}'),
    ]


def test_items_get_a_row_each_and_a_total_counts_once(page, script):
    items = [{"item": "Tea", "price": 2}, {"item": "Bag", "price": 7}, {"item": "Sum", "price": 9}]
    answering(script, {"shop": "A", "total": 10, "[items]": items}, {"shop": "B", "total": 5, "[items]": []})
    run = page.run(tray=page.tray(BLACK, RED), question="", columns="shop, total, [item, price]")
    black = files_of(page, run)[BLACK.name]
    assert [line[3]["unsure"] for line in black["lines"]] == [False, True, False]
    page.post(f"runs/{run}/add-item", json={"case": black["case"]})
    for column, text, item in (
        ("item", "", 2),
        ("price", "", 2),
        ("item", "Egg", 3),
        ("price", "1", 3),
        ("shop", "C", 1),
    ):
        assert correct(page, run, BLACK.name, column, text, item).is_success
    assert [row[1:5] for row in workbook(page, run).worksheets[0].values][1:] == [
        ("C", 10, "Tea", 2),
        ("C", None, "Bag", 7),
        ("C", None, "Egg", 1),
        ("B", 5, None, None),
    ]
    assert (BLACK.name, "item", "Sum", None) in workbook(page, run)["Corrections"].values


def test_an_item_that_was_only_guessed_keeps_its_row_until_someone_has_looked(page, script):
    script.say(json.dumps({"[items]": [{"weight": 1.125}, {"weight": 7}]}), doubts={"7": 0.01})
    run = page.run(tray=page.tray(RED), columns="[weight: number]")
    assert correct(page, run, RED.name, "weight", "1.125").is_success  # as it is shown, it is not ambiguous
    assert [row[1:3] for row in workbook(page, run).worksheets[0].values][1:] == [(1.125, None), (None, "weight")]


def test_captions_take_their_edits_a_prefix_and_a_suffix(page, script):
    script.say("A shape.")
    run = page.run(tray=page.tray(BLACK, RED), variants=[{"think": "Off"}])
    correct(page, run, RED.name, "answer", "A red shape.")
    page.post(f"runs/{run}/affixes", json={"prefix": "ohwx, ", "suffix": " Photo"})
    archive = zipfile.ZipFile(io.BytesIO(page.get(f"runs/{run}/export/captions.zip").content))
    assert [archive.read(f"{file.stem}.txt") for file in (BLACK, RED)] == [
        b"ohwx, A shape. Photo\n",
        b"ohwx, A red shape. Photo\n",
    ]


def test_the_model_proposes_columns_from_the_first_files_that_it_can_read(page, script, table):
    tray, _ = table
    facts = {"Shop": "A", "Sum paid": "3.50", "Day": "4 May 2026"}
    answering(script, [{"field": name, "value": value} for name, value in facts.items()])
    proposal = page.post("columns", json={"kind": "batch", "tray": tray, "variants": [{}]}).json()
    assert proposal == "shop, sum paid: number, day: date"


def test_a_server_that_gives_no_probabilities_marks_nothing_and_says_so(tmp_path):
    (tmp_path / "notes.txt").write_text("Tea, 12.50")
    with behind(Upstream(replies=[[{"content": json.dumps(SURE)}]])) as manager:
        page = Page(Bench(manager, tmp_path, Policy()))
        (file,) = files_of(page, page.run(tray=page.tray(tmp_path / "notes.txt"), columns=COLUMNS)).values()
    assert texts(file) == [["=1+1", "2026-05-04", "12.5", "yes"]] and "no cell is marked" in file["notes"][-1]


def test_the_command_writes_a_workbook_and_captions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MULL_MODEL", "demo")
    (folder := tmp_path / "pictures").mkdir()
    shutil.copy(RED, folder)
    refused = mull("batch", folder, "--columns", "total: nombre")
    assert refused.exit_code == 1 and "kind: food|travel" in " ".join(refused.stderr.split())
    table = ("batch", folder, "--columns", "paid: yes/no, colour: red|blue", "--xlsx", folder / "table.xlsx")
    assert mull(*table).exit_code == 0
    assert "1 were done already" in mull(*table).stderr
    heading, row = openpyxl.load_workbook(folder / "table.xlsx").worksheets[0].values
    assert (heading[:3], row[0], row[-1]) == (("file", "paid", "colour"), RED.name, None)
    (folder / "table.xlsx").unlink()
    mull("batch", folder, "--prompt", "Describe the picture.", "--captions", "--prefix", "ohwx, ", "--suffix", "!")
    assert (folder / "red-top.txt").read_text() == "ohwx, A red shape at the top.!\n"


def test_a_row_and_its_export_say_what_the_model_did_not_get(page, script):
    answering(script, SURE)
    run = page.run(tray=page.tray(DOCUMENTS / "fees.xls"), question="", columns=COLUMNS)
    assert "Left out of fees.xls: 1 chart" in files_of(page, run)["fees.xls"]["notes"][0]
    assert "Left out of fees.xls: 1 chart" in list(workbook(page, run).worksheets[0].values)[1][-1]
