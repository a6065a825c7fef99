"""One request inside the engine: it reads its prompt a chunk at a time, then writes a token at each step."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from core.engine.stream import Stream
from core.engine.writer import Writer
from core.events import Event, Finished, Timings, Usage
from core.models.base import Chunk, Model, Output, Run
from core.progress import Progress
from core.prompt.segments import Media, Prompt


class Job:
    def __init__(self, prompt: Prompt, writer: Writer, notes: Sequence[str], arrived: float) -> None:
        self.stream = Stream()
        self._prompt, self._writer, self._notes = prompt, writer, notes
        self._length, self._read = len(prompt), 0
        self._arrived = self._started = self._first_token = arrived
        self._state: Any = None
        self._chunks: Iterator[Chunk | float] = iter(())

    @property
    def reading(self) -> bool:
        return self._read < self._length

    def start(self, model: Model, chunk_tokens: int) -> None:
        self._started = time.perf_counter()
        self._state, self._chunks = model.new_state(), self._prompt_chunks(model, chunk_tokens)
        self.stream.put(Progress("Reading the prompt", 0))

    def _prompt_chunks(self, model: Model, size: int) -> Iterator[Chunk | float]:
        for segment in self._prompt.segments:
            if isinstance(segment, Media):
                for chunk in model.look(segment, size):
                    if isinstance(chunk, float):  # looking is reckoned as half of a picture's work
                        self._report(self._read + chunk * len(segment.tokens) / 2)
                    yield chunk
            else:
                yield from (
                    Chunk(segment.tokens[start : start + size]) for start in range(0, len(segment.tokens), size)
                )

    def _report(self, tokens: float) -> None:
        self.stream.put(Progress("Reading the prompt", tokens / self._length))

    def next_run(self) -> Run | None:
        """This job's share of the next step; None if it spent its turn looking at media."""
        if not self.reading:
            return Run(Chunk(self._writer.tokens[-1:]), self._state)
        chunk = next(self._chunks)
        if not isinstance(chunk, Chunk):
            return None
        last = self._read + len(chunk.tokens) == self._length
        return Run(chunk, self._state, logits=int(last), abandoned=lambda: self.stream.cancelled)

    def take(self, run: Run, output: Output) -> None:
        if self.reading:
            self._read += len(run.chunk.tokens)
            if self.reading:
                return self._report(self._read)
            self._first_token = time.perf_counter()
        self._emit(self._writer.write(output.logits[-1], hurry=self.stream.hurried))
        return None

    def cancel(self) -> None:
        self._emit(self._writer.end("cancelled"))

    def _emit(self, events: Iterable[Event]) -> None:
        for event in events:
            self.stream.put(event)
        if self._writer.reason:
            self.stream.put(self._finished())

    def _finished(self) -> Finished:
        writer, now = self._writer, time.perf_counter()
        assert writer.reason
        first = self._first_token if writer.tokens else now
        usage = Usage(self._length, 0, len(writer.tokens), writer.reader.reasoning_tokens)
        notes = [*self._notes, *(["The thought reached its budget, and was closed."] if writer.budget.spent else [])]
        return Finished(
            writer.reason, usage, Timings(first - self._arrived, first - self._started, now - first), tuple(notes)
        )
