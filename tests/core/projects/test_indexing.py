"""Following a folder, with the toy's eyes."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.engine.manager import ModelManager
from core.media.formats import document_of
from core.projects import passages, store
from core.projects.index import opened
from core.projects.service import Projects
from core.request.errors import RequestError, UnavailableError
from core.request.events import silent
from core.request.request import Message, Request
from core.sharing.policy import Policy
from core.system.settings import ModelSettings
from tests.support.clips import write_show
from tests.support.commands import ROOT
from tests.support.models import fetched
from tests.support.offices import attached
from tests.support.pdfs import write_pdf
from tests.support.projects import FILLER, RENT, indexed, is_on_disk, passages_of, with_word, write_folder
from tests.support.scripted import FOREVER
from tests.support.servers import eventually, manager_of
from tests.support.toy import MEDIA, MEETING

pytestmark = pytest.mark.usefixtures("mull_home")


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "folder")


@pytest.fixture
def projects(quick_encoders):
    with closing(ModelManager(ModelSettings())) as manager, closing(Projects(manager)) as projects:
        yield projects


def first(projects, project, query):
    return projects.search(project, query, 1).hits[0].as_json()


def state_of(folder):
    return {path: path.lstat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def test_a_page_is_found_and_the_folder_is_left_as_it_was(projects, folder):
    before, remembered = state_of(folder), set(document_of.cache)
    project = indexed(projects, folder)
    hit = first(projects, project, "How much is the rent?")
    assert (hit["path"], hit["page"]) == (str(folder / "papers/lease.pdf"), 2) and RENT in hit["text"]
    assert first(projects, project, "ferries noon") == {
        "path": str(folder / "notes.txt"),
        "text": "The ferry leaves at noon.",
    }
    assert state_of(folder) == before and set(document_of.cache) <= remembered

    @settings(max_examples=40)
    @given(st.text(st.sampled_from("ab字 \"'*^:()-+\0\ud800"), min_size=1).filter(str.strip))
    def is_no_operator(query):
        assert projects.search(project, query, 3).hits

    is_no_operator()


def test_changed_moved_and_deleted_files_are_followed_and_erased(projects, folder, mull_home, monkeypatch):
    project = indexed(projects, folder)
    assert is_on_disk(mull_home, "ferry")
    (folder / "notes.txt").write_text("The tram leaves at dusk.")
    assert not with_word(project, "ferry")  # even before anyone has noticed
    projects.refreshed(project)
    assert not is_on_disk(mull_home, "ferr") and with_word(indexed(projects, folder), "tram")

    with monkeypatch.context() as patch:
        patch.setattr(passages, "read", None)  # neither is read again
        (folder / "papers").rename(folder / "flat")
        os.utime(folder / "notes.txt", (5, 5))
        indexed(projects, folder)
    assert with_word(project, "flat") == ["flat/lease.pdf"] * 2 and not with_word(project, "papers")
    assert with_word(project, "tram") and not projects.problems(project)

    (folder / "flat/lease.pdf").unlink()
    indexed(projects, folder)
    assert not is_on_disk(mull_home, "tenant") and not is_on_disk(mull_home, "lease")
    with opened(project) as index:
        assert index.rows("SELECT count(*) FROM vectors") == [(1,)]
    projects.delete(project)
    assert not [*mull_home.glob("projects/*/*")] and (folder / "notes.txt").exists()


def test_a_drive_that_is_away_keeps_its_index(projects, folder, monkeypatch):
    project = indexed(projects, folder)
    away = folder.rename(folder.with_name("away"))
    assert "cannot be opened" in projects.indexer.catch_up(project, silent).notices[0]
    assert not with_word(project, "ferry")
    away.rename(folder)
    monkeypatch.setattr(passages, "read", None)
    assert with_word(indexed(projects, folder), "ferry")


def test_work_on_an_unmounted_drive_waits_and_holds_up_nothing(projects, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("os.path.ismount", lambda path: bool(os.listdir(path)))  # noqa: PTH208
    project = indexed(projects, folder)
    (folder / "late.txt").write_text("A zeppelin.")
    projects.indexer.scan(project)
    away = folder.rename(folder.with_name("away"))
    folder.mkdir()
    assert projects.indexer.take_turn(project, silent) and not projects.indexer.status(project).progress
    assert "cannot be opened" in projects.search(project, "rent", 1).notes[0]
    folder.rmdir()
    away.rename(folder)
    projects.indexer.scan(project)
    assert (
        with_word(project, "ferry") and projects.indexer.take_turn(project, silent) and with_word(project, "zeppelin")
    )


def test_a_removed_folder_does_not_come_back_and_a_narrowed_search_finds_its_few(projects, folder, tmp_path):
    (folder / "many.txt").write_text(("rent " * 200 + "\n\n") * 150)
    project = indexed(projects, folder)
    assert [hit.source.page for hit in projects.search(project, "rent", 5, within=[folder / "papers"]).hits] == [2, 1]
    (tmp_path / "notes.txt").write_text("Another ferry.")
    projects.add_file(project, tmp_path / "notes.txt")
    assert sorted(with_word(indexed(projects, folder), "ferry")) == ["added/notes.txt", "notes.txt"]
    projects.remove(project, str(folder))
    projects.indexer.catch_up(project, silent)  # as a thread would that had listed it before
    assert [place[0] for place in passages_of(project)] == ["notes.txt"]


def test_a_locked_project_or_a_failing_job_holds_up_no_other(projects, folder):
    projects._manager.status = replace(projects._manager.status, progress=None)
    locked, other = (projects.create("", name, [str(folder)]) for name in "ab")
    projects.when_quiet("job", lambda _: 1 / 0)
    with locked.lock:
        projects.start()
        eventually(lambda: with_word(other, "ferry"))
        assert not passages_of(locked)


def test_what_cannot_be_read_is_listed_and_what_is_hidden_is_left_alone(projects, folder, tmp_path, monkeypatch):
    (folder / "broken.pdf").write_bytes(b"%PDF-1.4 and no more")
    (folder / "empty.txt").touch()
    (folder / ".env").write_text("secret")
    (tmp_path / "outside.txt").write_text("secret")
    (folder / "link.txt").symlink_to(tmp_path / "outside.txt")
    os.mkfifo(folder / "pipe")
    (folder / os.fsdecode(b"caf\xe9.txt")).write_text("An odd name.")
    monkeypatch.setenv("MULL_HOME", str(folder / "mull"))
    project = indexed(projects, folder)
    problems = dict(projects.problems(project))
    assert problems.keys() == {"broken.pdf", "empty.txt", "link.txt", "pipe"} and "damaged" in problems["broken.pdf"]
    assert not with_word(project, "secret") and first(projects, project, "odd name")["path"].endswith("caf?.txt")
    write_pdf(folder / "broken.pdf", "Mended.")
    assert with_word(indexed(projects, folder), "mended") and "broken.pdf" not in dict(projects.problems(project))


def test_a_damaged_index_is_made_anew_and_another_embedders_vectors_too(projects, folder, monkeypatch):
    project = indexed(projects, folder)
    whole = passages_of(project)
    (project.home / "index.sqlite").write_bytes(b"rubbish" * 1000)
    assert passages_of(indexed(projects, folder)) == whole
    monkeypatch.setattr(type(projects._manager.encoders), "embedder_name", "another")
    assert "not all indexed" in projects.search(project, "rent", 1).notes[0]
    assert not projects.search(indexed(projects, folder), "rent", 1).notes


def test_two_mulls_do_not_undo_each_others_vectors(projects, folder):
    with closing(ModelManager(ModelSettings(embedding_model="another"))) as manager:
        with closing(Projects(manager)) as other:
            project = indexed(other, folder)
            (notice,) = projects.indexer.catch_up(project, silent).notices
            assert "3 passages has to wait. Another Mull" in notice
            assert not other.indexer.status(project).progress and first(projects, project, "rent")["page"] == 2
        assert not projects.indexer.catch_up(project, silent).notices and other.indexer.status(project).notices


def test_a_page_is_told_when_another_mull_has_finished_the_work(projects, folder):
    project = projects.create("", "Home", [str(folder)])
    projects.indexer.scan(project)
    assert projects.indexer.next_work(project) == "read"
    before = projects.indexer.activity("")
    indexed(Projects(projects._manager), folder)
    assert not projects.indexer.next_work(project) and projects.indexer.activity("") != before


def test_a_change_under_way_does_not_bring_a_deleted_project_back(projects):
    project = projects.create("", "Home")
    with ThreadPoolExecutor() as pool, store.changing(project):
        wait([pool.submit(projects.delete, project)], timeout=0.2)
    assert not projects.of("") and not project.home.exists()


def test_without_its_models_it_finds_words_and_says_what_waits(projects, folder, monkeypatch):
    def absent(*_):
        raise UnavailableError("It could not be fetched.")

    monkeypatch.setattr("core.engine.encoders.Encoders.embedder", absent)
    monkeypatch.setattr("core.engine.encoders.Encoders.ranker", absent)
    shutil.copy(MEDIA / "red-top.png", folder)
    project = projects.create("", "Home", [str(folder)])
    meaning, sight = projects.indexer.catch_up(project, silent).notices
    assert "3 passages has to wait" in meaning and "No model here can see" in sight and not projects.problems(project)
    assert first(projects, project, "rent")["page"] == 2


def test_a_file_that_keeps_crashing_mull_is_given_up(projects, folder):
    project = projects.create("", "Home", [str(folder)])
    projects.indexer.scan(project)
    with opened(project) as index:
        index.count_try(index.next_task("read")[0], 3)
    projects.indexer.catch_up(project, silent)
    assert "Mull ended 3 times" in dict(projects.problems(project))["notes.txt"] and with_word(project, "rent")


def test_pictures_scans_and_scenes_are_looked_at_after_the_text(quick_encoders, loaded, script, folder, monkeypatch):
    monkeypatch.setenv("MULL_VISION_MODEL", "scripted")
    shutil.copy(MEDIA / "red-top.png", folder)
    write_pdf(folder / "scan.pdf", "A typed page.", MEDIA / "red-top.png")
    write_show(folder / "show.mp4", lambda time: np.full((72, 128, 3), 255 * (time >= 20), np.uint8), 40)
    script.say("A walrus.")
    with closing(manager_of(replace(loaded, model=script, identity="scripted", name="scripted"))) as manager:
        project = (projects := Projects(manager)).create("", "Home", [str(folder)])
        texts_first = []
        look = manager.eyes.look
        manager.eyes.look = lambda *given: texts_first.append(with_word(project, "typed")) or look(*given)
        stages = []
        projects.indexer.catch_up(project, lambda progress: stages.append(progress.stage))
    seen = [place[:3] for place in passages_of(project) if "walrus" in place[3]]
    assert seen == [("red-top.png", 0, 0), ("scan.pdf", 2, 0), ("show.mp4", 0, 0), ("show.mp4", 0, 20)]
    assert texts_first == [["scan.pdf"]] * 4 and stages[0] == "Reading 5 files"


def test_a_large_picture_within_a_text_is_glanced_at(monkeypatch):
    monkeypatch.setattr(passages, "MIN_SIDE", 1)
    found, (task,) = passages.read(file := attached("report.docx"))
    assert found and task.work == "glance" and passages.pictures_at(file, "prose", task.page, None)


def test_in_the_background_it_watches_and_gives_way_to_a_reply(quick_encoders, loaded, script, folder):
    script.say(FOREVER, pause=0.01)
    manager = manager_of(replace(loaded, model=script, identity="scripted"))
    with closing(manager), closing(Projects(manager)) as projects:
        projects.start()
        with manager.engine.stream(Request([Message("user", "Hello")])):
            project = projects.create("", "Home", [str(folder)])
            eventually(lambda: script.steps > 50)
            assert not passages_of(project)
        eventually(lambda: with_word(project, "ferry"))
        (folder / "papers" / "new.txt").write_text("A zeppelin.")
        eventually(lambda: with_word(project, "zeppelin"))
        (folder / "papers" / "new.txt").unlink()
        eventually(lambda: projects.indexer.status(project).files == 2)


def test_a_project_is_its_owners_and_a_shared_server_has_no_folders(projects, folder):
    project = projects.create("", " My  Home ", [f'"{folder}"'])
    assert projects.named("", "my home").id == project.id and not projects.find("user:other", project.id)
    shared = Projects(projects._manager, Policy(own_machine=False))
    assert not shared.of("")
    for refused, cause in (
        (lambda: shared.create("", "b", [str(folder)]), "shared server"),
        (lambda: projects.create("", "MY HOME"), "already"),
        (lambda: projects.create("", " "), "needs a name"),
        (lambda: projects.create("", "b", [str(folder / "gone")]), "no folder"),
        (lambda: projects.create("", "b", ["papers"]), "whole path"),
        (lambda: projects.add_folder(project, str(project.home)), "Mull's own"),
        (lambda: projects.remove(project, "../project.json"), "none of"),
    ):
        with pytest.raises(RequestError, match=cause):
            refused()
    assert [own.name for own in projects.of(None)] == ["My Home"]


@pytest.mark.download
def test_the_real_encoders_find_by_meaning_and_a_recording_by_its_second(folder, monkeypatch):
    for flag in ("EMBEDDING", "RERANK"):
        monkeypatch.delenv(f"MULL_{flag}_MODEL")
    for model in (ModelSettings().embedding_model, ModelSettings().rerank_model, "openai/whisper-base"):
        fetched(model)
    shutil.copy(MEETING, folder)
    with closing(ModelManager(ModelSettings())) as manager:
        project = indexed(projects := Projects(manager), folder)
        assert first(projects, project, "Darf ich einen Hund halten?")["page"] == 1
        last = [place for place in passages_of(project) if place[0] == MEETING.name][-1]
        time, words = last[3].splitlines()[-1][1:].split("] ")
        assert first(projects, project, words)["seconds"] // 1 == 60 * int(time[:-3]) + int(time[-2:]) > 0


@pytest.mark.process
def test_kill_9_loses_nothing(folder, tmp_path, mull_home, loaded, monkeypatch):
    for number in range(40):
        (folder / f"{number}.txt").write_text(FILLER[2000 * number :][:2000])
    with closing(manager_of(loaded)) as manager:
        project = (projects := Projects(manager)).create("", "Home", [str(folder)])
        command = [sys.executable, ROOT / "app.py", "projects", "add", "Home", "--model", "demo"]

        def done():
            with opened(project) as index:
                return index.passage_count + index.rows("SELECT embedded FROM state")[0][0]

        kept = 0
        for _ in range(3):
            with subprocess.Popen(command) as process:
                while done() == kept and process.poll() is None:
                    time.sleep(0.001)
                process.send_signal(signal.SIGKILL)
            assert done() > kept
            kept = done()
        assert projects.indexer.status(project).progress
        projects.indexer.catch_up(project, silent)
        assert passages_of(project) == passages_of(indexed(projects, folder, "Whole"))
    with opened(project) as index:
        assert index.rows("SELECT count(*) FROM vectors") == [(index.passage_count,)]
        assert index.rows("PRAGMA integrity_check") == [("ok",)]
