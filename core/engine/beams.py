"""Beam search: keep the continuations whose log probabilities have the highest sums. There is no length penalty."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from core.engine.decoding import Emit
from core.engine.stream import Stream
from core.engine.writer import Step, Writer
from core.models.base import Chunk, Model, Output, Run
from core.request.events import Event, Reason
from core.sampling.scores import log_probabilities
from core.sampling.truncation import likeliest


@dataclass(frozen=True, eq=False)
class _Beam:
    writer: Writer
    score: float = 0.0
    events: tuple[Event, ...] = ()
    state: Any = None


class Beams:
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
