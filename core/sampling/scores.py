"""What the model itself made of a token, before any setting had its say."""

import numpy as np

from core.request.events import Token
from core.sampling.sampler import best_of
from core.sampling.truncation import likeliest


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits[best_of(logits)]
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def scored(token: int, logprobs: np.ndarray, runners_up: int | None) -> Token:
    best = likeliest(logprobs, runners_up).tolist() if runners_up else []
    return Token(
        token, float(logprobs[token]), [(other, float(logprobs[other])) for other in best if logprobs[other] > -np.inf]
    )
