"""Read the rows of a suite from CSV, Excel or JSON."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from core.request.errors import MediaError
from core.request.request import Attachment

MAX_BYTES = 20_000_000
MAX_CASES = 10_000
COLUMNS = {
    "file": "file files filename filepath path image images imagepath imagefile picture photo video clip media",
    "question": "question prompt query",
    "expected": "expected expectedanswer expectedvalue expectedoutput expectedresult expect groundtruth answer",
    "check": "check checktype checks",
    "tolerance": "tolerance tol",
    "earlier_turns": "earlierturns",
    "columns": "tablecolumns",
}
"""Each column's spellings, as `keyword` gives them, with the likeliest first."""


@dataclass(frozen=True)
class RawCase:
    """A row of a table or an object of JSON, before it is checked."""

    place: str  # such as "line 3"
    cells: Mapping[str, Any] = field(default_factory=dict)  # by column
    problem: str = ""  # why it has no cells


def find_columns(names: Sequence[Any]) -> dict[str, int]:
    """Returns the position of each column among the names.

    Of two names for one column, the likelier counts: in a sheet of results, `answer` stands beside `expected`.
    """
    keywords = [keyword(name) for name in names]
    positions = {}
    for column, spellings in COLUMNS.items():
        present = [spelling for spelling in spellings.split() if spelling in keywords]
        if not present:
            continue
        if keywords.count(present[0]) > 1:
            raise ValueError(f"two columns are named {present[0]}: rename one")
        positions[column] = keywords.index(present[0])
    return positions


def keyword(name: Any) -> str:
    """Reduces `Expected answer (text)` to `expectedanswer`."""
    without_remark = re.sub(r"\(.*\)", "", str(name))
    return re.sub(r"[\W_]", "", without_remark).casefold()


def cell_text(value: Any) -> str:
    """Returns a cell as a spreadsheet shows it, without the spaces and invisible marks that pasting leaves."""
    if value is None:
        return ""
    if isinstance(value, str):
        text = value
    elif isinstance(value, float):
        text = f"{value:.15g}"
    else:
        text = json.dumps(value, ensure_ascii=False, default=str)
    text = text.encode(errors="replace").decode()  # JSON can spell half of a character
    return text.strip().strip("\ufeff\u200b")


# Read the rows of a suite from CSV or Excel. Notes may stand above the row that names the columns.

DELIMITERS = ",;\t|"
HEADER_WITHIN = 50  # rows
MAX_COLUMNS = 64
NO_HEADER = "no row names the columns: begin with one that has file, question and expected"
_MEDIA_NAME = re.compile(r"\.(jpe?g|png|mp4)$", re.IGNORECASE)
_FORMULA_GUARD = re.compile(r"^'(?=\s*[-=+@])")  # the apostrophe that keeps a spreadsheet from running a cell
_END = "\0"  # no text has this character

csv.field_size_limit(MAX_BYTES)


@dataclass(frozen=True)
class SuiteRow:
    line: int
    cells: list[Any]
    has_open_quote: bool = False


def read_csv(text: str) -> tuple[Iterator[RawCase], str]:
    """Returns the rows and their delimiter, which is the one under which some row names the columns."""
    for delimiter in DELIMITERS:
        rows = _csv_rows(text, delimiter)
        if header := _skip_to_header(rows):
            return _cases_below(header, rows), delimiter
    raise ValueError(NO_HEADER)


def read_excel(data: bytes) -> Iterator[RawCase]:
    """Returns the rows of the first sheet that has the columns."""
    try:
        sheets = _excel_sheets(data)
    except MediaError as error:
        raise ValueError(f"the workbook cannot be read, since {str(error).rstrip('.')}") from error
    for sheet in sheets:
        rows = iter(sheet)
        if header := _skip_to_header(rows):
            return _cases_below(header, rows)
    raise ValueError(NO_HEADER)


def _csv_rows(text: str, delimiter: str) -> Iterator[SuiteRow]:
    """A quote that is never closed takes in the rest of the file. An added last line shows when that has happened."""
    reader = csv.reader(io.StringIO(f"{text}\n{_END}"), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for cells in reader:
        if cells == [_END]:
            return
        if cells and cells[-1].endswith(_END):
            yield SuiteRow(line, [], has_open_quote=True)
        else:
            yield SuiteRow(line, [_FORMULA_GUARD.sub("", cell) for cell in cells])
        line = reader.line_num + 1


def _excel_sheets(data: bytes) -> list[list[SuiteRow]]:
    from core.media.office.excel import xlsx_sheets
    from core.media.office.package import opened

    with opened(Attachment(data, "it")) as package:
        sheets = xlsx_sheets(package)
    return [
        [
            SuiteRow(line, [_excel_value(cells.get(column)) for column in range(1, MAX_COLUMNS + 1)])
            for line, cells in islice(sheet.cells.items(), 2 * MAX_CASES)
        ]
        for sheet in sheets
    ]


def _excel_value(cell: Any) -> Any:
    """Excel keeps 25% as 0.25."""
    if cell and isinstance(cell.value, int | float) and "%" in cell.number_format:
        return f"{cell.value * 100:.12g}%"
    return cell and cell.value


def _skip_to_header(rows: Iterator[SuiteRow]) -> SuiteRow | None:
    """Takes rows up to the one that names the columns, and returns that."""
    for row in islice(rows, HEADER_WITHIN):
        columns = find_columns(row.cells)
        if "question" in columns and "expected" in columns:
            return row
    return None


def _cases_below(header: SuiteRow, rows: Iterable[SuiteRow]) -> Iterator[RawCase]:
    columns = find_columns(header.cells)
    unknown = [str(name) for at, name in enumerate(header.cells) if cell_text(name) and at not in columns.values()]
    files_may_be_missed = "file" not in columns and bool(unknown)
    for row in rows:
        place = f"line {row.line}"
        texts = [cell_text(cell) for cell in row.cells]
        if row.has_open_quote:
            yield RawCase(place, problem="a quote is never closed: close it")
        elif any(texts[len(header.cells) :]):
            yield RawCase(place, problem="it has more cells than there are columns: put quotes around its text")
        elif files_may_be_missed and any(_MEDIA_NAME.search(text) for text in texts):
            raise ValueError(f"no column is named file: rename the one of {', '.join(unknown)} that has the files")
        elif row.cells != header.cells and not _is_comment(texts):  # joined files repeat their header
            yield RawCase(place, {column: row.cells[at] for column, at in columns.items() if at < len(row.cells)})


def _is_comment(texts: list[str]) -> bool:
    return bool(texts) and texts[0].startswith("#") and not any(texts[1:])


_COMMENT_LINE = re.compile(r"^[ \t]*(#|//).*", re.MULTILINE)
_BEFORE_AN_OBJECT = re.compile(r'^(?=\ufeff?\{|[ \t]+\{ ?"|\w)', re.MULTILINE)


def looks_like_json(text: str) -> bool:
    return bool(re.match(r"""\s*(\[\s*)?\{\s*["']""", _COMMENT_LINE.sub("", text)))


def read_json_cases(text: str) -> Iterator[RawCase]:
    """An object that is not JSON does not keep the others from being read."""
    text = _COMMENT_LINE.sub("", text)
    line = 1
    for piece in [text] if text.lstrip().startswith("[") else _BEFORE_AN_OBJECT.split(text):
        try:
            value = json.loads(piece.rstrip(", \t\r\n").removeprefix("\ufeff") or "[]")
        except (ValueError, RecursionError) as error:
            reason, place = getattr(error, "msg", "nested too deep"), f"line {line + getattr(error, 'lineno', 1) - 1}"
            yield RawCase(place, problem=f"it is not JSON ({reason}): mend it; a \\ is written \\\\")
        else:
            listed = [(f"case {n}", case) for n, case in enumerate(value, 1)] if isinstance(value, list) else None
            yield from (_raw_case(*placed) for placed in ([(f"line {line}", value)] if listed is None else listed))
        line += piece.count("\n")


def _raw_case(place: str, value: Any) -> RawCase:
    if not isinstance(value, dict):
        return RawCase(place, problem='it is no case: write {"file": …, "question": …, "expected": …}')
    keys = list(value)
    cells = {column: value[keys[position]] for column, position in find_columns(keys).items()}
    if value and not cells:
        return RawCase(place, problem="it has no question or expected: name its fields so")
    if isinstance(cells.get("file"), list):
        cells["file"] = " | ".join(map(str, cells["file"]))
    return RawCase(place, cells)
