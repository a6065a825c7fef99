"""Attachments, each kept once under the SHA-256 of its bytes. Its folder also holds whatever is made from it."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from core.request.attachment import Attachment
from core.system.paths import replacing


@dataclass(frozen=True)
class Files:
    folder: Path

    def path(self, digest: str) -> Path:
        return self.folder / digest / "original"

    def folder_of(self, attachment: Attachment) -> Path | None:
        """For what is made from a file, and so is erased with it. None if the file is not kept here."""
        original = self.path(attachment.digest)
        return original.parent if original.exists() else None

    def add(self, attachment: Attachment) -> None:
        if (target := self.path(attachment.digest)).exists():
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as partial, attachment.open() as source, partial.open("wb") as copy:
            shutil.copyfileobj(source, copy)

    def remove(self, digest: str) -> None:
        shutil.rmtree(self.folder / digest, ignore_errors=True)
