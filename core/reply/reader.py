"""Read one reply, token by token: characters, then thought or answer, then calls, then stop strings."""

import codecs
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Literal

from core.reply.calls import CallParser
from core.reply.loops import LoopWatch
from core.reply.reasoning import ReasoningParser
from core.reply.stops import StopStrings
from core.request.events import Answer, Reasoning, Said

Style = Literal["apart", "inline", "both", "verbatim"]
"""Where the thought goes: in events of its own, in the answer between tags, or both. Verbatim, all text is answer."""


def style_for(reasoning_format: str | None) -> Style:
    return "inline" if reasoning_format == "none" else "both" if reasoning_format == "deepseek-legacy" else "apart"


class ReplyReader:
    def __init__(
        self,
        parser: ReasoningParser,
        stops: StopStrings,
        calls: CallParser | None = None,
        *,
        style: Style = "apart",
        after_space: bool = True,
    ) -> None:
        """Unless the prompt ends `after_space`, as "Assistant:" does not, the reply's first space is not its own."""
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.parser = parser
        self.stops = stops
        self.calls = calls
        self.watch = LoopWatch()
        self._style = style
        self._starts = array("q")  # where each token's text begins
        self._length = 0
        self._separator = b"" if after_space else b" "
        self._tag_open = False
        self.answering = False
        """Whether the latest token went into the answer."""

    @property
    def thinking(self) -> bool:
        return self.parser.thinking

    @property
    def stoppable(self) -> bool:
        return self._style == "verbatim" or not self.thinking

    @property
    def reasoning_tokens(self) -> int:
        return len(self._starts) if self.thinking else bisect_left(self._starts, self.parser.thought_end or 0)

    def feed(self, piece: bytes) -> list[Said]:
        """Take one token's bytes."""
        text = self._characters.decode(piece if self._starts else piece.removeprefix(self._separator))
        self._starts.append(self._length)
        self._length += len(text)
        thought = self.thinking
        parsed = self.parser.feed(text)
        gap = self.parser.in_gap and not piece.strip(b"\n")
        self.answering = self._style != "apart" or not (thought or self.thinking or gap)
        return _not_empty(self._sorted(text, parsed))

    def drop_unfinished_character(self) -> None:
        """For a cut that we make ourselves: half a character is then no fault of the text's."""
        self._characters.reset()

    def finish(self) -> list[Said]:
        text = self._characters.decode(b"", final=True)
        events = [*self._sorted(text, self.parser.feed(text) + self.parser.finish()), *self._tag(opened=False)]
        events += self._before_stop(self.calls.finish() if self.calls else ())
        return _not_empty([*events, Answer(self.stops.finish())])

    def _sorted(self, text: str, parsed: list[Reasoning | Answer]) -> Iterator[Said]:
        for event in parsed:
            if isinstance(event, Reasoning):
                self.watch.feed(event.text)
        for event in [Answer(text)] if self._style == "verbatim" else parsed:
            if isinstance(event, Answer):
                yield from self._tag(opened=False)
                yield from self._before_stop(self.calls.feed(event.text) if self.calls else [event])
                continue
            if self._style != "inline":
                yield event
            if self._style != "apart":
                yield from (*self._tag(opened=True), Answer(event.text))

    def _tag(self, *, opened: bool) -> Iterator[Answer]:
        if opened != self._tag_open:
            self._tag_open = opened
            yield Answer(self.parser.tags.opening if opened else self.parser.tags.closing)

    def _before_stop(self, events: Iterable[Said]) -> Iterator[Said]:
        for event in events:
            if isinstance(event, Answer):
                yield Answer(self.stops.feed(event.text))
            elif not self.stops.found:
                yield from (Answer(self.stops.finish()), event)


def _not_empty(events: Iterable[Said]) -> list[Said]:
    return [event for event in events if event != Answer("")]
