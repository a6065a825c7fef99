"""Excel's workbooks, in both of its formats."""

import io
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import xlrd
from lxml import etree
from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils import range_boundaries
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import WorkSheetParser

from core.media.limits import limits
from core.media.office.charts import chart_text
from core.media.office.marks import LOWERED, RAISED, STRUCK, Inserts, in_font, marked, written
from core.media.office.number_formats import as_meant
from core.media.office.package import RELATION, Package, locked, words_in
from core.media.office.pptx import mark_runs
from core.media.office.tables import CellCounter, TableCell, Worksheet, too_many_cells
from core.media.sections import Piece

# xlsx, through openpyxl's parser. anydoc gives no cell's place, formula, link or mark.

STORED_PER_CELL = 4  # with those that have only a colour or a border
_SHEETS = r"xl/worksheets/[^/]+\.xml"
S = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"


class Formula(str):
    """Stands in a cell that was never calculated."""

    __slots__ = ()


class _Style(NamedTuple):
    number_format: str = "General"
    is_struck: bool = False
    font: str | None = None


class _Book(NamedTuple):
    epoch: Any
    has_placeholders: bool  # whether its writer left the calculating to Excel, and stored 0 meanwhile
    strings: list[str]
    styles: dict[int, _Style]
    tally: CellCounter


def xlsx_sheets(package: Package, inserts: Inserts | None = None) -> list[Worksheet]:
    """Without `inserts`, nothing that is drawn on a sheet is read."""
    package.check_markup_size(2 * limits().markup_bytes, besides=_SHEETS)
    _count_cells(package)
    main = package.targets("", "officeDocument")[0]
    related = package.related(main)
    workbook = package.xml(main)
    strings = [_string(item) for part in package.targets(main, "sharedStrings") for item in package.xml(part)]
    styles = _styles(package.xml("".join(package.targets(main, "styles")[:1])))
    book = _Book(
        epoch=MAC_EPOCH if _is_set(workbook, "workbookPr", "date1904") else WINDOWS_EPOCH,
        has_placeholders=_is_set(workbook, "calcPr", "fullCalcOnLoad"),
        strings=strings,
        styles=styles,
        tally=CellCounter(package.name),
    )
    sheets = []
    for entry in workbook.iterfind(f"{S}sheets/{S}sheet"):
        is_hidden = entry.get("state", "visible") != "visible"
        sheets.append(sheet := Worksheet(f"sheet “{entry.get('name')}”{' (hidden)' * is_hidden}"))
        if relation := related.get(entry.get(f"{RELATION}id")):
            _Parser(sheet, book, package, relation.target).fill()
            sheet.drawn = list(_drawn(package, relation.target, inserts)) if inserts else []
    return sheets


def _count_cells(package: Package) -> None:
    """Refuses too many, before any is parsed."""
    filled = stored = 0
    for part in package.parts(_SHEETS):
        with package.archive.open(part) as sheet:
            while chunk := sheet.read(1 << 22):
                filled += sum(map(chunk.count, (b"</c>", b":c>")))
                stored += sum(map(chunk.count, (b"<c ", b"<c/", b":c ")))
                if filled > limits().cells or stored > STORED_PER_CELL * limits().cells:
                    raise too_many_cells(package.name)


def _is_set(parent: Any, tag: str, attribute: str) -> bool:
    return any(found.get(attribute) in ("1", "true") for found in parent.iterfind(S + tag))


def _font(font: Any) -> dict[str, str]:
    """Returns its properties, without those that are switched off."""
    values = {found.tag.removeprefix(S): found.get("val", "1") for found in font}
    return {key: value for key, value in values.items() if value not in ("0", "false")}


def _styles(root: Any) -> dict[int, _Style]:
    own = root.iterfind(f"{S}numFmts/{S}numFmt")
    formats = BUILTIN_FORMATS | {int(found.get("numFmtId")): found.get("formatCode") for found in own}
    fonts = dict(enumerate(map(_font, root.iterfind(f"{S}fonts/{S}font"))))
    styles = {}
    for number, style in enumerate(root.iterfind(f"{S}cellXfs/{S}xf")):
        font = fonts.get(int(style.get("fontId", 0)), {})
        styles[number] = _Style(
            formats.get(int(style.get("numFmtId", 0)), "General"), "strike" in font, font.get("name")
        )
    return styles


class _Rich(str):
    """A text whose runs have fonts of their own. One that has none takes its cell's."""

    in_a_struck_cell: str


def _string(item: Any) -> str:
    if not (runs := item.findall(f"{S}r")):
        return unescape(item.findtext(f"{S}t", ""))

    def joined(cell_font: dict[str, str]) -> str:
        text = ""
        for run in runs:
            font = cell_font if (own := run.find(f"{S}rPr")) is None else _font(own)
            words = in_font(unescape(run.findtext(f"{S}t", "")), font.get("rFont"))
            words = marked(words, {"superscript": RAISED, "subscript": LOWERED}.get(font.get("vertAlign", "")))
            text += marked(words, STRUCK * ("strike" in font))
        return written(text)

    rich = _Rich(joined({}))
    rich.in_a_struck_cell = joined({"strike": "1"})
    return rich


class _Parser(WorkSheetParser):  # type: ignore[misc]
    """Takes only the cells from openpyxl, which refuses a whole file over a margin or a rule that it does not know."""

    def __init__(self, sheet: Worksheet, book: _Book, package: Package, part: str) -> None:
        super().__init__(io.BytesIO(package.read(part)), book.strings, data_only=True)
        self._sheet = sheet
        self._book = book
        self._related = package.related(part)
        self._comments = [package.xml(found) for found in package.targets(part, "comments", "threadedComment")]

    def fill(self) -> None:
        sheet = self._sheet
        counted = self._book.tally.counted
        tags = [S + tag for tag in ("row", "col", "mergeCell", "hyperlink")]
        for _, element in etree.iterparse(self.source, tag=tags, resolve_entities=False, remove_comments=True):
            is_hidden = element.get("hidden") in ("1", "true")
            match element.tag.removeprefix(S):
                case "row":
                    number, cells = self.parse_row(element)
                    self.row_dimensions.clear()
                    if filled := {column: counted(cell) for column, cell in cells if cell.value is not None}:
                        sheet.cells[number] = filled
                    sheet.hidden_rows.update([number] * is_hidden)
                case "col" if is_hidden:
                    sheet.hidden_columns.update(
                        range(int(element.get("min")), min(int(element.get("max")), 1 << 14) + 1)
                    )
                case "mergeCell":
                    sheet.merges.append(range_boundaries(element.get("ref")))
                case "hyperlink" if link := self._related.get(element.get(f"{RELATION}id")):
                    self._remark(element, f"({link.target})")
            element.clear()
        threads = [comment for root in self._comments for comment in root.iterfind("{*}threadedComment")]
        threaded = {comment.get("ref") for comment in threads}  # these have a plain copy too, for older programs
        plain = (comment for root in self._comments for comment in root.iter(f"{S}comment"))
        for comment in [*threads, *(comment for comment in plain if comment.get("ref") not in threaded)]:
            self._remark(comment, f"[Comment: {comment.findtext('{*}text') or words_in(comment)}]")

    def _remark(self, element: Any, text: str) -> None:
        column, row, *_ = range_boundaries(element.get("ref"))
        self._sheet.remark(row or 1, column or 1, text)

    def parse_cell(self, element: Any) -> tuple[int, TableCell]:
        inline = element.find(f"{S}is")
        if inline is not None:
            element.remove(inline)
        found = super().parse_cell(element)
        value = found["value"] if inline is None else _string(inline)
        if (formula := element.find(f"{S}f")) is not None:
            is_missing = (value is None and element.get("t") != "str") or (value == 0 and self._book.has_placeholders)
            if is_missing or (formula.text and formula.get("t") == "shared"):  # others are worked out from this one
                text = self.parse_formula(element)
                value = Formula(getattr(text, "text", text)) if is_missing else value
        style = self._book.styles.get(found["style_id"] or 0, _Style())
        if isinstance(value, _Rich):
            return found["column"], TableCell(value.in_a_struck_cell if style.is_struck else value)
        if type(value) is str:
            value = in_font(unescape(value) if element.get("t") == "str" else value, style.font)
        value = as_meant(value, style.number_format, self._book.epoch)
        return found["column"], TableCell(value, style.number_format, style.is_struck)


def _drawn(package: Package, sheet: str, inserts: Inserts) -> Iterator[Piece]:
    for drawing in package.targets(sheet, "drawing"):
        mark_runs(root := package.xml(drawing))
        if text := written(words_in(root)):
            yield f"Text box: {text}\n"
        for kind, part in package.related(drawing).values():
            if kind in ("chart", "chartEx"):
                yield f"{chart_text(package.xml(part))}\n"
            elif kind == "diagramData":
                yield f"Diagram: {words_in(package.xml(part))}\n"
            elif kind == "image":
                yield from [inserts.picture(package.read(part)), "\n"]
    for part in package.targets(sheet, "oleObject", "package"):
        yield from [*inserts.file(package.read(part), part.rpartition("/")[2], "embedded object"), "\n"]


# xls, through xlrd.

_REGIONAL = {14: "mm-dd-yy", 22: "m/d/yy h:mm"}  # as an xlsx names them
_DRAWN = {b"\5": "chart", b"\6": "text box", b"\10": "picture"}  # which xlrd passes over
_OBJECT = re.compile(rb"\x5d\0..\x15\0\x12\0([\x05\x06\x08])\0", re.DOTALL)


def xls_sheets(data: bytes, inserts: Inserts) -> list[Worksheet]:
    name = inserts.name
    try:
        book = xlrd.open_workbook(
            file_contents=data, logfile=io.StringIO(), formatting_info=True, on_demand=True, ragged_rows=True
        )
    except xlrd.XLRDError as error:
        if "encrypted" in str(error):
            raise locked(name) from error
        raise
    sheets = []
    tally = CellCounter(name)
    for source in book:
        sheets.append(_sheet(source, book, tally))
        book.unload_sheet(source.name)
    sheets[-1].drawn += dict.fromkeys(inserts.lost(_DRAWN[kind]) for kind in _OBJECT.findall(data))
    return sheets


def _sheet(source: Any, book: Any, tally: CellCounter) -> Worksheet:
    sheet = Worksheet(f"sheet “{source.name}”{' (hidden)' * bool(source.visibility)}")
    for row in range(source.nrows):
        kinds = enumerate(source.row_types(row))
        filled = [column for column, kind in kinds if kind not in (xlrd.XL_CELL_EMPTY, xlrd.XL_CELL_BLANK)]
        if filled:
            sheet.cells[row + 1] = {column + 1: tally.counted(_cell(source, book, row, column)) for column in filled}
    sheet.merges = [(left + 1, top + 1, right, bottom) for top, bottom, left, right in source.merged_cells]
    sheet.hidden_rows = {row + 1 for row, info in source.rowinfo_map.items() if info.hidden}
    sheet.hidden_columns = {column + 1 for column, info in source.colinfo_map.items() if info.hidden}
    for link in source.hyperlink_list:
        if link.type == "url":
            sheet.remark(link.frowx + 1, link.fcolx + 1, f"({link.url_or_path})")
    for (row, column), note in source.cell_note_map.items():
        sheet.remark(row + 1, column + 1, f"[Comment: {note.text}]")
    return sheet


def _cell(source: Any, book: Any, row: int, column: int) -> TableCell:
    cell = source.cell(row, column)
    style = book.xf_list[cell.xf_index]
    if cell.ctype == xlrd.XL_CELL_TEXT:
        runs = [(0, style.font_index), *source.rich_text_runlist_map.get((row, column), ()), (None, 0)]
        return TableCell(
            written("".join(_run(cell.value[start:end], book, font) for (start, font), (end, _) in pairwise(runs)))
        )
    if cell.ctype == xlrd.XL_CELL_ERROR:
        return TableCell(xlrd.error_text_from_code.get(cell.value, "#N/A"))
    number_format = _REGIONAL.get(style.format_key) or book.format_map[style.format_key].format_str or "General"
    value = bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else cell.value
    value = as_meant(value, number_format, MAC_EPOCH if book.datemode else WINDOWS_EPOCH)
    return TableCell(value, number_format, any(font.struck_out for font in book.font_list[style.font_index :][:1]))


def _run(text: str, book: Any, index: int) -> str:
    for font in book.font_list[index : index + 1]:
        text = marked(in_font(text, font.name), {1: RAISED, 2: LOWERED}.get(font.escapement))
        text = marked(text, STRUCK * font.struck_out)
    return text
