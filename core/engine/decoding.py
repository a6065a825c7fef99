"""Decoding, which follows a job's prefill. Here: sampled sequences, each with its own state and drafts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from core.engine.base import Stream
from core.engine.speculation import Drafter, Source
from core.engine.writer import Step, Writer
from core.models.base import Chunk, Model, Output, Run
from core.request.events import Event, Reason
from core.sampling.sampler import likeliest, log_probabilities

Emit = Callable[[Stream, Writer, Sequence[Event], Drafter | None], None]
"""Send events; and `Finished` after them, if the writer has ended."""


class Decoding(Protocol):
    def begin(self, state: Any, output: Output) -> None:
        """From the state after the prompt, and the output for its last token alone."""

    def runs(self, max_drafts: int) -> list[Run]: ...

    def take(self, runs: Sequence[Run], outputs: Sequence[Output]) -> None: ...

    def end_cancelled(self) -> None: ...


@dataclass(eq=False)
class _Sequence:
    writer: Writer
    stream: Stream
    state: Any = None
    drafter: Drafter = field(default_factory=lambda: Drafter([]))


class Samples:
    def __init__(
        self,
        model: Model,
        writers: Sequence[Writer],
        streams: Sequence[Stream],
        emit: Emit,
        *,
        width: int,
        hidden: bool,
        drafter: Callable[[Source], Drafter] | None,
        keep_reply: Callable[[Sequence[int], Any, int], None],
    ) -> None:
        """`width` of them are written at a time. `drafter` is given the model's own drafts; None turns all off."""
        self._model = model
        self._emit = emit
        self._width = width
        self._hidden = hidden
        self._drafter = drafter
        self._keep_reply = keep_reply
        self._open = [_Sequence(*pair) for pair in zip(writers, streams, strict=True)]
        self._after_prompt: Any = None

    def begin(self, state: Any, output: Output) -> None:
        self._after_prompt = state
        for sequence in self._open:
            if sequence.writer.room:
                self._write(sequence, Output(output.logits.copy(), output.hidden), ())
            else:
                self._emit(sequence.stream, sequence.writer, sequence.writer.end("length"), None)

    def runs(self, max_drafts: int) -> list[Run]:
        self._open = [sequence for sequence in self._open if not sequence.stream.done]
        return [self._run(sequence, max_drafts) for sequence in self._open[: self._width]]

    def take(self, runs: Sequence[Run], outputs: Sequence[Output]) -> None:
        for sequence, run, output in zip(self._open, runs, outputs, strict=False):
            if not sequence.stream.cancelled:
                self._write(sequence, output, run.chunk.tokens[1:])

    def end_cancelled(self) -> None:
        for sequence in self._open:
            if sequence.stream.cancelled and not sequence.stream.done:
                self._emit(sequence.stream, sequence.writer, sequence.writer.end("cancelled"), sequence.drafter)

    def _run(self, sequence: _Sequence, max_drafts: int) -> Run:
        if sequence.state is None:
            self._start(sequence)
        written = sequence.writer.tokens
        drafts = sequence.drafter.draft(written, min(max_drafts, sequence.writer.room - 1))
        return Run(
            Chunk([written[-1], *drafts]),
            sequence.state,
            logits=1 + len(drafts),
            rewindable=bool(drafts),
            hidden=self._hidden,
            shortlist=sequence.writer.shortlist,
        )

    def _start(self, sequence: _Sequence) -> None:
        """The last to start needs no copy."""
        model = self._model
        last = sequence is self._open[-1]
        state = sequence.state = self._after_prompt if last else model.fork(self._after_prompt)
        if self._drafter:
            sequence.drafter = self._drafter(lambda reply, count: model.draft(state, reply[-1], count))

    def _write(self, sequence: _Sequence, output: Output, drafts: Sequence[int]) -> None:
        """Each row of logits after the first counts only if the draft before it was the token chosen."""
        writer = sequence.writer
        events = []
        accepted = 0
        for logits, draft in zip(output.shortlists or output.logits, [*drafts, None], strict=True):
            hidden = output.hidden[accepted] if self._hidden and output.hidden is not None else None
            events += writer.write(logits, hidden, force_answer=sequence.stream.answer_forced)
            if writer.reason or writer.tokens[-1] != draft:
                break
            accepted += 1
        if drafts:
            sequence.drafter.learn(len(drafts), accepted, len(writer.tokens))
        if accepted < len(drafts) and not writer.reason:
            self._model.rewind(sequence.state, len(drafts) - accepted)
        if writer.reason == "tool_calls" and sequence.state is not None:
            # The next prompt will be this one, this reply with its thought, and the results.
            self._keep_reply(writer.tokens[:-1], sequence.state, len(drafts) - accepted)
        self._emit(sequence.stream, writer, events, sequence.drafter)


@dataclass(frozen=True, eq=False)
class _Beam:
    writer: Writer
    score: float = 0.0
    events: tuple[Event, ...] = ()
    state: Any = None


class Beams:
    """Beam search: keep the continuations whose log probabilities have the highest sums. There is no length penalty."""

    def __init__(
        self, model: Model, writer: Writer, streams: Sequence[Stream], emit: Emit, *, width: int, hidden: bool
    ) -> None:
        self._model = model
        self._streams = streams
        self._emit = emit
        self._width = width
        self._hidden = hidden
        self._live = [_Beam(writer)]
        self._ended = list[_Beam]()

    def begin(self, state: Any, output: Output) -> None:
        self._live = [replace(self._live[0], state=state)]
        if self._live[0].writer.room:
            self.take((), [output])
        else:
            self._cut("length")

    def runs(self, max_drafts: int) -> list[Run]:
        return [Run(Chunk(beam.writer.tokens[-1:]), beam.state, hidden=self._hidden) for beam in self._live]

    def take(self, runs: Sequence[Run], outputs: Sequence[Output]) -> None:
        candidates = [
            candidate for pair in zip(self._live, outputs, strict=True) for candidate in self._continuations(*pair)
        ]
        grown: list[_Beam] = []
        for rank, (score, parent, token, step) in enumerate(sorted(candidates, key=lambda found: -found[0])):
            if len(grown) == self._width or (rank >= self._width and parent.writer.room == 1):
                break
            writer = parent.writer.fork()
            child = _Beam(writer, score, (*parent.events, *writer.accept(token, step)), parent.state)
            if not writer.reason:
                grown.append(child)
            elif rank < self._width:
                self._ended.append(replace(child, state=None))
        self._ended = sorted(self._ended, key=lambda beam: -beam.score)[: self._width]
        if not grown or (len(self._ended) == self._width and self._ended[-1].score >= grown[0].score):
            self._deliver(self._ended)  # a score only falls, so no live beam can catch up
        else:
            self._live = self._with_own_states(grown)

    def end_cancelled(self) -> None:
        if all(stream.cancelled for stream in self._streams):
            self._cut("cancelled")

    def _continuations(self, beam: _Beam, output: Output) -> list[tuple[float, _Beam, int, Step]]:
        """Three times the width, so that enough go on even if the best all end."""
        hidden = None if output.hidden is None else output.hidden[-1]
        step = Step(output.logits[-1], hidden, logprobs := log_probabilities(output.logits[-1]))
        beam.writer.constrain(
            scores := logprobs.copy(), force_answer=any(stream.answer_forced for stream in self._streams)
        )
        best = likeliest(scores, 3 * self._width).tolist()
        return [(beam.score + float(scores[token]), beam, token, step) for token in best]

    def _with_own_states(self, beams: Sequence[_Beam]) -> list[_Beam]:
        """A parent's first child keeps its state, and the others get copies."""
        return [
            replace(beam, state=self._model.fork(beam.state))
            if any(b.state is beam.state for b in beams[:at])
            else beam
            for at, beam in enumerate(beams)
        ]

    def _cut(self, reason: Reason) -> None:
        self._deliver([*self._ended, *(replace(b, events=(*b.events, *b.writer.end(reason))) for b in self._live)])

    def _deliver(self, beams: Sequence[_Beam]) -> None:
        """A grammar may leave fewer than were asked for; the last then stands for the rest."""
        for number, stream in enumerate(self._streams):
            beam = beams[min(number, len(beams) - 1)]
            self._emit(stream, beam.writer, beam.events, None)
