"""Tells other Mulls of this user which model files a process runs, so that none of them deletes those."""

import json
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from core.system.paths import scratch


class Claim:
    """It lies in the process's scratch folder, whose lock says whether the process still runs."""

    def __init__(self) -> None:
        self._name = f"model-{uuid.uuid4().hex}.json"

    def set(self, paths: Iterable[str]) -> None:
        with suppress(OSError):
            (scratch() / self._name).write_text(json.dumps(list(paths)), "utf-8")


def files_in_use() -> set[Path]:
    found: set[Path] = set()
    for claim in scratch().parent.glob("mull-*/model-*.json"):
        with suppress(OSError, ValueError):  # it is another user's, or is being written
            try:
                with FileLock(claim.with_name("lock"), blocking=False):
                    pass
            except Timeout:
                found.update(map(Path, json.loads(claim.read_bytes())))
    return found
