"""What is said in a clip or a recording."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Line:
    start: float  # seconds, on a player's clock
    end: float
    text: str

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2


@dataclass(frozen=True)
class Speech:
    lines: tuple[Line, ...] = ()
    language: str = ""  # a code such as `en`, if the speech model told it
    from_subtitles: bool = False
    problem: str = ""  # why the sound could not be heard
    words: tuple[Line, ...] = ()  # each with its own times, if those were asked for
    is_summary: bool = False  # of what is said, which did not fit

    def corrected(self, corrections: Sequence[Line]) -> "Speech":
        """A correction replaces the line at its times or, if the sound has been heard anew, the lines within them."""
        if not corrections:
            return self
        exact = {(line.start, line.end): line for line in corrections}
        times = {(line.start, line.end) for line in self.lines}
        moved = sorted((line for key, line in exact.items() if key not in times), key=lambda line: line.start)
        lines: list[Line] = []
        for line in self.lines:
            place = bisect_right(moved, line.middle, key=lambda other: other.start)
            within = moved[place - 1] if place and line.middle <= moved[place - 1].end else line
            if (taken := exact.get((line.start, line.end), within)) is line or taken not in lines[-1:]:
                lines.append(taken)
        return replace(self, lines=tuple(line for line in lines if line.text))

    @property
    def text(self) -> str:
        return " ".join(line.text for line in self.lines)


@dataclass(frozen=True)
class Hints:
    """For the speech model."""

    language: str | None = None  # without it, the language is detected
    prompt: str = ""  # names and terms, spelt as they should be
    temperature: float = 0
    translates: bool = field(default=False, repr=False)  # into English
    times_words: bool = field(default=False, repr=False)
