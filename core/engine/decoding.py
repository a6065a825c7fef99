"""Decoding, which follows a job's prefill. Here: sampled sequences, each with its own state and drafts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from core.engine.speculation import Drafter, Source
from core.engine.stream import Stream
from core.engine.writer import Writer
from core.models.base import Chunk, Model, Output, Run
from core.request.events import Event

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
        sources: Callable[[], Sequence[Source]] | None,
        keep_reply: Callable[[Sequence[int], Any, int], None],
    ) -> None:
        """`width` of them are written at a time. `sources` draft ahead of the model; None turns speculation off."""
        self._model = model
        self._emit = emit
        self._width = width
        self._hidden = hidden
        self._sources = sources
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
            shortlists=sequence.writer.takes_shortlists,
        )

    def _start(self, sequence: _Sequence) -> None:
        """The last to start needs no copy."""
        model = self._model
        last = sequence is self._open[-1]
        state = sequence.state = self._after_prompt if last else model.fork(self._after_prompt)
        if self._sources:
            sequence.drafter = Drafter([*self._sources(), lambda reply, count: model.draft(state, reply[-1], count)])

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
