"""A file that comes with a message."""

import hashlib
import io
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from core.request.errors import MediaError

Span = tuple[float, float]
"""From and to, in seconds."""


@dataclass(frozen=True)
class Attachment:
    """A picture, a video or a document. Its bytes say which; the name is only for messages."""

    source: Path | bytes = field(repr=False)
    name: str
    span: Span | None = None
    """Of a clip, only this stretch is seen."""
    page: int | None = None
    """Of a PDF, this page is seen as a picture. The first is 1."""
    encoding: str | None = None
    """Of a text file, such as `windows-1250`. Without it, the encoding is detected."""

    @classmethod
    def from_path(cls, path: str | Path) -> "Attachment":
        return cls(Path(path), Path(path).name)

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
        return self.digest + (f" page {self.page}" if self.page else "") + (f" {self.span}" if self.span else "")
