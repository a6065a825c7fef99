"""Read an office document, a book or a web page, by whichever library gets it right."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import anydoc

from core.media.limits import limits
from core.media.office.doc import marked_doc
from core.media.office.docx import mark_docx
from core.media.office.excel import Formula, xls_sheets, xlsx_sheets
from core.media.office.marks import NEW_SECTION, Inserts
from core.media.office.opendocument import mark_opendocument
from core.media.office.package import bytes_of, locked, opened, refusing_damage, too_much_markup
from core.media.office.pptx import mark_pptx
from core.media.office.rtf import marked_rtf
from core.media.office.tables import CellCounter, TableCell, Worksheet, sections_of, too_many_cells
from core.media.office.web import as_book, mark_epub
from core.media.office.writer import DocumentWriter
from core.media.sections import Block, Document, Piece, Section, in_parts, joined
from core.request.errors import MediaError
from core.request.request import Attachment

_IN_A_PPT = (
    "raised letters are not marked, a table is a list of its cells, and charts and embedded objects are left out"
)


def read_office(attachment: Attachment, kind: Any, inserts: Inserts) -> Document:
    name = attachment.name
    with refusing_damage(name):
        if kind == "xlsx":
            with opened(attachment) as package:
                return _workbook(xlsx_sheets(package, inserts), inserts)
        if kind == "xls":
            return _workbook(xls_sheets(bytes_of(attachment), inserts), inserts)
        if kind == "doc":
            return _doc(attachment, inserts)
        if kind == "ppt":
            return _ppt(attachment, inserts)
        data, titles = _marked(attachment, kind, inserts)
        parsed = _parsed(data, kind, name)
        writer = DocumentWriter(parsed, inserts, "Notes: " if titles else "> ")
        if kind == "ods":
            tables = [block.table for block in parsed.blocks if block.kind == "table"]
            sheets = [_sheet(title, table, writer, inserts) for title, table in zip(titles, tables, strict=True)]
            return _workbook(sheets, inserts)
        if titles:
            slides = [Section(*pair) for pair in zip(titles, _slides(list(writer.blocks())), strict=True)]
            return Document("slides", "slide", slides, inserts.notes())
        return Document("prose", "part", in_parts(writer.blocks()), inserts.notes())


def _doc(attachment: Attachment, inserts: Inserts) -> Document:
    data, side_texts = marked_doc(bytes_of(attachment), inserts)
    blocks = list(DocumentWriter(_parsed(data, "doc", inserts.name), inserts).blocks())
    blocks += [Block(list(inserts.pieces_of(text))) for text in side_texts]
    return Document("prose", "part", in_parts(blocks), inserts.notes())


def _ppt(attachment: Attachment, inserts: Inserts) -> Document:
    """anydoc does not say where a slide begins, or where a picture stands."""
    writer = DocumentWriter(_parsed(bytes_of(attachment), "ppt", inserts.name), inserts, "Notes: ")
    blocks = [*writer.blocks(), *(Block([picture, "\n"]) for picture in writer.unplaced_pictures())]
    blocks.append(Block([f"(In this old format, {_IN_A_PPT}.)"]))
    note = f"In {inserts.name}, {_IN_A_PPT}. For those, save it as pptx."
    return Document("prose", "part", in_parts(blocks), [note, *inserts.notes()])


def web_page(source: str, inserts: Inserts, picture_at: Callable[[str], bytes]) -> list[Block]:
    if len(source) > limits().markup_bytes:
        raise too_much_markup(inserts.name, limits().markup_bytes)
    with refusing_damage(inserts.name):
        book = as_book(source, inserts, picture_at)
        return list(DocumentWriter(_parsed(book, "epub", inserts.name), inserts).blocks())


def _marked(attachment: Attachment, kind: str, inserts: Inserts) -> tuple[bytes, list[str]]:
    """Returns the file for anydoc, and the titles of its sheets or slides."""
    if kind == "rtf":
        data = bytes_of(attachment)
        if data.count(b"\\") + data.count(b"{") > limits().markup_bytes // 5:  # its pictures are text too
            raise too_much_markup(attachment.name, limits().markup_bytes)
        return marked_rtf(data, inserts), []
    with opened(attachment) as package:
        package.check_markup_size(limits().markup_bytes * (2 if kind in ("pptx", "ods") else 1))
        titles = []
        match kind:
            case "docx":
                mark_docx(package, inserts)
            case "pptx":
                titles = mark_pptx(package, inserts)
            case "epub":
                mark_epub(package)
            case _:
                titles = mark_opendocument(package, inserts)
        return package.copy(), titles


def _parsed(data: bytes, kind: Any, name: str) -> Any:
    try:
        return anydoc.to_document(data, kind)
    except anydoc.EncryptedError as error:
        raise locked(name) from error
    except anydoc.ResourceLimitError as error:
        raise MediaError(f"{name} is too large, or too deeply nested: split it.") from error


def _slides(blocks: Sequence[Block]) -> Iterator[list[Piece]]:
    slides: list[list[Piece]] = []
    for block in blocks:
        if isinstance(first := block.pieces[0], str) and first.strip("# \n") == NEW_SECTION:
            slides.append([])
        else:
            slides[-1] += block.pieces
    return map(joined, slides)


def _sheet(title: str, table: Any, writer: DocumentWriter, inserts: Inserts) -> Worksheet:
    """The first row is not the sheet's own: it holds what is drawn on it."""
    sheet = Worksheet(title)
    tally = CellCounter(inserts.name)
    grid = table.grid
    if sum(map(len, grid)) > 4 * limits().cells:
        raise too_many_cells(inserts.name)
    for number, slots in enumerate(grid):
        for column, slot in enumerate(slots, 1):
            if slot.kind == "origin" and (blocks := (cell := slot.cell).blocks):
                pieces = list(inserts.pieces_of(writer.text(blocks, is_plain=True).removeprefix(NEW_SECTION).strip()))
                sheet.drawn += [piece for piece in pieces if piece and not (number and isinstance(piece, str))]
                if number:
                    text = "".join(piece for piece in pieces if isinstance(piece, str))
                    sheet.cells.setdefault(number, {})[column] = tally.counted(TableCell(text))
                    sheet.merges.append((column, number, column + cell.col_span - 1, number + cell.row_span - 1))
    return sheet


def _workbook(sheets: Sequence[Worksheet], inserts: Inserts) -> Document:
    name = inserts.name
    sections = [section for sheet in sheets for section in sections_of(sheet, name)]
    notes = []
    if any(
        isinstance(cell.value, Formula) for sheet in sheets for row in sheet.cells.values() for cell in row.values()
    ):
        notes.append(
            f"{name} has formulas that were never calculated, which the model gets as they are written. "
            "For their values, open the file and save it."
        )
    if any(sheet.hidden_rows & sheet.cells.keys() or sheet.hidden_columns for sheet in sheets):
        notes.append(f"{name} has hidden or filtered rows or columns, which the model gets too, marked as hidden.")
    return Document("sheets", "sheet" if len(sections) == len(sheets) else "part", sections, [*notes, *inserts.notes()])
