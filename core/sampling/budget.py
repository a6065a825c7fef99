"""Close a thought, so that the answer can follow."""

KEPT_FOR_ANSWER = 2048  # tokens, or a quarter of what the prompt leaves if that is less

SPENT = "The thought reached its budget, and was closed."
CROWDED = "The thought was closed, to keep the last part of the context for the answer."
CIRCLING = "The thought was going round in circles, and was closed."


class ThinkingBudget:
    def __init__(self, budget: int | None, room: int) -> None:
        """A thought is closed once it has `budget` tokens; -1 is never.

        Without a budget, the thought may take most of the `room` that the prompt leaves in the context.
        """
        self._limit = room - min(KEPT_FOR_ANSWER, room // 4) if budget is None else budget
        self._limit_note = CROWDED if budget is None else SPENT
        self.notes: tuple[str, ...] = ()

    def must_close(self, tokens: int, *, circling: bool, force_answer: bool) -> bool:
        """Whether an open thought of so many tokens has to end now."""
        if circling or 0 <= self._limit <= tokens:
            self.notes = (CIRCLING if circling else self._limit_note,)
        return bool(self.notes) or force_answer
