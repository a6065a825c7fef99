"""One person's runs, dropped files and suites, in a folder of their own."""

import contextlib
import re
import shutil
import time
import uuid
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Literal

from pydantic import BaseModel

from core.attachment import Attachment
from core.errors import RequestError
from core.paths import ASSETS, erase_idle, home, replacing, tag_of
from core.trials.inputs import files_in
from core.trials.records import Case, Record
from core.trials.run import record_path
from core.trials.suites import SUFFIXES, read_suite

EXAMPLE = ASSETS / "suite" / "shapes.csv"
MOST_LEVELS = 32
UNUSED_SECONDS = 24 * 3600  # files that were dropped and never run are then erased


class Suite(BaseModel):
    format: Literal[1] = 1
    name: str
    cases: list[Case]


class Workshop:
    """A tray is a folder of dropped files. A suite is a tray with cases."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._runs, self._trays = folder, folder / "runs", folder / "files"

    def new_run(self) -> str:
        (self._runs / (name := uuid.uuid4().hex)).mkdir(parents=True, mode=0o700)
        return name

    def rows(self, run: str) -> Path:
        return _inside(self._runs, run, "run") / "results.jsonl"

    def records(self) -> dict[str, Record]:
        """The latest first."""
        found = {}
        for folder in self._runs.glob("*"):
            with contextlib.suppress(RequestError):
                found[folder.name] = Record.read(record_path(self.rows(folder.name)))
        return dict(sorted(found.items(), key=lambda item: -item[1].started))

    def earlier(self, record: Record) -> dict[str, Record]:
        """The whole runs of the same suite before this one."""
        return {
            name: own
            for name, own in (self.records() if record.plan.suite else {}).items()
            if own.plan.suite == record.plan.suite and own.started < record.started and own.done == own.total
        }

    def delete_run(self, run: str) -> None:
        record = self.records().get(run)
        shutil.rmtree(self.rows(run).parent)
        self.sweep(Path(record.plan.folder) if record else None)

    def new_tray(self) -> str:
        (self._trays / (name := uuid.uuid4().hex)).mkdir(parents=True, mode=0o700)
        return name

    def tray(self, name: str) -> Path:
        return _inside(self._trays, name, "set of files")

    def tray_at(self, folder: str) -> str | None:
        return Path(folder).name if Path(folder).parent == self._trays.resolve() else None

    def place_for(self, tray: str, path: str) -> Path:
        """For a file that a page names."""
        parts = PurePosixPath(path.replace("\\", "/").lstrip("/")).parts
        target = self.tray(tray).joinpath(*parts)
        if (
            not 0 < len(parts) <= MOST_LEVELS
            or any(part.startswith(".") or "\0" in part for part in parts)
            or not target.is_relative_to(self.tray(tray))
        ):
            raise RequestError(f"{path} is not a name that Mull can keep: rename it.")
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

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

    def suite(self, tray: str) -> Suite:
        try:
            return Suite.model_validate_json((self.tray(tray) / ".suite.json").read_bytes())
        except (OSError, ValueError) as error:
            raise RequestError(f"The suite in {self.tray(tray)} cannot be read: mend or delete that folder.") from error

    def save_suite(self, tray: str, suite: Suite) -> None:
        with replacing(self.tray(tray) / ".suite.json") as partial:
            partial.write_text(suite.model_dump_json(indent=1), "utf-8")

    def delete_suite(self, tray: str) -> None:
        """With its runs."""
        folder = self.tray(tray)
        for name, record in self.records().items():
            if record.plan.suite == tray:
                shutil.rmtree(self.rows(name).parent)
        shutil.rmtree(folder)

    def import_suite(self, tray: str) -> None:
        """From the one file of cases among those dropped. Paths become relative to the tray."""
        folder, problems, found = self.tray(tray), [], {}
        for path in (path for path in files_in(folder) if path.lower().endswith(SUFFIXES)):
            try:
                found[path] = read_suite(folder / path)
            except RequestError as error:
                problems.append(error)
        if len(found) > 1:
            raise RequestError(f"Several files hold cases ({', '.join(found)}): drop one of them, with its media.")
        if not found:
            raise (
                problems[0]
                if problems
                else RequestError("None of these holds cases: drop a CSV, Excel or JSON Lines file too.")
            )
        ((path, cases),) = found.items()
        (folder / path).unlink()
        listed = set(files_in(folder))
        for at, case in enumerate(cases):
            if (own := str(PurePosixPath(path).parent / case.file.replace("\\", "/"))) in listed:
                cases[at] = case.model_copy(update={"file": own})
        self.save_suite(tray, Suite(name=PurePosixPath(path).stem, cases=cases))

    def add_example(self) -> str:
        shutil.copytree(
            EXAMPLE.parent, self.tray(tray := self.new_tray()), dirs_exist_ok=True, copy_function=shutil.copyfile
        )
        self.import_suite(tray)
        return tray

    def add_case(self, name: str, case: Case, attachments: Sequence[Attachment]) -> None:
        """To the suite of this name, which is made if need be."""
        suites = self.suites()
        tray = next((tray for tray, suite in suites.items() if suite.name == name), None) or self.new_tray()
        names = []
        for own in attachments:
            safe = re.sub(r"[\\/|#\0]", "_", own.name).lstrip(". ")[-100:] or "file"
            with own.open() as source, self.place_for(tray, path := f"{own.digest[:8]}/{safe}").open("wb") as copy:
                shutil.copyfileobj(source, copy)
            names.append(path + ("#t={:.3f},{:.3f}".format(*own.span) if own.span else ""))
        cases = [*(suites[tray].cases if tray in suites else []), case.model_copy(update={"file": " | ".join(names)})]
        self.save_suite(tray, Suite(name=name, cases=cases))


def workshop_of(owner: str, root: Path | None = None) -> Workshop:
    return Workshop((root or home()) / "bench" / (tag_of(owner) if owner else "local"))


def expire_workshops(root: Path, before: float) -> None:
    """Erase everyone's idle runs and trays."""
    erase_idle(root / "bench", "*/*/*", before)


def _inside(folder: Path, name: str, what: str) -> Path:
    if not re.fullmatch("[0-9a-f]{32}", name) or not (folder / name).is_dir():
        raise RequestError(f"This {what} is gone; it may have been deleted in another window. Start a new one.")
    return folder / name
