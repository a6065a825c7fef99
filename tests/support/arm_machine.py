"""An Arm machine in a folder: QEMU, Debian's Python for arm64, and Mull's dependencies. It needs apt, but not root."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).parent.parent.parent
TORCH = ["torch==2.9.1", "torchvision==0.24.1"]  # later wheels for Arm need gigabytes of CUDA


@dataclass(frozen=True)
class Machine:
    folder: Path

    @classmethod
    def fetched(cls, folder):
        machine = cls(folder)
        if not (folder / "ready").exists():
            unpack(folder / "host", ["qemu-user-static"])
            unpack(
                folder / "root",
                ["python3", "libstdc++6", "libgomp1"],
                "APT::Architecture=arm64",
                "APT::Architectures=arm64",
            )
            machine._install_packages()
            (folder / "ready").touch()
        return machine

    def python(self, processor):
        """The command that starts Python on one of QEMU's processors."""
        root = self.folder / "root"
        qemu = [self.folder / "host/usr/bin/qemu-aarch64-static", "-cpu", processor, "-L", root]
        return [*qemu, "-E", f"PYTHONPATH={self.folder / 'packages'}", root / "usr/bin/python3"]

    def _install_packages(self):
        asked = [*self.python("cortex-a72"), "-c", "import platform; print(platform.python_version())"]
        version = subprocess.check_output(asked, text=True).strip()
        pins = [line for line in (PROJECT / "constraints.txt").read_text().splitlines() if not line.startswith("torch")]
        (self.folder / "constraints.txt").write_text("\n".join(pins))
        install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--target", self.folder / "packages"]
        install += ["--python-platform=aarch64-manylinux_2_36", f"--python-version={version}"]
        install += ["--constraint", self.folder / "constraints.txt", "--requirement", PROJECT / "pyproject.toml"]
        subprocess.run([*install, *TORCH, "hypothesis", "pytest", "pytest-xdist"], check=True)


def unpack(root, packages, *settings):
    """Puts Debian's packages, with all that they need, into `root`."""
    state = root.with_name(f"{root.name}-apt")
    for name in ("lists/partial", "archives/partial"):
        (state / name).mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    settings = [f"Dir::State={state}", f"Dir::State::status={state}/status", f"Dir::Cache={state}", *settings]
    apt = ["apt-get", "-qq", *(f"-o{setting}" for setting in settings)]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *packages], check=True)
    for package in (state / "archives").glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, root], check=True)
