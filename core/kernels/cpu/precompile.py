"""Compile the kernels in processes of their own, which can run while a model downloads.

They leave the machine code in the cache on disk. If they fail, each kernel is compiled at its first use instead.
"""

import os
import shutil
import subprocess
import sys
import threading
import time
from collections import deque
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout
from gguf import GGMLQuantizationType as Kind

from core.kernels.check import checks_for
from core.kernels.cpu.jit import cache_folder, machine_tag
from core.kernels.threads import available_cores
from core.request.events import Progress, Report
from core.system.logs import log
from core.system.paths import ASSETS

STAGE = "Compiling kernels for this processor, once"
MAX_PROCESSES = 3
CACHE_BYTES = 20_000_000  # more than the kernels take


def _finished_mark() -> Path:
    return cache_folder() / f"compiled-{machine_tag()}"


def check_record() -> Path:
    """The file that lists the checks which these kernels have passed on this processor."""
    return cache_folder() / f"checked-{machine_tag()}"


class _Compilation:
    """Each process prints the share that is done, a line at a time. They share the work through locks."""

    def __init__(self) -> None:
        self.fraction = 0.0
        count = min(available_cores(), MAX_PROCESSES)
        self.followers = [threading.Thread(target=self._run, name="compiler", daemon=True) for _ in range(count)]
        for follower in self.followers:
            follower.start()

    def _run(self) -> None:
        search_path = os.pathsep.join(filter(None, [str(ASSETS.parent), os.environ.get("PYTHONPATH")]))
        try:
            with subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                env=os.environ | {"PYTHONPATH": search_path},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            ) as process:
                for line in process.stdout or ():
                    self.fraction = max(self.fraction, float(line))
        except (OSError, ValueError) as error:
            log.warning("The kernels could not be compiled ahead (%s).", error)
        else:
            if process.returncode > 0:  # rather than ended by a signal, as at Ctrl-C
                log.warning("Compiling the kernels ahead failed. `python -m %s` shows why.", __name__)


def _cache_has_room() -> bool:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(cache_folder(), os.W_OK) and shutil.disk_usage(cache_folder()).free > CACHE_BYTES


@cache
def start_compiling() -> _Compilation | None:
    """Returns at once; None if there is nothing to do."""
    return _Compilation() if not _finished_mark().exists() and _cache_has_room() else None


def wait_for_kernels(report: Report) -> None:
    compilation = start_compiling()
    while compilation and any(follower.is_alive() for follower in compilation.followers):
        report(Progress(STAGE, compilation.fraction))
        time.sleep(0.2)


def _compile_all() -> None:
    """The self-check's computations call every kernel."""
    from core.kernels.cpu.backend import CpuBackend

    checks = checks_for([Kind.F16, Kind.Q8_0]).values()
    waiting = deque(enumerate(checks))
    while waiting:
        number, check = waiting.popleft()
        try:
            with FileLock(cache_folder() / f"compiling-{number}", timeout=0.2):
                check(CpuBackend())
        except Timeout:  # another Mull is compiling this one, which can then be read from the cache
            waiting.append((number, check))
        print(1 - len(waiting) / len(checks), flush=True)  # which also ends this process if Mull has gone
    _finished_mark().touch()


if __name__ == "__main__":
    _compile_all()
