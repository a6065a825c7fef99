"""The install script; and the wheel, installed outside the checkout beside the dependencies that are here already."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import httpx2
import pytest

from benchmarks.process import running
from tests.api.calling import GREETING
from tests.test_cli import ROOT


@pytest.mark.long
def test_the_wheel_serves_and_answers_and_writes_nothing_beside_itself(tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "data", "node_modules")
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
    code = "import mull; print(mull.ask('Hello', model='demo'))"
    imported = subprocess.run([own / "bin" / "python", "-c", code], cwd=empty, env=environment, capture_output=True)
    assert imported.stdout == asked.stdout and (packages / "mull" / "py.typed").exists()
    assert set(own.rglob("*")) == before and not list(empty.iterdir())


def pretend_python(path, version):
    """It answers the script's question as that version would, and makes an environment whose pip does nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"""#!/bin/sh
case $1 in
    -c) exec {sys.executable} -c "import sys; sys.version_info = {version}; $2" ;;
    -m) mkdir -p .venv/bin && cp "$0" .venv/bin/python && cp "$0" .venv/bin/pip ;;
esac
""")
    path.chmod(0o700)


@pytest.mark.skipif(sys.platform == "win32", reason="needs bash")
@pytest.mark.parametrize("left_over", [False, True])
def test_the_script_picks_a_python_that_has_wheels(tmp_path, left_over):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    programs = tmp_path / "bin"
    pretend_python(programs / "python3", (3, 15, 0))
    for name in ("bash", "dirname", "cat", "cksum", "tee", "mkdir", "cp"):
        (programs / name).symlink_to(shutil.which(name))
    if left_over:  # by an install that failed
        for name in ("python", "pip"):
            pretend_python(tmp_path / ".venv/bin" / name, (3, 15, 0))

    def install():
        return subprocess.run([tmp_path / "scripts/install"], env={"PATH": programs}, capture_output=True, text=True)

    refused = install()
    assert refused.returncode == 1 and "Python 3.11 to 3.14" in refused.stderr
    pretend_python(programs / "python3.14", (3, 14, 2))
    assert install().returncode == 0
    assert "(3, 14, 2)" in (tmp_path / ".venv/bin/python").read_text()
