"""A model of our own layers, behind the engine's `Model` protocol."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from core.kernels.backend import Candidates, Matrix
from core.kernels.batch import Batch, spans_of
from core.kernels.state import AttentionState, DeltaState
from core.models.base import Chunk, Output, Run
from core.models.layers.state import State
from core.models.layers.text import TextModel
from core.prompt.segments import Media
from core.request.errors import LoadError
from core.sampling.shortlist import Shortlist


class Embedded(NamedTuple):
    embeddings: Tensor
    offsets: Tensor  # [tokens, 3], from the state's position
    advance: int  # how far that position then moves

    @classmethod
    def of_text(cls, embeddings: Tensor) -> "Embedded":
        """Each token stands one place after the last."""
        return cls(embeddings, torch.arange(len(embeddings))[:, None].expand(-1, 3), len(embeddings))


class Tower(Protocol):
    """A family's vision tower."""

    def __call__(self, frames: np.ndarray) -> Generator[float, None, Tensor]:
        """Pauses after each block, with the share done, so that a large picture can be stopped and holds nobody up."""

    def embed(self, media: Media, seen: Tensor, embed_tokens: Matrix) -> Embedded:
        """What the tower has seen, as the language model's input for all of the media's tokens."""


class Drafts(Protocol):
    """A head that guesses the next tokens. Its keys and values come last in a request's state."""

    def new_state(self) -> AttentionState: ...

    def remember(self, embeddings: Tensor, hidden: Tensor, batch: Batch, states: list[AttentionState]) -> None: ...

    def draft(self, state: State, token: int, count: int) -> list[int]: ...


class NativeModel:
    rewinds = True

    def __init__(
        self, text: TextModel, vocabulary: int, visual: Tower | None = None, mtp: Drafts | None = None
    ) -> None:
        """The embedding has spare rows past `vocabulary` that are no token, and get no logits."""
        self.text = text
        self.visual = visual
        self.mtp = mtp
        self._lm_head = text.lm_head.first_rows(vocabulary, fine=True)

    def warm_up(self) -> None:
        (output,) = self.step([Run(Chunk([0]), self.new_state())])
        if not np.isfinite(output.logits).all():
            raise LoadError(
                "The model computes values that are not numbers, so its weights are damaged: download it again."
            )

    def new_state(self) -> State:
        layers = [layer.mixer.new_state() for layer in self.text.layers]
        if self.mtp:
            layers.append(self.mtp.new_state())
        return State(layers, torch.zeros_like(self.text.norm, dtype=self.text.ops.dtype)[None])

    def save(self, state: State, back: int = 0) -> Mapping[str, Tensor]:
        return state.save(back)

    def restore(self, saved: Mapping[str, Tensor]) -> State:
        state = self.new_state()
        state.restore(saved)
        return state

    def fork(self, state: State) -> State:
        return self.restore(self.save(state))

    def rewind(self, state: State, back: int) -> None:
        state.rewind(back)

    def draft(self, state: State, token: int, count: int) -> Sequence[int]:
        return self.mtp.draft(state, token, count) if self.mtp else ()

    def look(self, media: Media) -> Iterator[float | Tensor]:
        assert self.visual
        seen = yield from self.visual(media.inputs)
        yield seen

    def chunks(self, media: Media, seen: Tensor | None, size: int) -> Iterator[Chunk]:
        """The position stays where the media begins until its last chunk is read."""
        assert self.visual and seen is not None
        whole = self.visual.embed(media, seen, self.text.embed_tokens)
        for start in range(0, len(media.tokens), size):
            part = slice(start, start + size)
            advance = whole.advance if part.stop >= len(media.tokens) else 0
            yield Chunk(media.tokens[part], Embedded(whole.embeddings[part], whole.offsets[part], advance))

    def step(self, runs: Sequence[Run]) -> list[Output]:
        ops = self.text.ops
        inputs = [run.chunk.media or self._embed(run.chunk.tokens) for run in runs]
        lengths = [len(run.chunk.tokens) for run in runs]
        states = [run.state for run in runs]
        for run in runs:
            for layer in run.state.layers:
                if isinstance(layer, DeltaState):
                    layer.rewindable = run.rewindable
        positions = torch.cat([piece.offsets + state.position for piece, state in zip(inputs, states, strict=True)])
        embeddings = torch.cat([piece.embeddings.to(ops.device, ops.dtype) for piece in inputs])
        batch = self.text.rotary.batch(positions, lengths)
        hiddens = self.text(embeddings, batch, states).split_with_sizes(lengths)
        if self.mtp:
            before = torch.cat(
                [x for state, rows in zip(states, hiddens, strict=True) for x in (state.hidden[-1:], rows[:-1])]
            )
            memories: list[Any] = [state.layers[-1] for state in states]
            self.mtp.remember(embeddings, before, batch, memories)
        for state, piece, hidden in zip(states, inputs, hiddens, strict=True):
            state.position = state.position + piece.advance
            state.hidden = hidden
        wanted = torch.cat([hidden[len(hidden) - run.logits :] for hidden, run in zip(hiddens, runs, strict=True)])
        logits = self._lm_head(wanted).float()
        spans = spans_of([run.logits for run in runs])
        candidates = ops.candidates(logits) if any(run.shortlists for run in runs) else None
        outputs = []
        for run, span, hidden in zip(runs, spans, hiddens, strict=True):
            if candidates and run.shortlists:
                shortlists = [_shortlist(candidates, logits, row) for row in range(span.start, span.stop)]
                outputs.append(Output(np.empty((0, logits.shape[1]), np.float32), hidden, shortlists))
            else:
                outputs.append(Output(logits[span].cpu().numpy(), hidden))
        return outputs

    def _embed(self, tokens: Sequence[int]) -> Embedded:
        return Embedded.of_text(self.text.embed_tokens.lookup(tokens))


def _shortlist(candidates: Candidates, logits: Tensor, row: int) -> Shortlist:
    return Shortlist(
        ids=candidates.ids[row],
        logits=candidates.logits[row],
        floor=float(candidates.floor[row]),
        vocabulary=logits.shape[1],
        whole=lambda: logits[row].cpu().numpy(),
    )
