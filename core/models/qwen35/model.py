"""Qwen3.5 behind the engine's `Model` protocol."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from core.kernels.state import DeltaState
from core.models.base import Chunk, Output, Run
from core.models.qwen35.batch import State
from core.models.qwen35.drafting import DraftHead
from core.models.qwen35.text import TextModel
from core.models.qwen35.vision import VisionTower
from core.prompt.segments import Media


class Embedded(NamedTuple):
    embeddings: Tensor
    offsets: Tensor  # [tokens, 3], from the state's position
    advance: int  # how far that position then moves


class Qwen35:
    rewinds = True

    def __init__(self, text: TextModel, visual: VisionTower | None, mtp: DraftHead | None, vocabulary: int) -> None:
        """The embedding has spare rows past `vocabulary` that are no token, and get no logits."""
        self.text, self.visual, self.mtp = text, visual, mtp
        self._lm_head = text.lm_head.first_rows(vocabulary)

    def warm_up(self) -> None:
        self.step([Run(Chunk([0]), self.new_state())])
        if self.visual:
            unit = self.visual.config.unit
            list(self.visual(np.zeros((1, unit, unit, 3), np.uint8)))

    def new_state(self) -> State:
        layers = [*self.text.layers, *([self.mtp.layer] if self.mtp else [])]
        return State(
            [layer.mixer.new_state() for layer in layers],
            torch.zeros_like(self.text.norm, dtype=self.text.ops.dtype)[None],
        )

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
        """Row y, column x of a picture lies at (p, p + y, p + x), and the text goes on past its longer side."""
        assert self.visual and seen is not None
        rows, columns = (side // self.visual.config.unit for side in media.inputs.shape[1:3])
        offsets = torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns))
        for start in range(0, len(seen), size):
            part = slice(start, start + size)
            advance = max(rows, columns) if part.stop >= len(seen) else 0
            yield Chunk(media.tokens[part], Embedded(seen[part].to(self.text.ops.device), offsets[part], advance))

    def step(self, runs: Sequence[Run]) -> list[Output]:
        inputs = [run.chunk.media or self._embed(run.chunk.tokens) for run in runs]
        lengths, states = [len(run.chunk.tokens) for run in runs], [run.state for run in runs]
        for run in runs:
            for layer in run.state.layers:
                if isinstance(layer, DeltaState):
                    layer.rewindable = run.rewindable
        positions = torch.cat([own.offsets + state.position for own, state in zip(inputs, states, strict=True)])
        embeddings, batch = torch.cat([own.embeddings for own in inputs]), self.text.rotary.batch(positions, lengths)
        hiddens = self.text(embeddings, batch, states).split_with_sizes(lengths)
        if self.mtp:
            before = torch.cat(
                [x for state, own in zip(states, hiddens, strict=True) for x in (state.hidden[-1:], own[:-1])]
            )
            memories: list[Any] = [state.layers[-1] for state in states]
            self.mtp.remember(embeddings, before, batch, memories)
        for state, own, hidden in zip(states, inputs, hiddens, strict=True):
            state.position, state.hidden = state.position + own.advance, hidden
        wanted = torch.cat([hidden[len(hidden) - run.logits :] for hidden, run in zip(hiddens, runs, strict=True)])
        logits = self._lm_head(wanted).float().cpu().numpy()
        return list(map(Output, np.split(logits, np.cumsum([run.logits for run in runs[:-1]], dtype=int)), hiddens))

    def _embed(self, tokens: Sequence[int]) -> Embedded:
        offsets = torch.arange(len(tokens))[:, None].expand(-1, 3)
        return Embedded(self.text.embed_tokens.lookup(tokens), offsets, len(tokens))
