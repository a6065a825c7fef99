"""Close a thought, so that the answer can follow."""

from collections import deque
from collections.abc import Sequence

END_OF_THOUGHT = "</think>\n\n"


class ThinkingBudget:
    def __init__(self, limit: int | None, ending: Sequence[int]) -> None:
        """`ending` is forced, token by token, once a thought has `limit` tokens. None and -1 mean no limit."""
        self._limit = None if limit == -1 else limit
        self._ending, self._forced = ending, deque[int]()
        self.spent = False

    def forced(self, thought_tokens: int | None, *, hurry: bool) -> int | None:
        """The token that must come next, if one must. `thought_tokens` is None while no thought is open."""
        if thought_tokens is not None and not self._forced:
            self.spent = self._limit is not None and thought_tokens >= self._limit
            if self.spent or hurry:
                self._forced.extend(self._ending)
        return self._forced.popleft() if self._forced else None
