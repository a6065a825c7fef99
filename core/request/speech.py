"""What is said in a clip or a recording."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Line:
    start: float  # seconds, on a player's clock
    end: float
    text: str


@dataclass(frozen=True)
class Speech:
    lines: tuple[Line, ...] = ()
    language: str = ""  # a code such as `en`, if the speech model told it
    from_subtitles: bool = False
    problem: str = ""  # why the sound could not be heard

    @property
    def text(self) -> str:
        return " ".join(line.text for line in self.lines)


@dataclass(frozen=True)
class Hints:
    """For the speech model."""

    language: str | None = None  # without it, the language is detected
    prompt: str = ""  # names and terms, spelt as they should be
    temperature: float = 0
