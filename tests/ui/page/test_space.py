"""The staged files as a ZeroGPU Space, with the real `spaces` package, a stand-in for its scheduler, and no GPU."""

import os
import shutil
import subprocess
import sys
from tempfile import TemporaryDirectory

import pytest
from playwright.sync_api import expect

from benchmarks.process import running
from tests.support.commands import mull
from tests.support.hub import Handler, http_server
from tests.support.page import describe
from tests.support.space import SPACE, added_by_the_builder, card

# ZeroGPU's process would start CUDA and move the weights there.
WITHOUT_A_GPU = """
import runpy, spaces.zero.torch as zero
zero.init = zero.move = lambda *_, **__: None
runpy.run_path("app.py", run_name="__main__")
"""


@pytest.fixture
def staged(tmp_path):
    mull("space", "own/demo", "--model", "demo", "--dtype", "float32", "--dry-run", "--stage", tmp_path / "staged")
    return tmp_path / "staged"


@pytest.fixture(
    params=[
        pytest.param("these packages", marks=pytest.mark.process),
        pytest.param("the builder's", marks=pytest.mark.space),
    ]
)
def python(request, staged):
    if request.param == "these packages":
        yield sys.executable
        return
    name = f"python{card(staged, 'python_version')}"
    base = shutil.which(name) or pytest.skip(f"needs {name} on the PATH")
    environment = os.environ | {"PYTHONPATH": ""}
    with TemporaryDirectory() as folder:  # pytest would keep its gigabytes
        subprocess.run([base, "-m", "venv", folder], env=environment, check=True)
        install = [f"{folder}/bin/pip", "install", "--no-compile", "-r", "requirements.txt"]
        subprocess.run([*install, *added_by_the_builder(staged)], cwd=staged, env=environment, check=True)
        yield f"{folder}/bin/python"


def test_the_staged_files_run_on_zero_gpu(visit, staged, python, tmp_path):
    calls = []

    class Scheduler(Handler):
        def do_POST(self):
            calls.append(path := self.path.partition("?")[0])
            spent = path == "/schedule" and calls.count(path) > 2
            granted = {"idle": True, "nvidiaIndex": 0, "nvidiaUUID": "GPU-0", "allowToken": "t"}
            self.send_json(*((429, {"left": 0, "wait": 60}) if spent else (200, granted)))

    (tmp_path / "cgroup").write_text("0::/space\n")
    clean = {"HOME": str(tmp_path), "NUMBA_CACHE_DIR": os.environ["NUMBA_CACHE_DIR"], "OMP_WAIT_POLICY": "PASSIVE"}
    clean |= {"PATH": os.defpath, "ZEROGPU_PROC_SELF_CGROUP_PATH": str(tmp_path / "cgroup")}
    with (
        http_server(Scheduler) as scheduler,
        running([python, "-c", WITHOUT_A_GPU], clean, staged, **SPACE, SPACES_ZERO_DEVICE_API_URL=scheduler) as space,
    ):
        chat = visit(space.address)
        expect(chat.page.locator("#chats .who")).to_contain_text("Only this browser sees")
        expect(chat.page.get_by_role("tab", name="Bench")).to_be_hidden()
        describe(chat)
        chat.page.get_by_role("button", name="New chat").click()
        expect(chat.questions).to_have_count(0)
        chat.ask("What is 2 + 3?")
        expect(chat.answer).to_have_text("It is 5.")
        chat.ask("Hello")
        expect(chat.end).to_contain_text("ZeroGPU gave no GPU: Space app has reached its GPU limit")
        chat.page.goto("about:blank")
        assert " failed" not in space.log.read_text()
    assert calls[0] == "/startup-report" and (calls.count("/schedule"), calls.count("/release")) == (3, 2)
    assert (staged / "core" / "__pycache__").exists()  # so it was these files that ran
