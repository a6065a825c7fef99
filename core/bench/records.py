"""What is kept of a run. These are stored and exported as JSON, so a new field needs a default."""

import json
import operator
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from core.bench.checks import Check, judge
from core.bench.variant import MAX_VARIANTS, Variant
from core.bench.wording import without_folders
from core.request.errors import RequestError
from core.system.paths import replacing

Kind = Literal["inspect", "compare", "batch", "suite"]


class EarlierTurn(BaseModel, frozen=True, extra="forbid"):
    """A question and its answer, which the model is shown before a case's question."""

    file: str = ""
    question: str = ""
    answer: str = ""


class CaseDraft(BaseModel, frozen=True):
    """A case as it is being written, which need not be fit to run."""

    file: str = ""
    """Several are joined by `|`. Each may end in choices, such as `#t=START,END` or `#pages=1-3`."""
    question: str = ""
    expected: str = ""
    check: Check | None = None
    tolerance: str = ""
    earlier_turns: tuple[EarlierTurn, ...] = Field(default=(), exclude_if=lambda turns: not turns)
    """It is not written when empty, as a row's key is a hash of its case and must hold from release to release."""
    columns: str = Field(default="", exclude_if=operator.not_)
    """As they were typed. If there are any, the model fills them, and the question only adds to their prompt."""

    @property
    def asked(self) -> str:
        """What a list of runs or cases shows of it."""
        return self.columns or self.question

    @property
    def files(self) -> list[str]:
        """The `file` of each turn, and last that of the question."""
        return [*(turn.file for turn in self.earlier_turns), self.file]


class Case(CaseDraft, frozen=True):
    @model_validator(mode="after")
    def _can_be_judged(self) -> Self:
        if self.check:
            if not self.expected.strip():
                raise ValueError("it has no expected value: write one")
            judge(self.check, self.expected, self.tolerance, "")
        return self


class RunPlan(BaseModel, frozen=True):
    kind: Kind
    name: str
    folder: str
    """What the cases' files are relative to."""
    cases: tuple[Case, ...]
    """A batch has one, which is asked about each file in the folder."""
    variants: tuple[Variant, ...] = Field(min_length=1, max_length=MAX_VARIANTS)
    """As they were asked for."""
    recorded: tuple[Variant, ...] = ()
    """All that they came to in the run that this one repeats or resumes. These then run in their place."""
    labels: tuple[str, ...] = ()
    suite: str = ""
    """Runs with the same one are held against each other."""
    outputs: tuple[str, ...] = ()
    """These are no inputs, even if they lie in a batch's folder."""
    repeats: str = ""
    """The run whose record this came from, if that is in the same bench service."""

    @property
    def has_files(self) -> bool:
        return self.kind == "batch" or any(any(case.files) for case in self.cases)

    @property
    def has_columns(self) -> bool:
        return any(case.columns for case in self.cases)

    @property
    def is_table(self) -> bool:
        """A suite's cases may have columns too, but only a batch makes a table of them."""
        return self.kind == "batch" and self.has_columns

    @property
    def to_run(self) -> tuple[Variant, ...]:
        if self.recorded:
            return self.recorded
        return tuple(variant.for_tables() for variant in self.variants) if self.has_columns else self.variants


class Used(BaseModel, frozen=True):
    """All that a variant came to when it ran."""

    name: str
    files: list[tuple[str, int, int]]  # the model's: path, bytes, and nanoseconds of the last change
    loading: dict[str, Any]  # the flags that it was loaded with
    template_sha256: str
    settings: Variant


class RunRecord(BaseModel):
    format: Literal[1] = 1
    mull: str
    started: float
    plan: RunPlan
    used: dict[int, Used] = {}  # by variant
    total: int = 0  # rows, when it is whole
    done: int = 0
    problem: str = ""  # why it ended early

    def without_paths(self) -> Self:
        """Make the copy that is shown to people who do not own the server: it calls models and files by name alone."""
        names = {used.settings.model: used.name for used in self.used.values()}

        def named(variant: Variant) -> Variant:
            return variant.model_copy(
                update={"model": variant.model and names.get(variant.model, _name(variant.model))}
            )

        plan = {
            "folder": _name(self.plan.folder),
            "variants": tuple(map(named, self.plan.variants)),
            "recorded": tuple(map(named, self.plan.recorded)),
        }
        models = {}
        for number, used in self.used.items():
            flags = {flag: _name(value) if isinstance(value, str) else value for flag, value in used.loading.items()}
            files = [(_name(path), size, changed) for path, size, changed in used.files]
            models[number] = used.model_copy(
                update={"files": files, "loading": flags, "settings": named(used.settings)}
            )
        problem = without_folders(self.problem)
        return self.model_copy(update={"plan": self.plan.model_copy(update=plan), "used": models, "problem": problem})

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except OSError as error:
            raise RequestError(f"{path} cannot be read ({error.strerror}): check the path.") from error
        except ValidationError as error:
            reason = (
                "comes from a newer Mull" if error.errors()[0]["loc"] == ("format",) else "is not the record of a run"
            )
            raise RequestError(f"{path.name} {reason}: name a .run.json file that this Mull wrote.") from error


def record_path(rows: Path) -> Path:
    return rows.with_name(f"{rows.stem}.run.json")


def _name(path: str) -> str:
    return PureWindowsPath(path).name  # which knows both kinds of slash


class LabelledBox(BaseModel):
    label: str
    pixels: tuple[int, int, int, int]  # left, top, right, bottom, on the upright original


class Piece(BaseModel):
    """A token of the reply, or the few that make one character."""

    text: str
    probability: float
    runners_up: list[tuple[str, float]]


class Row(BaseModel):
    file: str
    answer: str = ""
    model_answer: str | None = None  # only in an export, where a person has corrected the answer
    reasoning: str = ""
    error: str | None = None
    question: str = ""
    notes: list[str] = []
    parsed: Any = None  # the answer, if a schema bound it
    boxes: list[LabelledBox] = []
    size: tuple[int, int] | None = None  # of the picture
    passed: bool | None = None
    why: str | None = None  # it failed
    expected: str | None = None
    check: Check | None = None
    prompt_tokens: int = 0
    reply_tokens: int = 0
    thinking_tokens: int = 0
    tokens_per_second: float = 0
    seconds: float = 0  # its share of the run's time, as several are answered at once
    timings: dict[str, float | None] = {}  # media, vision, prompt and reply
    pieces: list[Piece] = []
    probabilities: dict[str, list[float]] = {}  # of a table's values, by column, with one for each item
    model: str = ""
    variant: int = 0
    case: str
    """The same for the same file and question, from run to run."""
    sha256: str = ""  # of its files
    key: str = ""  # of all else that went into it


Slot = tuple[int, str]  # the variant, and the case
_ALWAYS = {"file", "answer", "reasoning", "error", "variant"}


class Entry(NamedTuple):
    offset: int
    file: str
    key: str
    sha256: str
    failed: bool  # with an error
    passed: bool | None
    seconds: float


def line_of(row: Row) -> bytes:
    given = _ALWAYS | row.model_dump(exclude_defaults=True).keys()
    return row.model_dump_json(include=given).encode() + b"\n"


class Journal:
    """A run's rows, as JSON Lines. Each is on disk as soon as it is known, and memory holds only where it lies."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()
        self.entries: dict[Slot, Entry] = {}
        """A later row takes the place of an earlier."""
        self._read()

    def _read(self) -> None:
        entries = {}
        self._end = 0
        with ExitStack() as stack:
            for number, line in enumerate(stack.enter_context(self.path.open("rb")) if self.path.exists() else (), 1):
                if text := line.strip().removeprefix(b"\xef\xbb\xbf"):
                    try:
                        row = Row.model_validate_json(text)
                    except ValidationError as error:
                        if not line.endswith(b"\n") and b'{"file":'.startswith(text[:8]) and not _is_json(text):
                            break  # the process died as it wrote this
                        raise RequestError(
                            f"Line {number} of {self.path} is no row of Mull's: name another file, or delete it."
                        ) from error
                    entries[row.variant, row.case] = _entry(row, self._end + line.index(text))
                self._end += len(line)
        self.entries = entries

    def add(self, rows: Iterable[Row]) -> None:
        with self._lock, self.path.open("a+b") as file:
            file.truncate(self._end)
            file.seek(max(self._end - 1, 0))
            end = self._end
            added = {}
            if file.read(1) not in (b"", b"\n"):
                end += file.write(b"\n")
            for row in rows:
                added[row.variant, row.case] = _entry(row, end)
                end += file.write(line_of(row))
            file.flush()
            os.fsync(file.fileno())
            self.entries.update(added)
            self._end = end

    def row(self, slot: Slot) -> Row | None:
        with self._lock:
            return Row.model_validate_json(self._line(slot)) if slot in self.entries else None

    def rows(self, slots: Iterable[Slot] | None = None) -> Iterator[Row]:
        return filter(None, map(self.row, list(self.entries) if slots is None else slots))

    def set_aside(self, stale: Callable[[Slot, Entry], bool]) -> int:
        """Rows that no longer belong go to the end of a file beside this one. Gives their number."""
        with self._lock:
            if gone := {slot for slot, entry in self.entries.items() if stale(slot, entry)}:
                with self.old.open("ab") as old:
                    old.writelines(self._line(slot) for slot in self.entries if slot in gone)
                self.rewrite([slot for slot in self.entries if slot not in gone])
            return len(gone)

    @property
    def old(self) -> Path:
        return self.path.with_name(f"{self.path.name}.old")

    def rewrite(self, slots: Iterable[Slot]) -> None:
        """With only these rows, in this order."""
        with self._lock:
            with replacing(self.path) as partial, partial.open("wb") as file:
                file.writelines(self._line(slot) for slot in slots if slot in self.entries)
                file.flush()
                os.fsync(file.fileno())
            self._read()

    def _line(self, slot: Slot) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.entries[slot].offset)
            return file.readline().strip() + b"\n"


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _entry(row: Row, offset: int) -> Entry:
    return Entry(offset, row.file, row.key, row.sha256, row.error is not None, row.passed, row.seconds)
