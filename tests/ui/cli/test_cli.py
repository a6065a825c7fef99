"""The command line, and the files that start Mull."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.commands import ROOT, mull
from tests.support.pdfs import write_pdf
from tests.support.toy import MEDIA, Q8_0


def test_ask_prints_the_answer_and_the_thinking_apart():
    result = mull("ask", "Which way does it move?", MEDIA / "blue-up.mp4", "--model", "demo")
    assert (result.exit_code, result.stdout) == (0, "It moves up.\n")
    assert "A blue shape goes up." in result.stderr


def test_flags_beat_the_environment_wherever_they_stand():
    assert mull("ask", "Hello", MULL_MODEL="demo").stdout == "Hello! How can I help?\n"
    result = mull("--model", "demo", "ask", "Hello", "--no-think", MULL_MODEL="nothing")
    assert result.stdout == "Hello! How can I help?\n"
    assert "greets" not in result.stderr


def test_ask_takes_a_scan(tmp_path):
    scan = write_pdf(tmp_path / "scan.pdf", MEDIA / "red-top.png", size=(600, 480))
    assert mull("ask", "Describe the picture.", scan, MULL_MODEL="demo").stdout == "A red shape at the top.\n"


def test_models_are_listed_fetched_and_chosen(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path))
    hub.add("own/toy", {"toy-Q8_0.gguf": Q8_0})
    assert "toy-Q8_0 is on this machine" in mull("models", "download", "own/toy:Q8_0").stderr
    assert mull("models", "add", Q8_0.parent).exit_code == mull("models", "use", "own/toy:Q8_0").exit_code == 0
    assert "There is no file or folder" in mull("models", "use", "nothing").stderr
    listed = mull("models").stdout
    assert re.search(r"own/toy:Q8_0 +\d MB +chosen", listed) and str(Q8_0) in listed and "Qwen/Qwen3.5-9B" in listed
    assert "No mmproj file was found for toy-Q8_0" in mull("ask", "Hello").stderr
    assert mull("models", "remove", Q8_0.parent).exit_code == 0 and str(Q8_0) not in mull("models").stdout
    hub.repositories.clear()
    shutil.rmtree(tmp_path / "hub")
    assert "in place of the model chosen last" in mull("ask", "Hello").stderr


def test_what_a_killed_process_left_is_erased_by_the_next(tmp_path):
    def scratch_of(ending):
        script = f"import os; from core.system.paths import scratch; print(scratch(), flush=True); {ending}"
        run = subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | {"TMPDIR": str(tmp_path)}
        )
        return Path(run.stdout.strip())

    assert scratch_of("os._exit(9)").parent == tmp_path and len(list(tmp_path.iterdir())) == 1
    assert scratch_of("").parent == tmp_path and not list(tmp_path.iterdir())


def test_limits_are_told():
    assert "token limit" in mull("ask", "Hello", "--max-tokens", 2, MULL_MODEL="demo").stderr
    assert "reached its budget" in mull("ask", "Think hard.", "--thinking-budget", 5, MULL_MODEL="demo").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ask", "Hello", "--model", "nothing.gguf"], "There is no file or folder nothing.gguf"),
        (["ask", "Hello", "nothing.png"], "nothing.png cannot be opened"),
        (["ask", MEDIA / "red-top.png", "What is it?"], "The question goes first"),
        (["--device", "gpu"], "use auto, cpu, cuda"),
        (["--pack", "5"], "use 8 or 4"),
        (["ask", " "], "The question is empty"),
        (["--threads", "0"], "--threads cannot be 0"),
        (["--dtype", "int3"], "--dtype cannot be int3"),
        (["--sampling", "hot"], "not valid JSON"),
        (["--sampling", '{"top_p": 2}'], "--sampling top_p cannot be 2"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    result = mull(*arguments, MULL_MODEL="demo")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --port" in mull("--port", taken.getsockname()[1], "--model", "demo").stderr


def test_the_page_does_not_wait_for_pytorch():
    code = "import sys, ui.cli.commands, ui.server; print({'torch', 'transformers', 'numba'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_a_spaces_files_are_in_step():
    listed = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert listed == [line for line in needed if not line.startswith("mcp>")]
    front = dict(line.split(": ", 1) for line in (ROOT / "README.md").read_text().split("---\n")[1].splitlines())
    assert (front["sdk"], front["app_file"]) == ("gradio", "app.py")
    assert f"gradio=={front['sdk_version']}\n" in (ROOT / "constraints.txt").read_text()
