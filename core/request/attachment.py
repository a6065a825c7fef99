"""A file that comes with a message."""

import hashlib
import io
import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self

from PIL import Image

from core.request.errors import MediaError, RequestError
from core.request.speech import Line, Speech

Span = tuple[float, float]
"""From and to, in seconds."""
Region = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels of the upright picture."""
Form = Literal["text", "pictures", "both", "source"]


@dataclass(frozen=True)
class Attachment:
    """A picture, a video, a recording or a document. Its bytes say which; the name is only for messages."""

    source: Path | bytes = field(repr=False)
    name: str
    span: Span | None = None
    """Of a clip or a recording, only this stretch is taken."""
    page: int | None = None
    """Of a PDF or a TIFF, this page is seen as a picture. The first is 1."""
    encoding: str | None = None
    """Of a text file, such as `windows-1250`. Without it, the encoding is detected."""
    pages: tuple[int, ...] | None = None
    """Of a document, only these pages, slides, sheets or parts are taken. The first is 1."""
    form: Form | None = None
    """Whether the model gets a document's or a clip's words, its pictures, or both. By default, what it needs.

    `source` takes a web page, a mail or an RTF file as the text that it is stored as.
    """
    region: Region | None = None
    """Of a picture, only this part is seen. It is cut from the original."""
    detail: Literal["low", "high"] | None = None
    """A picture gets a quarter of its token budget, or four times as much."""
    speech: Speech | None = field(default=None, repr=False)
    """What is said in a clip or a recording. The model reads it beside the frames."""
    corrections: tuple[Line, ...] | None = field(default=None, repr=False)
    """The user's words, in place of what was heard at those times."""
    readings: tuple[Line, ...] = field(default=(), repr=False)
    """Subtitles that are not speech, such as a drone's position."""
    max_pictures: int | None = None
    """Of the pictures that a document can do without, only so many are seen."""

    @classmethod
    def from_path(cls, path: str | Path) -> "Attachment":
        return cls(Path(path), Path(path).name)

    def but(self, **changes: Any) -> Self:
        """Returns the same file with other choices. It is not hashed again."""
        changed = replace(self, **changes)
        vars(changed)["digest"] = self.digest
        return changed

    def open(self) -> BinaryIO:
        if isinstance(self.source, bytes):
            return io.BytesIO(self.source)
        try:
            return self.source.open("rb")
        except OSError as error:
            raise MediaError(
                f"{self.name} cannot be opened ({error.strerror}): check the file and attach it again."
            ) from error

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the bytes."""
        with self.open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

    @property
    def identity(self) -> str:
        """Differs whenever the pixels may."""
        choices = [f"page {self.page}" if self.page else None, self.span, self.region]
        return " ".join([self.digest, *(str(choice) for choice in choices if choice)])

    @property
    def key(self) -> tuple[object, ...]:
        """Differs whenever anything may that a model gets of it. Two copies of a file have the same."""
        words = (self.speech, self.corrections, self.readings)
        return self.identity, self.name, self.encoding, self.pages, self.form, self.detail, self.max_pictures, *words


def as_attachment(media: object) -> Attachment:
    """Takes a path, a file's bytes, or a Pillow picture."""
    if isinstance(media, Attachment):
        return media
    if isinstance(media, os.PathLike):
        return Attachment.from_path(Path(media).expanduser())
    if isinstance(media, bytes | bytearray | memoryview):
        return Attachment(bytes(media), "the file")
    if isinstance(media, Image.Image):
        file = io.BytesIO()
        kind = "png" if media.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else "tiff"  # both lose nothing
        media.save(file, kind, exif=media.getexif(), compress_level=1)
        return Attachment(file.getvalue(), "the picture")
    raise RequestError(
        f"A message cannot hold a {type(media).__name__}: give text, a Path, bytes, a Pillow picture or an Attachment."
    )
