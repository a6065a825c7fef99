"""What a person has changed in a batch's grid. It lies apart from the model's rows, which it never alters.

A correction belongs to a file's content, a question and a column. So it holds in every run that asks the same of the
same bytes, wherever the file lies and whatever it is called.
"""

import hashlib
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from core.bench.extraction.values import TableAnswer, Value
from core.bench.records import Journal, Row, RunPlan, RunRecord, record_path
from core.request.errors import RequestError
from core.system.paths import replacing

M = TypeVar("M", bound=BaseModel)


def folded(name: str) -> str:
    """A column's name or a question, without its letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


class ItemCorrections(BaseModel):
    """The corrections for one item of a file. Another answer may list it elsewhere, so it is known by what it says."""

    number: int  # its place when it was first corrected
    among: int  # how many items the model listed then
    read: dict[str, Any] = {}  # what the model wrote for it; nothing, if a person added it
    values: dict[str, Value] = {}

    @classmethod
    def of(cls, answered: Sequence[Any], number: int) -> "ItemCorrections":
        return cls(number=number, among=len(answered), read=_fields(answered[number]) if number < len(answered) else {})

    def likeness(self, fields: Mapping[str, Any]) -> float:
        """The share of the columns in both for which the model now gives what it gave, or what a person put there."""
        shared = [name for name in fields if name in self.read or name in self.values]
        same = sum(
            any(name in known and _alike(known[name], fields[name]) for known in (self.read, self.values))
            for name in shared
        )
        return same / max(len(shared), 1)


def _fields(item: Any) -> dict[str, Any]:
    return {folded(name): value for name, value in item.items()} if isinstance(item, dict) else {}


def _alike(one: Any, other: Any) -> bool:
    return one == other or folded(str(one)) == folded(str(other))


class Corrected(BaseModel):
    """The corrections for one file and question, each by its column's folded name."""

    values: dict[str, Value] = {}
    items: list[ItemCorrections] = []

    def placed(self, answered: Sequence[Any]) -> dict[int, ItemCorrections]:
        """Finds each corrected item among those that the model listed. Added ones follow; the rest are left out."""
        fields = [_fields(item) for item in answered]
        placed: dict[int, ItemCorrections] = {}
        waiting = list(self.items)
        for least, in_place in ((1, True), (1, False), (0.5, True)):
            for item in list(waiting):
                same_place = [item.number] if item.among == len(fields) > item.number else []
                places = (
                    same_place if in_place else range(len(fields)) if item.among != len(fields) or item.read else ()
                )
                found = (at for at in places if at not in placed and item.likeness(fields[at]) >= least)
                if (place := next(found, None)) is not None:
                    placed[place] = item
                    waiting = [other for other in waiting if other is not item]
        return placed | dict(enumerate((item for item in waiting if not item.read), len(fields)))


class Affixes(BaseModel):
    """What stands before and after each caption, exactly as it was typed."""

    prefix: str = ""
    suffix: str = ""


class Corrections(BaseModel):
    format: Literal[2] = 2
    affixes: dict[str, Affixes] = {}  # by the batch's folder
    files: dict[str, dict[str, Corrected]] = {}  # by content, and then by question

    def of(self, plan: RunPlan, row: Row) -> Corrected:
        """A table's question is its column: what else the model is told only helps it to find the value."""
        by_question = self.files.setdefault(content_of(plan, row.case, row.sha256), {})
        return by_question.setdefault("" if plan.is_table else folded(row.question), Corrected())


def content_of(plan: RunPlan, case: str, sha256: str) -> str:
    """A file that could not be read has no hash, and goes by its place."""
    return sha256 or f"{plan.folder} {case}"


class CorrectionStore:
    """All the corrections of one bench service."""

    def __init__(self, bench_service: Path) -> None:
        self._bench_service = bench_service
        self.path = bench_service / "corrections" / "corrections.json"

    def read(self) -> Corrections:
        if self._of_single_runs():
            with self.changing():
                pass
        return _read(self.path, Corrections)

    @contextmanager
    def changing(self) -> Iterator[Corrections]:
        """Two windows lose none of each other's changes."""
        self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with FileLock(self.path.with_suffix(".lock")):
            corrections = _read(self.path, Corrections)
            for old in (older := self._of_single_runs()):
                _take_in(old, corrections)
            yield corrections
            corrections.files = {
                content: kept
                for content, by_question in corrections.files.items()
                if (kept := {question: own for question, own in by_question.items() if own != Corrected()})
            }
            with replacing(self.path) as partial:
                partial.write_text(corrections.model_dump_json(indent=1), "utf-8")
            for old in older:
                old.unlink()

    def forget(self, contents: Collection[str]) -> None:
        with self.changing() as corrections:
            corrections.files = {content: own for content, own in corrections.files.items() if content not in contents}

    def _of_single_runs(self) -> list[Path]:
        """The files of format 1, which lay beside each run's rows. The latest comes last, and so counts."""
        return sorted(
            self._bench_service.glob("runs/*/results.corrections.json"), key=lambda path: path.stat().st_mtime_ns
        )


def _read(path: Path, kind: type[M]) -> M:
    try:
        return kind.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return kind()
    except ValidationError as error:
        raise RequestError(f"{path} is damaged, or comes from a newer Mull: mend or move it.") from error


class _CorrectedInFormat1(BaseModel):
    values: dict[str, Value] = {}
    items: dict[str, dict[int, dict[str, Value]]] = {}  # by the hash of an answer, and then the item's number


class _Format1(BaseModel):
    format: Literal[1] = 1
    affixes: Affixes = Affixes()
    files: dict[str, _CorrectedInFormat1] = {}  # by case and hash


def _take_in(path: Path, corrections: Corrections) -> None:
    old = _read(path, _Format1)
    rows = path.with_name("results.jsonl")
    plan = RunRecord.read(record_path(rows)).plan
    if old.affixes != Affixes():  # another run of the folder may have some
        corrections.affixes[plan.folder] = old.affixes
    for row in Journal(rows).rows():
        if not (file := old.files.get(f"{row.case} {row.sha256}")):
            continue
        corrected = corrections.of(plan, row)
        corrected.values |= _fields(file.values)
        answered = TableAnswer(row.parsed, {}).items
        known = corrected.placed(answered)
        for number, values in sorted(file.items.get(hashlib.sha256(row.answer.encode()).hexdigest()[:16], {}).items()):
            if number not in known:
                corrected.items.append(known.setdefault(number, ItemCorrections.of(answered, number)))
            known[number].values |= _fields(values)
