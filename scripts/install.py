"""Make .venv hold Mull's dependencies, unless it already does: python scripts/install.py [dev]

MULL_TORCH names the build of PyTorch: auto (the default), one of uv's backends such as cpu or cu126, or pypi.
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
TORCH_BUILD = VENV / "torch-build"  # the last one that was asked for
# Numba and PyTorch have wheels only for these. With any other Python, pip would try to compile them.
SUITS = "import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 14))"
HAS_CUDA = "import sys, torch; sys.exit(torch.version.cuda is None)"
CONSTRAINTS = ("--constraint", "constraints.txt")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def read(record: Path) -> str:
    return record.read_text() if record.exists() else ""


def succeeds(*command: str | Path, quietly: bool = False) -> bool:
    """Nothing goes to standard output, which may be a pipe that waits for Mull's answer."""
    output = subprocess.DEVNULL if quietly else sys.stderr
    try:
        return subprocess.run(command, cwd=ROOT, stdout=output, stderr=output).returncode == 0
    except OSError:
        return False


def pip_installs(*arguments: str) -> bool:
    return succeeds(PYTHON, "-m", "pip", "install", "--quiet", *CONSTRAINTS, *arguments)


def make_environment() -> None:
    if succeeds(PYTHON, "-c", f"import pip; {SUITS}", quietly=True):
        return
    for python in candidate_pythons():
        if succeeds(*python, "-c", SUITS, quietly=True):
            if not succeeds(*python, "-m", "venv", "--clear", VENV):
                sys.exit("Python could not make .venv. On Debian and Ubuntu, install python3-venv.")
            return
    sys.exit("Mull needs Python 3.11 to 3.14, and found none of them: install one, or set PYTHON to its path.")


def candidate_pythons() -> list[list[str]]:
    if named := os.environ.get("PYTHON"):
        return [[named]]
    versions = ("3.14", "3.13", "3.12", "3.11")
    if sys.platform == "win32":
        return [[sys.executable], *(["py", f"-{version}"] for version in versions)]
    return [["python3"], *([f"python{version}"] for version in versions)]


def install_torch(build: str) -> None:
    """PyPI has one build for each system: 5 GB with CUDA on Linux, and none with it on Windows. uv knows the others."""
    if read(TORCH_BUILD) not in ("", build):
        succeeds(PYTHON, "-m", "pip", "uninstall", "--quiet", "--yes", "torch", "torchvision")
    if build == "pypi" or sys.platform == "darwin":
        return
    uv = [str(PYTHON), "-m", "uv", "pip", "install", "--python", str(PYTHON), f"--torch-backend={build}", *CONSTRAINTS]
    if pip_installs("uv") and succeeds(*uv, "torch", "torchvision"):
        return
    if build != "auto":
        sys.exit(f"PyTorch's {build} build could not be installed: check MULL_TORCH, or set it to pypi.")
    say("PyTorch's own index gave no build for this machine, so PyPI's is taken. On Linux, that is about 5 GB more.")


def install(extras: str, build: str) -> None:
    make_environment()
    say("Installing into .venv. The first time, this takes a few minutes.")
    install_torch(build)
    TORCH_BUILD.write_text(build)
    if not pip_installs("--editable", f".[{extras}]" if extras else "."):
        sys.exit(
            "The install failed. If pip found no wheel: "
            "Intel Macs, Windows on Arm and Linux with glibc below 2.31 lack some."
        )
    if sys.platform == "win32" and succeeds(PYTHON, "-c", HAS_CUDA, quietly=True):
        pip_installs("triton-windows")  # without it Mull still runs, and says what is missing


def main() -> None:
    extras = sys.argv[1] if len(sys.argv) > 1 else ""
    inputs = [os.fsencode(ROOT), *((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))]
    wanted = hashlib.sha256(b"".join(inputs)).hexdigest()
    stamps = [VENV / "installed", VENV / f"installed-{extras}"] if extras else [VENV / "installed"]
    build = os.environ.get("MULL_TORCH") or read(TORCH_BUILD) or "auto"
    if read(stamps[-1]) != wanted or read(TORCH_BUILD) != build:
        stamps[-1].unlink(missing_ok=True)
        install(extras, build)
        for stamp in stamps:
            stamp.write_text(wanted)


if __name__ == "__main__":
    main()
