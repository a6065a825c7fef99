"""Prefill one prompt: resume from the cache, go on a chunk at a time, and leave snapshots behind."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import pairwise
from typing import Any

from core.engine.cache.prefixes import Prefixes
from core.engine.measures import Measures
from core.models.base import Chunk, Model, Output, Run
from core.prompt.segments import Media, Prompt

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
        start = self.done
        self.done = self.done + len(chunk.tokens)
        self.fraction = max(self.fraction, self.done / self.length)
        for mark in self._marks:
            if self._cache and start < mark <= self.done:
                self._cache.keep(mark, self._model.save(self.state, back=self.done - mark))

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
