"""The install script; and the wheel, installed outside the checkout beside the dependencies that are here already."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import httpx2
import pytest

from benchmarks.process import running
from tests.support.calling import GREETING
from tests.support.commands import ROOT


@pytest.mark.process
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


PRETENDER = """#!/bin/sh
case $1$2 in
    -c*) exec {real} -c "import sys; sys.version_info = {version}; $2" ;;
    -mvenv) mkdir -p .venv/bin && cp "$0" .venv/bin/python ;;
    -mpip | -muv) echo "$*" >> calls; [ "$2" != "$FAILING" ] ;;
    *) exec {real} "$@" ;;
esac
"""


def pretend_python(path, version):
    """It answers the script's question as that version would. Its pip and uv only note their calls."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(PRETENDER.format(real=sys.executable, version=version))
    path.chmod(0o700)


@pytest.fixture
def install(tmp_path):
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    programs = tmp_path / "bin"
    pretend_python(programs / "python3", (3, 14, 2))
    for name in ("bash", "dirname", "mkdir", "cp"):
        (programs / name).symlink_to(shutil.which(name))

    def run(**variables):
        """The result's `calls` are those of this run."""
        (tmp_path / "calls").write_text("")
        environment = {"PATH": programs, **variables}
        result = subprocess.run([tmp_path / "scripts/install"], env=environment, capture_output=True, text=True)
        result.calls = (tmp_path / "calls").read_text()
        return result

    return run


@pytest.mark.parametrize("left_over", [False, True])
def test_the_script_picks_a_python_that_has_wheels(tmp_path, install, left_over):
    pretend_python(tmp_path / "bin/python3", (3, 15, 0))
    if left_over:  # by an install that failed
        pretend_python(tmp_path / ".venv/bin/python", (3, 15, 0))
    refused = install()
    assert refused.returncode == 1 and "Python 3.11 to 3.14" in refused.stderr
    pretend_python(tmp_path / "bin/python3.14", (3, 14, 2))
    assert install().returncode == 0
    assert "(3, 14, 2)" in (tmp_path / ".venv/bin/python").read_text()


def test_uv_chooses_pytorch_before_pip_installs_the_rest_and_only_once(install):
    first = install()
    assert re.search(r"-m uv .*--torch-backend=auto .* torch torchvision\n-m pip .*--editable \.\n", first.calls)
    assert (first.returncode, first.stdout) == (0, "")
    assert install().calls == ""


def test_without_pytorchs_index_the_build_from_pypi_is_taken_unless_another_was_named(install):
    named = install(FAILING="uv", MULL_TORCH="cu126")
    assert named.returncode == 1 and "cu126 build could not be installed" in named.stderr
    left_open = install(FAILING="uv")
    assert left_open.returncode == 0 and "PyPI's is taken" in left_open.stderr and "--editable" in left_open.calls


def test_a_named_build_replaces_the_installed_one_and_is_kept(install):
    assert "-m uv" not in install(MULL_TORCH="pypi").calls
    assert install().calls == ""
    assert re.search(r"uninstall .*torch.*--torch-backend=cpu", install(MULL_TORCH="cpu").calls, re.DOTALL)


def test_an_install_that_failed_is_tried_again(install):
    assert install(FAILING="pip").returncode == 1
    assert "--editable" in install().calls
