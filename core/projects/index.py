"""A project's index, in SQLite: its files, their passages by word and by vector, and the work that is left.

Each piece of work is stored in the transaction that strikes it off, so a crash loses at most the one at hand.
APSW brings its own SQLite, since Python's often cannot load an extension such as sqlite-vec.
"""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import apsw
import numpy as np
import sqlite_vec

from core.chats.database import indexed
from core.media.sections import rough_tokens
from core.projects.store import Project
from core.request.errors import MullError
from core.request.request import Attachment
from core.request.sources import Source

FORMAT = 1  # an index of another is made anew; raise it when files come to be read or cut differently
COMMON = 4000  # a word that more passages have says little, and would take most of a search's time
Work = Literal["read", "embed", "hear", "scenes", "look", "glance"]
ORDER: tuple[Work, ...] = ("read", "embed", "hear", "scenes", "look", "glance")
"""The cheapest first. A glance is a look at a picture that lies within a text."""
_TABLES = f"""
    CREATE TABLE files (
        id INTEGER PRIMARY KEY AUTOINCREMENT, path BLOB NOT NULL UNIQUE, root BLOB NOT NULL, name TEXT NOT NULL,
        size INTEGER NOT NULL, changed INTEGER NOT NULL, digest TEXT NOT NULL DEFAULT '', kind TEXT NOT NULL DEFAULT '',
        unit TEXT NOT NULL DEFAULT '', tokens REAL NOT NULL DEFAULT 0, problem TEXT NOT NULL DEFAULT '',
        is_away INTEGER NOT NULL DEFAULT 0  -- with its drive
    );
    CREATE INDEX files_by_digest ON files (digest);
    CREATE INDEX files_away ON files (id) WHERE is_away;
    CREATE INDEX files_by_size ON files (size);
    CREATE TABLE passages (
        id INTEGER PRIMARY KEY AUTOINCREMENT, file INTEGER NOT NULL, text TEXT NOT NULL, how TEXT NOT NULL,
        page INTEGER, seconds REAL, until REAL
    );
    CREATE INDEX passages_by_file ON passages (file);
    CREATE TABLE tasks (
        id INTEGER PRIMARY KEY AUTOINCREMENT, file INTEGER NOT NULL, work TEXT NOT NULL, page INTEGER, seconds REAL,
        until REAL, amount REAL NOT NULL, tries INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX tasks_by_work ON tasks (work, amount);
    CREATE INDEX tasks_by_file ON tasks (file);
    CREATE TABLE state (embedder TEXT NOT NULL, embedded INTEGER NOT NULL);  -- passages up to that id have vectors
    INSERT INTO state VALUES ('', 0);
    CREATE VIRTUAL TABLE words USING fts5 (text, name, content = '', tokenize = 'porter unicode61 remove_diacritics 2');
    INSERT INTO words (words, rank) VALUES ('secure-delete', 1);
    PRAGMA user_version = {FORMAT};
"""
_OF_FILE = "SELECT passages.id, indexed(text), indexed(name) FROM passages JOIN files ON file = files.id WHERE file = ?"
_IS_HERE = "file NOT IN (SELECT id FROM files WHERE is_away)"
_FILE = "files.id, path, name, size, changed, digest, kind, unit"


class IndexedFile(NamedTuple):
    id: int
    stored_path: bytes
    name: str
    size: int
    changed: int
    digest: str
    kind: str
    unit: str

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(self.stored_path))

    @property
    def is_unchanged(self) -> bool:
        try:
            status = self.path.lstat()
        except OSError:
            return False
        return (status.st_size, status.st_mtime_ns) == (self.size, self.changed)

    @property
    def attachment(self) -> Attachment:
        return Attachment.of_digest(self.path, self.name.rpartition("/")[2], self.digest)


class Passage(NamedTuple):
    text: str
    how: Literal["text", "heard", "seen"] = "text"
    page: int | None = None
    seconds: float | None = None
    until: float | None = None


class Task(NamedTuple):
    work: Work
    page: int | None = None
    seconds: float | None = None
    until: float | None = None
    amount: float = 1  # bytes to read, or seconds to hear
    id: int = 0


class Found(NamedTuple):
    source: Source
    file: IndexedFile


@contextmanager
def opened(project: Project) -> Iterator["Index"]:
    """One thread's connection. A damaged index is erased, and is then made anew."""
    path = project.home / "index.sqlite"
    try:
        with closing(apsw.Connection(str(path))) as database:
            yield Index(database, project.id)
    except (apsw.CorruptError, apsw.NotADBError) as error:
        for file in project.home.glob(f"{path.name}*"):
            file.unlink(missing_ok=True)
        raise DamagedError(f"The index of {project.name} was damaged or old, and is made anew: try again.") from error
    except apsw.Error as error:
        problem = f"The index of {project.name} cannot be read or saved ({error}): check the disk's free space."
        raise IndexingError(problem if project.exists else "That project has been deleted.") from error


class IndexingError(MullError):
    """The fault is the index's, and not a file's."""


class DamagedError(IndexingError):
    pass


def _quantized(vectors: np.ndarray) -> np.ndarray:
    """Of one length, so that the nearest has the greatest cosine. Few numbers lie past six times the usual size."""
    scale = 127 / 6 * np.sqrt(vectors.shape[-1]) / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)
    return np.rint(vectors * scale).clip(-127, 127).astype(np.int8)


class Index:
    def __init__(self, database: apsw.Connection, project: str) -> None:
        self.database, self._project = database, project
        self._is_narrowed = False
        database.set_busy_timeout(60_000)
        database.transaction_mode = "IMMEDIATE"
        database.enable_load_extension(True)
        database.load_extension(sqlite_vec.loadable_path())
        database.create_scalar_function("indexed", lambda *text: indexed(str(*text)), 1, deterministic=True)
        for setting, value in (("journal_mode", "WAL"), ("synchronous", "NORMAL"), ("secure_delete", "ON")):
            database.pragma(setting, value)
        if not database.pragma("user_version"):
            with database:
                database.execute("" if database.pragma("user_version") else _TABLES).fetchall()
        if database.pragma("user_version") != FORMAT:
            raise apsw.NotADBError

    def rows(self, sql: str, *values: Any) -> list[Any]:
        return self.database.execute(sql, values).fetchall()

    def files(self, condition: str, *values: Any) -> list[IndexedFile]:
        return [IndexedFile(*row) for row in self.rows(f"SELECT {_FILE} FROM files WHERE {condition}", *values)]

    # Files

    def move(self, file: int, path: bytes, root: bytes, name: str) -> None:
        self.rows(f"INSERT INTO words (words, rowid, text, name) SELECT 'delete', * FROM ({_OF_FILE})", file)
        self.rows("UPDATE files SET path = ?, root = ?, name = ? WHERE id = ?", path, root, name, file)
        self.rows(f"INSERT INTO words (rowid, text, name) {_OF_FILE}", file)

    def remove(self, file: int) -> bool:
        with self.database:
            had_text = self.clear(file)
            self.rows("DELETE FROM files WHERE id = ?", file)
        return had_text

    def clear(self, file: int) -> bool:
        """Returns whether any text was erased."""
        self.rows(f"INSERT INTO words (words, rowid, text, name) SELECT 'delete', * FROM ({_OF_FILE})", file)
        passages = self.rows("DELETE FROM passages WHERE file = ? RETURNING id", file)
        if self.embedder:
            self.database.executemany("DELETE FROM vectors WHERE rowid = ?", passages)
        self.rows("DELETE FROM tasks WHERE file = ?", file)
        self.rows("UPDATE files SET digest = '', tokens = 0, problem = '' WHERE id = ?", file)
        return bool(passages)

    def empty_the_log(self) -> None:
        """SQLite's log still has what was erased."""
        self.database.pragma("wal_checkpoint", "TRUNCATE")

    def try_again(self) -> None:
        """Has each file that could not be read, or only in part, read anew."""
        with self.database:
            self.rows("UPDATE files SET digest = '', changed = -1 WHERE problem != ''")

    # The work

    def next_task(self, work: Work) -> tuple[Task, IndexedFile] | None:
        for file, *task in self.rows(
            f"SELECT file, work, page, seconds, until, amount, id FROM tasks WHERE work = ? AND {_IS_HERE} "
            "ORDER BY amount LIMIT 1",
            work,
        ):
            return next(((Task(*task), found) for found in self.files("id = ?", file)), None)
        return None

    def count_try(self, task: Task, change: int) -> int:
        rows = self.rows("UPDATE tasks SET tries = tries + ? WHERE id = ? RETURNING tries", change, task.id)
        return rows[0][0] if rows else 0

    def finish(
        self,
        task: Task,
        passages: Sequence[Passage] = (),
        tasks: Sequence[Task] = (),
        problem: str = "",
        anew: IndexedFile | None = None,
    ) -> bool:
        """With `anew`, these replace all that was known of the file. Returns whether any text was erased."""
        with self.database:
            if not (rows := self.rows("DELETE FROM tasks WHERE id = ? RETURNING file", task.id)):
                return False  # the file has gone or changed meanwhile
            ((file,),) = rows
            erased = bool(anew and self.clear(file))
            if anew:
                known = anew.digest, anew.kind, anew.unit, file
                self.rows("UPDATE files SET digest = ?, kind = ?, unit = ? WHERE id = ?", *known)
            tokens = sum(rough_tokens(passage.text) for passage in passages)
            change = "UPDATE files SET tokens = tokens + ?, problem = iif(problem = '', ?, problem) WHERE id = ?"
            self.rows(change, tokens, problem.encode(errors="replace").decode(), file)
            ((last,),) = self.rows("SELECT coalesce(max(id), 0) FROM passages")
            adding = "INSERT INTO passages (file, text, how, page, seconds, until) VALUES (?, ?, ?, ?, ?, ?)"
            self.database.executemany(adding, [(file, *passage) for passage in passages])
            self.rows(f"INSERT INTO words (rowid, text, name) {_OF_FILE} AND passages.id > ?", file, last)
            adding = "INSERT INTO tasks (file, work, page, seconds, until, amount) VALUES (?, ?, ?, ?, ?, ?)"
            self.database.executemany(adding, [(file, *own[:5]) for own in tasks])
        return erased

    @property
    def embedder(self) -> str:
        """The name of the one that made the vectors."""
        return self.rows("SELECT embedder FROM state")[0][0]

    def unembedded(self, embedder: str, most: int) -> list[tuple[int, str]]:
        after = "SELECT iif(embedder = ?, embedded, 0) FROM state"
        return self.rows(f"SELECT id, text FROM passages WHERE id > ({after}) ORDER BY id LIMIT ?", embedder, most)

    def add_vectors(self, embedder: str, passages: Sequence[int], vectors: np.ndarray) -> None:
        """Another embedder's vectors are dropped."""
        with self.database:
            if embedder != self.embedder:
                self.rows("DROP TABLE IF EXISTS vectors")
                self.rows(f"CREATE VIRTUAL TABLE vectors USING vec0 (vector int8[{vectors.shape[1]}], chunk_size=256)")
            adding = "INSERT INTO vectors (rowid, vector) SELECT id, vec_int8(?) FROM passages WHERE id = ?"
            self.database.executemany(adding, zip(map(bytes, _quantized(vectors)), passages, strict=True))
            self.rows("UPDATE state SET embedder = ?, embedded = ?", embedder, passages[-1])

    def left(self, embedder: str) -> dict[Work, tuple[int, float]]:
        """For each kind of work that is left, the number of tasks and their amount."""
        after = "SELECT iif(embedder = ?, embedded, 0) FROM state"
        rows = self.rows(f"SELECT 'embed', count(*), count(*) FROM passages WHERE id > ({after})", embedder)
        rows += self.rows(f"SELECT work, count(*), sum(amount) FROM tasks WHERE {_IS_HERE} GROUP BY work")
        found = {work: (count, amount) for work, count, amount in rows if count}
        return {work: found[work] for work in ORDER if work in found}

    # What it holds

    def counts(self) -> tuple[int, int]:
        """Of files, and of those with a problem."""
        return self.rows("SELECT count(*), count(*) FILTER (WHERE problem != '') FROM files")[0]

    def problems(self, most: int) -> list[tuple[str, str]]:
        return self.rows("SELECT name, problem FROM files WHERE problem != '' ORDER BY name LIMIT ?", most)

    def file_with(self, digest: str) -> IndexedFile | None:
        return next((file for file in self.files("digest = ?", digest) if file.is_unchanged), None)

    def small_files(self, uploads: Path, tokens: float, overhead: float) -> list[Found]:
        """All passages of as many uploads and whole folders as fit, smallest first. `overhead` is a passage's."""
        parts = """
            SELECT iif(root = ?, path, root) AS part,
                sum(tokens + ? * (SELECT count(*) FROM passages WHERE file = files.id)) AS cost
            FROM files GROUP BY part HAVING cost > 0 AND cost <= ? AND NOT max(id IN (SELECT file FROM tasks))
            ORDER BY cost, part
        """
        found = []
        for part, cost in self.rows(parts, bytes(uploads), overhead, tokens):
            if (tokens := tokens - cost) >= 0:
                found += self._found("? IN (path, root) ORDER BY name, page, seconds, passages.id", part)
        return found

    @property
    def passage_count(self) -> int:
        return self.rows("SELECT count(*) FROM passages")[0][0]

    def passages(self, ids: Iterable[int]) -> dict[int, Found]:
        return {own: found for own in ids for found in self._found("passages.id = ?", own)}

    def _found(self, condition: str, *values: Any) -> list[Found]:
        """Not of a file that has changed since it was read."""
        rows = self.rows(
            f"""SELECT text, how, page, seconds, until, {_FILE} FROM passages JOIN files ON file = files.id
            WHERE NOT EXISTS (SELECT 1 FROM tasks WHERE file = files.id AND +work = 'read') AND {condition}""",
            *values,
        )
        found = []
        for text, how, page, seconds, until, *rest in rows:
            if (file := IndexedFile(*rest)).is_unchanged:
                source = Source(file.name, file.digest, text, how, page, file.unit, seconds, until, self._project)
                found.append(Found(source, file))
        return found

    def narrow(self, within: Sequence[Path] | None) -> None:
        """Has the searches leave out what lies outside those folders, and on drives that are away."""
        if within is not None or self.rows("SELECT 1 FROM files WHERE is_away LIMIT 1"):
            starts = [bytes(folder / "x")[:-1] for folder in within or ()]
            is_inside = "true" if within is None else " OR ".join(["instr(path, ?) = 1"] * len(starts)) or "false"
            wanted = (
                f"SELECT passages.id FROM passages JOIN files ON file = files.id WHERE NOT is_away AND ({is_inside})"
            )
            self.rows(f"DROP TABLE IF EXISTS wanted; CREATE TEMP TABLE wanted AS {wanted}", *starts)
            self._is_narrowed = True

    def by_words(self, words: Sequence[str], most: int) -> dict[int, float]:
        """The best passages by BM25, each with its score as a share of that of one which has every word once."""
        phrases = [f'"{indexed(word)}"' for word in words]
        counting = "SELECT count(*) FROM (SELECT 1 FROM words WHERE words MATCH ? LIMIT ?)"
        counts = {phrase: self.rows(counting, phrase, COMMON)[0][0] for phrase in phrases}
        present = [phrase for phrase in phrases if counts[phrase]]
        query = " OR ".join(phrase for phrase in present if counts[phrase] < COMMON) or " AND ".join(present)
        total = self.passage_count
        weights = (math.log((total - count + 0.5) / (count + 0.5)) for count in counts.values() if count < COMMON)
        whole = sum(max(weight, 1e-6) for weight in weights) or 1
        best = "SELECT rowid, -bm25(words, 1, 0.5) AS score FROM words WHERE words MATCH ?"
        best += " AND +rowid IN wanted" * self._is_narrowed + " ORDER BY score DESC LIMIT ?"
        return {passage: min(score / whole, 2) for passage, score in self.rows(best, query, most)} if query else {}

    def by_meaning(self, vector: np.ndarray, most: int) -> dict[int, float]:
        """The nearest passages. Their cosines are stretched to run from 1 to 0, since each embedder has its range."""
        nearest = "SELECT rowid, distance FROM vectors WHERE vector MATCH vec_int8(?) AND k = ?"
        nearest += " AND rowid IN wanted" * self._is_narrowed + " ORDER BY distance"
        squares = {passage: far**2 for passage, far in self.rows(nearest, bytes(_quantized(vector)), most)}
        best, worst = min(squares.values(), default=0), max(squares.values(), default=0)
        return {passage: (worst - own) / (worst - best or 1) for passage, own in squares.items()}
