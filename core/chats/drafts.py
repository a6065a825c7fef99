"""Messages that are not yet sent. Each has a folder, with `draft.json` and a copy of each attachment."""

import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from pydantic import ValidationError

from core.chats.records import File, Record
from core.request.errors import MullError
from core.system.paths import erase_idle, link_or_copy, replacing, tag_of

INDEX = "draft.json"
ABANDONED_SECONDS = 90 * 24 * 3600  # a draft is erased when it has not been opened for so long


class DraftFile(File, frozen=True):
    encoding: str | None = None  # that the user has named for a text file


Files = tuple[DraftFile, ...]


class Draft(Record, frozen=True):
    text: str = ""
    files: Files = ()


def _merged_text(kept: str, before: str, now: str) -> str:
    """A page replaces only the text that it wrote. What another page wrote stays, on lines of its own."""
    if now == before:
        return kept
    if kept == before or kept in now:
        return now
    head, found, tail = f"\n{kept}\n".rpartition(f"\n{before}\n") if before else ("", "", "")
    if found:
        return "\n".join(filter(None, [head[1:], now, tail[:-1]]))
    return kept if not now or f"\n{now}\n" in f"\n{kept}\n" else f"{kept}\n{now}"


def _merged_files(kept: Files, before: Files, now: Files) -> Files:
    if kept == before:
        return now
    removed = Counter(before) - Counter(now)
    added = Counter(now) - Counter(before) - (Counter(kept) - Counter(before))
    return (*(Counter(kept) - removed).elements(), *added.elements())


class Drafts:
    """A draft's key is its chat's id. A chat that is not yet begun has a key that the browser chooses."""

    def __init__(self, folder: Path, *, may_copy: bool = True) -> None:
        """Without `may_copy`, attachments are only linked, so that a draft takes no space beyond its uploads."""
        self._folder = folder
        self._may_copy = may_copy

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Against other threads, and other Mulls on the same folder."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        with FileLock(self._folder / "lock"):
            yield

    def path(self, owner: str, key: str, name: str) -> Path:
        """Returns the place of a draft's index, or of the attachment with this digest."""
        return self._folder / tag_of(owner) / tag_of(key) / name

    def read(self, owner: str, key: str) -> Draft:
        with suppress(FileNotFoundError, ValidationError):
            return Draft.model_validate_json(self.path(owner, key, INDEX).read_bytes())
        return Draft()

    def note_use(self, owner: str, key: str) -> None:
        with suppress(FileNotFoundError):
            os.utime(self.path(owner, key, INDEX))

    def change(self, owner: str, key: str, before: Draft, now: Draft, sources: Mapping[str, Path]) -> None:
        """Saves what a page has changed since it held `before`. Another page may have changed the draft meanwhile.

        `sources` says, by digest, where to find the attachments that the draft does not hold yet.
        """
        with self._locked():
            kept = self.read(owner, key)
            text = _merged_text(kept.text, before.text, now.text)
            self._write(owner, key, Draft(text=text, files=_merged_files(kept.files, before.files, now.files)), sources)

    def remove_sent(self, owner: str, key: str, text: str, digests: Collection[str]) -> None:
        """The draft may lack the last letters of what was sent."""
        with self._locked():
            kept = self.read(owner, key)
            rest = "" if text.startswith(kept.text) else _merged_text(kept.text, text, "")
            files = tuple(file for file in kept.files if file.digest not in digests)
            self._write(owner, key, Draft(text=rest, files=files), {})

    def _write(self, owner: str, key: str, draft: Draft, sources: Mapping[str, Path]) -> None:
        index = self.path(owner, key, INDEX)
        if draft == Draft():
            shutil.rmtree(index.parent, ignore_errors=True)
            return
        index.parent.mkdir(parents=True, exist_ok=True)
        with replacing(index) as partial:
            partial.write_text(draft.model_dump_json(), encoding="utf-8")
        wanted = {index.with_name(file.digest) for file in draft.files}
        for path in set(index.parent.iterdir()) - wanted - {index}:
            path.unlink()
        for path in wanted:
            if path.name in sources and not path.exists():
                with suppress(FileNotFoundError):  # it has been sent meanwhile
                    self.duplicate(sources[path.name], path)

    def duplicate(self, source: Path, target: Path) -> None:
        """Gives an attachment a second place: in a draft, or among the uploads."""
        if not self._may_copy:
            target.hardlink_to(source)
        elif source.stat().st_size > shutil.disk_usage(target.parent).free // 2:
            raise MullError(f"{source.name} would take over half of the disk's free space: send it, or make room.")
        else:
            link_or_copy(source, target)

    def erase_of_owner(self, owner: str) -> None:
        shutil.rmtree(self._folder / tag_of(owner), ignore_errors=True)

    def erase_of_chat(self, chat: str) -> None:
        for folder in self._folder.glob(f"*/{tag_of(chat)}"):
            shutil.rmtree(folder, ignore_errors=True)

    def expire(self, before: float) -> None:
        erase_idle(self._folder, "*/*", before)
