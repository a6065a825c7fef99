"""What an attachment amounts to, with the choices that were made for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from core.media.pixels import Size
from core.media.sections import DocumentKind, Piece


@dataclass(frozen=True)
class Contents:
    kind: Literal["picture", "clip", "sound"] | DocumentKind
    pieces: Sequence[Piece]
    summary: str
    notes: Sequence[str] = ()
    size: Size | None = None
    duration: float = 0
    has_sound: bool = False
    encoding: str | None = None  # in which a text file was read
    unit: str = ""  # what a document's sections are called
    sections: Mapping[int, Sequence[Piece]] = field(default_factory=dict)  # the pieces of each chosen one
    optional: Sequence[Piece] = ()  # the pictures that it can do without, the most needed first

    @property
    def text(self) -> str:
        return "".join(piece for piece in self.pieces if isinstance(piece, str))

    @property
    def is_one_picture(self) -> bool:
        """Whether the model sees it whole, so that a box in a reply can be drawn on it."""
        return self.kind == "picture" and len(self.pieces) == 1
