"""A chat as a file: Markdown to read, or a zip with every branch and all media, which imports again whole."""

import json
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError, model_validator

from core.chats.records import LOST, Call, File, Part, Result, StoredChat, Text, Thought, Turn
from core.chats.store import ChatStore
from core.request.errors import RequestError
from core.request.request import Attachment

INDEX = "chat.json"
MAX_INDEX_BYTES = 100_000_000


class _Archive(BaseModel):
    format: Literal[1, 2]  # in 1, a reply has a thought and an answer in place of parts
    chat: StoredChat

    @model_validator(mode="after")
    def _is_a_tree(self) -> Self:
        self.chat.check_tree()
        return self


def as_markdown(chat: StoredChat) -> str:
    """The branch that is shown."""
    blocks = [f"# {chat.title}"]
    if system := str((chat.settings or {}).get("system") or "").strip():
        blocks += ["## System prompt", system]
    for turn in chat.branch:
        blocks += ["## You", *(f"Attached: {file.name}" for file in turn.files), turn.question]
        blocks += ["## Assistant", *map(_as_markdown, turn.reply.parts)]
    if len(chat.branch) < len(chat.turns):
        blocks.append("*This chat has other branches. Export with media holds them all.*")
    return "\n\n".join(filter(None, blocks)) + "\n"


def _as_markdown(part: Part) -> str:
    match part:
        case Thought():
            return "\n".join(f"> {line}".rstrip() for line in part.text.splitlines())
        case Text():
            return part.text
        case Call():
            return "Call:\n\n" + _as_code(f"{part.name} {json.dumps(part.arguments, ensure_ascii=False)}")
        case Result():
            lines = [part.text, *(f"Attached: {file.name}" for file in part.files)]
            return f"Result ({part.outcome}):\n\n" + _as_code("\n".join(lines))


def _as_code(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())


def missing_files(store: ChatStore, chat: StoredChat) -> dict[str, str]:
    """Returns the digests and names of the chat's files that are no longer on the disk."""
    files = (file for turn in chat.turns for file in turn.all_files)
    return {file.digest: file.name for file in files if not store.files.path(file.digest).is_file()}


def write_archive(store: ChatStore, chat: StoredChat, target: Path) -> None:
    """A missing file keeps its name, but not its digest: whoever imports a digest must bring the file too."""
    missing = missing_files(store, chat)
    chat = chat.model_copy(update={"turns": tuple(_marked_lost(turn, missing) for turn in chat.turns)})
    with zipfile.ZipFile(target, "w", strict_timestamps=False) as archive:
        archive.writestr(INDEX, _Archive(format=2, chat=chat).model_dump_json(indent=1))
        for digest in _digests(chat):
            archive.write(store.files.path(digest), f"media/{digest}")


def read_archive(store: ChatStore, owner: str, source: Path, *, compressed: bool = True) -> str:
    """Add the chat as a new one, or change nothing. Gives its id. Unless `compressed`, no member may expand."""
    digests: set[str] = set()
    try:
        with zipfile.ZipFile(source) as archive:
            if not compressed and sum(member.file_size for member in archive.infolist()) > source.stat().st_size:
                raise ValueError("it has been compressed, which this server does not allow")
            if archive.getinfo(INDEX).file_size > MAX_INDEX_BYTES:
                raise ValueError(f"its text is over {MAX_INDEX_BYTES // 10**6} MB")
            chat = _Archive.model_validate_json(archive.read(INDEX)).chat
            digests = _digests(chat)
            members = [archive.getinfo(f"media/{digest}") for digest in digests]
            if sum(member.file_size for member in members) > shutil.disk_usage(store.files.folder.parent).free // 2:
                raise ValueError("its media would take over half of the disk's free space")
            for member in members:
                with tempfile.TemporaryDirectory(dir=store.files.folder.parent) as scratch:
                    attachment = Attachment.from_path(archive.extract(member, scratch))
                    if attachment.digest != attachment.name:
                        raise ValueError("a file in it has been changed")
                    store.files.add(attachment)
        return store.add_whole(owner, chat)
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, RuntimeError, OSError, EOFError) as error:
        raise RequestError(
            f"{source.name} cannot be imported ({_reason(error)}): choose a zip that Mull exported."
        ) from error
    finally:
        store.drop_unused(digests)


def _marked_lost(turn: Turn, missing: Container[str]) -> Turn:
    def marked(files: Sequence[File]) -> tuple[File, ...]:
        return tuple(file.model_copy(update={"digest": LOST}) if file.digest in missing else file for file in files)

    parts = tuple(
        part.model_copy(update={"files": marked(part.files)}) if isinstance(part, Result) else part
        for part in turn.reply.parts
    )
    reply = turn.reply.model_copy(update={"parts": parts})
    return turn.model_copy(update={"files": marked(turn.files), "reply": reply})


def _digests(chat: StoredChat) -> set[str]:
    return {file.digest for turn in chat.turns for file in turn.all_files} - {LOST}


def _reason(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error).strip('"')
    problem = error.errors()[0]
    return (
        "it comes from a newer Mull" if problem["loc"] == ("format",) else problem["msg"].removeprefix("Value error, ")
    )
