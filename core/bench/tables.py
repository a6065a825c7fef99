"""Read the rows of a suite from CSV or Excel. Notes may stand above the row that names the columns."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from core.bench.columns import MAX_BYTES, MAX_CASES, RawCase, cell_text, find_columns
from core.request.attachment import Attachment
from core.request.errors import MediaError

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
    from core.media.office.package import opened
    from core.media.office.xlsx import xlsx_sheets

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
