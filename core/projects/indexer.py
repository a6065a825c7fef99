"""Work through what is left to index, cheapest first, and only while no model is writing a reply."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
from filelock import Timeout

from core.engine.eyes import usual_question
from core.engine.manager import ModelManager
from core.media.documents import contents_of, forget
from core.media.formats import document_of
from core.media.sections import counted
from core.media.storyboard import lines_of
from core.projects import passages
from core.projects.claim import EmbedderClaim
from core.projects.folders import absent_folders, entries_of
from core.projects.following import follow
from core.projects.index import ORDER, DamagedError, Index, IndexedFile, Passage, Task, Work, opened
from core.projects.store import Project, as_stored
from core.request.errors import LoadError, MediaError, MullError, NoVisionError, UnavailableError, memory_explained
from core.request.events import Progress, Report, time_left
from core.request.groups import Speed
from core.request.request import Attachment, Request
from core.speech.listener import Transcripts
from core.system.logs import log

PARTY = "indexer"  # of its requests, to which it does not give way
QUIET_SECONDS = 2  # after a reply, since a tool's next step or another question may follow
TURN_SECONDS = 1  # for one project, before the others and the folders are looked at again
RETRY_SECONDS = 60  # after a model could not be had
BATCH = 32  # passages that are embedded at once
OVERLAP_SECONDS = 5  # between the stretches of a recording, so that no word is cut in both
MAX_TRIES = 3
_FIRST_GUESS: dict[Work, float] = {"read": 0.1, "embed": 0.02, "hear": 0.1, "scenes": 0.02, "look": 15, "glance": 15}
_STAGES = {
    "read": ("Reading", "file"),
    "embed": ("Working out the meaning of", "passage"),
    "hear": ("Listening to", "recording"),
    "scenes": ("Finding the scenes of", "video"),
    "look": ("Looking at", "picture"),
    "glance": ("Looking at the pictures in", "page"),
}


class GiveWay(BaseException):
    """Ends a task, which is taken up again later. It passes the handlers that report a failure."""


@dataclass(frozen=True)
class IndexStatus:
    files: int
    unreadable: int
    progress: Progress | None  # None once there is nothing that can be done
    notices: list[str]


class Indexer:
    """Any thread may have it work. The project's lock keeps two from doing the same."""

    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager
        self.changes = defaultdict[str, int](int)  # by owner; it rises with any progress
        self.claim = EmbedderClaim()
        self._last_reply = 0.0
        self._searches = 0
        self._counting = threading.Lock()
        self._scanning = defaultdict[str, threading.Lock](threading.Lock)
        self._put_off: dict[Work, tuple[float, MullError]] = {}
        self._pace = {work: np.array([3 * guess, 3.0]) for work, guess in _FIRST_GUESS.items()}  # seconds, amount
        self._spent = defaultdict[str, float](float)  # seconds, by project, since it was last up to date

    @property
    def must_give_way(self) -> bool:
        jobs = (job for slot in self._manager.pool.slots for job in getattr(slot.engine, "jobs", ()))
        if self._searches or any(job.party[1] != PARTY for job in jobs):
            self._last_reply = time.monotonic()
        return time.monotonic() - self._last_reply < QUIET_SECONDS

    def activity(self, owner: str) -> object:
        """Differs whenever the status of one of the owner's projects may."""
        return self.changes.get(owner), bool(self._spent) and self.must_give_way

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """For a search, which is no reply, and yet someone waits for it."""
        with self._counting:
            self._searches += 1
        try:
            yield
        finally:
            with self._counting:
                self._searches -= 1

    def scan(self, project: Project, *, retries: bool = False) -> None:
        """Takes note of new, changed, moved and deleted files. With `retries`, what has failed is tried again."""
        with suppress(DamagedError), opened(project) as index:
            if retries:
                self._put_off.clear()
                index.try_again()
            index.counts()  # which finds damage
        with self._scanning[project.id], opened(project := as_stored(project)) as index:  # a folder may have gone since
            absent = absent_folders(project)
            if follow(index, entries_of(project, absent), [os.fsencode(folder) for folder in absent]):
                self._erased(project, index)
        self.changes[project.owner] += 1

    def _erased(self, project: Project, index: Index) -> None:
        index.empty_the_log()
        self._manager.forget(project.id)

    def left(self, index: Index) -> tuple[dict[Work, tuple[int, float]], dict[Work, tuple[int, MullError]]]:
        """The work that can be done now, with its count and amount, and that which waits, with its count and cause."""
        left = index.left(name := self._manager.encoders.embedder_name)
        causes = {work: error for work, (until, error) in self._put_off.copy().items() if until > time.monotonic()}
        if (other := index.embedder) not in ("", name) and self.claim.is_anothers(other):
            advice = f"Stop it, or give both the same --embedding-model: it has {other}."
            causes["embed"] = UnavailableError("Another Mull is running with another embedder.", advice=advice)
        waiting = {work: (count, causes[work]) for work, (count, _) in left.items() if work in causes}
        return {work: own for work, own in left.items() if work not in waiting}, waiting

    def next_work(self, project: Project) -> Work | None:
        """The cheapest that can be done now."""
        with opened(project) as index:
            work = next(iter(self.left(index)[0]), None)
        if work:
            self._spent.setdefault(project.id, 0)
        elif self._spent.pop(project.id, None) is not None:  # another Mull has done it
            self.changes[project.owner] += 1
        return work

    def what_is_left(self, index: Index) -> str:
        left = index.left(self._manager.encoders.embedder_name)
        return ", ".join(
            f"{_STAGES[work][0].lower()} {counted(own[0], _STAGES[work][1])}" for work, own in left.items()
        )

    def lacks_a_model(self, project: Project) -> bool:
        with opened(project) as index:
            return bool(self.left(index)[1])

    def status(self, project: Project, *, advised: bool = True) -> IndexStatus:
        with opened(project) as index:
            files, unreadable = index.counts()
            ready, waiting = self.left(index)
        notices = [
            f"{folder} cannot be opened: connect its drive, or if it has moved, add it anew."
            for folder in absent_folders(project)
        ]
        for work, (count, error) in waiting.items():
            verb, noun = _STAGES[work]
            notices.append(f"{verb} {counted(count, noun)} has to wait. {error.with_advice if advised else error}")
        if not ready:
            return IndexStatus(files, unreadable, None, notices)
        seconds = sum(float(np.divide(*self._pace[work])) * _units(work, *own) for work, own in ready.items())
        work, (count, _) = next(iter(ready.items()))
        verb, noun = _STAGES[work]
        stage = "Paused while Mull answers" if self.must_give_way else f"{verb} {counted(count, noun)}"
        stage = "Waiting for the model to load" if self._manager.loads and self._manager.status.progress else stage
        left = "" if work == "read" else time_left(seconds)  # until a file is read, nobody knows what is in it
        spent = self._spent[project.id]
        progress = Progress(", ".join(filter(None, [stage, left])), spent / (spent + seconds + 1e-9))
        return IndexStatus(files, unreadable, progress, notices)

    def catch_up(self, project: Project, report: Report) -> IndexStatus:
        """Returns when all is done that can be. To stop, `report` may raise."""
        self.scan(project, retries=True)
        while (status := self.status(project)).progress:
            report(progress := status.progress)
            if not self.take_turn(project, lambda _: report(progress)):
                time.sleep(0.2)
        return status

    def take_turn(self, project: Project, report: Report) -> bool:
        """Returns False if it had to give way, to a reply or to another indexer."""

        def check(progress: Progress) -> None:
            report(progress)
            if self.must_give_way or not project.exists:
                raise GiveWay

        began = time.monotonic()
        try:
            with project.lock.acquire(blocking=False), opened(project) as index:
                while (ready := self.left(index)[0]) and time.monotonic() < began + TURN_SECONDS:
                    check(Progress(""))
                    self._timed(project, index, next(work for work in ORDER if work in ready), check)
                if not ready:
                    self._spent.pop(project.id, None)
        except (GiveWay, Timeout):
            return False
        finally:
            self.changes[project.owner] += 1
        return True

    def _timed(self, project: Project, index: Index, work: Work, report: Report) -> None:
        began = time.monotonic()
        try:
            amount = (
                self._embed(project, index, report) if work == "embed" else self._task(project, index, work, report)
            )
        except (UnavailableError, LoadError, NoVisionError) as error:
            self._put_off[work] = time.monotonic() + RETRY_SECONDS, error
            return
        seconds = time.monotonic() - began
        self._spent[project.id] += seconds
        self._pace[work] = 0.9 * self._pace[work] + (seconds, amount)

    def _embed(self, project: Project, index: Index, report: Report) -> float:
        embedder = self._manager.encoders.embedder(project.owner, report)
        if not (rows := index.unembedded(name := self._manager.encoders.embedder_name, BATCH)):
            return 0
        try:
            vectors = [own[0] for own, _ in embedder.embed([[text] for _, text in rows], None, cut=True)]
        except MullError as error:
            raise UnavailableError(str(error), advice=error.advice) from error
        self.claim.take(name)
        index.add_vectors(name, [passage for passage, _ in rows], np.array(vectors))
        return len(rows)

    def _task(self, project: Project, index: Index, work: Work, report: Report) -> float:
        if not (found := index.next_task(work)):
            return 0
        task, file = found
        if not file.is_unchanged and (work != "read" or not os.path.lexists(file.path)):
            self.scan(project)  # what is made of it now would not be of these bytes
            if index.next_task(work) != found or (work != "read" and index.next_task("read")):
                return 0
        anew = file._replace(digest="") if work == "read" else None
        outcome: tuple[list[Passage], list[Task]] = [], []
        problem = ""
        tries = index.count_try(task, 1)
        try:
            if tries > MAX_TRIES:  # or a file that crashes its decoder would do so at every start
                raise MediaError(f"Mull ended {MAX_TRIES} times while it read this: check the file.")
            with memory_explained(), _forgetting(file) as attachment:
                if work != "read":
                    outcome = self._made(project, task, file, report)
                elif attachment.digest == file.digest:
                    anew = None
                else:
                    contents = contents_of(attachment)
                    unit = document_of(attachment).place if contents.unit else ""
                    outcome = passages.read(attachment)
                    anew = file._replace(digest=attachment.digest, kind=contents.kind, unit=unit)
                    if not any(outcome):
                        problem = "It has no words and no picture."
        except (UnavailableError, LoadError, NoVisionError):
            raise
        except MullError as error:
            problem = str(error)
        except Exception as error:
            log.error("A project's file could not be read", exc_info=error)
            problem = f"Reading it failed ({type(error).__name__}): Mull's log has the details."
        finally:
            index.count_try(task, -1)
        if index.finish(task, *outcome, problem, anew):
            self._erased(project, index)
        return _units(work, 1, task.amount)

    def _made(
        self, project: Project, task: Task, file: IndexedFile, report: Report
    ) -> tuple[list[Passage], list[Task]]:
        attachment = file.attachment
        if task.work == "scenes":
            return [], passages.scenes_in(attachment)
        if task.work == "hear":
            assert task.seconds is not None and task.until is not None
            transcripts = Transcripts(self._manager.listener, project.owner)
            end = min(task.until + OVERLAP_SECONDS, contents_of(attachment).duration)
            stretch = transcripts.known_of(attachment.but(span=(task.seconds, end)), ())
            if not stretch.speech or stretch.speech.problem:
                stretch = stretch.but(speech=transcripts.listen(stretch, report, or_note=False))
            return passages.of_speech([line for line in lines_of(stretch) if line.start < task.until]), []
        if not self._manager.eyes.source():
            advice = "Download one, or name it with --vision-model."
            raise NoVisionError("No model here can see.", advice=advice)
        asker = replace(Request(owner=project.owner, party=PARTY), temporary=True, speed=Speed(cache_prompt=False))
        pictures = passages.pictures_at(attachment, file.kind, task.page, task.seconds)
        sights = [self._manager.eyes.look(own, usual_question(own), asker, report).text for own in pictures]
        where = task.page, task.seconds, task.until
        return [Passage(text, "seen", *where) for sight in sights for text in passages.cut(sight)], []


def _units(work: Work, count: int, amount: float) -> float:
    """A file's size says little about the time that it takes to read."""
    return count if work == "read" else amount


@contextmanager
def _forgetting(file: IndexedFile) -> Iterator[Attachment]:
    """So that memory does not grow with the folder. The attachment is hashed afresh."""
    attachment = replace(file.attachment)
    try:
        yield attachment
    finally:
        forget(attachment if "digest" in vars(attachment) else file.attachment)
