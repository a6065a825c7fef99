"""What a user can do with projects. In a Mull that is serving, a thread keeps their indexes up to date."""

import math
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from core.engine.manager import ModelManager
from core.projects import store
from core.projects.folders import Watcher, absent_folders, is_skipped
from core.projects.index import ORDER, DamagedError, IndexedFile, opened
from core.projects.indexer import RETRY_SECONDS, GiveWay, Indexer
from core.projects.search import Hit, Search
from core.projects.store import Project
from core.request.errors import MullError, RequestError
from core.request.events import Progress, Report, silent
from core.sharing.policy import Policy
from core.system.logs import log
from core.system.paths import moved_into, replacing

SCAN_SECONDS = 300  # even a watched folder is gone through so often, since a network drive tells of no changes
MAX_PROBLEMS = 200  # that are listed


@dataclass
class Results:
    hits: list[Hit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Projects:
    def __init__(self, manager: ModelManager, policy: Policy | None = None) -> None:
        self._manager = manager
        self.policy = policy or Policy()
        self.indexer = Indexer(manager)
        self.on_indexed: Callable[[Project], None] = lambda _: None
        self._unscanned = dict[str, None]()  # the ids of projects, and folders that have changed
        self._jobs = dict[str, Callable[[Report], None]]()
        self._wake = threading.Event()
        self._closed = False
        self._has_yielded = False  # to a change, since the latest whole turn
        self._thread: threading.Thread | None = None

    def of(self, owner: str | None) -> list[Project]:
        """A shared server offers none that has folders: they were named for one person's eyes."""
        found = store.projects_of(owner) if self.policy.has_projects else []
        return [project for project in found if self.policy.own_machine or not project.folders]

    def find(self, owner: str, name: str) -> Project | None:
        """By its name or its id."""
        return next((project for project in self.of(owner) if store.is_named(project, name)), None) if name else None

    def named(self, owner: str, name: str) -> Project:
        if project := self.find(owner, name):
            return project
        names = ", ".join(project.name for project in self.of(owner))
        cure = (
            f"there are {names}" if names else "make one in the Projects tab, or with `mull projects add NAME FOLDER`"
        )
        cure += ". Its name comes first, and then any folder" * ("/" in name or "\\" in name)
        raise RequestError(f"There is no project named {name[: store.MAX_NAME]}: {cure}.")

    def create(self, owner: str, name: str, folders: Sequence[str] = ()) -> Project:
        with store.changing(store.new_project(owner, name), is_new=True) as project:
            project.folders = list(dict.fromkeys(map(self._folder, folders)))
        return self._changed(project)

    def change(self, project: Project, name: str | None = None, instructions: str | None = None) -> Project:
        with store.changing(project) as project:
            project.name = project.name if name is None else name
            project.instructions = project.instructions if instructions is None else instructions
        if instructions is not None:
            self._manager.forget(project.id)
            self.on_indexed(project)
        return self._changed(project)

    def add_folder(self, project: Project, typed: str) -> Project:
        with store.changing(project) as project:
            project.folders = list(dict.fromkeys([*project.folders, self._folder(typed)]))
        return self._changed(project)

    def _folder(self, typed: str) -> str:
        if not self.policy.own_machine:
            raise RequestError("On a shared server nobody can name a folder: add files instead.")
        if not (path := store.typed_path(typed)).is_dir():
            raise RequestError(f"{typed} is a file: name its folder, or add it as a file.")
        return str(path)

    @contextmanager
    def adding(self, project: Project, name: str) -> Iterator[Path]:
        """Gives a hidden file to write, which then becomes the project's own copy."""
        if any(map(is_skipped, name.split("/"))):
            raise RequestError(f"{name} is named as a hidden or temporary file: rename it.")
        try:
            with replacing(arrived := project.home / f".{time.time_ns()}") as partial:
                yield partial
            moved_into(project.uploads, name, arrived)
        except OSError as error:
            raise MullError(f"{name} cannot be saved ({error.strerror}): check its name, and the disk.") from error
        finally:
            arrived.unlink(missing_ok=True)
        self._changed(project)

    def add_file(self, project: Project, path: Path) -> None:
        with self.adding(project, path.name) as partial:
            shutil.copyfile(path, partial)

    def uploads(self, project: Project) -> list[str]:
        files = (path for path in project.uploads.rglob("[!.]*") if path.is_file())
        return sorted(path.relative_to(project.uploads).as_posix() for path in files)

    def remove(self, project: Project, name: str) -> Project:
        """A folder, by its path, or a file that was added. What was made of it is erased before this returns."""
        if name in project.folders:
            with store.changing(project) as project:
                project.folders = [folder for folder in project.folders if folder != name]
        elif name in self.uploads(project):
            (project.uploads / name).unlink()
        else:
            raise RequestError(f"{name} is none of the folders or added files of {project.name}.")
        self.indexer.scan(project)
        return self._changed(project)

    def delete(self, project: Project) -> None:
        store.erase(project)
        self._manager.forget(project.id)
        self._changed(project)

    def try_again(self, project: Project) -> None:
        self.indexer.scan(project, retries=True)
        self._changed(project)

    def problems(self, project: Project) -> list[tuple[str, str]]:
        with opened(project) as index:
            return index.problems(MAX_PROBLEMS)

    def file_with(self, project: Project, digest: str) -> IndexedFile | None:
        with opened(project) as index:
            return index.file_with(digest)

    def search(
        self,
        project: Project,
        query: str,
        most: int,
        report: Report = silent,
        *,
        within: Sequence[Path] | None = None,
        each_page_once: bool = True,
    ) -> Results:
        results = Results()
        with self.indexer.held_back(), opened(project) as index:
            search = Search(index, self._manager.encoders, project.owner, report, results.notes.append)
            results.hits = search.hits(query, most, within, each_page_once=each_page_once)
            if absent_folders(project):
                results.notes.append(f"A folder of {project.name} cannot be opened, and was left out.")
            if left := self.indexer.what_is_left(index):
                cure = "" if self._thread else f" To finish, run: mull projects add {project.name!r}"
                results.notes.append(f"{project.name} is not all indexed yet. Still to do: {left}.{cure}")
        return results

    def refreshed(self, project: Project) -> Project:
        """For a command. Where no thread follows the folders, changes are noted now."""
        if not self._thread:
            self.indexer.scan(project)
        return project

    # In the background

    def start(self) -> None:
        self._thread = threading.Thread(target=self._work_until_closed, name="indexer", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        if self._thread:
            self._thread.join()
        self.indexer.claim.release()

    def when_quiet(self, key: str, job: Callable[[Report], None]) -> None:
        """It goes before any indexing, and replaces one of that key. Its `report` raises if it must give way."""
        self._jobs[key] = job
        self._wake.set()

    def _changed(self, project: Project) -> Project:
        self.indexer.changes[project.owner] += 1
        self._mark([project.id])
        return project

    def _mark(self, changed: Sequence[str] | set[str]) -> None:
        self._unscanned.update(dict.fromkeys(changed))
        self._wake.set()

    def _report(self, _: Progress) -> None:
        if self._unscanned and not self._has_yielded:  # only once, or a busy folder would let no picture be finished
            self._has_yielded = True
            raise GiveWay
        if self._closed or self.indexer.must_give_way:
            raise GiveWay

    def _work_until_closed(self) -> None:
        if self.policy.has_projects:
            store.finish_erasing()
        watcher = Watcher([], self._mark)
        scanned = dict[str, float]()
        while not self._closed:
            self._wake.clear()
            try:
                projects = self.of(None)
                folders = sorted(
                    {own for project in projects for own in {*project.folders} - {*absent_folders(project)}}
                )
                if folders != watcher.folders:
                    watcher.stop()
                    watcher = Watcher(folders, self._mark)
                wait = self._work_on(projects, scanned)
            except Exception:  # if this thread ended, nothing would be indexed again
                log.exception("Indexing failed")
                wait = RETRY_SECONDS
            self._wake.wait(wait)
        watcher.stop()

    def _work_on(self, projects: Sequence[Project], scanned: dict[str, float]) -> float:
        """Gives a turn to the project with the cheapest work. Returns the seconds until there may be more."""
        if self._manager.status.progress or self.indexer.must_give_way:  # a model that loads goes first too
            for project in projects:
                if self._unscanned.pop(project.id, True) is None:  # its user has just changed it, and is watching
                    with suppress(MullError):
                        self.indexer.scan(project)
            return 0.2
        changed = {self._unscanned.pop(key, None) or key for key in list(self._unscanned)}
        ranked = []
        for project in projects:
            try:
                is_due = time.monotonic() > scanned.get(project.id, -math.inf) + SCAN_SECONDS
                if is_due or changed & {project.id, *project.folders}:
                    self.indexer.scan(project)
                    scanned[project.id] = time.monotonic()
                if work := self.indexer.next_work(project):
                    ranked.append((ORDER.index(work), project))
            except DamagedError:
                self._mark([project.id])
            except MullError as error:
                log.warning(error) if project.exists else None
        for key, job in list(self._jobs.items()):
            with suppress(GiveWay):
                try:
                    with suppress(MullError):
                        job(self._report)
                except Exception:
                    log.exception("A project could not be read ahead")
                self._jobs.pop(key) if self._jobs[key] is job else None
        failed = 0
        for _, project in sorted(ranked, key=lambda own: own[0]):
            try:
                if self.indexer.take_turn(project, self._report):
                    self._has_yielded = False
                    if not self.indexer.status(project).progress:
                        self.on_indexed(project)
                    return 0
            except DamagedError:
                self._mark([project.id])
            except MullError as error:  # its disk is full, or it has just been deleted
                log.warning(error) if project.exists else None
                failed += 1
        return 0.2 if failed < len(ranked) or self._jobs else RETRY_SECONDS
