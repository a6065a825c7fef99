"""One request inside the engine: it prefills its prompt a chunk at a time, and then decodes at each step."""

import time
from collections.abc import Callable, Sequence

from core.engine.base import Stream
from core.engine.decoding import Beams, Decoding, Samples
from core.engine.prefill import Measures, Prefill
from core.engine.speculation import Drafter, Source
from core.engine.writer import Prepared, Writer
from core.models.base import Model, Output, Run
from core.request.errors import MullError, timed_out
from core.request.events import Event, Finished, Progress, PromptProgress, Timings, Usage
from core.sampling.budget import SPENT


class Job:
    _prefill: Prefill  # from `start` on

    def __init__(
        self,
        model: Model,
        prepared: Prepared,
        make_prefill: Callable[[Measures], Prefill],
        *,
        drafter: Callable[[Source], Drafter] | None,
        batch_slots: int,
        notes: Sequence[str],
        arrived: float,
    ) -> None:
        """A job takes at most half of the batch's slots, so that no one request can shut the others out."""
        request = prepared.request
        choices = prepared.request.choices
        self.model = model
        self.owner = request.owner
        self._prepared = prepared
        self._make_prefill = make_prefill
        self._notes = notes
        self.streams = [Stream(len(prepared.prompt)) for _ in range(choices.count)]
        self.party = (request.owner, request.party)
        self.prefilling = True
        self._position = 0  # in the queue, as last reported
        self.slots = min(choices.beams or choices.count, max(batch_slots // 2, 1))
        self.width = choices.beams or self.slots  # sequences in a step
        self._measures = Measures(request, prepared.prompt)
        self._cached = 0
        self._arrived = self._started = self._first_token = arrived
        self._making = time.perf_counter() - arrived
        writers = [Writer(prepared, sampling) for sampling in prepared.samplings]
        hidden = bool(request.returns.return_hidden_states)
        self._decoding: Decoding
        if choices.beams:
            self._decoding = Beams(model, writers[0], self.streams, self._emit, width=self.width, hidden=hidden)
        else:
            self._decoding = Samples(
                model,
                writers,
                self.streams,
                self._emit,
                width=self.width,
                hidden=hidden,
                drafter=drafter,
                keep_reply=lambda tokens, state, back: self._prefill.keep_reply(tokens, state, back),
            )

    @property
    def done(self) -> bool:
        return all(stream.done for stream in self.streams)

    def start(self) -> None:
        self._started, self._prefill = time.perf_counter(), self._make_prefill(self._measures)
        self._cached = self._prefill.cached
        self._report_prefill()

    def next_runs(self, max_drafts: int) -> list[Run]:
        """This job's share of the next step; none if it spent its turn looking at media."""
        if not self.prefilling:
            return self._decoding.runs(max_drafts)
        if run := self._prefill.next_run(self._abandoned):
            return [run]
        self._report_prefill()
        return []

    def take(self, runs: Sequence[Run], outputs: Sequence[Output]) -> None:
        if self._abandoned():
            return
        if not self.prefilling:
            self._decoding.take(runs, outputs)
            return
        prefill = self._prefill
        (output,) = outputs
        prefill.advance(runs[0].chunk, output)
        self._report_prefill()
        if prefill.done == prefill.length:
            self.prefilling = False
            self._first_token = time.perf_counter()
            hidden = None if output.hidden is None else output.hidden[-1:]
            self._decoding.begin(prefill.state, Output(output.logits[-1:], hidden))
        prefill.keep_snapshots(runs[0].chunk)  # last, so that the first token does not wait for them

    def end_if_unwanted(self) -> None:
        if self._overdue():
            raise timed_out(self._prepared.request.stopping.timeout_ms or 0)
        self._decoding.end_cancelled()

    def report(self, progress: Progress) -> None:
        for stream in self.streams:
            if not stream.done:
                stream.put(progress)

    def wait_at(self, position: int) -> None:
        if position != self._position:
            self._position = position
            self.report(Progress(f"Waiting for other replies: number {position} in the queue"))

    def fail(self, error: MullError) -> None:
        for stream in self.streams:
            if not stream.done:
                stream.fail(error)

    def release(self) -> None:
        """Once it is done. Its parts refer back to it, so its state would wait for a rare full garbage collection."""
        if hasattr(self, "_prefill"):
            self._prefill.close()
        del self._decoding

    def _overdue(self) -> bool:
        timeout_ms = self._prepared.request.stopping.timeout_ms or 0
        elapsed_ms = 1000 * (time.perf_counter() - self._arrived)
        return timeout_ms > 0 and elapsed_ms > timeout_ms

    def _abandoned(self) -> bool:
        return self._overdue() or all(stream.cancelled for stream in self.streams)

    def _report_prefill(self) -> None:
        prefill = self._prefill
        seconds = time.perf_counter() - self._started
        self.report(
            PromptProgress(
                "Reading the prompt", prefill.fraction, prefill.length, prefill.cached, prefill.done, seconds
            )
        )

    def _emit(self, stream: Stream, writer: Writer, events: Sequence[Event], drafter: Drafter | None) -> None:
        if stream.done:
            return
        stream.written = len(writer.tokens)
        for event in events:
            stream.put(event)
        if writer.reason:
            stream.put(self._finished(writer, drafter))

    def _finished(self, writer: Writer, drafter: Drafter | None) -> Finished:
        assert writer.reason
        now = time.perf_counter()
        first_token = now if self.prefilling else self._first_token
        usage = Usage(
            prompt_tokens=len(self._prepared.prompt),
            cached_tokens=self._cached,
            completion_tokens=len(writer.tokens),
            reasoning_tokens=writer.reader.reasoning_tokens,
            drafted_tokens=drafter.drafted if drafter else 0,
            accepted_tokens=drafter.accepted if drafter else 0,
        )
        timings = Timings(
            first_token=first_token - self._arrived,
            prompt=first_token - self._started,
            decode=now - first_token,
            media=self._making,
            vision=None if self.prefilling else self._prefill.vision_seconds,
        )
        budget_note = self._prepared.request.budget_note or SPENT
        budget_notes = [budget_note if note == SPENT else note for note in writer.budget.notes]
        return Finished(
            reason=writer.reason,
            usage=usage,
            timings=timings,
            notes=(*self._notes, *budget_notes),
            stop=writer.stop,
            prompt=self._measures.result,
            sampling=writer.sampling,
        )
