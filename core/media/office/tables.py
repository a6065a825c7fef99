"""A sheet of any format as tables that each make sense alone: with letters, numbers and headings."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from openpyxl.utils import get_column_letter

from core.media.limits import limits
from core.media.office.number_formats import shown
from core.media.office.package import too_much_markup
from core.media.sections import PART_TOKENS, Piece, Section, rough_tokens, table_row
from core.request.errors import MediaError

HEADINGS_WITHIN = 8  # rows
MAX_REPEATED = 100  # characters of a merged cell
MAX_COLUMNS = 100  # in one table. A wider sheet is cut into bands, each with its first column.
_FIGURE = re.compile(r"\W{0,4}\d[\d\W]*")
_YEAR = re.compile(r"(19|20)\d\d")
Rows = dict[int, dict[int, str]]  # by row, and then by column


class TableCell(NamedTuple):
    value: object
    number_format: str = "General"
    is_struck: bool = False

    @property
    def text(self) -> str:
        text = shown(self.value, self.number_format)
        return f"~~{text}~~" if self.is_struck and text else text


@dataclass
class Worksheet:
    """Rows and columns count from 1."""

    title: str
    cells: dict[int, dict[int, TableCell]] = field(default_factory=dict)
    remarks: dict[tuple[int, int], str] = field(default_factory=dict)  # a link's address, or a comment
    merges: list[tuple[int, int, int, int]] = field(default_factory=list)  # left, top, right, bottom
    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: set[int] = field(default_factory=set)
    drawn: list[Piece] = field(default_factory=list)  # charts, pictures and text boxes

    def remark(self, row: int, column: int, text: str) -> None:
        self.remarks[row, column] = f"{self.remarks.get((row, column), '')} {text}"


@dataclass
class CellCounter:
    """Counts a workbook's cells as they are read. One long text may be stored once, and stand in all of them."""

    name: str
    cells: int = 0
    characters: int = 0

    def counted(self, cell: TableCell) -> TableCell:
        self.cells += 1
        self.characters += len(cell.value) if isinstance(cell.value, str) else 0
        if self.cells > limits().cells:
            raise too_many_cells(self.name)
        if self.characters > limits().markup_bytes:
            raise too_much_markup(self.name, limits().markup_bytes)
        return cell


def too_many_cells(name: str) -> MediaError:
    return MediaError(f"{name} has over {limits().cells:,} cells: use a copy with the sheets or rows that matter.")


def continued(origin: str, *, is_below: bool) -> str:
    """What stands in a merged cell's other places. A figure is not repeated, or it would be summed twice."""
    if len(origin) <= MAX_REPEATED and (not _FIGURE.fullmatch(origin) or _YEAR.fullmatch(origin)):
        return origin
    return "(merged with the cell above)" if is_below else ""


def heading_rows(rows: Sequence[Iterable[str]]) -> int:
    """Returns how many of the first rows are titles and headings: those up to the first that is about full."""
    first = [[cell for cell in row if cell] for row in rows[:HEADINGS_WITHIN]]
    widest = max(map(len, first), default=0)
    count = next((number for number, row in enumerate(first, 1) if 2 * len(row) > widest), 0)
    has_two_levels = count and len(set(first[count - 1])) < len(first[count - 1])
    return count + bool(has_two_levels and first[count:] and _is_wording(first[count]))


def _is_wording(cells: Iterable[str]) -> bool:
    return not any(_FIGURE.fullmatch(cell) and not _YEAR.fullmatch(cell) for cell in cells)


def sections_of(sheet: Worksheet, name: str) -> list[Section]:
    rows = _shown_rows(sheet, name)
    columns = sorted({column for row in rows.values() for column in row})
    bands = [rows]
    if any(len(row) > MAX_COLUMNS for row in rows.values()):
        band_of = {column: place // MAX_COLUMNS for place, column in enumerate(columns)}
        bands = [{} for _ in range(band_of[columns[-1]] + 1)]
        for number, row in rows.items():
            for column, text in row.items():
                bands[band_of[column]].setdefault(number, {columns[0]: row.get(columns[0], "")})[column] = text
    parts = [(band, *part) for band in bands for part in _parts(band)]
    sections = []
    for band, headings, own in parts:
        stretch = f", rows {own[0]}–{own[-1]}" if len(parts) > 1 else ""
        sections.append(Section(sheet.title + stretch, [_table(sheet, band, [*headings, *own])]))
    if len(sections) <= 1:
        return [Section(sheet.title, [*(f"{section.text}\n" for section in sections), *sheet.drawn])]
    return sections + [Section(f"{sheet.title}, charts and pictures", sheet.drawn)] * bool(sheet.drawn)


def _shown_rows(sheet: Worksheet, name: str) -> Rows:
    rows = {number: {column: cell.text for column, cell in row.items()} for number, row in sheet.cells.items()}
    last_column = max((max(row, default=0) for row in rows.values()), default=0)
    last_row = max(rows, default=0)
    top_rows = set(islice(rows, HEADINGS_WITHIN))
    places = 0
    for left, top, right, bottom in sheet.merges:
        below, beside = range(top + 1, min(bottom, last_row) + 1), range(left + 1, min(right, last_column) + 1)
        if (places := places + len(below) + len(beside)) > 4 * limits().cells:
            raise too_many_cells(name)
        if origin := rows.get(top, {}).get(left):
            for number in filter(rows.__contains__, below):
                rows[number][left] = continued(origin, is_below=True)
            if top in top_rows and len(rows[top]) > 1:
                rows[top] |= dict.fromkeys(beside, continued(origin, is_below=False))
    for (number, column), remark in sheet.remarks.items():
        row = rows.setdefault(number, {})
        row[column] = row.get(column, "") + remark
    filled = ((number, {column: text for column, text in rows[number].items() if text}) for number in sorted(rows))
    return {number: row for number, row in filled if row}


def _parts(rows: Rows) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the rows that each part repeats, and its own. A table further down the sheet has its own headings."""
    numbers = list(rows)
    headings = numbers[: heading_rows([rows[number].values() for number in numbers[:HEADINGS_WITHIN]])]
    repeated: list[int] = []
    own: list[int] = []
    columns: set[int] = set()
    tokens = 0.0
    for place, number in enumerate(numbers):
        cells = rows[number].values()
        below = rows.get(number + 1, {}).values()
        if place and number - 1 not in rows and 1 < len(cells) >= len(below) / 2:  # noqa: SIM102
            if _is_wording(cells) and not _is_wording(below) and number > headings[-1]:
                headings = [number]
        if tokens + len(own) * len(columns) >= PART_TOKENS:
            yield repeated, own
            brief = (heading for heading in headings if rough_tokens("".join(rows[heading].values())) < PART_TOKENS)
            repeated, own, columns, tokens = [heading for heading in brief if heading < number], [], set(), 0
        own.append(number)
        columns.update(rows[number])
        tokens += rough_tokens(f"{number} {' '.join(cells)}")
    if own:
        yield repeated, own


def _table(sheet: Worksheet, rows: Rows, numbers: Sequence[int]) -> str:
    columns = sorted({column for number in numbers for column in rows[number]})
    letters = (get_column_letter(column) + " (hidden)" * (column in sheet.hidden_columns) for column in columns)
    lines = [table_row(["", *letters])]
    for number in numbers:
        label = f"{number}{' (hidden)' * (number in sheet.hidden_rows)}"
        lines.append(table_row([label, *(rows[number].get(column, "") for column in columns)]))
    return "\n".join(lines)
