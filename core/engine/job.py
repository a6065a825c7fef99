"""One request inside the engine: it reads its prompt a chunk at a time, then writes at each step."""

import time
from collections.abc import Callable, Iterable, Sequence

from core.engine.reading import Reading
from core.engine.speculation import Drafter, Source
from core.engine.stream import Stream
from core.engine.writer import Writer
from core.events import Event, Finished, Timings, Usage
from core.models.base import Chunk, Model, Output, Run
from core.progress import Progress


class Job:
    _reading: Reading  # from `start` on

    def __init__(
        self, model: Model, read: Callable[[], Reading], writer: Writer, sources: Sequence[Source] | None,
        notes: Sequence[str], arrived: float, owner: str,
    ) -> None:  # fmt: skip
        """`sources` draft tokens, ahead of the model's own drafts; None turns speculation off."""
        self.stream, self.owner = Stream(), owner
        self._model, self._read, self._writer, self._notes = model, read, writer, notes
        self._drafter = Drafter([] if sources is None else [*sources, self._own_drafts])
        self._arrived = self._started = self._first_token = arrived
        self._cached = 0

    @property
    def reading(self) -> bool:
        return not self._writer.tokens

    def start(self) -> None:
        self._started, self._reading = time.perf_counter(), self._read()
        self._cached = self._reading.cached
        self._report()

    def next_run(self, most_drafts: int) -> Run | None:
        """This job's share of the next step; None if it spent its turn looking at media."""
        reading, written = self._reading, self._writer.tokens
        if not self.reading:
            drafts = self._drafter.draft(written, min(most_drafts, self._writer.room - 1))
            return Run(Chunk([written[-1], *drafts]), reading.state, logits=1 + len(drafts), rewindable=bool(drafts))
        chunk = next(reading.chunks)
        if chunk is None:
            self._report()
            return None
        last = reading.done + len(chunk.tokens) == reading.length
        return Run(chunk, reading.state, int(last), reading.needs_rewind(chunk), lambda: self.stream.cancelled)

    def take(self, run: Run, output: Output) -> None:
        if not self.reading:
            self._write(output, run.chunk.tokens[1:])
            return
        self._reading.advance(run.chunk)
        if run.logits:
            self._first_token = time.perf_counter()
            self._write(output, ())
        else:
            self._report()

    def cancel(self) -> None:
        self._emit(self._writer.end("cancelled"))

    def _write(self, output: Output, drafts: Sequence[int]) -> None:
        """Each row of logits after the first counts only if the draft before it was the token chosen."""
        writer, events, accepted = self._writer, [], 0
        for logits, draft in zip(output.logits, [*drafts, None], strict=True):
            events += writer.write(logits, hurry=self.stream.hurried)
            if writer.reason or writer.tokens[-1] != draft:
                break
            accepted += 1
        if drafts:
            self._drafter.learn(len(drafts), accepted, len(writer.tokens))
        if accepted < len(drafts) and not writer.reason:
            self._model.rewind(self._reading.state, len(drafts) - accepted)
        self._emit(events)

    def _own_drafts(self, reply: Sequence[int], count: int) -> Sequence[int]:
        return self._model.draft(self._reading.state, reply[-1], count)

    def _report(self) -> None:
        self.stream.put(Progress("Reading the prompt", self._reading.fraction))

    def _emit(self, events: Iterable[Event]) -> None:
        for event in events:
            self.stream.put(event)
        if self._writer.reason:
            self.stream.put(self._finished())

    def _finished(self) -> Finished:
        writer, drafter, now = self._writer, self._drafter, time.perf_counter()
        assert writer.reason
        first = self._first_token if writer.tokens else now
        usage = Usage(
            writer.prompt_tokens,
            self._cached,
            len(writer.tokens),
            writer.reader.reasoning_tokens,
            drafter.drafted,
            drafter.accepted,
        )
        timings = Timings(first - self._arrived, first - self._started, now - first)
        notes = [*self._notes, *(["The thought reached its budget, and was closed."] if writer.budget.spent else [])]
        return Finished(writer.reason, usage, timings, tuple(notes))
