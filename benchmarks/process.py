"""A Mull in a process of its own."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2
import psutil

APP = (sys.executable, str(Path(__file__).parent.parent / "app.py"))


def free_port() -> int:
    """Below the ports that the system hands out, which any connection may take before the server does."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := 20_000 + secrets.randbelow(12_000))):
            return port


def healthy(address: str) -> bool:
    try:
        return httpx2.get(f"{address}/health").status_code == 200
    except httpx2.TransportError:
        return False


@dataclass(frozen=True)
class Running:
    address: str
    process: subprocess.Popen[bytes]
    log: Path

    @property
    def megabytes(self) -> float:
        return psutil.Process(self.process.pid).memory_info().rss / 10**6

    def cap_memory(self, more: int) -> None:
        """It may take this many bytes beyond what it holds now. Linux only."""
        process = psutil.Process(self.process.pid)
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + more, psutil.RLIM_INFINITY))


@contextmanager
def running(
    command: Sequence[str] = APP, environment: Mapping[str, str] = os.environ, folder: Path | None = None, **more: str
) -> Iterator[Running]:
    """On the demo model and a new `MULL_HOME`, unless `more` variables say otherwise. Returns once it answers."""
    with tempfile.TemporaryDirectory() as scratch, (log := Path(scratch) / "log").open("wb") as file:
        port = free_port()
        own = {"MULL_HOME": scratch, "MULL_MODEL": "demo", "MULL_NO_BROWSER": "1", "MULL_PORT": str(port)}
        if "SPACE_ID" in more:  # which is to bring its own settings
            own = {"MULL_HOME": scratch, "GRADIO_SERVER_NAME": "127.0.0.1", "GRADIO_SERVER_PORT": str(port)}
        variables = {**environment, **own, **more}
        with subprocess.Popen(command, cwd=folder, env=variables, stdout=file, stderr=file) as process:
            try:
                deadline = time.monotonic() + 300
                while not healthy(address := f"http://127.0.0.1:{port}"):
                    assert process.poll() is None and time.monotonic() < deadline
                    time.sleep(0.2)
                yield Running(address, process, log)
            except Exception:
                print(log.read_text(), file=sys.stderr)
                raise
            finally:
                with suppress(psutil.Error):
                    for child in psutil.Process(process.pid).children(recursive=True):  # as ZeroGPU's worker
                        with suppress(psutil.Error):
                            child.kill()
                process.kill()
