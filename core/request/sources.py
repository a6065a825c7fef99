"""What a model was shown of a file, and what came of checking its answer against that."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Source:
    """A passage, a page or a picture."""

    name: str  # within a project, with the folders that lead to it
    digest: str
    text: str  # empty if there are only pixels; of speech, each line begins with its time
    how: Literal["text", "heard", "seen"] = "text"
    """Whether the words are the file's own, or what a model heard or saw in it."""
    page: int | None = None
    unit: str = ""  # what the page is called; empty if the file is all of one part
    seconds: float | None = None
    end: float | None = None
    project: str = ""  # its id; empty for a chat's own attachment


@dataclass(frozen=True)
class Check:
    """Of a citation, a quotation or a figure in an answer."""

    start: int
    end: int
    kind: Literal["citation", "quotation", "figure"]
    found: bool | None
    """Of a citation, whether the model was shown what it names. None if the source is a picture."""
    source: Source | None = None
    seconds: float | None = None  # that a citation names
