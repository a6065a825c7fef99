"""A run's rows, as JSON Lines. Each is on disk as soon as it is known, and memory holds only where it lies."""

import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from core.bench.records import Row
from core.request.errors import RequestError
from core.system.paths import replacing

Slot = tuple[int, str]  # the variant, and the case
_ALWAYS = {"file", "answer", "reasoning", "error", "variant"}


class Entry(NamedTuple):
    offset: int
    file: str
    key: str
    sha256: str
    failed: bool  # with an error
    passed: bool | None
    seconds: float


def line_of(row: Row) -> bytes:
    given = _ALWAYS | row.model_dump(exclude_defaults=True).keys()
    return row.model_dump_json(include=given).encode() + b"\n"


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()
        self.entries: dict[Slot, Entry] = {}
        """A later row takes the place of an earlier."""
        self._read()

    def _read(self) -> None:
        entries = {}
        self._end = 0
        with ExitStack() as stack:
            for number, line in enumerate(stack.enter_context(self.path.open("rb")) if self.path.exists() else (), 1):
                if text := line.strip().removeprefix(b"\xef\xbb\xbf"):
                    try:
                        row = Row.model_validate_json(text)
                    except ValidationError as error:
                        if not line.endswith(b"\n") and b'{"file":'.startswith(text[:8]) and not _is_json(text):
                            break  # the process died as it wrote this
                        raise RequestError(
                            f"Line {number} of {self.path} is no row of Mull's: name another file, or delete it."
                        ) from error
                    entries[row.variant, row.case] = _entry(row, self._end + line.index(text))
                self._end += len(line)
        self.entries = entries

    def add(self, rows: Iterable[Row]) -> None:
        with self._lock, self.path.open("a+b") as file:
            file.truncate(self._end)
            file.seek(max(self._end - 1, 0))
            end = self._end
            added = {}
            if file.read(1) not in (b"", b"\n"):
                end += file.write(b"\n")
            for row in rows:
                added[row.variant, row.case] = _entry(row, end)
                end += file.write(line_of(row))
            file.flush()
            os.fsync(file.fileno())
            self.entries.update(added)
            self._end = end

    def row(self, slot: Slot) -> Row | None:
        with self._lock:
            return Row.model_validate_json(self._line(slot)) if slot in self.entries else None

    def rows(self, slots: Iterable[Slot] | None = None) -> Iterator[Row]:
        return filter(None, map(self.row, list(self.entries) if slots is None else slots))

    def set_aside(self, stale: Callable[[Slot, Entry], bool]) -> int:
        """Rows that no longer belong go to the end of a file beside this one. Gives their number."""
        with self._lock:
            if gone := {slot for slot, entry in self.entries.items() if stale(slot, entry)}:
                with self.old.open("ab") as old:
                    old.writelines(self._line(slot) for slot in self.entries if slot in gone)
                self.rewrite([slot for slot in self.entries if slot not in gone])
            return len(gone)

    @property
    def old(self) -> Path:
        return self.path.with_name(f"{self.path.name}.old")

    def rewrite(self, slots: Iterable[Slot]) -> None:
        """With only these rows, in this order."""
        with self._lock:
            with replacing(self.path) as partial, partial.open("wb") as file:
                file.writelines(self._line(slot) for slot in slots if slot in self.entries)
                file.flush()
                os.fsync(file.fileno())
            self._read()

    def _line(self, slot: Slot) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.entries[slot].offset)
            return file.readline().strip() + b"\n"


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _entry(row: Row, offset: int) -> Entry:
    return Entry(offset, row.file, row.key, row.sha256, row.error is not None, row.passed, row.seconds)
