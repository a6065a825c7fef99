"""Qwen3.5 behind the engine's `Model` protocol."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from core.models.base import Chunk, Output, Run
from core.models.qwen35.batch import State
from core.models.qwen35.text import TextModel
from core.models.qwen35.vision import VisionTower
from core.prompt.segments import Media


class Embedded(NamedTuple):
    embeddings: Tensor
    offsets: Tensor  # [tokens, 3], from the state's position
    advance: int  # how far that position then moves


class Qwen35:
    def __init__(self, text: TextModel, visual: VisionTower | None, vocabulary: int) -> None:
        """Logits are cut to `vocabulary`, as the embedding has spare rows that are no token."""
        self.text, self.visual, self.vocabulary = text, visual, vocabulary

    def warm_up(self) -> None:
        self.step([Run(Chunk([0]), self.new_state())])
        if self.visual:
            unit = self.visual.config.unit
            list(self.visual(np.zeros((1, unit, unit, 3), np.uint8)))

    def new_state(self) -> State:
        return self.text.new_state()

    def look(self, media: Media, chunk_tokens: int) -> Iterator[Chunk | float]:
        """Row y, column x of a picture lies at (p, p + y, p + x), and the text goes on past its longer side."""
        assert self.visual is not None
        embeddings = yield from self.visual(media.inputs)
        rows, columns = (side // self.visual.config.unit for side in media.inputs.shape[1:3])
        offsets = torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns))
        for start in range(0, len(embeddings), chunk_tokens):
            part = slice(start, start + chunk_tokens)
            advance = max(rows, columns) if part.stop >= len(embeddings) else 0
            yield Chunk(media.tokens[part], Embedded(embeddings[part], offsets[part], advance))

    def step(self, runs: Sequence[Run]) -> list[Output]:
        inputs = [run.chunk.media or self._embed(run.chunk.tokens) for run in runs]
        lengths = [len(run.chunk.tokens) for run in runs]
        positions = torch.cat([own.offsets + run.state.position for own, run in zip(inputs, runs, strict=True)])
        batch = self.text.rotary.batch(positions, lengths)
        hidden = self.text(torch.cat([own.embeddings for own in inputs]), batch, [run.state for run in runs])
        for own, run in zip(inputs, runs, strict=True):
            run.state.position += own.advance
        hiddens = hidden.split_with_sizes(lengths)
        logits = self._logits(torch.cat([h[len(h) - run.logits :] for h, run in zip(hiddens, runs, strict=True)]))
        return list(map(Output, np.split(logits, np.cumsum([run.logits for run in runs[:-1]], dtype=int)), hiddens))

    def _embed(self, tokens: Sequence[int]) -> Embedded:
        return Embedded(
            self.text.embed_tokens.lookup(tokens), torch.arange(len(tokens))[:, None].expand(-1, 3), len(tokens)
        )

    def _logits(self, hidden: Tensor) -> np.ndarray:
        return self.text.lm_head(hidden)[:, : self.vocabulary].float().cpu().numpy()
