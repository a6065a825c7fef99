"""Attachments, each kept once under the SHA-256 of its bytes. Its folder also holds whatever is made from it."""

import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from core.attachment import Attachment


@dataclass(frozen=True)
class Files:
    folder: Path

    def path(self, digest: str) -> Path:
        return self.folder / digest / "original"

    def add(self, attachment: Attachment) -> None:
        """A file is whole or absent, whenever the process dies."""
        if (target := self.path(attachment.digest)).exists():
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f"{uuid.uuid4().hex}.part")
        try:
            with attachment.open() as source, partial.open("wb") as copy:
                shutil.copyfileobj(source, copy)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def remove(self, digest: str) -> None:
        shutil.rmtree(self.folder / digest, ignore_errors=True)
