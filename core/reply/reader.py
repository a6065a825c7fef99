"""Read one reply, token by token: characters, then thought or answer, then calls, then stop strings."""

import codecs
import re
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, Self, TypeVar

from core.reply.calls import CallParser
from core.reply.reasoning import TAGS, ReasoningParser, partial_match
from core.request.events import Answer, Reasoning, Said

K = TypeVar("K", int, str)


class Tally(Counter[K]):
    """A counter that is cheap to copy deeply, as each step of a beam search does."""

    def __deepcopy__(self, _: Any) -> Self:
        return self.copy()


STALE_AFTER = 4  # sayings: a model may well draft, check and restate a passage
PATIENCE = 400  # characters of stale prose
DATA_WEIGHT = 0.1

_SENTENCE = re.compile(r'.{0,60}?(?:\n|[.!?]["”]? | ["“]|[。！？])|.{60}\S{0,40}\s|.{101}', re.DOTALL)
_DATA = re.compile(r"^(\s\s|\t|\s*\|)|[;{}()\[\]|]\s*$")


class LoopWatch:
    """Notice a thought that goes round in circles.

    A thought is cut into sentences and quotations, and is circling once the stale ones outweigh the new by enough. A
    new one with a number in it is progress, and clears the count. Code, tables and numbers honestly repeat, so they may
    go on ten times as long as prose.
    """

    def __init__(self) -> None:
        self._said = Tally[str]()
        self._pending = ""
        self._stale = 0.0
        self._fenced = False
        self.circling = False

    def feed(self, text: str) -> None:
        text = self._pending + text
        done = 0
        while sentence := _SENTENCE.match(text, done):
            self._hear(sentence[0])
            done = sentence.end()
        self._pending = text[done:]

    def _hear(self, sentence: str) -> None:
        self._fenced ^= sentence.count("```") % 2 == 1
        words = re.sub(r'[\s"“”]', "", sentence.casefold())
        self._said[words] += 1
        if self._said[words] > STALE_AFTER:
            prose = not self._fenced and not _DATA.search(sentence) and 2 * sum(map(str.isalpha, words)) > len(words)
            self._stale += len(sentence) * (1 if prose else DATA_WEIGHT)
        elif self._said[words] == 1:
            counts = any(map(str.isdigit, words))
            self._stale = 0 if counts else max(self._stale - len(sentence), 0)
        self.circling |= self._stale >= PATIENCE


class StopStrings:
    """End an answer at a stop string."""

    def __init__(self, stops: Sequence[str] = (), *, keep: bool = False) -> None:
        """With `keep`, the stop stays in the text."""
        self._stops = stops
        self._keep = keep
        self._pending = ""
        self.found: str | None = None
        self.paused = False

    def feed(self, text: str) -> str:
        """The text that is now safe to show. Of several stop strings, the one that is complete first counts."""
        if self.found:
            return ""
        text = self._pending + text
        stops = () if self.paused else self._stops
        if matches := [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]:
            end, start = min(matches)
            self.found = text[start:end]
            self._pending = ""
            return text[: end if self._keep else start]
        safe = min((partial_match(text, stop) for stop in stops), default=len(text))
        self._pending = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        text = self._pending
        self._pending = ""
        return text


def as_characters(tokens: Sequence[int]) -> str:
    """Runs of token ids are stopped at in the same way, with a character for each id."""
    return "".join(map(chr, tokens))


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
        gap = self.parser.passes_over(piece)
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
            yield Answer(TAGS.opening if opened else TAGS.closing)

    def _before_stop(self, events: Iterable[Said]) -> Iterator[Said]:
        for event in events:
            if isinstance(event, Answer):
                yield Answer(self.stops.feed(event.text))
            elif not self.stops.found:
                yield from (Answer(self.stops.finish()), event)


def _not_empty(events: Iterable[Said]) -> list[Said]:
    return [event for event in events if event != Answer("")]
