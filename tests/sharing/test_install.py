"""The wheel, installed outside the checkout beside the dependencies that are here already."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import httpx2

from benchmarks.process import running
from tests.api.calling import GREETING
from tests.test_cli import ROOT


def test_the_wheel_serves_and_answers_and_writes_nothing_beside_itself(tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "data")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, source], check=True)
    shutil.rmtree(source)
    venv.create(own := tmp_path / "venv", symlinks=True)
    subprocess.run([*pip, "--python", own, "install", "--no-deps", *tmp_path.glob("mull-*.whl")], check=True)
    (packages,) = own.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # its own .pth files are not read
    (empty := tmp_path / "empty").mkdir()
    before, mull = set(own.rglob("*")), str(own / "bin" / "mull")
    environment = os.environ | {"PYTHONPATH": "", "PATH": "", "PYTHONDONTWRITEBYTECODE": "1"}  # and so no compiler
    environment.pop("NUMBA_CACHE_DIR")
    with running([mull], environment, empty, MULL_HOME=environment["MULL_HOME"]) as server:
        assert "window.mull = " in httpx2.get(server.address).text
        assert httpx2.get(f"{server.address}/examples/cat.jpg").is_success
    asked = subprocess.run([mull, "ask", "Hello", "--model", "demo"], cwd=empty, env=environment, capture_output=True)
    assert asked.stdout.decode() == GREETING + "\n"
    assert set(own.rglob("*")) == before and not list(empty.iterdir())
