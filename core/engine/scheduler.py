"""Continuous batching. Jobs join and leave between steps; each step decodes for all, and prefills a little."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from core.engine.job import Job
from core.models.base import Model, Run, ran_out_of_memory
from core.request.errors import MemoryRanOutError, MullError, UnavailableError
from core.system.logs import log

MAX_RUNNING = 8
MAX_WAITING = 256


class BatchLimits(NamedTuple):
    chunk: int  # prompt tokens in a step; few enough that Stop and other users do not wait long
    drafts: int  # the most drafted tokens in a step, when one sequence runs
    slots: int = MAX_RUNNING  # the most sequences that are decoded at once


CPU_LIMITS = BatchLimits(chunk=192, drafts=11)
EXPERT_LIMITS = BatchLimits(chunk=384, drafts=11)  # on a CPU. Each expert meets only a few of a chunk's tokens.
MLX_LIMITS = BatchLimits(chunk=512, drafts=7)  # for large heads, its attention holds all of a chunk's scores
GPU_LIMITS = BatchLimits(chunk=2048, drafts=32)


class Scheduler:
    """Any thread may `add`; one thread calls `step`."""

    def __init__(self, limits: BatchLimits) -> None:
        self._limits = limits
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
            self._waiting.append(job)
            # An estimate, since a job may take several slots. `_admit` reports the true place.
            position = len(self._running) + len(self._waiting) - self._limits.slots
            if position > 0:
                job.wait_at(position)

    def step(self) -> None:
        for job in self.jobs:
            with _failing_on_error(job):
                job.end_if_unwanted()
        for job in self._admit():
            with _failing_on_error(job):
                job.start()
        scheduled = self._schedule()
        models = dict.fromkeys(job.model for job in scheduled)  # each mix of adapters is a model of its own
        for model in models:
            batch = {job: runs for job, runs in scheduled.items() if job.model is model}
            _run(model, batch)

    def _admit(self) -> list[Job]:
        """Gives the free slots in the batch to waiting jobs, and returns those jobs."""
        admitted = []
        with self._lock:
            self._running = _release_done(self._running)
            self._waiting = _release_done(self._waiting)
            while self._waiting:
                queue = self._fair_queue()
                first = queue[0]
                taken = sum(job.slots for job in self._running)
                if taken + first.slots > self._limits.slots:
                    for position, job in enumerate(queue, 1):
                        job.wait_at(position)
                    break
                self._waiting.remove(first)
                self._running.append(first)
                admitted.append(first)
        return admitted

    def _fair_queue(self) -> list[Job]:
        """Returns the waiting jobs in the order in which they may start.

        The owner who holds the fewest slots goes first. A tie goes to the party (one HTTP request, or one run of the
        bench) with the fewest jobs running, and then to the job that arrived first.
        """
        slots_of_owner = Counter[str]()
        for job in self._running:
            slots_of_owner[job.owner] += job.slots
        jobs_of_party = Counter(job.party for job in self._running)
        return sorted(self._waiting, key=lambda job: (slots_of_owner[job.owner], jobs_of_party[job.party]))

    def _schedule(self) -> dict[Job, list[Run]]:
        """Chooses the step's work: every job that decodes, and about one chunk from those in prefill.

        A `Run` is one sequence's tokens for this step. A job that has come to a picture has none:
        its `next_runs` computes one block of the vision tower instead.
        """
        jobs = [job for job in self._running if not job.done]
        if not jobs:
            return {}
        sequences = sum(job.width for job in jobs)  # a job's width is how many sequences it decodes in a step
        # Of n sequences, each gets 1/n² of the draft budget: 1/n as its share, and 1/n again because drafts help less
        # in a fuller batch. On a CPU that is 11 tokens for one sequence, 2 each for two, and none for four.
        drafts_per_sequence = self._limits.drafts // sequences**2
        prompt_tokens_left = self._limits.chunk
        scheduled = {}
        prefilled = set()
        for job in jobs:
            if job.prefilling and prompt_tokens_left <= 0:
                continue
            with _failing_on_error(job):
                runs = job.next_runs(drafts_per_sequence)
                if runs:
                    scheduled[job] = runs
                if job.prefilling:
                    prefilled.add(job)
                    if runs:
                        prompt_tokens_left -= len(runs[0].chunk.tokens)
                    else:  # a block of the vision tower uses up this step's budget for prefill
                        prompt_tokens_left = 0
        # Those that have just prefilled go to the back, so that the others get the next step.
        self._running = sorted(self._running, key=lambda job: job in prefilled)
        return scheduled


def _release_done(jobs: list[Job]) -> list[Job]:
    """Releases the jobs that are done, and returns the rest."""
    unfinished = []
    for job in jobs:
        if job.done:
            job.release()
        else:
            unfinished.append(job)
    return unfinished


def _run(model: Model, batch: dict[Job, list[Run]]) -> None:
    """Sends all the runs through the model at once, and hands each job its outputs."""
    with _failing_on_error(*batch):
        all_runs = [run for runs in batch.values() for run in runs]
        outputs = iter(model.step(all_runs))
        for job, runs in batch.items():
            with _failing_on_error(job):
                outputs_of_job = list(islice(outputs, len(runs)))
                job.take(runs, outputs_of_job)


@contextlib.contextmanager
def _failing_on_error(*jobs: Job) -> Iterator[None]:
    """An exception fails these jobs with a message. The engine goes on."""
    try:
        yield
    except Exception as error:
        failure = explained(error)
        for job in jobs:
            job.fail(failure)


def explained(error: Exception) -> MullError:
    """Returns an error whose message is fit for a user. An unexpected one is logged."""
    if isinstance(error, MullError):
        return error
    if ran_out_of_memory(error):
        return MemoryRanOutError()
    log.error("A reply failed", exc_info=error)
    return MullError(f"The model failed ({type(error).__name__}): try again; the server's log has the details.")
