"""Messages that are not yet sent. Each has a folder, with `draft.json` and a copy of each attachment."""

import shutil
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from core.chats.parts import File, Record
from core.request.errors import MullError
from core.system.paths import erase_idle, link_or_copy, replacing, tag_of

INDEX = "draft.json"


class DraftFile(File, frozen=True):
    encoding: str | None = None  # that the user has named for a text file


class Draft(Record, frozen=True):
    text: str = ""
    files: tuple[DraftFile, ...] = ()


class Drafts:
    """A draft's key is its chat's id. A chat that is not yet begun has a key that the browser chooses."""

    def __init__(self, folder: Path, *, may_copy: bool = True) -> None:
        """Without `may_copy`, attachments are only linked, so that a draft takes no space beyond its uploads."""
        self._folder = folder
        self._may_copy = may_copy
        self._lock = threading.Lock()

    def path(self, owner: str, key: str, name: str) -> Path:
        """Returns the place of a draft's index, or of the attachment with this digest."""
        return self._folder / tag_of(owner) / tag_of(key) / name

    def read(self, owner: str, key: str) -> Draft:
        with suppress(FileNotFoundError, ValidationError):
            return Draft.model_validate_json(self.path(owner, key, INDEX).read_bytes())
        return Draft()

    def save(self, owner: str, key: str, draft: Draft, sources: Mapping[str, Path]) -> None:
        """`sources` says, by digest, where to find the attachments that the draft does not hold yet."""
        if draft == Draft():
            self.erase(owner, key)
            return
        index = self.path(owner, key, INDEX)
        with self._lock:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            index.parent.mkdir(parents=True, exist_ok=True)
            with replacing(index) as partial:
                partial.write_text(draft.model_dump_json(), encoding="utf-8")
            wanted = {index.with_name(file.digest) for file in draft.files}
            for path in set(index.parent.iterdir()) - wanted - {index}:
                path.unlink()
            for digest, source in sources.items():
                if not index.with_name(digest).exists():
                    with suppress(FileNotFoundError):  # it has been sent meanwhile
                        self.duplicate(source, index.with_name(digest))

    def duplicate(self, source: Path, target: Path) -> None:
        """Gives an attachment a second place: in a draft, or among the uploads."""
        if not self._may_copy:
            target.hardlink_to(source)
        elif source.stat().st_size > shutil.disk_usage(target.parent).free // 2:
            raise MullError(f"{source.name} would take over half of the disk's free space: send it, or make room.")
        else:
            link_or_copy(source, target)

    def erase(self, owner: str, key: str) -> None:
        with self._lock:
            shutil.rmtree(self.path(owner, key, INDEX).parent, ignore_errors=True)

    def erase_of_chat(self, chat: str) -> None:
        for folder in self._folder.glob(f"*/{tag_of(chat)}"):
            shutil.rmtree(folder, ignore_errors=True)

    def expire(self, before: float) -> None:
        erase_idle(self._folder, "*/*", before)
