"""The Bench tab's routes, called as its scripts call them."""

import io
import os
import shutil
import zipfile
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from core.bench.records import Case
from core.bench.service import bench_service_of
from core.engine.manager import ModelManager
from core.engine.wrappers import Capped, Quotas
from core.request.request import Attachment
from core.sharing.policy import policy_for
from core.system.settings import ModelSettings, ServerSettings
from tests.support.bench import BLACK, DESCRIBE, RED, Page
from tests.support.hub import http_server
from tests.support.servers import eventually, manager_of
from tests.support.toy import MEDIA, MMPROJ, Q8_0, TOY
from tests.support.upstream import Upstream
from ui.bench.bench import Bench


@pytest.fixture
def serve(tmp_path):
    """Each call stands for a start of the server, over the same folder."""
    with ExitStack() as stack:

        def serve(manager, **settings):
            stack.enter_context(closing(manager))
            policy = policy_for(ServerSettings(**settings))
            return Page(stack.enter_context(closing(Bench(manager, tmp_path / "home", policy))))

        yield serve


@pytest.fixture
def page(serve, loaded):
    return serve(manager_of(loaded))


def test_a_finished_batch_outlasts_another_question_and_later_drops(page):
    first = page.run(tray=(tray := page.tray(RED)))
    before = page.as_shown(first)
    asked = page.run(tray=tray, run=first, question="Where is the shape?")
    assert [page.drop(tray, RED.name, source) for source in (BLACK, RED, BLACK)] == [
        "red-top (2).png", "red-top.png", "red-top (2).png",
    ]  # fmt: skip
    grown = page.run(tray=tray, run=first)
    assert len({first, asked, grown}) == 3 and page.as_shown(first) == before
    assert page.view(grown)["remarks"] == ["Kept 1 row that had been done already."] and not page.view(asked)["remarks"]
    assert [row["answer"] for row in page.rows(grown)] == ["A black shape at the bottom.", "A red shape at the top."]
    assert "has finished" in page.post(f"runs/{first}/resume").text


def test_a_finished_batch_outlasts_what_is_done_to_its_folder(page, serve, loaded, tmp_path):
    (folder := tmp_path / "pics").mkdir()
    for name in ("a.png", "b.png", "c.png"):
        shutil.copy(RED, folder / name)
    run = page.run(folder=str(folder))
    html, rows = page.view(run)["html"], page.rows(run)
    shutil.copy(BLACK, folder / "a.png")
    (folder / "b.png").rename(folder / "new.png")
    page = serve(manager_of(loaded))
    assert (page.view(run)["html"], page.rows(run), page.view(run)["resumes"]) == (html, rows, False)
    assert "svg" in page.get(f"runs/{run}/pictures/0?side=96").headers["content-type"]  # and not the new picture
    assert (
        page.post(f"runs/{run}/captions").json() == "Wrote 1 caption. Skipped 2 files changed or removed since the run."
    )

    folder.rename(tmp_path / "renamed")
    page = serve(manager_of(loaded))
    assert (page.view(run)["html"], page.rows(run)) == (html, rows)
    for told in (page.view(run)["problem"], *(page.post(f"runs/{run}/{verb}").text for verb in ("repeat", "captions"))):
        assert f"The folder {folder} is gone" in told
    assert len(list(tmp_path.glob("home/bench/local/runs/*"))) == 1


def test_a_run_with_a_drawn_seed_resumes(serve, loaded, script):
    page = serve(manager_of(replace(loaded, model=script, identity="scripted")))
    tray = page.tray()
    for number in range(30):
        page.drop(tray, f"{number}.png", RED)
    script.say("a</think>Red.", pause=0.02)
    run = page.start(tray=tray, variants=[{"seed": "-1"}]).json()
    eventually(lambda: page.bench.run("", run).record.done)
    page.ended(page.post(f"runs/{run}/stop"))
    done = page.rows(run)
    script.say(script.script)
    assert page.view(run)["resumes"] and page.ended(page.post(f"runs/{run}/resume")) == run
    assert len(page.rows(run)) == 30 and len(script.states) == 30 - len(done)


def test_a_repeat_shows_the_settings_that_were_asked_for_and_another_model_is_told(page):
    first = page.run("inspect", tray=page.tray(RED), variants=[{"detail": "High", "think": "Brief"}])
    page.bench.manager.load(name=str(Q8_0))
    assert page.view(first)["stale"] == "These results are from demo, and the model in use is now toy-Q8_0."
    again = page.ended(page.post(f"runs/{first}/repeat"))
    assert page.get(f"runs/{again}/order").json() == page.get(f"runs/{first}/order").json()
    assert "<dt>detail</dt><dd>High</dd>" in page.view(again)["html"]
    assert [row["key"] for row in page.rows(again)] == [row["key"] for row in page.rows(first)]


def test_a_shared_server_shows_no_path_and_still_repeats(serve, tmp_path):
    manager = ModelManager(ModelSettings(model=str(Q8_0), mmproj=MMPROJ))
    manager.load()
    (broken := tmp_path / "broken.mp4").write_bytes((MEDIA / "blue-up.mp4").read_bytes()[:900])
    (folder := tmp_path / "private").mkdir()
    shutil.copy(RED, folder)
    mine = serve(manager)
    mine.run(folder=str(folder))
    mine.run("compare", variants=[{}, {"model": str(tmp_path / "nothing.gguf")}])
    page = serve(manager, no_sign_in=True)
    assert page.get("runs").json() == []

    tray, suite = page.tray(RED, broken), page.post("suites", json={"example": False}).json()
    runs = [page.run(tray=tray), page.run("inspect", tray=page.tray(RED)), page.run("compare", variants=[{}, {}])]
    runs.append(page.ended(page.post(f"runs/{runs[0]}/repeat")))
    assert "2 of 2 replies are the same" in page.view(runs[-1])["remarks"][0]
    exports = [f"/export/{name}" for name in ("results.run.json", "report.html", "results.csv", "results.jsonl")]
    paths = ["runs", "means", *(f"runs/{run}{part}" for run in runs for part in ("", "/order", *exports))]
    seen = [page.get(path).raise_for_status().text for path in paths]
    (page.bench.service("").tray(suite) / ".suite.json").write_text("{")
    seen.append(refusal := page.get("suites").text)
    assert "cannot be read" in refusal and Q8_0.name in "".join(seen)
    assert not [text for text in seen if str(Q8_0.parent) in text or str(tmp_path) in text]


def test_only_settings_that_somebody_gave_are_said_to_have_no_effect(serve):
    with http_server(Upstream(owned_by="library").handler()) as address:
        (manager := ModelManager(ModelSettings(model=address))).load()
        page = serve(manager)
        rows = page.rows(page.run("compare", variants=[{}, {"min_p": 0.1}]))
    assert [row.get("notes") for row in rows] == [
        None,
        ["min_p has no effect: the model's server has no such setting."],
    ]


def test_a_public_servers_caps_are_noted_only_for_whoever_asks_for_more(serve, loaded):
    (manager := manager_of(loaded)).pool.wrap = lambda engine: Capped(engine, Quotas(500, 100))
    page = serve(manager, public=True, public_tokens=500)
    run = page.run("compare", question="What is 2 + 3?", variants=[{}, {"max_tokens": 900}])
    assert [row.get("notes") for row in page.rows(run)] == [
        None,
        ["On this public server, a reply takes at most 500 tokens."],
    ]
    assert page.get(f"runs/{run}/export/results.run.json").json()["used"]["0"]["settings"]["max_tokens"] == 500


def test_a_run_that_is_looked_at_does_not_expire_nor_do_its_files(serve, loaded):
    page = serve(manager_of(loaded), public=True)
    seen, unseen = (page.run(tray=page.tray(source)) for source in (RED, BLACK))
    for path in page.bench.service("").folder.rglob("*"):
        os.utime(path, (0, 0))
    page.view(seen)
    page.bench.expire(before=1)
    assert page.get(f"runs/{seen}/order").json()["files"] == [RED.name]
    assert "may have expired" in page.view(unseen)["problem"]


def test_there_is_no_preview_and_no_complaint_while_the_model_loads(serve):
    page = serve(ModelManager(ModelSettings(model="demo")))
    assert page.post("preview", json={"kind": "inspect", "question": DESCRIBE, "variants": [{}]}).json() == ""


def test_unfinished_cases_are_kept_and_all_are_named(page):
    suite = page.post("suites", json={}).json()
    cases = [{"question": "A?"}, {"question": "B?", "expected": "b"}, {"expected": "(", "check": "pattern"}]
    edited = page.get(f"suites/{suite}").json() | {"cases": cases}
    saved = page.post(f"suites/{suite}", json=edited).json()
    assert [case["expected"] for case in page.get(f"suites/{suite}").json()["cases"]] == ["", "b", "("]
    assert [line[:6] for line in saved["problem"].splitlines()] == ["Case 1", "Case 3"]
    assert page.start("suite", tray=suite).json()["problem"] == saved["problem"]
    assert "changed elsewhere" in page.post(f"suites/{suite}", json=edited).text


def test_a_case_keeps_its_conversation_through_an_edit_an_export_and_a_run(serve, loaded, script, tmp_path):
    page = serve(manager_of(replace(loaded, model=script, identity="scripted")))
    turns = [("What is it?", [Attachment.from_path(RED)], "A <think> shape."), ("And its colour?", [], "blue")]
    page.bench.service("").add_case("From chats", turns)
    suite = page.get("suites").json()[0]["tray"]
    edited = page.get(f"suites/{suite}").json()
    edited["cases"][0]["expected"] = "red"
    assert page.post(f"suites/{suite}", json=edited).json()["unused"] == []
    zipfile.ZipFile(io.BytesIO(page.get(f"suites/{suite}/export").content)).extractall(tmp_path / "unpacked")
    copy = page.tray(*(path for path in (tmp_path / "unpacked").rglob("*") if path.is_file()))
    page.post(f"suites/{copy}/import").raise_for_status()

    script.say("a</think>Red.")
    run = page.run("suite", tray=copy)
    asked = script.prompt()
    places = [asked.index(part) for part in ("<|vision_end|>What is it?", "A <think> shape.", "And its colour?")]
    assert places == sorted(places) and page.rows(run)[0]["passed"]
    assert "A &lt;think&gt; shape." in page.view(run)["html"]
    page.post(f"suites/{copy}", json=page.get(f"suites/{copy}").json() | {"cases": [{"question": "A?"}]})
    assert "before the cases were edited" in page.view(run)["stale"]


def test_the_suites_and_runs_of_the_first_release_open_whole(page, tmp_path):
    service = bench_service_of("", tmp_path / "home")
    shutil.copytree(TOY / "bench-1bd2380", service.folder)
    for record in service.folder.glob("runs/*/*.run.json"):
        record.write_text(record.read_text().replace("/srv/mull", str(tmp_path / "home")))
    (suite,) = service.suites()
    shutil.copy(RED, service.tray(suite))
    repeat, first = service.records()
    assert "2 of 2 replies are the same as before." in page.view(repeat)["remarks"]
    assert "1 of 2 pass" in page.view(first)["html"] and "<dd>High</dd>" in page.view(first)["html"]
    assert "Since the earlier run: 0 broke, 0 mended<" in page.view(repeat)["html"]
    now = page.run("suite", tray=suite, variants=[{"think": "Off", "detail": "High"}])
    assert (
        "(with model toy-Q8_0): 0 broke, 0 mended<" in page.get(f"runs/{now}", params={"against": first}).json()["html"]
    )
    # A row's key is a hash of this, so a batch that the release began can be resumed only while it stays the same.
    assert (
        Case(question="A?").model_dump_json() == '{"file":"","question":"A?","expected":"","check":null,"tolerance":""}'
    )
