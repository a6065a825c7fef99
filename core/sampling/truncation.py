"""Choose the candidates that top-k, top-p and min-p leave, without sorting a vocabulary of 248,000."""

import numpy as np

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
