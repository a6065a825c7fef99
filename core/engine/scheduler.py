"""Continuous batching. Jobs join and leave between steps; each step writes a token for all and reads a little."""

import contextlib
import logging
from collections import deque
from collections.abc import Iterator

import torch

from core.engine.job import Job
from core.errors import MullError, UnavailableError
from core.models.base import Model, Run
from core.progress import Progress

MAX_RUNNING, MAX_WAITING = 8, 256
log = logging.getLogger("mull")


class Scheduler:
    """Any thread may `add`; one thread calls `step`."""

    def __init__(self, model: Model, chunk_tokens: int) -> None:
        self._model, self._chunk_tokens = model, chunk_tokens
        self._arriving, self._waiting, self._running = deque[Job](), deque[Job](), deque[Job]()

    @property
    def jobs(self) -> list[Job]:
        return [*self._running, *self._waiting, *self._arriving]

    def add(self, job: Job) -> None:
        if len(self._arriving) + len(self._waiting) >= MAX_WAITING:
            raise UnavailableError(f"{MAX_WAITING} requests are waiting already: try again shortly.")
        self._arriving.append(job)

    @torch.inference_mode()
    def step(self) -> None:
        self._admit()
        runs = self._schedule()
        with _failing(*runs):
            outputs = self._model.step(list(runs.values())) if runs else []
            for (job, run), output in zip(runs.items(), outputs, strict=True):
                if not job.stream.cancelled:
                    with _failing(job):
                        job.take(run, output)
        self._running = deque(job for job in self._running if not job.stream.done)

    def _admit(self) -> None:
        arrived = [self._arriving.popleft() for _ in range(len(self._arriving))]
        for job in (*self._running, *self._waiting, *arrived):
            if job.stream.cancelled:
                job.cancel()
        self._running = deque(job for job in self._running if not job.stream.done)
        self._waiting = deque(job for job in (*self._waiting, *arrived) if not job.stream.done)
        while self._waiting and len(self._running) < MAX_RUNNING:
            self._running.append(job := self._waiting.popleft())
            with _failing(job):
                job.start(self._model, self._chunk_tokens)
        for job in arrived:
            if not job.stream.events:
                job.stream.put(Progress("Waiting for other replies to finish"))

    def _schedule(self) -> dict[Job, Run]:
        """Every writer, and about one chunk's worth of readers. A reader that has had its turn goes to the back."""
        runs, room = {}, self._chunk_tokens
        for job in [job for job in self._running if not job.stream.done]:
            if job.reading and room <= 0:
                continue
            with _failing(job):
                if run := job.next_run():
                    runs[job] = run
                if job.reading:
                    room -= len(run.chunk.tokens) if run else room
                    self._running.remove(job)
                    self._running.append(job)
        return runs


@contextlib.contextmanager
def _failing(*jobs: Job) -> Iterator[None]:
    """A failure ends these jobs with a message, and never the engine."""
    try:
        yield
    except Exception as error:
        for job in jobs:
            job.stream.fail(_explained(error))


def _explained(error: Exception) -> MullError:
    if isinstance(error, MullError):
        return error
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
        return MullError("Memory ran out: lower the token budget for pictures and video, or start a shorter chat.")
    log.error("A reply failed", exc_info=error)
    return MullError(f"The model failed ({type(error).__name__}): try again; the server's log has the details.")
