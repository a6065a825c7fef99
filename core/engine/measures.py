"""Take note of a prompt as it is read: how likely each token was, or its hidden states pooled."""

import numpy as np

from core.models.base import Output, pooled
from core.prompt.segments import Prompt
from core.request.events import Measured, Token
from core.request.request import Request
from core.sampling.scores import log_probabilities, scored

SCORED_CHUNK = 64  # tokens: each has a megabyte of logits


class Measures:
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
