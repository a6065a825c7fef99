"""Read a suite's cases from a file as people save it: CSV, Excel or JSON Lines."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from core.errors import RequestError
from core.text import decoded
from core.trials.checks import Check, likely_check, number_of
from core.trials.records import Case, EarlierTurn

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".xlsx")
MOST_BYTES, MOST_CASES, HEADER_WITHIN = 20_000_000, 10_000, 50
MOST_NAMED = 100  # rows with a problem
_COLUMNS = {
    "file": "file files filename filepath path image images imagepath imagefile picture photo video clip media",
    "question": "question prompt query",
    "expected": "expected expectedanswer expectedvalue expectedoutput expectedresult expect groundtruth answer",
    "check": "check checktype checks",
    "tolerance": "tolerance tol",
    "earlier_turns": "earlierturns",
}
_CHECKS = {
    "equals": "exact", "equal": "exact", "exactmatch": "exact", "contain": "contains", "includes": "contains",
    "regex": "pattern", "regexp": "pattern", "numeric": "number", "jsonfields": "json", "fields": "json",
    "bbox": "box", "iou": "box", "boxoverlap": "box",
}  # fmt: skip
_TURNS = TypeAdapter(tuple[EarlierTurn, ...])
_NEXT_OBJECT = re.compile(r"\n[ \t]*\{")
Fields = tuple[str, Mapping[str, Any] | str]  # where in the file, and its cells by column or why it has none

csv.field_size_limit(MOST_BYTES)


def read_suite(path: Path) -> list[Case]:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise ValueError(f"it is over {MOST_BYTES // 10**6} MB: split it")
        rows, comma_locale = _rows(data)
        if not (cases := cases_of(rows, comma_locale=comma_locale)):
            raise ValueError("it has no cases: add a row with a file, a question and what is expected")
    except OSError as error:
        raise RequestError(f"{path} cannot be read ({error.strerror}): check the path.") from error
    except ValueError as error:
        raise RequestError(f"In {path.name}, {error}.") from error
    return cases


def cases_of(rows: Iterable[Fields], *, comma_locale: bool = False) -> list[Case]:
    """Raises `ValueError`, which has a line for each row with a problem."""
    cases, problems = [], []
    for where, fields in rows:
        try:
            if isinstance(fields, str):
                raise ValueError(fields)
            cells = {name: _text(fields.get(name)) for name in _COLUMNS}
            if any(cells.values()):
                cases.append(_case(cells, comma_locale))
        except ValidationError as error:
            problems.append(f"{where}: {error.errors()[0]['msg'].removeprefix('Value error, ')}")
        except ValueError as error:
            problems.append(f"{where}: {error}")
        if len(cases) + len(problems) > MOST_CASES:
            raise ValueError(f"there are over {MOST_CASES:,} cases: split them")
    if problems:
        raise ValueError(".\n".join(abridged(problems)))
    return cases


def abridged(problems: list[str]) -> list[str]:
    if len(problems) <= MOST_NAMED:
        return problems
    return [*problems[:MOST_NAMED], f"And {len(problems) - MOST_NAMED:,} more"]


def _case(cells: dict[str, Any], comma_locale: bool) -> Case:
    if not cells["question"]:
        raise ValueError("it has no question: write one, or delete the row")
    word = _word(cells["check"])
    check = _CHECKS.get(word, word) or likely_check(cells["expected"], cells["tolerance"])
    if check not in get_args(Check):
        raise ValueError(f"there is no check {cells['check']}: use {', '.join(get_args(Check))}")
    for name in ("expected", "tolerance") if check == "number" else ():
        number_of(cells[name].lstrip("±") or "0", comma_locale=comma_locale)
    try:
        turns = _TURNS.validate_json(cells["earlier_turns"] or "[]")
    except ValidationError as error:
        raise ValueError('its earlier turns cannot be read: write [{"file": …, "question": …, "answer": …}]') from error
    return Case.model_validate(cells | {"check": check, "earlier_turns": turns})


def _text(value: Any) -> str:
    if isinstance(value, float):
        value = f"{value:.15g}"
    text = (
        "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    )
    return text.encode(errors="replace").decode().strip().strip("\ufeff\u200b")


def _word(text: Any) -> str:
    return re.sub(r"[\W_]", "", re.sub(r"\(.*\)", "", str(text))).casefold()


def _columns(names: Sequence[Any]) -> dict[str, int]:
    """Of several names for one column, the likelier: `expected` beside `answer` is a sheet of results."""
    words, found = [_word(name) for name in names], {}
    for column, spellings in _COLUMNS.items():
        if word := next((word for word in spellings.split() if word in words), None):
            if words.count(word) > 1:
                raise ValueError(f"two columns are named {word}: rename one")
            found[column] = words.index(word)
    return found


def _rows(data: bytes) -> tuple[Iterable[Fields], bool]:
    """And whether semicolons tell of a place where a comma is the decimal mark."""
    if data.startswith(b"PK\x03\x04"):
        return _from_excel(data), False
    if (text := decoded(data)) is None:
        raise ValueError("the bytes are not text: save it as CSV, .xlsx or JSON Lines")
    text = re.sub(r"\A\s*```\w*|```\s*\Z", "", text)  # as a chat gives it
    if re.match(r'(\s*(#|//).*\n)*\s*(\[\s*)?\{\s*["\']', text):
        return _from_json(text), False
    for mark in ",;\t|":
        if rows := _from_table(_csv_rows(text, mark)):
            return rows, mark == ";"
    raise _no_header()


def _no_header() -> ValueError:
    return ValueError("no row names the columns: begin with one that has file, question and expected")


def _csv_rows(text: str, mark: str) -> Iterator[tuple[int, list[Any]]]:
    """The apostrophe that keeps a spreadsheet from running a cell is no part of it."""
    reader, line = csv.reader(io.StringIO(text + "\n\0"), delimiter=mark, skipinitialspace=True), 1
    for cells in reader:
        if cells == ["\0"]:
            return
        if cells and cells[-1].endswith("\0"):
            raise csv.Error(f"line {line}: a quote is never closed: close it")
        yield line, [re.sub(r"^'(?=\s*[-=+@])", "", cell) for cell in cells]
        line = reader.line_num + 1


def _from_table(rows: Iterator[tuple[int, list[Any]]]) -> Iterator[Fields] | None:
    try:
        for (_, header), _ in zip(rows, range(HEADER_WITHIN), strict=False):
            if {"question", "expected"} <= (columns := _columns(header)).keys():
                return _below(header, columns, rows)
    except csv.Error:  # with this mark between cells, which may be the wrong one
        pass
    return None


def _below(header: list[Any], columns: dict[str, int], rows: Iterator[tuple[int, list[Any]]]) -> Iterator[Fields]:
    others = [str(name) for at, name in enumerate(header) if _text(name) and at not in columns.values()]
    try:
        for line, cells in rows:
            if any(map(_text, cells[len(header) :])):
                yield f"line {line}", "it has more cells than there are columns: put quotes around its text"
                continue
            if (
                "file" not in columns
                and others
                and any(re.search(r"\.(jpe?g|png|mp4)$", _text(c), re.I) for c in cells)
            ):
                raise ValueError(f"no column is named file: rename the one of {', '.join(others)} that has the files")
            remark = cells and _text(cells[0]).startswith("#") and not any(map(_text, cells[1:]))
            if cells != header and not remark:
                yield f"line {line}", {name: cells[at] for name, at in columns.items() if at < len(cells)}
    except csv.Error as error:
        where, _, problem = str(error).partition(": ")
        yield where, problem


def _from_excel(data: bytes) -> Iterator[Fields]:
    """The first sheet that has the columns."""
    import openpyxl

    def shown(cell: Any) -> Any:
        percent = isinstance(cell.value, int | float) and "%" in cell.number_format
        return f"{cell.value * 100:.12g}%" if percent else cell.value

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > 10 * MOST_BYTES:
                raise zipfile.LargeZipFile("too large")
        sheets = []
        for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets:
            cells = sheet.iter_rows(max_row=2 * MOST_CASES, max_col=64)
            sheets.append([(line, [shown(cell) for cell in row]) for line, row in enumerate(cells, 1)])
    except Exception as error:  # the library has no failure of its own
        raise ValueError(f"the workbook cannot be read ({error}): save it as CSV") from error
    if rows := next(filter(None, (_from_table(iter(sheet)) for sheet in sheets)), None):
        return rows
    raise _no_header()


def _from_json(text: str) -> Iterator[Fields]:
    """Objects one after another, on a line each or not, or in a list."""
    at, line, gap = 0, 1, re.compile(r"(?:[\s,\[\]\ufeff]|(?:#|//).*)*")
    while (start := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        try:
            found, at = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "nested too deep")
            yield f"line {line}", f"it is not JSON ({reason}): mend it; a \\ is written \\\\"
            following = _NEXT_OBJECT.search(text, start)
            at = following.start() if following else len(text)
        else:
            yield f"line {line}", _json_fields(found)
        line += text.count("\n", start, at)


def _json_fields(found: Any) -> Mapping[str, Any] | str:
    if not isinstance(found, dict):
        return 'it is no case: write {"file": …, "question": …, "expected": …}'
    fields = {name: list(found.values())[place] for name, place in _columns(list(found)).items()}
    if found and not fields:
        return "it has no question or expected: name its fields so"
    if isinstance(fields.get("file"), list):
        fields["file"] = " | ".join(map(str, fields["file"]))
    return fields
