"""xlsx, through openpyxl: each sheet as a table of what its cells show, with the letters and numbers that name them."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from typing import Any, BinaryIO

import openpyxl
from openpyxl.utils import get_column_letter

from core.media.limits import limits
from core.media.office.number_formats import shown
from core.media.office.package import Package, chart_text, opened, words_in
from core.media.sections import Document, Piece, Section, table_row
from core.request.attachment import Attachment
from core.request.errors import MediaError

ROWS_IN_A_PART = 200
PLACES_PER_CELL = 20  # a sheet's empty places are written too, so they are limited with its cells
_SHEETS = r"xl/worksheets/[^/]+\.xml"
_UNCALCULATED = (b"</f><v />", b"</f><v/>", b"</f><v></v>", b"</f></c>")
Rows = dict[int, dict[int, str]]  # by row, and then by column


def read_xlsx(attachment: Attachment) -> Document:
    with opened(attachment) as package, attachment.open() as file:
        package.check_xml_size(2 * limits().markup_bytes, besides=_SHEETS)
        lacks_values = _survey(package)
        sheets = _sheets(file, package.name, values=True)
        notes = []
        if lacks_values:
            for title, formulas in _sheets(file, package.name, values=False).items():
                sheets[title] = {number: row | sheets[title].get(number, {}) for number, row in formulas.items()}
            notes.append(
                f"{package.name} has formulas that were never calculated, which the model gets as they are written. "
                "For their values, open the file and save it."
            )
        sections = [section for title, rows in sheets.items() for section in _sections(title, rows)]
        if extras := list(_beside_the_cells(package)):
            sections.append(Section("charts, comments and pictures", extras))
        unit = "sheet" if len(sections) == len(sheets) else "part"
        return Document("xlsx", unit, sections, [*notes, *package.notes({})])


def _survey(package: Package) -> bool:
    """Refuses too many cells, before any is parsed. Returns whether a formula has no stored value."""
    cells = 0
    lacks_values = False
    for part in package.parts(_SHEETS):
        with package.archive.open(part) as sheet:
            while chunk := sheet.read(1 << 22):
                cells += sum(map(chunk.count, (b"</c>", b":c>")))
                lacks_values = lacks_values or any(mark in chunk for mark in _UNCALCULATED)
                if cells > limits().cells:
                    raise _too_large(package.name)
    return lacks_values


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
                if row := {cell.column: _text(cell) for cell in cells if cell.value is not None}:
                    rows[number] = row
            hidden = "" if sheet.sheet_state == "visible" else " (hidden)"
            sheets[f"sheet “{sheet.title}”{hidden}"] = rows
    return sheets


def _text(cell: Any) -> str:
    if cell.data_type == "f":
        return str(getattr(cell.value, "text", cell.value))  # an array's formula is an object
    return shown(cell.value, cell.number_format or "General")


def _sections(title: str, rows: Rows) -> Iterator[Section]:
    """A long sheet has several, and each begins with the sheet's first row, which is likely to name the columns."""
    if not rows:
        yield Section(title, [])
    numbers = list(rows)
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
