"""A family's recorded forward pass, behind the engine's `Model` protocol."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import accumulate, pairwise

import numpy as np

from core.kernels.backend import Candidates, Span
from core.kernels.state import Array, DeltaState, LayerState, to_numpy
from core.models.base import Chunk, Output, Run
from core.models.family import Checkpoint, DraftHead, Embedded, Family, Tower
from core.models.weights import Weights
from core.prompt.segments import Media
from core.prompt.tokenizer import Tokenizer
from core.request.errors import LoadError
from core.sampling.sampler import Shortlist, Wanted


@dataclass
class State:
    """What a request remembers."""

    layers: dict[str, LayerState]
    hidden: Array  # of the latest step's tokens
    position: int = 0  # the rotary counter, which an image may advance by less than its tokens
    tokens: tuple[int, ...] = ()  # the latest step's, after as many earlier ones as the side input takes


class NativeModel:
    rewinds = True

    def __init__(self, family: Family, checkpoint: Checkpoint, weights: Weights, tokenizer: Tokenizer) -> None:
        """The embedding has spare rows past the tokenizer's size that are no token, and get no logits."""
        config = checkpoint.text
        weights = replace(weights, eps=config.rms_norm_eps, biased=config.biased)
        self._backend = weights.backend
        self._width = width = config.hidden_size
        self._vocabulary = tokenizer.size
        self.embedding = weights.embedding("embed_tokens", config.vocab_size, width)
        self._side = family.side_input(config, weights)
        self._earlier = self._side.earlier if self._side else 0
        widths = [width, self._side.width] if self._side else [width]
        self.forward = weights.record(partial(family.forward, config, weights), *widths)
        self.head = weights.record(
            lambda x: config.logits(weights.head(x, config.vocab_size, tokenizer.size, fine=True)), width
        )
        self._screen = weights.screen(config.vocab_size, width, tokenizer.size, config.logits)
        self._tower: Callable[[], Tower] | None = None
        if family.vision and checkpoint.vision:
            unreported = replace(weights / "visual", loaded=lambda _: None)
            self._tower = partial(family.vision.tower, checkpoint.vision, unreported, tokenizer)
        self.draft_head: DraftHead | None = None
        if family.draft_head:
            with weights.optional():
                self.draft_head = family.draft_head(config, weights, tokenizer.size)

    @cached_property
    def visual(self) -> Tower | None:
        """It is loaded at first need."""
        return self._tower() if self._tower else None

    def finish_loading(self) -> None:
        _ = self.visual

    def warm_up(self) -> None:
        (output,) = self.step([Run(Chunk([0]), self.new_state())])
        if not np.isfinite(output.logits).all():
            raise LoadError(
                "The model computes values that are not numbers, so its weights are damaged: download it again."
            )

    def new_state(self) -> State:
        layers = self.forward.new_states() | (self.draft_head.remember.new_states() if self.draft_head else {})
        return State(layers, np.zeros((1, self._width), np.float32), tokens=(-1,) * self._earlier)

    def save(self, state: State, back: int = 0) -> Mapping[str, Array]:
        saved = {f"{name}/{part}": x for name, layer in state.layers.items() for part, x in layer.save(back).items()}
        hidden = self._backend.joined([state.hidden[-1 - back][None]])
        return saved | {"hidden": hidden, "position": np.array([state.position - back, *self._latest(state, back)])}

    def _latest(self, state: State, back: int = 0) -> tuple[int, ...]:
        return state.tokens[len(state.tokens) - back - self._earlier : len(state.tokens) - back]

    def restore(self, saved: Mapping[str, Array]) -> State:
        layers = self.new_state().layers
        parts: dict[str, dict[str, Array]] = {}
        for key, x in saved.items():
            name, _, part = key.rpartition("/")
            parts.setdefault(name, {})[part] = x
        for name, layer in layers.items():
            layer.restore(parts[name])
        position, *tokens = saved["position"].tolist()
        return State(layers, saved["hidden"], position, tuple(tokens))

    def fork(self, state: State) -> State:
        return self.restore(self.save(state))

    def rewind(self, state: State, back: int) -> None:
        for layer in state.layers.values():
            layer.rewind(back)
        state.hidden = state.hidden[:-back]
        state.position -= back
        state.tokens = state.tokens[:-back]

    def draft(self, state: State, token: int, count: int) -> Sequence[int]:
        if not self.draft_head:
            return ()
        return self.draft_head.draft(state.layers, state.hidden[-1:], state.position, token, count)

    def guesses(self, state: State, tokens: Sequence[int]) -> Generator[tuple[int, float], None, None]:
        """Reads the tokens, and gives the likeliest after them, one by one, each with about its probability.

        Once this is closed, the state has read only the tokens.
        """
        best = self._likeliest(state, tokens)
        before = replace(state)
        recurrent = {name: own.save(0) for name, own in state.layers.items() if isinstance(own, DeltaState)}
        try:
            while True:
                yield best
                best = self._likeliest(state, best[:1])
        finally:
            for name, layer in state.layers.items():
                layer.restore(recurrent[name]) if name in recurrent else layer.rewind(state.position - before.position)
            state.hidden, state.position, state.tokens = before.hidden, before.position, before.tokens

    def _likeliest(self, state: State, tokens: Sequence[int]) -> tuple[int, float]:
        (output,) = self.step([Run(Chunk(tokens), state, shortlist=Wanted(8, np.empty(0, np.int64)))])
        scores = output.shortlists[0].logits if output.shortlists else output.logits[0]
        best = int(scores.argmax())
        token = int(output.shortlists[0].ids[best]) if output.shortlists else best
        return token, float(np.nan_to_num(1 / np.exp(scores - scores[best]).sum()))

    def look(self, media: Media) -> Iterator[float | Array]:
        assert self.visual
        seen = yield from self.visual(media.inputs)
        yield seen

    def chunks(self, media: Media, seen: Array | None, size: int) -> Iterator[Chunk]:
        """The position stays where the media begins until its last chunk is read."""
        assert self.visual and seen is not None
        whole = self.visual.embed(media, seen, self.embedding.lookup)
        size = len(media.tokens) if whole.mutual else size
        for start in range(0, len(media.tokens), size):
            part = slice(start, start + size)
            advance = whole.advance if part.stop >= len(media.tokens) else 0
            side = None if whole.side is None else whole.side[part]
            embedded = Embedded(whole.embeddings[part], whole.offsets[part], advance, whole.mutual, side)
            yield Chunk(media.tokens[part], embedded)

    def step(self, runs: Sequence[Run]) -> list[Output]:
        joined = self._backend.joined
        inputs = [run.chunk.media or Embedded.in_line(self.embedding.lookup(run.chunk.tokens)) for run in runs]
        pairs = list(zip(runs, inputs, strict=True))
        spans = [Span(len(run.chunk.tokens), run.state.layers, run.rewindable, own.mutual) for run, own in pairs]
        positions = np.concatenate([own.offsets + run.state.position for run, own in pairs])
        embeddings = joined([own.embeddings for own in inputs])
        for run in runs:
            run.state.tokens = (*self._latest(run.state), *run.chunk.tokens)
        sides = []
        if side := self._side:
            sides = [joined([side.lookup(run.state.tokens) if own.side is None else own.side for run, own in pairs])]
        (hidden,) = self.forward(embeddings, *sides, positions=positions, spans=spans)
        hiddens = [hidden[rows] for rows in _end_to_end([span.tokens for span in spans])]
        if self.draft_head:
            before = joined(
                [x for run, own in zip(runs, hiddens, strict=True) for x in (run.state.hidden[-1:], own[:-1])]
            )
            self.draft_head.remember(embeddings, before, positions=positions, spans=spans)
        for (run, own), rows in zip(pairs, hiddens, strict=True):
            run.state.position += own.advance
            run.state.hidden = rows
        outputs = self._outputs(runs)
        self._backend.settle()
        return outputs

    def _outputs(self, runs: Sequence[Run]) -> list[Output]:
        wanted = self._backend.joined([run.state.hidden[len(run.state.hidden) - run.logits :] for run in runs])
        no_logits = np.empty((0, self._vocabulary), np.float32)
        all_logits = cache(lambda: self.head(wanted)[0] if len(wanted) else no_logits)
        found = self._candidates(wanted, [run.shortlist for run in runs for _ in range(run.logits)], all_logits)

        def logits(rows: int | slice) -> np.ndarray:
            return _floats(all_logits()[rows])

        outputs = []
        for run, rows in zip(runs, _end_to_end([run.logits for run in runs]), strict=True):
            hidden = _floats(run.state.hidden) if run.hidden else None
            shortlists = [
                Shortlist(own.ids, own.logits, float(own.floor), self._vocabulary, partial(logits, row))
                for row, own in enumerate(found[rows], rows.start)
                if own
            ]
            is_enough = len(shortlists) == run.logits
            outputs.append(Output(no_logits, hidden, shortlists) if is_enough else Output(logits(rows), hidden))
        return outputs

    def _candidates(
        self, hidden: Array, wanted: Sequence[Wanted | None], logits: Callable[[], Array]
    ) -> Sequence[Candidates | None]:
        """For each row. Screening gains nothing if any needs all of its logits."""
        shortlisted = [own for own in wanted if own]
        if self._screen and 0 < len(shortlisted) == len(wanted):
            return self._screen(hidden, shortlisted)
        takes = [own is not None and not len(own.raised) for own in wanted]
        found = self._backend.candidates(logits()) if any(takes) else None
        return [Candidates(*(part[row] for part in found)) if found and own else None for row, own in enumerate(takes)]


def _end_to_end(lengths: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]


def _floats(x: Array) -> np.ndarray:
    return to_numpy(x).astype(np.float32, copy=False)
