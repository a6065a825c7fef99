"""The database's tables, and how a chat is read from them. A migration that is released is never edited."""

import json
import sqlite3
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from core.chats.parts import File, with_parts
from core.chats.records import ChatSettings, SavedReply, StoredChat, Turn
from core.request.errors import MullError

_SETTINGS = TypeAdapter[ChatSettings | None](ChatSettings | None)
MIGRATIONS = [
    """
    CREATE TABLE chats (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL, title TEXT NOT NULL,
        updated REAL NOT NULL, leaf INTEGER, deleted REAL
    );
    CREATE INDEX chats_by_recency ON chats (owner, updated);
    CREATE INDEX chats_deleted ON chats (deleted) WHERE deleted IS NOT NULL;
    CREATE TABLE turns (
        id INTEGER PRIMARY KEY AUTOINCREMENT, chat TEXT NOT NULL REFERENCES chats (id) ON DELETE CASCADE,
        parent INTEGER, question TEXT NOT NULL, reply TEXT NOT NULL
    );
    CREATE INDEX turns_by_chat ON turns (chat);
    CREATE TABLE files (
        turn INTEGER NOT NULL REFERENCES turns (id) ON DELETE CASCADE, name TEXT NOT NULL, digest TEXT NOT NULL
    );
    CREATE INDEX files_by_turn ON files (turn);
    CREATE INDEX files_by_digest ON files (digest);
    -- A row for each turn, under its id; and one for each title, under minus its chat's number.
    CREATE VIRTUAL TABLE words USING fts5 (text, tokenize = 'unicode61 remove_diacritics 2');
    """,
    "ALTER TABLE files ADD COLUMN span TEXT NOT NULL DEFAULT 'null'",
    """
    UPDATE turns SET reply = with_parts(CAST(reply AS BLOB)) WHERE json_valid(reply);
    CREATE TABLE result_files (turn INTEGER NOT NULL REFERENCES turns (id) ON DELETE CASCADE, digest TEXT NOT NULL);
    CREATE INDEX result_files_by_turn ON result_files (turn);
    CREATE INDEX result_files_by_digest ON result_files (digest);
    CREATE VIEW used_files AS SELECT turn, digest FROM files UNION ALL SELECT turn, digest FROM result_files;
    """,
    "ALTER TABLE files ADD COLUMN choice TEXT NOT NULL DEFAULT '{}'",
    """
    ALTER TABLE chats ADD COLUMN pinned INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE chats ADD COLUMN settings TEXT NOT NULL DEFAULT 'null';
    DROP INDEX chats_by_recency;
    CREATE INDEX chats_as_listed ON chats (owner, pinned, updated);
    """,
    """
    UPDATE chats SET settings = json_patch(iif(json_valid(settings), settings, 'null'), (
        SELECT json_group_object('tool:' || off.value, json('false'))
        FROM turns, json_each(reply, '$.tools_off') AS off WHERE turns.id = leaf
    ))
    WHERE leaf IN (SELECT id FROM turns WHERE iif(json_valid(reply), reply, '{}') LIKE '%"tools_off":%');
    """,
]


def connect(path: Path | None) -> sqlite3.Connection:
    """Without a path, the database is in memory."""
    try:
        database = sqlite3.connect(path or ":memory:", check_same_thread=False)
        database.text_factory = _decoded
        with FileLock(path.with_suffix(".lock")) if path else nullcontext():  # another Mull may start at the same time
            database.executescript("PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
            database.create_function("with_parts", 1, _reply_with_parts)
            (version,) = database.execute("PRAGMA user_version").fetchone()
            for number, script in enumerate(MIGRATIONS[version:], version + 1):
                with database:  # a step that fails, or is killed, is undone with its number
                    database.executescript(f"BEGIN; {script}; PRAGMA user_version = {number};")
    except (sqlite3.Error, OSError) as error:
        raise MullError(f"{path} cannot be opened ({error}): mend or move it, or set another MULL_HOME.") from error
    if version > len(MIGRATIONS):
        raise MullError(f"{path} was written by a newer Mull: upgrade this one, or set another MULL_HOME.")
    return database


def _reply_with_parts(reply: bytes) -> str:
    return json.dumps(with_parts(json.loads(_decoded(reply))), ensure_ascii=False)


def _decoded(text: bytes) -> str:
    """A damaged byte costs one character, and not the chat."""
    return text.decode(errors="replace")


def is_damage(error: Exception) -> bool:
    """Whether the error means that the file is damaged. An emptied file has no tables."""
    name = getattr(error, "sqlite_errorname", "")
    return name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")) or "no such table" in str(error)


def read_chat(database: sqlite3.Connection, owner: str, chat: str) -> StoredChat | None:
    heading = "SELECT * FROM chats WHERE id = ? AND owner = ? AND deleted IS NULL"
    if not (row := database.execute(heading, (chat, owner)).fetchone()):
        return None
    _number, _id, _owner, title, updated, leaf, _deleted, *newer = row
    pinned, settings = newer[:2] or (False, "null")  # a damaged database is read in the format that it has
    files = defaultdict(list)
    attached = "SELECT files.* FROM files JOIN turns ON turn = id WHERE chat = ? ORDER BY files.rowid"
    for turn, name, digest, span, *later in database.execute(attached, (chat,)):
        choice = json.loads(later[0]) if later else {}
        files[turn].append(File(name=name, digest=digest, span=json.loads(span), **choice))
    turns = tuple(
        Turn(
            id=turn,
            parent=parent,
            question=question,
            files=tuple(files[turn]),
            reply=_read_reply(reply),
        )
        for turn, parent, question, reply in database.execute(
            "SELECT id, parent, question, reply FROM turns WHERE chat = ? ORDER BY id", (chat,)
        )
    )
    return StoredChat(
        id=chat, title=title, updated=updated, pinned=pinned, leaf=leaf, turns=turns, settings=_read_settings(settings)
    )


def _read_settings(saved: str) -> ChatSettings | None:
    try:
        return _SETTINGS.validate_json(saved)
    except ValidationError:
        return None


def _read_reply(saved: str) -> SavedReply:
    try:
        return SavedReply.model_validate_json(saved)
    except ValidationError:
        return SavedReply(state="failed", error="This reply is damaged on disk, and cannot be read: press Retry.")
