"""xlsx, through openpyxl: each sheet as a table of what its cells show, with the letters and numbers that name them."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, BinaryIO

import openpyxl
from openpyxl.utils import get_column_letter

from core.media.limits import limits
from core.media.office.charts import chart_text
from core.media.office.number_formats import shown
from core.media.office.package import Package, opened, words_in
from core.media.sections import Document, Piece, Section, table_row
from core.request.attachment import Attachment
from core.request.errors import MediaError

ROWS_IN_A_PART = 200
STORED_PER_CELL = 4
PLACES_PER_CELL = 20  # a sheet's empty places are written too, so they are limited with its cells
_SHEETS = r"xl/worksheets/[^/]+\.xml"
_EMPTY_RESULTS = (b"</f><v />", b"</f><v/>", b"</f><v></v>", b"</f></c>")
Rows = dict[int, dict[int, str]]  # by row, and then by column


def read_xlsx(attachment: Attachment) -> Document:
    with opened(attachment) as package, attachment.open() as file:
        package.check_xml_size(2 * limits().markup_bytes, besides=_SHEETS)
        survey = _survey(package)
        sheets = _sheets(file, package.name, values=True)
        notes = []
        if survey.has_empty_results and _fill_in(sheets, _sheets(file, package.name, values=False)):
            notes.append(
                f"{package.name} has formulas that were never calculated, which the model gets as they are written. "
                "For their values, open the file and save it."
            )
        if survey.hides_cells:
            notes.append(f"{package.name} has hidden or filtered rows or columns, which the model gets too.")
        sections = [section for title, rows in sheets.items() for section in _sections(title, rows)]
        if extras := list(_beside_the_cells(package)):
            sections.append(Section("charts, comments and pictures", extras))
        unit = "sheet" if len(sections) == len(sheets) else "part"
        return Document("xlsx", unit, sections, [*notes, *package.notes({})])


@dataclass
class _Survey:
    has_empty_results: bool = False  # of formulas
    hides_cells: bool = False


def _survey(package: Package) -> _Survey:
    """Refuses too many cells, before any is parsed."""
    survey = _Survey()
    filled = 0
    stored = 0  # with those that have only a colour or a border
    for part in package.parts(_SHEETS):
        with package.archive.open(part) as sheet:
            while chunk := sheet.read(1 << 22):
                filled += sum(map(chunk.count, (b"</c>", b":c>")))
                stored += sum(map(chunk.count, (b"<c ", b"<c/", b":c ")))
                if filled > limits().cells or stored > STORED_PER_CELL * limits().cells:
                    raise _too_large(package.name)
                survey.has_empty_results |= any(mark in chunk for mark in _EMPTY_RESULTS)
                survey.hides_cells |= any(mark in chunk for mark in (b' hidden="1"', b' hidden="true"'))
    return survey


def _fill_in(sheets: dict[str, Rows], formulas: dict[str, Rows]) -> bool:
    """Puts its formula in each cell that has no value. Returns whether there was one."""
    has_filled = False
    for title, rows in formulas.items():
        merged = {number: row | sheets[title].get(number, {}) for number, row in rows.items()}
        has_filled |= merged != sheets[title]
        sheets[title] = merged
    return has_filled


def _too_large(name: str) -> MediaError:
    return MediaError(f"{name} has over {limits().cells:,} cells: attach a copy with the sheets or rows that matter.")


def _sheets(file: BinaryIO, name: str, *, values: bool) -> dict[str, Rows]:
    """Without `values`, a cell that has a formula gives that."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about features that it would not save
        book = openpyxl.load_workbook(file, read_only=True, data_only=values, keep_links=False)
    sheets = {}
    places = 0
    with closing(book):
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # a file's own word on its size may be wrong
            rows: Rows = {}
            for number, cells in enumerate(sheet.iter_rows(), 1):
                places += len(cells) + 1
                if places > PLACES_PER_CELL * limits().cells:
                    raise _too_large(name)
                if row := {cell.column: _text(cell) for cell in cells if _has_value(cell)}:
                    rows[number] = row
            hidden = "" if sheet.sheet_state == "visible" else " (hidden)"
            sheets[f"sheet “{sheet.title}”{hidden}"] = rows
    return sheets


def _has_value(cell: Any) -> bool:
    """A formula that gave an empty text has one."""
    return cell.value is not None or cell.data_type == "str"


def _text(cell: Any) -> str:
    if cell.value is None:
        return ""
    if cell.data_type == "f":
        return str(getattr(cell.value, "text", cell.value))  # an array's formula is an object
    return shown(cell.value, cell.number_format or "General")


def _sections(title: str, rows: Rows) -> Iterator[Section]:
    """A long sheet has several, and each begins with the sheet's first row, which is likely to name the columns."""
    numbers = [number for number, row in rows.items() if any(row.values())]
    if not numbers:
        yield Section(title, [])
    for start in range(0, len(numbers), ROWS_IN_A_PART):
        own = numbers[start : start + ROWS_IN_A_PART]
        written = [numbers[0], *own] if start else own
        columns = sorted({column for number in written for column in rows[number]})
        lines = [table_row(["", *map(get_column_letter, columns)])]
        lines += [table_row([str(number), *(rows[number].get(column, "") for column in columns)]) for number in written]
        stretch = f", rows {own[0]}–{own[-1]}" if len(numbers) > ROWS_IN_A_PART else ""
        yield Section(title + stretch, ["\n".join(lines)])


def _beside_the_cells(package: Package) -> Iterator[Piece]:
    for part in package.parts(r"xl/charts/chart\d*\.xml"):
        yield chart_text(package.xml(part)) + "\n"
    for part in package.parts(r"xl/(comments/)?comments?\d*\.xml"):
        for comment in package.xml(part).iter("{*}comment"):
            yield f"Comment on {comment.get('ref')}: {''.join(text.text or '' for text in comment.iter('{*}t'))}\n"
    for part in package.parts(r"xl/(drawings/drawing|diagrams/data)\d*\.xml"):
        if text := words_in(package.xml(part)):
            yield f"Text box: {text}\n"
    for part in package.parts(r"xl/media/.+"):
        yield package.picture(package.archive.read(part))
