"""Prefill one prompt: resume from the cache, go on a chunk at a time, and leave snapshots behind."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from core.engine.cache.prefixes import Prefixes
from core.models.base import Chunk, Model, Output, Run, pooled
from core.prompt.segments import Media, Prompt
from core.request.events import Measured, Token
from core.request.request import Request
from core.sampling.sampler import log_probabilities, scored

SCORED_CHUNK = 64  # tokens: each has a megabyte of logits


class Measures:
    """Take note of a prompt as it is read: how likely each token was, or its hidden states pooled."""

    def __init__(self, request: Request, prompt: Prompt) -> None:
        self._returns = request.returns
        self._pooling = request.pooling
        self._prompt = prompt.tokens
        self._text = prompt.text
        self.scores = bool(request.returns.calculate_loss)
        self.hidden = bool(request.pooling or request.returns.return_hidden_states)
        self._scored: list[Token] = []
        self._rows: list[np.ndarray] = []

    @property
    def need_every_token(self) -> bool:
        """The cache keeps neither logits nor hidden states, so it cannot serve then."""
        return self.scores or self._pooling is not None

    def take(self, start: int, output: Output) -> None:
        """The output for a chunk that begins at `start`."""
        if self.scores:
            following = self._prompt[start + 1 : start + 1 + len(output.logits)]
            for token, logits in zip(following, output.logits, strict=False):
                self._scored.append(scored(token, log_probabilities(logits), self._returns.top_logprobs))
        if self._pooling and output.hidden is not None:
            share = len(output.hidden) / len(self._prompt) if self._pooling == "mean" else 1
            self._rows.append(share * pooled(output.hidden, self._pooling))

    @property
    def result(self) -> Measured:
        ids, text = (self._prompt, self._text) if self._returns.return_input_ids else ((), "")
        return Measured(ids, text, self._scored, self._embedding())

    def _embedding(self) -> np.ndarray | None:
        if not self._rows or not self._pooling:
            return None
        rows = np.concatenate(self._rows)
        return rows.sum(0, keepdims=True) if self._pooling == "mean" else pooled(rows, self._pooling)


LONGEST_REWOUND = 256  # tokens: to go back, each recurrent layer keeps its inputs for the whole chunk


class Prefill:
    def __init__(
        self,
        model: Model,
        prompt: Prompt,
        size: int,
        cache: Prefixes | None,
        marks: Callable[[int], Sequence[int]],
        measures: Measures,
    ) -> None:
        """`size` is a chunk's; `marks` gives the places for snapshots past a given one."""
        self._model = model
        self._prompt = prompt
        self._size = size
        self._cache = cache
        self._measures = measures
        self.cached, saved = cache.longest() if cache else (0, None)
        self.state: Any = model.new_state() if saved is None else model.restore(saved)
        self.length = len(prompt)
        self.done = self.cached
        self.fraction = self.done / self.length
        self._marks = marks(self.cached) if cache else ()
        self.vision_seconds: float | None = None
        self._unread = self._chunks()

    def next_run(self, abandoned: Callable[[], bool]) -> Run | None:
        """None for a turn that was spent looking at media."""
        if (chunk := next(self._unread)) is None:
            return None
        stop = self.done + len(chunk.tokens)
        logits = len(chunk.tokens) if self._measures.scores else int(stop == self.length)
        inside = any(self.done < mark < stop for mark in self._marks)  # a snapshot there saves a pass
        return Run(chunk, self.state, logits, inside, abandoned, self._measures.hidden)

    def advance(self, chunk: Chunk, output: Output) -> None:
        """The model has read the chunk."""
        self._measures.take(self.done, output)
        self.done += len(chunk.tokens)
        self.fraction = max(self.fraction, self.done / self.length)

    def keep_snapshots(self, chunk: Chunk) -> None:
        """At the marks within the chunk that was read last."""
        for mark in self._marks:
            if self._cache and self.done - len(chunk.tokens) < mark <= self.done:
                saved = self._model.save(self.state, back=self.done - mark)
                if saved and mark <= self._prompt.preamble:  # it outlives the chat, so it must not share its pages
                    saved = self._model.save(self._model.restore(saved))
                self._cache.keep(mark, saved)

    def keep_reply(self, tokens: Sequence[int], state: Any, back: int) -> None:
        """Leaves a snapshot after a reply's tokens. The state has read `back` more than those."""
        if self._cache:
            self._cache.keep_after(tokens, self._model.save(state, back=back))

    def close(self) -> None:
        self._unread.close()

    def _chunks(self) -> Generator[Chunk | None, None, None]:
        start = 0
        for segment in self._prompt.segments:
            first = max(start, self.cached)
            stop = start + len(segment.tokens)
            if first < stop and isinstance(segment, Media):
                yield from self._media_chunks(segment)
            elif first < stop:
                for a, b in pairwise(self._cuts(first, stop)):
                    yield Chunk(segment.tokens[a - start : b - start])
            start = stop

    def _cuts(self, first: int, stop: int) -> list[int]:
        """Where a text's chunks begin and end. One that cannot be rewound to a snapshot's place ends there."""
        cuts = {first}
        for a, b in pairwise([*range(first, stop, self._size), stop]):
            cuts.add(b)
            if not self._model.rewinds or b - a > LONGEST_REWOUND:
                cuts.update(mark for mark in self._marks if a < mark < b)
        return sorted(cuts)

    def _media_chunks(self, media: Media) -> Iterator[Chunk | None]:
        seen = self._cache.seen(media) if self._cache else None
        if seen is None:
            began = time.perf_counter()
            for result in self._model.look(media):
                self.vision_seconds = (self.vision_seconds or 0) + time.perf_counter() - began
                if isinstance(result, float):  # looking is reckoned as half of a picture's work
                    self.fraction = (self.done + result * len(media.tokens) / 2) / self.length
                    yield None
                    began = time.perf_counter()
                else:
                    seen = result
            if self._cache and seen is not None:
                self._cache.keep_seen(media, seen)
        yield from self._model.chunks(media, seen, self._size)
