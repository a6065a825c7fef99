"""One person's runs, dropped files and suites, in a folder of their own."""

import contextlib
import hashlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel

from core.bench.corrections import CorrectionStore, content_of
from core.bench.inputs import files_in
from core.bench.records import Case, CaseDraft, EarlierTurn, Journal, RunRecord, record_path
from core.bench.suite_files import RawCase
from core.bench.suites import SUFFIXES, cases_of, read_suite
from core.media.notation import written_choices
from core.request.errors import RequestError
from core.request.request import Attachment
from core.system.paths import ASSETS, erase_idle, home, moved_into, replacing, tag_of

EXAMPLE = ASSETS / "suite" / "shapes.csv"
CLEARED = ".cleared"
UNUSED_SECONDS = 24 * 3600  # files that were dropped and never run are then erased


class Suite(BaseModel):
    format: Literal[1] = 1
    name: str
    cases: list[CaseDraft]
    """Every edit is kept, so some may not be fit to run yet."""

    @property
    def revision(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    def checked(self) -> list[Case]:
        """Give the cases to run, or name each that is not fit to."""
        try:
            return cases_of(RawCase(f"Case {number}", case.model_dump()) for number, case in enumerate(self.cases, 1))
        except ValueError as error:
            raise RequestError(f"{error}.") from error


class BenchService:
    """A tray is a folder of dropped files. A suite is a tray with cases.

    Runs refer to the files of a tray, so a file there is never replaced.
    """

    def __init__(self, folder: Path, *, expires: bool = False) -> None:
        self.folder = folder
        self._runs = folder / "runs"
        self._trays = folder / "files"
        self._expires = expires
        self.corrections = CorrectionStore(folder)

    def _inside(self, folder: Path, name: str, what: str) -> Path:
        if not re.fullmatch("[0-9a-f]{32}", name) or not (folder / name).is_dir():
            cause = "expired, as all that is unused does here" if self._expires else "been deleted in another window"
            raise RequestError(f"This {what} is gone; it may have {cause}. Start a new one.")
        return folder / name

    def note_use(self, run: str, folder: str) -> None:
        """Put off the expiry of a run, and of the tray in which its files are."""
        if self._expires:
            for path in (record_path(self.rows(run)), folder, self.corrections.path):
                with contextlib.suppress(FileNotFoundError):
                    os.utime(path)

    def new_run(self) -> str:
        (self._runs / (name := uuid.uuid4().hex)).mkdir(parents=True, mode=0o700)
        return name

    def rows(self, run: str) -> Path:
        return self._inside(self._runs, run, "run") / "results.jsonl"

    def records(self) -> dict[str, RunRecord]:
        """The latest first."""
        found = {}
        for folder in self._runs.glob("*"):
            with contextlib.suppress(RequestError):
                found[folder.name] = RunRecord.read(record_path(self.rows(folder.name)))
        return dict(sorted(found.items(), key=lambda item: -item[1].started))

    def earlier(self, record: RunRecord) -> dict[str, RunRecord]:
        """The whole runs of the same suite before this one."""
        return {
            name: other
            for name, other in (self.records() if record.plan.suite else {}).items()
            if other.plan.suite == record.plan.suite and other.started < record.started and other.done == other.total
        }

    def delete_run(self, run: str) -> None:
        """With the corrections of the files that no other run has."""
        records = self.records()
        record = records.pop(run, None)
        if record and (orphans := self._contents(run, record) & self.corrections.read().files.keys()):
            self.corrections.forget(orphans.difference(*(self._contents(*other) for other in records.items())))
        shutil.rmtree(self.rows(run).parent)
        self.sweep(Path(record.plan.folder) if record else None)

    def _contents(self, run: str, record: RunRecord) -> set[str]:
        entries = Journal(self.rows(run)).entries if record.plan.kind == "batch" else {}
        return {content_of(record.plan, case, entry.sha256) for (_, case), entry in entries.items()}

    def clear_tray(self, tray: str) -> None:
        """Erases its files. If a run still needs them, they only stay out of the form when that run is opened."""
        (self.tray(tray) / CLEARED).touch()
        self.sweep(self.tray(tray).resolve())

    def new_tray(self) -> str:
        (self._trays / (name := uuid.uuid4().hex)).mkdir(parents=True, mode=0o700)
        return name

    def tray(self, name: str) -> Path:
        return self._inside(self._trays, name, "set of files")

    def tray_at(self, folder: str) -> str | None:
        return Path(folder).name if Path(folder).parent == self._trays.resolve() else None

    @contextlib.contextmanager
    def arriving(self, tray: str) -> Iterator[Path]:
        """Give a hidden file to write and then `keep`."""
        partial = self.tray(tray) / f".{uuid.uuid4().hex}"
        try:
            yield partial
        finally:
            partial.unlink(missing_ok=True)

    def keep(self, tray: str, path: str, arrived: Path) -> str:
        """Put a file at the path that a page names, and give the path that it got."""
        return moved_into(self.tray(tray), path, arrived)

    def _lock(self, tray: str) -> FileLock:
        return FileLock(self.tray(tray) / ".lock")

    def sweep(self, freed: Path | None = None) -> None:
        """Erase the trays that nothing uses: the old ones, and the one just `freed`."""
        used = {Path(record.plan.folder) for record in self.records().values()}
        for tray in self._trays.resolve().glob("*"):
            old = tray == freed or tray.stat().st_mtime < time.time() - UNUSED_SECONDS
            if old and tray not in used and not (tray / ".suite.json").exists():
                shutil.rmtree(tray)

    def suites(self) -> dict[str, Suite]:
        found = {path.parent.name: self.suite(path.parent.name) for path in self._trays.glob("*/.suite.json")}
        return dict(sorted(found.items(), key=lambda item: item[1].name.casefold()))

    def free_name(self, word: str) -> str:
        """Returns the word with the first number that makes it no suite's name."""
        taken = {suite.name for suite in self.suites().values()}
        return next(name for number in count(1) if (name := f"{word} {number}") not in taken)

    def suite(self, tray: str) -> Suite:
        try:
            return Suite.model_validate_json((self.tray(tray) / ".suite.json").read_bytes())
        except (OSError, ValueError) as error:
            raise RequestError(f"The suite in {self.tray(tray)} cannot be read: mend or delete that folder.") from error

    def save_suite(self, tray: str, suite: Suite) -> None:
        with replacing(self.tray(tray) / ".suite.json") as partial:
            partial.write_text(suite.model_dump_json(indent=1), "utf-8")

    def edit_suite(self, tray: str, suite: Suite, revision: str) -> None:
        """Save the edits that were made to the suite as it stood at `revision`."""
        with self._lock(tray):
            if self.suite(tray).revision != revision:
                raise RequestError("This suite was changed elsewhere, so these edits were not saved: reload to see it.")
            self.save_suite(tray, suite)

    def delete_suite(self, tray: str) -> None:
        """With its runs."""
        folder = self.tray(tray)
        for name, record in self.records().items():
            if record.plan.suite == tray:
                shutil.rmtree(self.rows(name).parent)
        shutil.rmtree(folder)

    def import_suite(self, tray: str) -> None:
        """From the one file of cases among those dropped. Paths become relative to the tray."""
        folder = self.tray(tray)
        problems = []
        found = {}
        for path in (path for path in files_in(folder) if path.lower().endswith(SUFFIXES)):
            try:
                found[path] = read_suite(folder / path)
            except RequestError as error:
                problems.append(str(error))
        if len(found) > 1:
            raise RequestError(f"Several files hold cases ({', '.join(found)}): drop one of them, with its media.")
        if not found:
            raise RequestError(
                "\n".join(problems) or "None of these holds cases: drop a CSV, Excel or JSON Lines file too."
            )
        ((path, cases),) = found.items()
        (folder / path).unlink()
        listed = set(files_in(folder))
        for at, case in enumerate(cases):
            if (file := str(PurePosixPath(path).parent / case.file.replace("\\", "/"))) in listed:
                cases[at] = case.model_copy(update={"file": file})
        self.save_suite(tray, Suite(name=PurePosixPath(path).stem, cases=list(cases)))

    def add_example(self) -> str:
        shutil.copytree(
            EXAMPLE.parent, self.tray(tray := self.new_tray()), dirs_exist_ok=True, copy_function=shutil.copyfile
        )
        self.import_suite(tray)
        return tray

    def add_case(self, name: str, turns: Sequence[tuple[str, Sequence[Attachment], str]]) -> None:
        """Add a conversation to the suite of this name, which is made if need be.

        Each turn is a question, its files and its answer. The last turn's answer is what the case expects.
        """
        question, _, expected = turns[-1]
        (case,) = cases_of([RawCase("The case was not saved", {"question": question, "expected": expected})])
        tray = next((tray for tray, suite in self.suites().items() if suite.name == name), None)
        if not tray:
            self.save_suite(tray := self.new_tray(), Suite(name=name, cases=[]))
        *earlier, last = (
            EarlierTurn(file=" | ".join(self.copy_in(tray, file) for file in files), question=text, answer=answer)
            for text, files, answer in turns
        )
        with self._lock(tray):
            suite = self.suite(tray)
            suite.cases.append(case.model_copy(update={"file": last.file, "earlier_turns": tuple(earlier)}))
            self.save_suite(tray, suite)

    def copy_in(self, tray: str, attachment: Attachment) -> str:
        """Copy an attachment to a tray, and give what a case calls it."""
        safe = re.sub(r"[\\/|#\0]", "_", attachment.name).lstrip(". ")[-100:] or "file"
        with self.arriving(tray) as partial:
            with attachment.open() as source, partial.open("wb") as copy:
                shutil.copyfileobj(source, copy)
            path = self.keep(tray, f"{attachment.digest[:8]}/{safe}", partial)
        return path + written_choices(attachment)


def bench_service_of(owner: str, root: Path | None = None, *, expires: bool = False) -> BenchService:
    return BenchService((root or home()) / "bench" / (tag_of(owner) if owner else "local"), expires=expires)


def expire_bench_services(root: Path, before: float) -> None:
    """Erase everyone's idle runs and trays."""
    erase_idle(root / "bench", "*/*/*", before)
