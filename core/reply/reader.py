"""Read one reply, token by token."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

from core.events import Answer, Reasoning
from core.reply.reasoning import ReasoningParser
from core.reply.stops import StopStrings


class ReplyReader:
    def __init__(self, *, thinking: bool, stops: Sequence[str] = (), after_space: bool = True) -> None:
        """Unless the prompt ends `after_space`, as "Assistant:" does not, the reply's first space is not its own."""
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._parser, self._stops = ReasoningParser(thinking=thinking), StopStrings(stops)
        self._starts: list[int] = []  # where each token's text begins
        self._length, self._separator = 0, b"" if after_space else b" "

    @property
    def thinking(self) -> bool:
        return self._parser.thinking

    @property
    def stopped(self) -> bool:
        return self._stops.found

    @property
    def reasoning_tokens(self) -> int:
        return len(self._starts) if self.thinking else bisect_left(self._starts, self._parser.thought_end or 0)

    def feed(self, piece: bytes) -> list[Reasoning | Answer]:
        """Take one token's bytes."""
        text = self._characters.decode(piece if self._starts else piece.removeprefix(self._separator))
        self._starts.append(self._length)
        self._length += len(text)
        return self._before_stop(self._parser.feed(text))

    def drop_unfinished_character(self) -> None:
        """For a cut that we make ourselves: half a character is then no fault of the text's."""
        self._characters.reset()

    def finish(self) -> list[Reasoning | Answer]:
        events = self._before_stop(self._parser.feed(self._characters.decode(b"", final=True)) + self._parser.finish())
        return [*events, Answer(rest)] if (rest := self._stops.finish()) else events

    def _before_stop(self, events: list[Reasoning | Answer]) -> list[Reasoning | Answer]:
        cut = (Answer(self._stops.feed(event.text)) if isinstance(event, Answer) else event for event in events)
        return [event for event in cut if event.text]
