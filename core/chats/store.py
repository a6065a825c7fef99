"""The store of chats. Any thread may call it; each call is one transaction."""

import json
import re
import shutil
import sqlite3
import threading
import time
import uuid
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from core.chats.database import (
    UNFINISHED,
    awaiting_recovery,
    connect,
    indexed,
    is_damage,
    read_chat,
    readable_chats,
    search_condition,
    set_aside_if_damaged,
)
from core.chats.records import Call, ChatMatch, ChatSettings, Choice, File, Listed, Result, StoredChat, Turn
from core.request.errors import MullError
from core.request.request import Attachment
from core.request.speech import Line
from core.system.paths import replacing


@dataclass(frozen=True)
class Files:
    """Attachments, each kept once under the SHA-256 of its bytes. Its folder also holds whatever is made from it."""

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


TITLE_LENGTH = 80
_ALL = """
    SELECT id, title, updated, pinned, NULL FROM chats
    WHERE owner = ? AND deleted IS NULL ORDER BY pinned DESC, updated DESC LIMIT ?
"""
_MATCHING = """
    WITH hits AS MATERIALIZED (SELECT rowid AS hit FROM words WHERE {}),
    found (chat, turn) AS (
        SELECT chat, id FROM hits JOIN turns ON id = hit UNION ALL SELECT id, NULL FROM hits JOIN chats ON number = -hit
    )
    SELECT id, title, updated, pinned, turn
    FROM chats JOIN (SELECT chat, max(turn) AS turn FROM found GROUP BY chat) ON chat = id
    WHERE owner = ? AND deleted IS NULL ORDER BY pinned DESC, updated DESC LIMIT ?
"""


def new_id() -> str:
    return uuid.uuid4().hex


class ChatStore:
    def __init__(self, folder: Path, *, in_memory: bool = False) -> None:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise MullError(f"{folder} cannot be made ({error.strerror}): set another MULL_HOME.") from error
        self.files = Files(folder / "media")
        self._lock = threading.RLock()
        if in_memory:
            self._database = connect(None)
            return
        set_aside_if_damaged(folder)
        self._database = connect(folder / "chats.sqlite")
        for aside in awaiting_recovery(folder):
            self._carry_over(aside)

    def _carry_over(self, aside: Path) -> None:
        """Copies what can still be read of a damaged store. If that is cut off, the next start goes on with it."""
        old_files = Files(aside / "media")
        for owner, chat in readable_chats(aside):
            with self._transaction() as database:
                if database.execute("SELECT 1 FROM chats WHERE id = ?", (chat.id,)).fetchone():
                    continue
                for file in (file for turn in chat.turns for file in turn.all_files):
                    if (path := old_files.path(file.digest)).exists():
                        self.files.add(Attachment.from_path(path))
                self._insert_chat(owner, chat)
                database.execute("UPDATE chats SET updated = ? WHERE id = ?", (chat.updated, chat.id))
        (aside / UNFINISHED).unlink(missing_ok=True)

    def close(self) -> None:
        with self._lock:
            self._database.close()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._database:
                yield self._database
        except (sqlite3.Error, OSError) as error:
            cure = "check the disk's free space"
            if is_damage(error):
                cure = "the database of chats is damaged. Restart Mull, which carries over what it can read"
            reason = error.strerror if isinstance(error, OSError) else error
            raise MullError(f"The chat cannot be read or saved ({reason}): {cure}.") from error

    def listed(self, owner: str, typed: str = "", most: int = 100) -> list[ChatMatch]:
        """The pinned first, then the latest. With `typed`, those with all its words in their title or in one turn."""
        condition, parameters = search_condition(_text(typed))
        with self._transaction() as database:
            rows = database.execute(_MATCHING.format(condition) if condition else _ALL, (*parameters, owner, most))
            return [
                ChatMatch(id=chat, title=title, updated=updated, pinned=pinned, turn=turn)
                for chat, title, updated, pinned, turn in rows
            ]

    def of_project(self, owner: str, project: str) -> list[Listed]:
        found = "SELECT id, title, updated FROM chats WHERE owner = ? AND project = ? AND deleted IS NULL"
        with self._transaction() as database:
            rows = database.execute(f"{found} ORDER BY updated DESC", (owner, project))
            return [Listed(id=chat, title=title, updated=updated) for chat, title, updated in rows]

    def chat(self, owner: str, chat: str) -> StoredChat | None:
        with self._transaction() as database:
            return read_chat(database, owner, _text(chat))

    def add(
        self,
        owner: str,
        chat: str,
        parent: int | None,
        question: str,
        attachments: Sequence[Attachment],
        project: str = "",
    ) -> Turn:
        """A turn that has no reply yet, and is now the one shown. The first makes its chat, and gives the title."""
        with self._transaction() as database:
            for attachment in attachments:
                self.files.add(attachment)
            files = tuple(map(File.of, attachments))
            if parent is None and not database.execute("SELECT 1 FROM chats WHERE id = ?", (chat,)).fetchone():
                self._create(owner, chat, question.strip() or ", ".join(file.name for file in files), project)
            turn = self._insert(chat, Turn(id=0, parent=parent, question=_text(question), files=files))
            database.execute("UPDATE chats SET leaf = ?, updated = ? WHERE id = ?", (turn.id, time.time(), chat))
            for attachment in attachments:  # again, with the database locked: another Mull may have dropped its copy
                self.files.add(attachment)
        return turn

    def add_whole(self, owner: str, chat: StoredChat) -> str:
        """As a new chat. Its files must be in `files` already."""
        with self._transaction():
            self._insert_chat(owner, chat.model_copy(update={"id": (new := new_id())}))
        return new

    def keep_file(self, attachment: Attachment) -> Attachment:
        """Stores a file for a turn that is about to be saved, and returns the stored copy."""
        with self._transaction():
            self.files.add(attachment)
        return attachment.but(source=self.files.path(attachment.digest))

    def save(self, turn: Turn) -> None:
        """Saves its reply, if the turn still exists. The files of its results must be in `files` already."""
        with self._transaction() as database:
            saved = database.execute("UPDATE turns SET reply = ? WHERE id = ?", (turn.reply.model_dump_json(), turn.id))
            if saved.rowcount:
                self._index_turn(turn)

    def correct_speech(self, chat: str, digest: str, lines: Sequence[Line]) -> None:
        """Wherever the chat has that file. Other lines keep their corrections."""
        attached = "SELECT files.rowid, choice FROM files JOIN turns ON turn = id WHERE chat = ? AND digest = ?"
        with self._transaction() as database:
            for row, saved in database.execute(attached, (chat, digest)).fetchall():
                choice = Choice.model_validate_json(saved)
                by_time = {(line.start, line.end): line for line in (*(choice.corrections or ()), *lines)}
                changed = Choice.model_validate(choice.chosen | {"corrections": tuple(by_time.values())})
                database.execute(
                    "UPDATE files SET choice = ? WHERE rowid = ?", (changed.model_dump_json(exclude={"span"}), row)
                )

    def show(self, chat: StoredChat, turn: int) -> None:
        """Switch to the branch of one of the chat's turns, as far as its latest descendant."""
        family: set[int] = set()
        for other in chat.turns:
            if other.id == turn or other.parent in family:
                family.add(other.id)
        with self._transaction() as database:
            database.execute("UPDATE chats SET leaf = ? WHERE id = ?", (max(family, default=chat.leaf), chat.id))

    def rename(self, owner: str, chat: str, title: str) -> None:
        with self._transaction() as database:
            changed = "UPDATE chats SET title = ? WHERE id = ? AND owner = ? RETURNING number, title"
            for number, kept in database.execute(changed, (_title(title), _text(chat), owner)).fetchall():
                self._index(-number, kept)

    def set_pinned(self, owner: str, chat: str, *, pinned: bool) -> None:
        with self._transaction() as database:
            database.execute("UPDATE chats SET pinned = ? WHERE id = ? AND owner = ?", (pinned, _text(chat), owner))

    def change_settings(
        self, owner: str, chat: str, change: Callable[[StoredChat], ChatSettings]
    ) -> ChatSettings | None:
        """Returns the new settings, or None if there is no such chat. Nobody else can change them in between."""
        with self._transaction() as database:
            database.execute("BEGIN IMMEDIATE")
            if not (found := read_chat(database, owner, _text(chat))):
                return None
            settings = change(found)
            database.execute("UPDATE chats SET settings = ? WHERE id = ?", (_settings_text(settings), found.id))
        return settings

    def erase_of_owner(self, owner: str) -> list[str]:
        """Returns the ids of the chats."""
        with self._transaction() as database:
            erased = database.execute("UPDATE chats SET deleted = 0 WHERE owner = ? RETURNING id", (owner,)).fetchall()
        self.purge(before=0)
        return [chat for (chat,) in erased]

    def set_deleted(self, owner: str, chat: str, *, deleted: bool) -> bool:
        """A deleted chat is only hidden until it is purged. Returns whether there is such a chat."""
        with self._transaction() as database:
            values = (time.time() if deleted else None, _text(chat), owner)
            return bool(database.execute("UPDATE chats SET deleted = ? WHERE id = ? AND owner = ?", values).rowcount)

    def expire(self, before: float, in_use: Container[str]) -> list[str]:
        """Deletes the chats whose last question came before then, except those in use. Returns their ids."""
        with self._transaction() as database:
            old = database.execute("SELECT id FROM chats WHERE updated < ? AND deleted IS NULL", (before,))
            idle = [chat for (chat,) in old if chat not in in_use]
            database.executemany("UPDATE chats SET deleted = updated WHERE id = ?", [(chat,) for chat in idle])
        return idle

    def holds(self, owner: str, digest: str) -> bool:
        """Whether one of the owner's chats has this file."""
        found = """SELECT 1 FROM used_files JOIN turns ON turn = turns.id JOIN chats ON chat = chats.id
            WHERE digest = ? AND owner = ? AND deleted IS NULL"""
        with self._transaction() as database:
            return bool(database.execute(found, (digest, owner)).fetchone())

    def purge(self, before: float) -> list[str]:
        """Erase the chats that were deleted before then, with the media that no other has. Gives their ids."""
        with self._transaction() as database:
            doomed = database.execute("SELECT id, number FROM chats WHERE deleted <= ?", (before,)).fetchall()
            if not doomed:
                return []
            digests = set()
            for chat, number in doomed:
                digests |= set(
                    database.execute("SELECT digest FROM used_files JOIN turns ON turn = id WHERE chat = ?", (chat,))
                )
                database.execute(
                    "DELETE FROM words WHERE rowid IN (SELECT id FROM turns WHERE chat = ? UNION SELECT ?)",
                    (chat, -number),
                )
                database.execute("DELETE FROM chats WHERE id = ?", (chat,))
            database.execute("INSERT INTO words (words) VALUES ('optimize')")  # or the index would keep their words
            database.commit()
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            self.drop_unused(digest for (digest,) in digests)
        return [chat for chat, _ in doomed]

    def drop_unused(self, digests: Iterable[str]) -> None:
        with self._transaction() as database:
            database.execute("BEGIN IMMEDIATE")
            for digest in digests:
                if not database.execute("SELECT 1 FROM used_files WHERE digest = ?", (digest,)).fetchone():
                    self.files.remove(digest)

    def _create(self, owner: str, chat: str, title: str, project: str) -> None:
        adding = "INSERT INTO chats (id, owner, title, updated, project) VALUES (?, ?, ?, ?, ?)"
        made = self._database.execute(adding, (chat, owner, _title(title), time.time(), project))
        self._index(-(made.lastrowid or 0), _title(title))

    def _insert_chat(self, owner: str, chat: StoredChat) -> None:
        self._create(owner, chat.id, chat.title, chat.project)
        ids: dict[int | None, int | None] = {None: None}
        for turn in chat.turns:
            ids[turn.id] = self._insert(chat.id, turn.model_copy(update={"parent": ids[turn.parent]})).id
        values = (ids[chat.leaf], chat.pinned, _settings_text(chat.settings), chat.id)
        self._database.execute("UPDATE chats SET leaf = ?, pinned = ?, settings = ? WHERE id = ?", values)

    def _insert(self, chat: str, turn: Turn) -> Turn:
        values = (chat, turn.parent, turn.question, turn.reply.model_dump_json())
        made = self._database.execute("INSERT INTO turns (chat, parent, question, reply) VALUES (?, ?, ?, ?)", values)
        turn = turn.model_copy(update={"id": made.lastrowid})
        for file in turn.files:
            choice = file.model_dump_json(exclude={"name", "digest", "span"})
            row = (turn.id, file.name, file.digest, json.dumps(file.span), choice)
            self._database.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?)", row)
        self._index_turn(turn)
        return turn

    def _index_turn(self, turn: Turn) -> None:
        """Notes the turn's words for the search, and the files that its reply uses."""
        tools = [part.name for part in turn.reply.parts if isinstance(part, Call)]
        results = [part.text for part in turn.reply.parts if isinstance(part, Result)]
        names = [file.name for file in turn.all_files]
        self._index(turn.id, "\n".join([turn.question, turn.reply.answer, *tools, *results, *names]))
        used = [(turn.id, file.digest) for file in turn.reply.files]
        self._database.execute("DELETE FROM result_files WHERE turn = ?", (turn.id,))
        self._database.executemany("INSERT INTO result_files VALUES (?, ?)", used)

    def _index(self, row: int, text: str) -> None:
        self._database.execute("INSERT OR REPLACE INTO words (rowid, text) VALUES (?, ?)", (row, indexed(text)))


def _text(text: str) -> str:
    """A browser can send half of a character, which UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


def _settings_text(settings: ChatSettings | None) -> str:
    return _text(json.dumps(settings, ensure_ascii=False))


def _title(text: str) -> str:
    line = re.sub(r"\s+", " ", _text(text[: 10 * TITLE_LENGTH])).strip() or "Untitled"
    return line if len(line) <= TITLE_LENGTH else line[: TITLE_LENGTH - 1] + "…"
