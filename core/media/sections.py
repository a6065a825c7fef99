"""A document as a list of sections, which are what a user can choose among: pages, slides, sheets or parts."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

from core.request.request import Attachment, Region

PART_TOKENS = 1000  # a document that has no pages is cut into parts of about this size
PICTURE_TOKENS = 300
_SLICE = re.compile(r".{1,500}(?:\n|\Z)|.{1,500}\s|.{1,500}", re.DOTALL)
_DENSE = re.compile(r"[\d|\u0900-\U0010ffff]")  # each is about a token
MAX_RANGES_NAMED = 12
DocumentKind = Literal["text", "web", "pages", "prose", "sheets", "slides"]


@dataclass(frozen=True)
class Look:
    """Stands for a picture of the file itself. Contents are cached, and so must not hold the path of one copy."""

    page: int | None = None
    region: Region | None = None


Piece = str | Look | Attachment
"""An `Attachment` here is a picture that was embedded in the document."""


@dataclass(frozen=True)
class Section:
    title: str  # such as "page 2 of 7"
    pieces: Sequence[Piece]
    picture_is: Literal["all", "needed", "helpful", "spare"] = "spare"
    """What a picture of a PDF's page adds to its text: all that it has, a drawing, the look of a table, or nothing."""

    @property
    def text(self) -> str:
        return "".join(piece for piece in self.pieces if isinstance(piece, str))

    @property
    def characters(self) -> int:
        return len(self.text)


@dataclass(frozen=True)
class Document:
    kind: DocumentKind
    unit: str  # what a section is called
    sections: Sequence[Section]
    notes: Sequence[str] = ()
    encoding: str | None = None  # in which a text file was read

    @property
    def place(self) -> str:
        """The unit, unless there is nothing to count."""
        return "" if self.unit == "part" and len(self.sections) == 1 else self.unit

    @property
    def nbytes(self) -> int:
        pieces = (piece for section in self.sections for piece in section.pieces)
        embedded = {id(p.source): p.source for p in pieces if isinstance(p, Attachment)}
        pictures = sum(len(source) for source in embedded.values() if isinstance(source, bytes))
        return pictures + sum(section.characters for section in self.sections)


class Block(NamedTuple):
    """A paragraph, a line or a table's row."""

    pieces: Sequence[Piece]
    lead: str = ""  # stands before it if it begins a part: a table's headings


def rough_tokens(text: str) -> float:
    """For sizing parts, which must be the same for every model."""
    return (len(text) + 3 * _DENSE.subn("", text)[1]) / 4


def in_parts(blocks: Iterable[Block]) -> list[Section]:
    """Gathers blocks into numbered parts. Only a block that is longer than a part is cut."""
    parts: list[list[Piece]] = [[]]
    tokens = 0.0
    for block in blocks:
        for pieces in _slices(block.pieces):
            if tokens >= PART_TOKENS:
                parts.append([block.lead] if rough_tokens(block.lead) < PART_TOKENS else [])
                tokens = 0
            parts[-1] += pieces
            tokens += sum(rough_tokens(piece) if isinstance(piece, str) else PICTURE_TOKENS for piece in pieces)
    return [Section(f"part {number} of {len(parts)}", joined(part)) for number, part in enumerate(parts, 1)]


def _slices(pieces: Sequence[Piece]) -> Iterator[Sequence[Piece]]:
    if sum(len(piece) if isinstance(piece, str) else PICTURE_TOKENS for piece in pieces) <= 2 * PART_TOKENS:
        yield pieces
        return
    for piece in pieces:
        yield from ([text] for text in _SLICE.findall(piece)) if isinstance(piece, str) else [[piece]]


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """With each run of texts as one."""
    whole: list[Piece] = []
    for is_text, run in groupby(filter(None, pieces), lambda piece: isinstance(piece, str)):
        alike = list(run)
        whole += ["".join(map(str, alike))] if is_text else alike
    return whole


def table_row(cells: Iterable[str]) -> str:
    """As Markdown writes it. An empty cell keeps its place."""
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def named(numbers: Sequence[int], unit: str) -> str:
    """Returns rising numbers as people write them, with a range for those that follow each other."""
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    if len(ranges) > MAX_RANGES_NAMED:
        return f"{counted(len(numbers), unit)} from {numbers[0]} to {numbers[-1]}"
    written = ", ".join(str(first) if first == last else f"{first}–{last}" for first, last in ranges)
    return f"{unit}{'s' * (len(numbers) != 1)} {written}"
