"""The bench on the command line."""

import csv
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from core.bench.plans import Asker
from core.bench.records import Case, RunPlan
from core.bench.run import BenchRun
from core.bench.service import EXAMPLE
from core.bench.variant import Variant
from core.engine.manager import ModelManager
from core.models.qwen_vision import VisionTower
from core.system.settings import ModelSettings
from tests.support.commands import ROOT, mull
from tests.support.servers import eventually
from tests.support.toy import MEDIA, Q8_0, TOY

DESCRIBE = ("--prompt", "Describe the picture.")


@pytest.fixture(autouse=True)
def _demo(monkeypatch, tmp_path):
    monkeypatch.setenv("MULL_MODEL", "demo")
    monkeypatch.setenv("MULL_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "pics" / "sub dir").mkdir(parents=True)
    shutil.copy(MEDIA / "red-top.png", folder.parent / "=1+1.png")
    shutil.copy(MEDIA / "green-top-exif.jpg", folder / os.fsdecode(b"caf\xe9.jpg"))
    shutil.copy(MEDIA / "black-bottom.webp", folder / "图 1.webp")
    (folder.parent / "broken.jpg").write_bytes((MEDIA / "green-top-exif.jpg").read_bytes()[:300])
    (folder.parent / ".DS_Store").write_bytes(b"\0")
    return folder.parent


def rows(path="results.jsonl"):
    with open(path, "rb") as file:  # noqa: PTH123
        return [json.loads(line) for line in file]


def test_a_batch_has_a_row_for_each_file_and_redoes_only_what_changed(folder):
    out = folder / "results.jsonl"
    command = ("batch", folder, *DESCRIBE, "--out", out, "--csv", folder / "table.csv", "--captions")
    assert mull(*command).exit_code == 0
    first = rows(out)
    assert [(row["file"], row["answer"], row["reasoning"][:7], bool(row["error"])) for row in first] == [
        ("=1+1.png", "A red shape at the top.", "I see a", False),
        ("broken.jpg", "", "", True),
        ("sub dir/caf\\xe9.jpg", "A green shape at the top.", "I see a", False),
        ("sub dir/图 1.webp", "A black shape at the bottom.", "I see a", False),
    ]
    assert (folder / "=1+1.txt").read_text() == "A red shape at the top.\n"
    assert list(csv.reader((folder / "table.csv").read_text("utf-8-sig").splitlines()))[1][0] == "'=1+1.png"

    shutil.copy(MEDIA / "yellow-right-transparent.png", folder / "=1+1.png")
    result = mull(*command)
    assert "4 rows are in" in result.stderr and "2 were done already" in result.stderr
    assert (folder / "=1+1.txt").read_text() == "A yellow shape at the right.\n"
    assert rows(out)[0]["answer"] == "A yellow shape at the right." and rows(out)[2:] == first[2:]


@pytest.mark.parametrize(
    "change",
    [("--prompt", "Where is the shape?"), ("--no-think",), ("--seed", 2), ("--model", Q8_0), ("--picture-tokens", 90)],
)
def test_another_prompt_model_or_setting_is_run_again(folder, change):
    mull("batch", folder, *DESCRIBE)
    before = rows()
    assert "done already" not in mull("batch", folder, *DESCRIBE, *change).stderr
    assert len(rows()) == 4 and rows("results.jsonl.old") == before


@pytest.mark.process
def test_a_killed_batch_resumes_without_redoing_or_losing_a_row(tmp_path):
    (folder := tmp_path / "many").mkdir()
    for number in range(60):
        shutil.copy(MEDIA / "red-top.png", folder / f"{number}.png")
    out, drawn = tmp_path / "results.jsonl", (*DESCRIBE, "--seed", "-1")
    with subprocess.Popen([sys.executable, ROOT / "app.py", "batch", folder, *drawn]) as process:
        eventually(lambda: out.exists() and out.read_bytes().count(b"\n") >= 8, 120)
        process.kill()
    before = rows()
    with out.open("ab") as file:
        file.write(b'{"file":"half a r')
    assert f"{len(before)} were done already" in mull("batch", folder, *drawn).stderr and len(before) < 60
    assert [row["file"] for row in rows()] == [f"{number}.png" for number in range(60)]
    assert all(row in rows() for row in before)


def test_a_schema_binds_each_answer_and_boxes_become_coco(folder, tmp_path):
    schema = {
        "type": "object",
        "properties": {"colour": {"enum": ["red", "-green"]}},
        "required": ["colour"],
        "additionalProperties": False,
    }
    mull("batch", folder, *DESCRIBE, "--json-schema", json.dumps(schema), "--csv", "a.csv")
    assert {row["json.colour"] for row in csv.DictReader((tmp_path / "a.csv").open())} - {""} <= {"red", "'-green"}
    assert list(rows()[0]["parsed"]) == ["colour"]
    mull("batch", folder, "--prompt", "Find the shape.", "--coco", "coco.json")
    coco = json.loads((tmp_path / "coco.json").read_text())
    assert coco["images"][0] == {"id": 1, "file_name": "=1+1.png", "width": 320, "height": 256}
    assert coco["annotations"][0]["bbox"] == [112, 13, 96, 77] and coco["categories"][0]["name"] == "red shape"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["batch", "nowhere", *DESCRIBE], "There is no folder nowhere"),
        (["batch", "pics", *DESCRIBE, "--out", "mine.txt"], "is no row of Mull's"),
        (["batch", "pics", *DESCRIBE, "--json-schema", "{"], "not valid JSON"),
        (["batch", "pics", *DESCRIBE, "--json-schema", '{"type": "colour"}'], "json_schema"),
        (["batch", "pics", "--prompt", " "], "The question is empty"),
        (["compare", "Hello", "--variant", "heat=1"], "There is no setting heat"),
        (["compare", "Hello", "--variant", "top_p=2"], "top_p cannot be 2"),
        (["compare", "Hello", *["--variant", "seed=1"] * 5], "give from 1 to 4"),
        (["test", "example", "--threshold", "most"], "write it as 0.9"),
        (["test", "example", "--variant", "prompt=Be brief."], "put {question} in it"),
        (["repeat", "mine.txt"], "is not the record of a run"),
    ],
)
def test_a_mistake_is_named_and_harms_no_file(folder, tmp_path, arguments, message):
    (tmp_path / "mine.txt").write_text("My own notes")
    result = mull(*arguments)
    assert result.exit_code == 1 and message in result.stderr
    assert (tmp_path / "mine.txt").read_text() == "My own notes"


def test_inspect_saves_the_very_pixels_that_the_tower_gets(tmp_path, monkeypatch):
    fed, look = [], VisionTower.__call__
    monkeypatch.setattr(VisionTower, "__call__", lambda tower, frames: fed.append(frames) or look(tower, frames))
    result = mull(
        "inspect", "Which way does it move?", MEDIA / "blue-up.mp4", "--save", "fed", "--out", "results.jsonl"
    )
    saved = [np.asarray(Image.open(path)) for path in sorted((tmp_path / "fed").iterdir())]
    assert np.array_equal(saved, np.concatenate(fed[-3:]))
    assert "<0.3 seconds><|vision_start|>[30 tokens]<|vision_end|>" in result.stdout
    assert "Frames at 0.00 and 0.58 s: 192 × 160, 30 tokens" in result.stdout
    (row,) = rows()
    assert f"The prompt, {row['prompt_tokens']} tokens" in result.stdout and min(row["timings"].values()) > 0


def test_tokens_that_make_one_character_are_shown_together():
    mull("inspect", "Say hello in Chinese.", "--no-think", "--out", "results.jsonl")
    pieces = rows()[0]["pieces"]
    assert "".join(piece["text"] for piece in pieces) == "你好，世界！🌍<|im_end|>"
    assert all(piece["probability"] > 0.5 > piece["runners_up"][0][1] for piece in pieces)


def test_compare_loads_models_in_turn_and_survives_one_that_fails():
    variants = [
        part
        for own in (f"model={Q8_0}", "model=nothing.gguf", "think=off,prompt=What is 1 + 1?")
        for part in ("--variant", own)
    ]
    assert mull("compare", "What is 2 + 3?", *variants, "--out", "results.jsonl").exit_code == 0
    assert [(row.get("model"), row["answer"], bool(row["reasoning"]), bool(row["error"])) for row in rows()] == [
        ("toy-Q8_0", "It is 5.", True, False),
        (None, "", False, True),
        ("demo", "It is 2.", False, False),
    ]


def test_a_suite_fails_under_its_threshold_and_tells_what_broke(tmp_path):
    suite = shutil.copytree(EXAMPLE.parent, tmp_path / "suite") / EXAMPLE.name
    assert "7 of 7 pass: 100.0% (95% interval 64.6% to 100.0%)" in mull("test", suite, "--out", "good.jsonl").stdout
    shutil.copy(MEDIA / "red-top.png", suite.with_name("black-bottom.webp"))
    result = mull("test", suite, "--threshold", "90", "--report", "report.html")
    assert result.exit_code == 1 and result.stdout.startswith("BROKE black-bottom.webp") and "1 broke" in result.stdout
    report = (tmp_path / "report.html").read_text()
    assert report.index("black-bottom.webp") < report.index("red-top.png")
    result = mull("test", suite, "--threshold", "0.8", "--against", "good.jsonl", "--out", "good.jsonl")
    assert result.exit_code == 0 and "1 broke" in result.stdout
    shutil.copy(MEDIA / "black-bottom.webp", suite.parent)
    assert mull("test", suite).stdout.startswith("MENDED black-bottom.webp")


def test_an_edited_case_is_told_as_edited_even_against_rows_without_their_record(tmp_path):
    (suite := tmp_path / "sums.csv").write_text("question,expected\nWhat is 2 + 3?,5\nWhat is 1 + 1?,2\n")
    mull("test", suite, "--out", "good.jsonl")
    (tmp_path / "good.run.json").unlink()
    suite.write_text("question,expected\nWhat is 1 + 1?,2\nWhat is 2 + 3?,6\n")
    told = mull("test", suite, "--against", "good.jsonl").stdout
    assert told.startswith("FAIL (edited) What is 2 + 3?") and "0 broke, 0 mended, 1 edited." in told


def test_a_run_is_repeated_from_its_record_alone(folder, tmp_path, monkeypatch):
    hot = ("--sampling", '{"temperature": 3}', "--seed", -1, "--max-tokens", 20, "--model", Q8_0, "--context", 999)
    mull("batch", folder, "--prompt", "Tell me more.", *hot)
    used = json.loads((tmp_path / "results.run.json").read_text())["used"]["0"]
    assert used["files"][0][:2] == [str(Q8_0), Q8_0.stat().st_size] and used["settings"]["sampling"]["seed"] >= 0
    monkeypatch.delenv("MULL_MODEL")
    moved = folder.rename(tmp_path / "moved")
    assert "say where the files are" in mull("repeat", "results.run.json").stderr
    result = mull("repeat", "results.run.json", "--folder", moved)
    assert "4 of 4 replies are the same" in result.stderr and "differs" not in result.stderr
    assert (
        "differs from the record in its files"
        in mull("repeat", "results.jsonl", "--folder", moved, "--model", TOY / "model").stderr
    )


def test_an_output_overwrites_nothing_but_an_earlier_run_of_its_kind(folder, tmp_path):
    suite = shutil.copytree(EXAMPLE.parent, tmp_path / "suite") / EXAMPLE.name
    mull("batch", folder, "--prompt", "Describe the picture.", "--out", rows := tmp_path / "rows.jsonl")
    before = suite.read_bytes(), rows.read_bytes()
    assert "named twice" in mull("test", suite, "--report", suite).stderr
    assert "named twice" in mull("test", suite, "--csv", "a", "--report", "a").stderr
    assert "holds something else" in mull("test", suite, "--out", rows).stderr
    assert (suite.read_bytes(), rows.read_bytes()) == before


def test_a_run_keeps_its_model_if_another_is_chosen_while_that_loads(folder, tmp_path, monkeypatch):
    manager = ModelManager(ModelSettings())
    manager.load()
    plan = RunPlan(kind="batch", name="a", folder=str(folder), cases=[Case()], variants=[Variant(model=str(Q8_0))])
    run = BenchRun(plan, tmp_path / "rows.jsonl")
    chosen = []
    monkeypatch.setattr(run, "_loading", lambda _: chosen or chosen.append(manager.load_in_background(name="demo")))
    run.start(Asker(manager)).join()
    chosen[0].join()
    manager.close()
    assert (run.record.problem, run.record.done) == ("", 4)
    assert [used.name for used in run.record.used.values()] == [Q8_0.stem]
