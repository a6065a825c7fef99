"""One request inside the engine: it reads its prompt a chunk at a time, then writes at each step."""

import time
from collections.abc import Callable, Sequence

from core.engine.beams import Beams
from core.engine.measures import Measures
from core.engine.reading import Reading
from core.engine.speculation import Drafter, Source
from core.engine.stream import Stream
from core.engine.writer import Brief, Writer
from core.engine.writing import Samples, Writing
from core.errors import MullError, timed_out
from core.events import Event, Finished, Timings, Usage
from core.models.base import Model, Output, Run
from core.progress import Progress
from core.sampling.budget import SPENT


class Job:
    _reading: Reading  # from `start` on

    def __init__(
        self, model: Model, brief: Brief, read: Callable[[Measures], Reading], *,
        sources: Callable[[], Sequence[Source]] | None, places: int, notes: Sequence[str], arrived: float,
    ) -> None:  # fmt: skip
        """Of the batch's `places` a job takes at most half, so that no one request can shut the others out."""
        request, choices = brief.request, brief.request.choices
        self.model, self.owner, self._brief, self._read, self._notes = model, request.owner, brief, read, notes
        self.streams = [Stream(len(brief.prompt)) for _ in range(choices.count)]
        self.party, self.reading, self.place = (request.owner, request.party), True, 0
        self.places = min(choices.beams or choices.count, max(places // 2, 1))
        self.width = choices.beams or self.places  # sequences in a step
        self._measures, self._cached = Measures(request, brief.prompt), 0
        self._arrived = self._started = self._first_token = arrived
        self._making = time.perf_counter() - arrived
        writers = [Writer(brief, sampling) for sampling in brief.samplings]
        hidden = bool(request.returns.return_hidden_states)
        self._writing: Writing = (
            Beams(model, writers[0], self.streams, self._emit, width=self.width, hidden=hidden)
            if choices.beams
            else Samples(model, writers, self.streams, self._emit, width=self.width, hidden=hidden, sources=sources)
        )

    @property
    def done(self) -> bool:
        return all(stream.done for stream in self.streams)

    def start(self) -> None:
        self._started, self._reading = time.perf_counter(), self._read(self._measures)
        self._cached = self._reading.cached
        self._report_reading()

    def next_runs(self, most_drafts: int) -> list[Run]:
        """This job's share of the next step; none if it spent its turn looking at media."""
        if not self.reading:
            return self._writing.runs(most_drafts)
        if run := self._reading.next_run(self._abandoned):
            return [run]
        self._report_reading()
        return []

    def take(self, runs: Sequence[Run], outputs: Sequence[Output]) -> None:
        if self._abandoned():
            return
        if not self.reading:
            self._writing.take(runs, outputs)
            return
        reading, (output,) = self._reading, outputs
        reading.advance(runs[0].chunk, output)
        if reading.done < reading.length:
            self._report_reading()
            return
        self.reading, self._first_token = False, time.perf_counter()
        self._writing.begin(
            reading.state, Output(output.logits[-1:], None if output.hidden is None else output.hidden[-1:])
        )

    def end_if_unwanted(self) -> None:
        if self._overdue():
            raise timed_out(self._brief.request.stopping.timeout_ms or 0)
        self._writing.end_cancelled()

    def report(self, progress: Progress) -> None:
        for stream in self.streams:
            if not stream.done:
                stream.put(progress)

    def wait_at(self, place: int) -> None:
        if place != self.place:
            self.place = place
            self.report(Progress(f"Waiting for other replies: number {place} in the queue"))

    def fail(self, error: MullError) -> None:
        for stream in self.streams:
            if not stream.done:
                stream.fail(error)

    def release(self) -> None:
        """Once it is done. Its parts refer back to it, so its state would wait for a rare full garbage collection."""
        if hasattr(self, "_reading"):
            self._reading.close()
        del self._writing

    def _overdue(self) -> bool:
        return 0 < (self._brief.request.stopping.timeout_ms or 0) < 1000 * (time.perf_counter() - self._arrived)

    def _abandoned(self) -> bool:
        return self._overdue() or all(stream.cancelled for stream in self.streams)

    def _report_reading(self) -> None:
        self.report(Progress("Reading the prompt", self._reading.fraction))

    def _emit(self, stream: Stream, writer: Writer, events: Sequence[Event], drafter: Drafter | None) -> None:
        if stream.done:
            return
        for event in events:
            stream.put(event)
        if writer.reason:
            now, drafts = time.perf_counter(), (drafter.drafted, drafter.accepted) if drafter else ()
            first = now if self.reading else self._first_token
            usage = Usage(
                len(self._brief.prompt), self._cached, len(writer.tokens), writer.reader.reasoning_tokens, *drafts
            )
            looking = None if self.reading else self._reading.looking_seconds
            timings = Timings(first - self._arrived, first - self._started, now - first, self._making, looking)
            spent = self._brief.request.budget_note or SPENT
            notes = (*self._notes, *(spent if note == SPENT else note for note in writer.budget.notes))
            stream.put(
                Finished(writer.reason, usage, timings, notes, writer.stop, self._measures.result, writer.sampling)
            )
