"""xls, through xlrd."""

import io
import re
from itertools import pairwise
from typing import Any

import xlrd
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH

from core.media.office.marks import LOWERED, RAISED, STRUCK, Inserts, in_font, marked, written
from core.media.office.number_formats import as_meant
from core.media.office.package import locked
from core.media.office.tables import CellCounter, TableCell, Worksheet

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
