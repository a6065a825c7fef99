"""Find out at the start that the database of chats is damaged, set it aside, and read what is left of it."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from filelock import FileLock

from core.chats.database import is_damage, read_chat
from core.chats.records import StoredChat
from core.request.errors import MullError
from core.system.damage import aside_path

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
