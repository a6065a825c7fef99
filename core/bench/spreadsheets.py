"""Write CSV and Excel files in which text stays text."""

import csv
import datetime
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import xlsxwriter

from core.bench.extraction.columns import Column
from core.bench.extraction.values import Value, as_text
from core.bench.sheet import Cell, Sheet, SheetLine

FIRST_EXCEL_DATE = datetime.date(1900, 3, 1)  # programs disagree on the days before it
_FORMULA = re.compile(r"\s*[-=+@－＝＋＠]|[\t\r]")
_UNSURE_FILL = "#FDEEB3"


def write_lines(lines: Iterable[Sequence[Any]], target: Path) -> None:
    """Writes CSV. The mark at its start has Excel read UTF-8."""
    with target.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows([_csv_cell(value) for value in line] for line in lines)


def _csv_cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a text."""
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list | bool) else value
    return f"'{text}" if isinstance(text, str) and _FORMULA.match(text) else text


def write_table_csv(sheet: Sheet, target: Path) -> None:
    def lines() -> Iterator[Sequence[Any]]:
        yield _heading(sheet)
        for line, cells in _exported(sheet):
            yield [line.row.file, *(_csv_value(cell.value) for cell in cells), *_remarks(sheet, line, cells)]

    write_lines(lines(), target)


def _csv_value(value: Value) -> Any:
    if isinstance(value, bool):
        return as_text(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def write_xlsx(sheet: Sheet, target: Path) -> None:
    """The first sheet has the table. If a person has changed any cell, a second has what the model gave there."""
    with target.open("wb") as file, xlsxwriter.Workbook(file, {"constant_memory": True}) as book:
        table = _Worksheet(book, "Table", _heading(sheet))
        for line, cells in _exported(sheet):
            values = [_excel_value(column, cell.value) for column, cell in zip(sheet.columns, cells, strict=True)]
            marked = [place for place, cell in enumerate(cells, 1) if cell.unsure]
            table.append([line.row.file, *values, *_remarks(sheet, line, cells)], marked)
        table.finish()
        if changed := [(line, column, cell) for line, column, cell in sheet.distinct_cells() if cell.changed]:
            changes = _Worksheet(book, "Corrections", ["file", "column", "model", "corrected"])
            for line, column, cell in changed:
                before, after = (_excel_value(column, value) for value in (cell.model.value, cell.value))
                changes.append([line.row.file, column.name, before, after])
            changes.finish()


def _excel_value(column: Column, value: Value) -> Any:
    if column.kind != "date" or not isinstance(value, str):
        return value
    date = datetime.date.fromisoformat(value)
    return date if date >= FIRST_EXCEL_DATE else value


class _Worksheet:
    NARROWEST = 11
    WIDEST = 50

    def __init__(self, book: Any, name: str, heading: Sequence[str]) -> None:
        self._sheet = book.add_worksheet(name)
        self._formats = {}  # by whether the cell is a date, and whether it is marked
        for is_date in (False, True):
            for is_marked in (False, True):
                look = {"num_format": "yyyy-mm-dd"} if is_date else {}
                if is_marked:
                    look["bg_color"] = _UNSURE_FILL
                self._formats[is_date, is_marked] = book.add_format(look)
        self._widths = [max(len(name) + 4, self.NARROWEST) for name in heading]
        self._rows = 1
        bold = book.add_format({"bold": True})
        for place, title in enumerate(heading):
            self._sheet.write_string(0, place, title, bold)

    def append(self, values: Sequence[Any], marked: Sequence[int] = ()) -> None:
        for place, value in enumerate(values):
            look = self._formats[isinstance(value, datetime.date), place in marked]
            if isinstance(value, str):  # `write` would take some texts for formulas or links
                self._sheet.write_string(self._rows, place, value, look)
            else:
                self._sheet.write(self._rows, place, value, look)
            self._widths[place] = max(self._widths[place], len(str(value)) + 2)
        self._rows += 1

    def finish(self) -> None:
        for place, width in enumerate(self._widths):
            self._sheet.set_column(place, place, min(width, self.WIDEST))
        self._sheet.freeze_panes(1, 1)
        self._sheet.autofilter(0, 0, self._rows - 1, len(self._widths) - 1)


def _heading(sheet: Sheet) -> list[str]:
    names = [column.name for column in sheet.columns]
    return ["file", *names, "unsure", "error", "Mull's notes" if "notes" in map(str.lower, names) else "notes"]


def _remarks(sheet: Sheet, line: SheetLine, cells: Sequence[Cell]) -> list[str | None]:
    unsure = [column.name for column, cell in zip(sheet.columns, cells, strict=True) if cell.unsure]
    return [", ".join(unsure) or None, line.row.error, " ".join(line.row.notes) or None]


def _exported(sheet: Sheet) -> Iterator[tuple[SheetLine, list[Cell]]]:
    """A file's own numbers stand only in the row of its first item, so that a column's sum counts each once."""
    for lines in sheet.files():
        kept = [line for line in lines if not sheet.is_emptied(line)] or lines[:1]
        for line in kept:
            cells = list(line.cells)
            for place, column in enumerate(sheet.columns):
                if line is not kept[0] and column.kind == "number" and not column.per_item:
                    cells[place] = Cell()
            yield line, cells
