"""The database of chats: its search index, its tables, and its recovery from damage."""

import json
import re
import sqlite3
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, nullcontext, suppress
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from core.chats.records import ChatSettings, File, SavedReply, StoredChat, Turn, with_parts
from core.request.errors import MullError
from core.system.files import aside_path

UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff]")
_SIGNS = re.compile(r"(?<=[^\W_])[+#]+$")  # that make another word of it, as in C++ and F#
MAX_WORDS = 20
SHORTEST_BEGINNING = 2  # a single letter would gather most of the index


def indexed(text: str) -> str:
    """Text as the search index takes it. Scripts without spaces are indexed by character, and found as phrases."""
    return UNSPACED.sub(r" \g<0> ", text)


def search_condition(typed: str) -> tuple[str, list[str]]:
    """Returns SQL that selects the rows of `words` with all that was typed, and its parameters.

    A word is found whole or as the beginning of one. The index leaves out emoji and punctuation, so these are looked
    for in the text itself. Nothing typed is an operator.
    """
    phrases = []
    symbols = []
    for word in typed.replace("\0", " ").split()[:MAX_WORDS]:
        emoji = [character for character in word if unicodedata.category(character) == "So"]
        if any(map(str.isalnum, word)):
            phrases.append(_phrase("".join(" " if character in emoji else character for character in word)))
            symbols += emoji + _SIGNS.findall(word)
        else:
            symbols += emoji or [word]
    parameters = list(dict.fromkeys(symbols))[:MAX_WORDS]
    clauses = ["instr(words.text, ?)"] * len(parameters)
    if phrases:
        clauses.append("words MATCH ?")
        parameters.append(" ".join(phrases))
    return " AND ".join(clauses), parameters


def _phrase(word: str) -> str:
    text = indexed(word.replace('"', " "))
    last = re.findall(r"[^\W_]+", text)[-1]
    return f'"{text}"*' if len(last) >= SHORTEST_BEGINNING else f'"{text}"'


# The database's tables, and how a chat is read from them. A migration that is released is never edited.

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
    "ALTER TABLE chats ADD COLUMN project TEXT NOT NULL DEFAULT ''",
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
    listed = {"id": chat, "title": title, "updated": updated, "pinned": pinned, "project": "".join(newer[2:3])}
    return StoredChat(**listed, leaf=leaf, turns=turns, settings=_read_settings(settings))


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


UNFINISHED = "not-yet-carried-over"  # a file that lies beside a damaged database until its chats have been copied


def set_aside_if_damaged(folder: Path) -> None:
    """Moves the database and its media to a folder beside this one."""
    try:
        with FileLock(lock := folder / "chats.lock"):
            if not _is_damaged(folder / "chats.sqlite"):
                return
            (aside := aside_path(folder)).mkdir(mode=0o700)
            (aside / UNFINISHED).touch()
            for path in set(folder.iterdir()) - {lock}:
                path.rename(aside / path.name)
    except OSError as error:
        raise MullError(f"{folder} cannot be written ({error.strerror}): set another MULL_HOME.") from error


def awaiting_recovery(folder: Path) -> list[Path]:
    """Returns the folders that were set aside, and whose chats have not all been carried over."""
    return [marker.parent for marker in folder.parent.glob(f"{folder.name}.*/{UNFINISHED}")]


def readable_chats(folder: Path) -> Iterator[tuple[str, StoredChat]]:
    """Yields each chat that can be read whole, with its owner."""
    with suppress(sqlite3.Error), closing(_read_only(folder / "chats.sqlite")) as database:
        database.execute("PRAGMA writable_schema = ON")  # or SQLite refuses a file that was cut short
        for owner, chat_id in database.execute("SELECT owner, id FROM chats"):
            with suppress(sqlite3.Error, ValueError):
                if chat := read_chat(database, owner, chat_id):
                    chat.check_tree()
                    yield owner, chat


def _is_damaged(path: Path) -> bool:
    if not path.exists():
        return False
    if not path.stat().st_size:
        return True
    try:
        with closing(sqlite3.connect(path)) as database:  # SQLite 3.44 cannot check a read-only search index
            return database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",)
    except sqlite3.Error as error:
        return is_damage(error)


def _read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
