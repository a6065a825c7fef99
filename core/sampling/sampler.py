"""One request's sampler: bias, penalties, truncation, then a draw from its own random numbers."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from core.errors import MullError
from core.request import Sampling
from core.sampling.truncation import candidates

GREEDY_BELOW = 1e-7


class Sampler:
    def __init__(self, settings: Sampling, banned: Collection[int] = ()) -> None:
        """A setting that is None is off."""
        self._settings = settings
        bias = {**(settings.logit_bias or {}), **dict.fromkeys(banned, -np.inf)}
        self._biased, self._bias = np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)
        self._random = np.random.default_rng(None if settings.seed in (None, -1) else (settings.seed or 0) % 2**64)
        self._written: list[int] = []
        self._counts: Counter[int] = Counter()

    def pick(self, logits: np.ndarray) -> int:
        """Choose the next token. The logits are overwritten."""
        logits[self._biased] += self._bias
        self._penalise(logits)
        best, settings = int(logits.argmax()), self._settings
        if not np.isfinite(logits[best]):
            raise MullError("The model's numbers overflowed: check its files, or start Mull with --dtype float32.")
        temperature = 1.0 if settings.temperature is None else settings.temperature
        if temperature < GREEDY_BELOW:
            return best
        top_p = 1.0 if settings.top_p is None else settings.top_p
        ids, weights = candidates(logits, temperature, settings.top_k or 0, top_p, settings.min_p or 0)
        totals = weights.cumsum(dtype=np.float64)
        return int(ids[np.searchsorted(totals, self._random.random() * totals[-1], side="right")])

    def record(self, token: int) -> None:
        """Note a token of the reply, whether it was picked or forced."""
        self._written.append(token)
        self._counts[token] += 1

    def _penalise(self, logits: np.ndarray) -> None:
        settings = self._settings
        if (penalty := settings.repeat_penalty or 1) != 1 and (window := settings.repeat_last_n):
            recent = np.fromiter(self._counts if window < 0 else set(self._written[-window:]), np.int64)
            logits[recent] *= np.where(logits[recent] > 0, 1 / penalty, penalty)
        if settings.presence_penalty or settings.frequency_penalty:
            used, counts = np.fromiter(self._counts, np.int64), np.fromiter(self._counts.values(), np.float32)
            logits[used] -= (settings.presence_penalty or 0) + (settings.frequency_penalty or 0) * counts
