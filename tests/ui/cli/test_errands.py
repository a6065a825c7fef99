"""The terminal's commands and `mull mcp`, by themselves and through a Mull that is running."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import anyio
import pytest
from mcp import Client, StdioServerParameters

from core.chats.store import ChatStore
from tests.support.commands import ROOT, mull, python
from tests.support.models import SMOLVLM, fetched
from tests.support.projects import write_folder
from tests.support.scripted import FOREVER
from tests.support.servers import eventually, manager_of, served
from tests.support.toy import ANSWERS, MEDIA, MEETING

ROW = next(row for row in ANSWERS if "image" in row and "picture_tokens" not in row)
PICTURE = MEDIA / ROW["image"]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("MULL_MODEL", "demo")
    return tmp_path / "home"


@pytest.fixture
def running(loaded):
    with served(manager := manager_of(loaded)):
        yield manager


def test_ask_uses_the_mull_that_is_running_and_imports_no_engine(running, home):
    code = f"""
import atexit, os, sys, app
atexit.register(lambda: print(sorted(sys.modules.keys() & ["numpy", "core.engine"])))
os.chdir({str(MEDIA)!r})
sys.argv[1:] = ["ask", {ROW["question"]!r}, {PICTURE.name!r}, "--no-think"]
app.main()
"""
    assert python("-c", code) == f"{ROW['answer']}\n[]\n"
    assert "gone.png" in mull("ask", "What?", "gone.png").stderr
    assert os.name != "posix" or (home / "running.json").stat().st_mode & 0o077 == 0


def test_a_reply_ends_with_its_command_even_while_nothing_is_shown(loaded, script, home):
    script.say(f"a</think><tool_call>\n<function=search_files>\n<parameter=words>\n{FOREVER}", pause=0.01)
    (notes := home.with_name("a.txt")).write_text("Words.")
    with served(manager := manager_of(replace(loaded, model=script, identity="scripted"))):
        with subprocess.Popen([sys.executable, ROOT / "app.py", "ask", "What?", notes, "--look-again"]) as command:
            eventually(lambda: script.steps > 60)
            command.kill()
        eventually(lambda: not manager.engine.inner.under_way, 5)


def test_other_settings_or_a_stale_address_mean_a_model_of_its_own(running, home, monkeypatch):
    monkeypatch.setattr(running, "lease", None)
    assert mull("ask", ROW["question"], PICTURE, "--context", 900).stdout == f"{ROW['answer']}\n"
    (home / "running.json").write_text('{"address": "gone", "key": "00"}')
    assert mull("ask", ROW["question"], PICTURE).stdout == f"{ROW['answer']}\n"


@pytest.mark.parametrize("is_running", [False, True])
def test_a_chat_takes_files_survives_slips_and_is_kept(request, home, is_running):
    if is_running:
        request.getfixturevalue("running")
    typed = f"/what\n/attach gone.png\n/attach '{PICTURE}'\n{ROW['question']}\n/think off\nHello\n"
    first = mull("chat", input=typed)
    assert first.stdout.startswith(f"{ROW['answer']}\n") and first.exit_code == 0
    assert all(words in first.stderr for words in ("/model NAME", "no file gone.png", ROW["reasoning"]))
    assert ROW["answer"] in mull("chat", "--continue", input="Hel\\\nlo\n/new\nHello\n/quit\nunread\n").stderr
    with closing(ChatStore(home / "chats")) as store:
        new, old = (store.chat("", chat.id).branch for chat in store.listed(""))
    assert ([turn.question for turn in old], len(new)) == ([ROW["question"], "Hello", "Hel\nlo"], 1)
    assert [bool(turn.reply.reasoning) for turn in old[:2]] == [True, False]


@pytest.mark.download
def test_transcribe_writes_text_or_subtitles_and_overwrites_nothing(tmp_path):
    fetched("openai/whisper-base")
    words = mull("transcribe", f"{MEETING}#t=0,8").stdout.split()
    assert mull("transcribe", f"{MEETING}#t=0,8", "--out", out := tmp_path / "a.srt").exit_code == 0
    assert len(words) > 8 and "-->" in out.read_text() and words[1] in out.read_text()
    assert "there already" in mull("transcribe", MEETING, "--out", out).stderr
    assert "no sound" in mull("transcribe", PICTURE).stderr


def called(folder, *calls, **environment):
    """Each call's result, and the progress that was reported."""
    arguments = [str(ROOT / "app.py"), "mcp", "--media-folder", str(folder)]
    progress = []

    async def note(*told):
        progress.append(told)

    async def session():
        server = StdioServerParameters(command=sys.executable, args=arguments, env=os.environ | environment)
        async with Client(server) as client:
            return [await client.call_tool(name, given, progress_callback=note) for name, given in calls]

    return [(result.is_error, result.content[0].text) for result in anyio.run(session)], progress


def test_an_agent_looks_and_reads_only_within_its_folders(running, tmp_path):
    (folder := tmp_path / "open").mkdir()
    shutil.copy(PICTURE, folder)
    (folder / "a.txt").write_text("The key is under the mat.")
    (tmp_path / "open-secret.txt").write_text("secret")
    (folder / "link.txt").symlink_to(tmp_path / "open-secret.txt")
    outside = ["../open-secret.txt", "link.txt", str(tmp_path / "open-secret.txt"), str(tmp_path / "absent")]
    (seen, text, wrong, *refused), progress = called(
        folder,
        ("look", {"path": PICTURE.name, "question": ROW["question"], "region": [0, 0, 1000, 1000]}),
        ("read", {"path": str(folder / "a.txt")}),
        ("transcribe", {"path": "a.txt"}),
        *(("read", {"path": path}) for path in outside),
    )
    assert seen == (False, ROW["answer"]) and "under the mat" in text[1] and "no sound" in wrong[1]
    assert all(is_error and "outside the folders" in message for is_error, message in refused)
    assert any("is looking at" in message for _, _, message in progress)


def test_an_agent_searches_only_what_lies_in_its_folders(quick_encoders, running, tmp_path):
    folder = write_folder(tmp_path / "folder")
    (other := tmp_path / "other").mkdir()
    for name, path in (("Home", folder), ("Other", other)):
        mull("projects", "add", name, path)
    searches = (("search", {"project": name, "query": "ferry rent"}) for name in ("Home", "Other"))
    ((_, found), refused), _ = called(folder / "papers", *searches)
    assert {hit["path"] for hit in json.loads(found)} == {str(folder / "papers/lease.pdf")}
    assert refused[0] and "--project" in refused[1]


@pytest.mark.download
def test_an_agent_reads_a_scanned_page(tmp_path):
    from PIL import Image, ImageDraw

    fetched(SMOLVLM)
    pages = [Image.new("RGB", (800, 500), "white") for _ in range(2)]
    for page, words in zip(pages, ("Nothing to see", "The invoice is due in March"), strict=True):
        ImageDraw.Draw(page).text((60, 200), words, "black", font_size=48)
    pages[0].save(tmp_path / "scan.pdf", save_all=True, append_images=pages[1:])
    ((is_error, text),), _ = called(tmp_path, ("read", {"path": "scan.pdf", "pages": 2}), MULL_VISION_MODEL=SMOLVLM)
    assert not is_error and "due in march" in text.lower() and "Nothing" not in text
