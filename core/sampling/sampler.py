"""One sequence's sampler: bias, penalties and bans, truncation, then a draw from its own random numbers."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from core.reply.reader import Tally
from core.request.errors import MullError
from core.request.events import Token
from core.request.groups import Sampling


class BadWords:
    def __init__(self, words: Sequence[Sequence[int]]) -> None:
        self._endings = defaultdict(list)
        for *beginning, last in words:
            self._endings[tuple(beginning)].append(last)
        self._lengths = {len(beginning) for beginning in self._endings}

    def __deepcopy__(self, _: Any) -> Self:
        return self  # it never changes

    def endings(self, history: np.ndarray) -> Iterator[int]:
        for length in self._lengths:
            if length <= len(history):
                yield from self._endings.get(tuple(history[len(history) - length :].tolist()), ())


def ngram_endings(history: np.ndarray, size: int) -> np.ndarray:
    """The tokens that have followed the last `size - 1` before."""
    places = np.arange(size - 1, len(history))
    for back in range(1, size):
        if not len(places):
            break
        places = places[history[places - back] == history[-back]]
    return history[places]


# Choose the candidates that top-k, top-p and min-p leave, without sorting a vocabulary of 248,000.

_BLOCK = 256
_LOWEST = float(np.finfo(np.float32).min)


def likeliest(scores: np.ndarray, count: int, least: float = _LOWEST) -> np.ndarray:
    """The ids of the `count` highest scores, best first, leaving out any below `least`: a grammar rules out most.

    The best of each block are different tokens, so the `count`-th highest of those is a floor that few others pass.
    """
    peaks = scores[: len(scores) // _BLOCK * _BLOCK].reshape(-1, _BLOCK).max(1)
    pool = peaks if count <= len(peaks) else scores
    count = min(count, len(scores))
    ids = np.flatnonzero(scores >= max(np.partition(pool, -count)[-count], least))
    return ids[np.argsort(-scores[ids], kind="stable")[:count]]


def candidates(
    scores: np.ndarray, temperature: float, top_k: int, top_p: float, min_p: float
) -> tuple[np.ndarray, np.ndarray]:
    """Token ids and their relative weights, after temperature, top-k, top-p and min-p, in that order."""
    ids = likeliest(scores, top_k) if top_k else np.arange(len(scores))
    kept = scores[ids] if top_k else scores
    with np.errstate(over="ignore"):  # a banned token's score is huge, and its weight rightly 0
        weights = np.exp((kept - kept.max()) / np.float32(temperature))
    if top_p < 1:
        nucleus = _nucleus(weights, top_p * float(weights.sum()))
        ids, weights = ids[nucleus], weights[nucleus]
    if min_p:
        likely = weights >= min_p  # the likeliest weighs 1
        ids, weights = ids[likely], weights[likely]
    return ids, weights


def _nucleus(weights: np.ndarray, mass: float) -> np.ndarray:
    """The fewest places whose weights reach `mass`."""
    count = 64
    while True:
        best = likeliest(weights, count, least=1e-30)
        needed = int(np.searchsorted(weights[best].cumsum(dtype=np.float64), mass)) + 1
        if needed <= len(best) or len(best) < count:
            return best[:needed]
        count *= 8


GREEDY_BELOW = 1e-7
LOWEST_TOP_P = 1e-6
MAX_SHORTLISTED = 100  # with a larger top-k, a shortlist would often fall short
SPARE_CANDIDATES = 24  # for those that penalties and bans push out
BANNED = -1e30  # finite, so that a grammar that allows only banned tokens still has its way
_shared_bad_words = lru_cache(1)(BadWords)  # among the sequences of a request


class Wanted(NamedTuple):
    """What a shortlist should hold."""

    likeliest: int
    raised: np.ndarray  # the ids of tokens whose scores a bias raises, however unlikely they are


class Sampler:
    def __init__(self, settings: Sampling, prompt: Sequence[int] = ()) -> None:
        """A setting that is None is off."""
        self.settings = settings
        bias = settings.logit_bias or {}
        self._biased = np.fromiter(bias, np.int64)
        self._bias = np.fromiter(bias.values(), np.float32)
        self._random = np.random.default_rng(None if settings.seed in (None, -1) else (settings.seed or 0) % 2**64)
        self._history = np.array(prompt, np.int32)  # the prompt, then the reply
        self._start = len(prompt)
        self._counts = Tally[int]()
        self._bad_words = _shared_bad_words(settings.bad_words_list or ())
        self._temperature = 1.0 if settings.temperature is None else settings.temperature
        self._greedy = self._temperature < GREEDY_BELOW
        self._top_p = self._first_top_p = 1.0 if settings.top_p is None else settings.top_p

    @cached_property
    def shortlist(self) -> Wanted | None:
        """None unless only the best few tokens can be drawn, and `adjust` raises the scores of only a few."""
        settings = self.settings
        rewards = (
            min(settings.presence_penalty or 0, settings.frequency_penalty or 0) < 0
            or min(settings.repetition_penalty or 1, settings.repeat_penalty or 1) < 1
        )
        count, raised = 1 if self._greedy else settings.top_k or 0, self._biased[self._bias > 0]
        is_short = not rewards and 0 < count <= MAX_SHORTLISTED and len(raised) <= MAX_SHORTLISTED
        return Wanted(count + SPARE_CANDIDATES, raised) if is_short else None

    def adjust(self, scores: np.ndarray, banned: Collection[int] = ()) -> None:
        """Apply bias, penalties and bans in place."""
        settings = self.settings
        history = self._history
        scores[self._biased] += self._bias
        self._penalise(scores)
        scores[[*banned, *self._bad_words.endings(history)]] = BANNED
        if settings.no_repeat_ngram_size:
            scores[ngram_endings(history, settings.no_repeat_ngram_size)] = BANNED

    def draw(self, scores: np.ndarray) -> int:
        best = best_of(scores)
        settings = self.settings
        if self._greedy:
            return best
        ids, weights = candidates(scores, self._temperature, settings.top_k or 0, self._top_p, settings.min_p or 0)
        totals = weights.cumsum(dtype=np.float64)
        return int(ids[np.searchsorted(totals, self._random.random() * totals[-1], side="right")])

    def log_chances(self, scores: np.ndarray) -> np.ndarray:
        """Returns the log probability with which `draw` takes each token."""
        settings = self.settings
        chances = np.zeros(len(scores))
        if self._greedy:
            chances[best_of(scores)] = 1
        else:
            ids, weights = candidates(scores, self._temperature, settings.top_k or 0, self._top_p, settings.min_p or 0)
            chances[ids] = weights / weights.sum(dtype=np.float64)
        with np.errstate(divide="ignore"):
            return np.log(chances)

    def draw_above(self, floor: float, ids: np.ndarray, scores: np.ndarray) -> int | None:
        """Draws as if from all tokens, given that no other scores above `floor`. None if too few of these do."""
        above = np.flatnonzero(scores > floor)
        if len(above) < (1 if self._greedy else self.settings.top_k or 0):
            return None
        above = above[ids[above].argsort()]  # a tie goes to the lower id
        return int(ids[above[self.draw(scores[above])]])

    def record(self, token: int) -> None:
        """Note a token of the reply, whether it was drawn or forced."""
        settings = self.settings
        self._history = np.append(self._history, np.int32(token))
        self._counts[token] += 1
        if token in (settings.top_p_reset_ids or ()):
            self._top_p = self._first_top_p
        elif settings.top_p_decay:
            self._top_p = max(self._top_p * settings.top_p_decay, settings.top_p_min or LOWEST_TOP_P)

    def _penalise(self, scores: np.ndarray) -> None:
        settings = self.settings
        penalty = self.settings.repetition_penalty
        recent = self._history
        if penalty is None:
            window = settings.repeat_last_n or 0
            reply = self._history[self._start :]
            penalty = settings.repeat_penalty or 1
            recent = reply if window < 0 else reply[max(len(reply) - window, 0) :]
        if penalty != 1:  # an id that stands twice is given the same value twice
            recent_scores = scores[recent]
            scores[recent] = recent_scores * np.where(recent_scores > 0, 1 / penalty, penalty)
        if settings.presence_penalty or settings.frequency_penalty:
            used = np.fromiter(self._counts, np.int64)
            counts = np.fromiter(self._counts.values(), np.float32)
            scores[used] -= (settings.presence_penalty or 0) + (settings.frequency_penalty or 0) * counts


def best_of(scores: np.ndarray) -> int:
    best = int(scores.argmax())
    if not np.isfinite(scores[best]):
        raise MullError("The model's numbers overflowed: check its files, or start Mull with --dtype float32.")
    return best


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    """What the model itself made of a token, before any setting had its say."""
    shifted = logits - logits[best_of(logits)]
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def scored(token: int, logprobs: np.ndarray, runners_up: int | None) -> Token:
    best = likeliest(logprobs, runners_up).tolist() if runners_up else []
    return Token(
        token, float(logprobs[token]), [(other, float(logprobs[other])) for other in best if logprobs[other] > -np.inf]
    )


@dataclass(frozen=True)
class Shortlist:
    """A token's logits, cut down to the likeliest."""

    ids: np.ndarray
    logits: np.ndarray
    floor: float  # no other token's logit is above it
    vocabulary: int
    whole: Callable[[], np.ndarray]  # fetches all the logits, for when these few do not settle the draw
