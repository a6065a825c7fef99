"""One sequence's sampler: bias, penalties and bans, truncation, then a draw from its own random numbers."""

from collections.abc import Collection, Sequence
from functools import lru_cache

import numpy as np

from core.reply.tally import Tally
from core.request.errors import MullError
from core.request.groups import Sampling
from core.sampling.bans import BadWords, ngram_endings
from core.sampling.truncation import candidates

GREEDY_BELOW = 1e-7
LOWEST_TOP_P = 1e-6
MAX_SHORTLISTED = 100  # with a larger top-k, a shortlist would often fall short
BANNED = -1e30  # finite, so that a grammar that allows only banned tokens still has its way
_shared_bad_words = lru_cache(1)(BadWords)  # among the sequences of a request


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

    @property
    def keeps_to_the_likeliest(self) -> bool:
        """Whether only the best few tokens can be drawn, and `adjust` raises no score."""
        settings = self.settings
        raises = (
            (self._bias > 0).any()
            or min(settings.presence_penalty or 0, settings.frequency_penalty or 0) < 0
            or min(settings.repetition_penalty or 1, settings.repeat_penalty or 1) < 1
        )
        return not raises and (self._greedy or 0 < (settings.top_k or 0) <= MAX_SHORTLISTED)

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
