"""Continuous batching. Jobs join and leave between steps; each step writes for all, and reads a little."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch

from core.engine.job import Job
from core.errors import MemoryRanOutError, MullError, UnavailableError
from core.logs import log
from core.models.base import Run

MAX_RUNNING, MAX_WAITING = 8, 256


class Pace(NamedTuple):
    chunk: int  # prompt tokens in a step: about as long as Stop and other users should wait
    drafts: int  # drafted tokens in a step, over all jobs
    running: int = MAX_RUNNING  # sequences that are written at once


CPU_PACE, GPU_PACE = Pace(192, 11), Pace(2048, 32)


class Scheduler:
    """Any thread may `add`; one thread calls `step`."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._waiting: list[Job] = []
        self._running: list[Job] = []
        self._lock = threading.Lock()

    @property
    def jobs(self) -> list[Job]:
        with self._lock:
            return [job for job in (*self._running, *self._waiting) if not job.done]

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    def add(self, job: Job) -> None:
        with self._lock:
            if len(self._waiting) >= MAX_WAITING:
                raise UnavailableError(f"{MAX_WAITING} requests are waiting already: try again shortly.")
            if (ahead := len(self._running) + len(self._waiting) - self._pace.running) >= 0:
                job.wait_at(ahead + 1)
            self._waiting.append(job)

    @torch.inference_mode()
    def step(self) -> None:
        for job in self.jobs:
            with _failing(job):
                job.end_if_unwanted()
        for job in self._admit():
            with _failing(job):
                job.start()
        scheduled = self._schedule()
        for model in dict.fromkeys(job.model for job in scheduled):  # each mix of adapters is a model of its own
            batch = {job: runs for job, runs in scheduled.items() if job.model is model}
            with _failing(*batch):
                outputs = iter(model.step([run for runs in batch.values() for run in runs]))
                for job, runs in batch.items():
                    with _failing(job):
                        job.take(runs, list(islice(outputs, len(runs))))

    def _admit(self) -> list[Job]:
        """A free place goes to the owner who holds fewest, then to such a party, then to whoever came first."""
        with self._lock:
            for job in (job for job in (*self._running, *self._waiting) if job.done):
                job.release()
            self._running, self._waiting = (
                [job for job in jobs if not job.done] for jobs in (self._running, self._waiting)
            )
            before = len(self._running)
            while self._waiting:
                owners = Counter(job.owner for job in self._running for _ in range(job.places))
                parties = Counter(job.party for job in self._running)
                queue = sorted(self._waiting, key=lambda job: (owners[job.owner], parties[job.party]))
                if owners.total() + queue[0].places > self._pace.running:
                    for place, job in enumerate(queue, 1):
                        job.wait_at(place)
                    break
                self._running.append(queue[0])
                self._waiting.remove(queue[0])
            return self._running[before:]

    def _schedule(self) -> dict[Job, list[Run]]:
        """Every writer, and about one chunk's worth of readers. A reader that has had its turn goes to the back."""
        jobs, runs, room, served = [job for job in self._running if not job.done], {}, self._pace.chunk, set()
        # A batch uses the idle arithmetic that drafts would.
        drafts = self._pace.drafts // sum(job.width for job in jobs) ** 2 if jobs else 0
        for job in jobs:
            if job.reading and room <= 0:
                continue
            with _failing(job):
                if own := job.next_runs(drafts):
                    runs[job] = own
                if job.reading:
                    room -= len(own[0].chunk.tokens) if own else room
                    served.add(job)
        self._running = sorted(self._running, key=lambda job: job in served)
        return runs


@contextlib.contextmanager
def _failing(*jobs: Job) -> Iterator[None]:
    """A failure ends these jobs with a message, and never the engine."""
    try:
        yield
    except Exception as error:
        for job in jobs:
            job.fail(explained(error))


def explained(error: Exception) -> MullError:
    if isinstance(error, MullError):
        return error
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
        return MemoryRanOutError()
    log.error("A reply failed", exc_info=error)
    return MullError(f"The model failed ({type(error).__name__}): try again; the server's log has the details.")
