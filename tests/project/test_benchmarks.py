"""The servers that tests and benchmarks start leave nothing running."""

import sys

import psutil

from benchmarks.process import running
from tests.support.servers import eventually

WITH_A_WORKER = """
import subprocess, sys, time
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
time.sleep(60)
"""


def test_a_servers_workers_end_with_it(monkeypatch):
    monkeypatch.setattr("benchmarks.process.healthy", lambda _: True)
    with running([sys.executable, "-c", WITH_A_WORKER]) as server:
        parent = psutil.Process(server.process.pid)
        eventually(parent.children)
        (worker,) = parent.children()
    eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, 5)
