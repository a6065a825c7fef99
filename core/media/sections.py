"""A document as a list of sections, which are what a user can choose among: pages, slides, sheets or parts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from core.request.attachment import Attachment, Region

PART_CHARACTERS = 4000  # a text that has no pages is cut into parts of about this length
MOST_RANGES_NAMED = 12
DocumentKind = Literal["text", "pdf", "docx", "xlsx", "pptx"]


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
    def nbytes(self) -> int:
        pieces = (piece for section in self.sections for piece in section.pieces)
        embedded = {id(p.source): p.source for p in pieces if isinstance(p, Attachment)}
        pictures = sum(len(source) for source in embedded.values() if isinstance(source, bytes))
        return pictures + sum(section.characters for section in self.sections)


def in_parts(blocks: Iterable[Sequence[Piece]]) -> list[Section]:
    """Gathers paragraphs or lines into numbered parts."""
    parts: list[list[Piece]] = [[]]
    length = 0
    for block in blocks:
        if length >= PART_CHARACTERS:
            parts.append([])
            length = 0
        parts[-1] += block
        length += sum(len(piece) for piece in block if isinstance(piece, str))
    return [Section(f"part {number} of {len(parts)}", list(_joined(part))) for number, part in enumerate(parts, 1)]


def _joined(pieces: Iterable[Piece]) -> Iterator[Piece]:
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        alike = list(run)
        yield from ["".join(map(str, alike))] if is_text else alike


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
    if len(ranges) > MOST_RANGES_NAMED:
        return f"{counted(len(numbers), unit)} from {numbers[0]} to {numbers[-1]}"
    written = ", ".join(str(first) if first == last else f"{first}–{last}" for first, last in ranges)
    return f"{unit}{'s' * (len(numbers) != 1)} {written}"
