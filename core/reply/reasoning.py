"""The one state machine that splits thinking from the answer. Any chunking of a text gives the same result."""

import re
from collections.abc import Callable
from typing import NamedTuple

from core.request.events import Answer, Reasoning

_FUNCTION = "<function="


class Tags(NamedTuple):
    thought_start: str = "<think>"
    thought_end: str = "</think>"
    call_start: str = "<tool_call>"
    call_end: str = "</tool_call>"

    @property
    def opening(self) -> str:
        return f"{self.thought_start}\n"

    @property
    def closing(self) -> str:
        """Models were trained on the tag in a line of its own. Without the newlines, they write it a second time."""
        return f"\n{self.thought_end}\n\n"


TAGS = Tags()
"""Those of most models. A thought that a caller wants within the answer stands between these, whatever the model."""


def partial_match(text: str, marker: str) -> int:
    """Where the end of `text` begins to spell `marker`; `len(text)` if it does not."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at


class ReasoningParser:
    """Each state is a method that takes what it can from the pending text, and says whether to go on."""

    def __init__(
        self,
        tags: Tags = TAGS,
        *,
        thinking: bool,
        closing: str | None = None,
        calls_close: bool = True,
        begun: bool = False,
    ) -> None:
        """`thinking` says whether the prompt has already opened the thought; `closing` ends it as the tag does.

        A thought that has `begun` there keeps the space that its continuation starts with.
        """
        self.tags = tags
        self.thinking = thinking
        self._closings = {tags.thought_end, closing or tags.thought_end}
        endings = [re.escape(text) for text in sorted(self._closings)]
        if calls_close:  # a thought may speak of the common tag, so that one counts only before a call's body
            body = rf"(?=\s*(?:{_FUNCTION}|\{{))" if tags.call_start == TAGS.call_start else ""
            endings.insert(0, re.escape(tags.call_start) + body)
        self._ending = re.compile("|".join(endings))
        self.thought_end: int | None = None
        """How many characters of the input belonged to the thought, once it has ended."""
        self._state: Callable[[], bool] = self._start
        self._pending = ""
        self._seen = 0
        self._spoken = begun
        self._events: list[Reasoning | Answer] = []

    def passes_over(self, piece: bytes) -> bool:
        """Whether the token that was just fed lies between the thought and the answer."""
        return self._state == self._gap and not piece.strip(b"\n")

    def feed(self, text: str) -> list[Reasoning | Answer]:
        self._pending += text
        self._seen += len(text)
        self._events = []
        while self._pending and self._state():
            pass
        return self._events

    def finish(self) -> list[Reasoning | Answer]:
        """Give up what was held back."""
        self._events = []
        (self._reason if self.thinking else self._answer)(len(self._pending))
        return self._events

    def _start(self) -> bool:
        text = self._pending.lstrip()
        if text.startswith(self.tags.thought_start):
            self.thinking = True
            self._pending = text[len(self.tags.thought_start) :]
        elif self.tags.thought_start.startswith(text):
            return False
        self._state = self._thought if self.thinking else self._plain
        return True

    def _thought(self) -> bool:
        end = self._ending.search(self._pending)
        if end is None:
            self._reason(self._undecided())
            return False
        closed = end[0] in self._closings
        rest = self._pending[end.end() if closed else end.start() :]
        self._reason(end.start())
        self.thinking = False
        self.thought_end = self._seen - len(rest)
        self._pending = rest
        self._state = self._gap if closed else self._call if self.tags.call_end else self._plain
        return True

    def _undecided(self) -> int:
        """Where the text begins that may yet end the thought."""
        text = self._pending
        call = text.rfind(self.tags.call_start)
        if call >= 0 and _FUNCTION.startswith(text[call + len(self.tags.call_start) :].lstrip()):
            return call
        return min(partial_match(text, marker) for marker in (self.tags.call_start, *self._closings))

    def _gap(self) -> bool:
        self._pending = self._pending.lstrip("\n")
        if self._pending:
            self._state = self._plain
        return True

    def _call(self) -> bool:
        """Inside a call that ended the thought."""
        end = self._pending.find(self.tags.call_end)
        if end < 0:
            self._answer(partial_match(self._pending, self.tags.call_end))
            return False
        self._answer(end + len(self.tags.call_end))
        self._state = self._after_call
        return True

    def _after_call(self) -> bool:
        text = self._pending.lstrip()
        if text.startswith(self.tags.thought_end):
            self._pending = text[len(self.tags.thought_end) :]
        elif self.tags.thought_end.startswith(text) or self.tags.call_start.startswith(text):
            return False
        self._state = self._call if text.startswith(self.tags.call_start) else self._plain
        return True

    def _plain(self) -> bool:
        self._answer(len(self._pending))
        return False

    def _reason(self, count: int) -> None:
        """Emit reasoning, except for space at its very start and space that may turn out to be at its end."""
        text = self._pending[:count].rstrip()
        self._pending = self._pending[len(text) :]
        if text:
            self._events.append(Reasoning(text if self._spoken else text.lstrip()))
            self._spoken = True

    def _answer(self, count: int) -> None:
        text = self._pending[:count]
        self._pending = self._pending[count:]
        if text:
            self._events.append(Answer(text))


def split_thought(text: str) -> tuple[str, str]:
    """The thought and the answer of a whole text whose prompt is unknown."""
    parser = ReasoningParser(thinking=TAGS.thought_end in text)
    events = parser.feed(text) + parser.finish()
    thought, answer = ("".join(own.text for own in events if isinstance(own, kind)) for kind in (Reasoning, Answer))
    return thought, answer


def holds_thought(answer: str) -> bool:
    """Whether an earlier answer begins with a thought, and does not merely speak of the tags.

    A thought begins with its opening tag. If the prompt had that, the closing one comes first, alone in its line.
    """
    opening, closing = TAGS[:2]
    start = answer.lstrip()
    if start.startswith(opening):
        return not start.startswith(f"{opening} ")
    before, tag, after = answer.partition(closing)
    alone_in_line = bool(tag) and before[-1:] in ("", "\n") and after[:1] in ("", "\n")
    in_code = before.count("```") % 2 == 1
    return alone_in_line and not in_code and opening not in before
