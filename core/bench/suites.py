"""Read a suite's cases from a file as people save it: CSV, Excel or JSON Lines."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

from pydantic import TypeAdapter, ValidationError

from core.bench.checks import Check, likely_check, number_of
from core.bench.records import Case, EarlierTurn
from core.bench.suite_files import (
    COLUMNS,
    MAX_BYTES,
    MAX_CASES,
    RawCase,
    cell_text,
    keyword,
    looks_like_json,
    read_csv,
    read_excel,
    read_json_cases,
)
from core.media.text import decoded
from core.request.errors import RequestError

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".xlsx")
MAX_PROBLEMS_NAMED = 100
_CHECK_SYNONYMS = {
    "exact": ("equals", "equal", "exactmatch"),
    "contains": ("contain", "includes"),
    "pattern": ("regex", "regexp"),
    "number": ("numeric",),
    "json": ("jsonfields", "fields"),
    "box": ("bbox", "iou", "boxoverlap"),
}
_ZIP_SIGNATURE = b"PK\x03\x04"  # an Excel workbook is a zip
_OPENING_FENCE = re.compile(r"\s*```\w*")
_EARLIER_TURNS = TypeAdapter(tuple[EarlierTurn, ...])


def read_suite(path: Path) -> list[Case]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        cases = _parse(data)
        if not cases:
            raise ValueError("it has no cases: add a row with a file, a question and what is expected")
    except OSError as error:
        raise RequestError(f"{path} cannot be read ({error.strerror}): check the path.") from error
    except ValueError as error:
        raise RequestError(f"In {path.name}, {error}.") from error
    return cases


def _parse(data: bytes) -> list[Case]:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES // 10**6} MB: split it")
    if data.startswith(_ZIP_SIGNATURE):
        return cases_of(read_excel(data))
    text = decoded(data)
    if text is None:
        raise ValueError("the bytes are not text: save it as CSV, .xlsx or JSON Lines")
    text = _without_code_fence(text)
    if looks_like_json(text):
        return cases_of(read_json_cases(text))
    rows, delimiter = read_csv(text)
    # A semicolon-delimited CSV usually comes from a locale where 1.234 means 1234, so such numbers are refused.
    return cases_of(rows, dot_may_separate_thousands=delimiter == ";")


def _without_code_fence(text: str) -> str:
    """Text that was copied from a chat may still have its fence around it."""
    opening = _OPENING_FENCE.match(text)
    if not opening:
        return text
    return text[opening.end() :].rstrip().removesuffix("```")


def cases_of(rows: Iterable[RawCase], *, dot_may_separate_thousands: bool = False) -> list[Case]:
    """Checks every row, and skips the empty ones. Its `ValueError` has a line for each row with a problem."""
    cases = []
    problems = []
    for row in rows:
        cells = {column: cell_text(row.cells.get(column)) for column in COLUMNS}
        if row.problem:
            problems.append(f"{row.place}: {row.problem}")
        elif any(cells.values()):
            try:
                cases.append(_case(cells, dot_may_separate_thousands))
            except ValueError as error:
                problems.append(f"{row.place}: {_reason(error)}")
        if len(cases) + len(problems) > MAX_CASES:
            raise ValueError(f"there are over {MAX_CASES:,} cases: split them")
    if problems:
        raise ValueError(".\n".join(abridged(problems)))
    return cases


def abridged(problems: list[str]) -> list[str]:
    """Returns the first problems, and a line that counts the rest."""
    unnamed = len(problems) - MAX_PROBLEMS_NAMED
    if unnamed <= 0:
        return problems
    return [*problems[:MAX_PROBLEMS_NAMED], f"And {unnamed:,} more"]


def _case(cells: dict[str, str], dot_may_separate_thousands: bool) -> Case:
    if not cells["question"] and not cells["columns"]:
        raise ValueError("it has no question: write one, or delete the row")
    check = _parse_check(cells["check"]) or likely_check(cells["expected"], cells["tolerance"])
    if check == "number":
        _require_unambiguous_number(cells["expected"], dot_may_separate_thousands)
        _require_unambiguous_number(cells["tolerance"], dot_may_separate_thousands)
    earlier_turns = _earlier_turns(cells["earlier_turns"])
    return Case.model_validate(cells | {"check": check, "earlier_turns": earlier_turns})


def _parse_check(name: str) -> str | None:
    """Returns None if the cell is blank, or holds only a dash."""
    if not name.strip("-–— "):
        return None
    word = keyword(name)
    for check, synonyms in _CHECK_SYNONYMS.items():
        if word == check or word in synonyms:
            return check
    raise ValueError(f"there is no check {name}: use {', '.join(get_args(Check))}")


def _require_unambiguous_number(text: str, dot_may_separate_thousands: bool) -> None:
    """Raises `ValueError` for text that is no number, or that could be read as two different ones."""
    number = text.lstrip("±")  # a tolerance may be written as ±0.5
    if number:  # a blank cell is allowed
        number_of(number, dot_may_separate_thousands=dot_may_separate_thousands)


def _earlier_turns(text: str) -> tuple[EarlierTurn, ...]:
    try:
        return _EARLIER_TURNS.validate_json(text or "[]")
    except ValidationError as error:
        raise ValueError('its earlier turns cannot be read: write [{"file": …, "question": …, "answer": …}]') from error


def _reason(error: ValueError) -> str:
    if isinstance(error, ValidationError):
        return error.errors()[0]["msg"].removeprefix("Value error, ")
    return str(error)
