"""Write one reply: from each step's logits to the next token, and to events."""

from collections.abc import Collection

import numpy as np

from core.events import Answer, Reason, Reasoning
from core.prompt.segments import Prompt
from core.prompt.tokenizer import Tokenizer
from core.reply.reader import ReplyReader
from core.request import Request
from core.sampling.budget import END_OF_THOUGHT, ThinkingBudget
from core.sampling.sampler import Sampler


class Writer:
    def __init__(
        self, request: Request, prompt: Prompt, tokenizer: Tokenizer, end_ids: Collection[int], limit: int
    ) -> None:
        """The request's settings are already complete. `limit` is the most tokens to write."""
        self._tokenizer, self._end_ids, self._limit = tokenizer, end_ids, limit
        self._sampler = Sampler(request.sampling, banned=end_ids if request.stopping.ignore_eos else ())
        self.budget = ThinkingBudget(request.thinking.reasoning_budget_tokens, tokenizer.encode(END_OF_THOUGHT))
        self.reader = ReplyReader(
            thinking=prompt.opens_thinking, stops=request.stopping.stop or (), after_space=prompt.text[-1:].isspace()
        )
        self.prompt_tokens = len(prompt)
        self.tokens: list[int] = []
        self.reason: Reason | None = None

    @property
    def room(self) -> int:
        return self._limit - len(self.tokens)

    def write(self, logits: np.ndarray, *, hurry: bool = False) -> list[Reasoning | Answer]:
        """Add one token. `reason` is set if it is the last."""
        token = self.budget.forced(len(self.tokens) if self.reader.thinking else None, hurry=hurry)
        if token is None:
            token = self._sampler.pick(logits)
        else:
            self.reader.drop_unfinished_character()
        self._sampler.record(token)
        self.tokens.append(token)
        events = self.reader.feed(b"" if token in self._end_ids else self._tokenizer.piece(token))
        if token in self._end_ids or self.reader.stopped:
            return events + self.end("stop")
        return events + self.end("length") if self.room <= 0 else events

    def end(self, reason: Reason) -> list[Reasoning | Answer]:
        """Give up the text that was held back."""
        if reason != "stop":
            self.reader.drop_unfinished_character()
        events = self.reader.finish()
        self.reason = "stop" if self.reader.stopped else reason
        return events
