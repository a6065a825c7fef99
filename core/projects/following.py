"""Bring an index in step with its folders: files that are new, changed, moved, deleted, or away with their drive."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from core.projects.index import Index
from core.request.errors import MullError
from core.request.request import Attachment

_HAS_GONE = "path NOT IN (SELECT path FROM present) AND NOT is_away"


class Entry(NamedTuple):
    """What lies in a folder."""

    path: bytes
    root: bytes
    name: str
    size: int = -1
    changed: int = 0  # nanoseconds
    problem: str = ""


def follow(index: Index, entries: Iterable[Entry], absent: Sequence[bytes]) -> bool:
    """Takes all that there is, but for roots that are `absent` just now. Returns whether any text was erased."""
    database = index.database
    index.rows("CREATE TEMP TABLE present (path PRIMARY KEY, root, name, size, changed, problem)")
    try:
        database.executemany("INSERT OR IGNORE INTO present VALUES (?, ?, ?, ?, ?, ?)", entries)
        is_absent = f"(root IN ({','.join('?' * len(absent))}))"
        index.rows(f"UPDATE files SET is_away = NOT is_away WHERE is_away != {is_absent}", *absent)
        _follow_moves(index)
        erased = [index.remove(file) for (file,) in index.rows(f"SELECT id FROM files WHERE {_HAS_GONE}")]
        changed = """
            SELECT id, path, digest, files.size = present.size FROM files JOIN present USING (path)
            WHERE digest != '' AND (present.size, present.changed) != (files.size, files.changed)
        """
        for file, path, digest, is_as_large in index.rows(changed):
            if not is_as_large or _digest_of(path) != digest:
                with database:
                    erased.append(index.clear(file))
        with database:
            renamed = "SELECT id, path, present.root, present.name FROM files JOIN present USING (path)"
            for row in index.rows(f"{renamed} WHERE (files.root, files.name) != (present.root, present.name)"):
                index.move(*row)
            index.rows("""
                CREATE TEMP TABLE fresh AS SELECT present.* FROM present LEFT JOIN files USING (path)
                WHERE (present.size, present.changed) IS NOT (files.size, files.changed);
                INSERT INTO files (path, root, name, size, changed, problem) SELECT * FROM fresh WHERE true
                ON CONFLICT DO UPDATE SET changed = excluded.changed, size = excluded.size;
                DELETE FROM tasks WHERE work = 'read' AND file IN (SELECT id FROM files JOIN fresh USING (path));
                INSERT INTO tasks (file, work, amount)
                SELECT id, 'read', fresh.size FROM files JOIN fresh USING (path) WHERE fresh.problem = '';
            """)
            unreadable = "SELECT id, fresh.problem FROM files JOIN fresh USING (path) WHERE fresh.problem != ''"
            for file, problem in index.rows(unreadable):
                erased.append(index.clear(file))
                index.rows("UPDATE files SET problem = ? WHERE id = ?", problem, file)
    finally:
        index.rows("DROP TABLE present; DROP TABLE IF EXISTS fresh")
    return any(erased)


def _follow_moves(index: Index) -> None:
    """A new file with the bytes of one that has gone takes over its passages."""
    left = f"SELECT size FROM files WHERE digest != '' AND {_HAS_GONE}"
    new = "SELECT path, root, name, size FROM present WHERE path NOT IN (SELECT path FROM files)"
    for path, root, name, size in index.rows(f"{new} AND size IN ({left})"):
        for old in index.files(f"size = ? AND digest = ? AND {_HAS_GONE} LIMIT 1", size, _digest_of(path)):
            if old.path.suffix == Path(name).suffix:  # or it may be read in another way
                with index.database:
                    index.move(old.id, path, root, name)


def _digest_of(path: bytes) -> str | None:
    with suppress(MullError):  # which is told when it is read
        return Attachment.from_path(os.fsdecode(path)).digest
    return None
