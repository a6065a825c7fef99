"""Read each page's text, and judge what a picture of the page would add."""

import ctypes
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import pypdfium2 as pdfium
import regex
from lxml import etree

from core.media.limits import limits
from core.media.pdf.drawings import annotations_of, has_invisible_text, pictured_share, shapes_of
from core.media.pdf.file import let_others_in, opened
from core.media.pdf.letters import JOINED_SCRIPTS, RIGHT_TO_LEFT, lettering_of
from core.media.pdf.tables import arranged, written
from core.media.sections import Document, Section
from core.request.errors import MediaError
from core.request.request import Attachment

MAX_CHARACTERS = 10_000_000
STAMP_CHARACTERS = 300  # a scan may carry this much real text: a header, a stamp, a scanner's name
LOGO_SHARE = 0.01  # of a page; a smaller picture is passed over
LINE_END_HYPHEN = "\x02"  # PDFium's mark. It cannot be dropped, since it may belong to the word: "re-sign".
_LEADER = regex.compile(r"(?: ?\.){8,}")  # the dots that lead to a page's number
_MATHS = regex.compile(r"[∑∏∫√∂\U0001d400-\U0001d7ff]")


def read_pdf(attachment: Attachment) -> Document:
    name = attachment.name
    with opened(attachment) as document:
        if document.get_formtype() == pdfium.raw.FORMTYPE_XFA_FULL:
            return _xfa_form(document, name)
        count = len(document)
        if count > limits().pages:
            raise MediaError(f"{name} has over {limits().pages:,} pages: cut out the part that matters.")
        _check_characters(document, name)
        sections = []
        for index in range(count):
            with closing(document[index]) as page:
                sections.append(_section(page, f"page {index + 1} of {count}"))
            let_others_in()
    if not any(section.text or section.picture_is != "spare" for section in sections):
        raise MediaError(f"{name} has only blank pages: check the file.")
    return Document("pages", "page", sections)


def _xfa_form(document: Any, name: str) -> Document:
    cure = "print it to a PDF in Adobe's reader"
    if not (text := form_text(document)):
        raise MediaError(f"{name} is an XFA form whose contents cannot be read: {cure}.")
    note = f"{name} is an XFA form. The model gets its wording and its values, but not its layout: for that, {cure}."
    return Document("text", "part", [Section("part 1 of 1", [text])], [note])


def _check_characters(document: Any, name: str) -> None:
    """Counting is quick, and working out a layout is not."""
    characters = 0
    for index in range(len(document)):
        with closing(document[index]) as page, closing(page.get_textpage()) as text_page:
            characters += text_page.count_chars()
        if characters > MAX_CHARACTERS:
            raise MediaError(f"{name} has too much text for any model: cut out the part that matters.")


def _section(page: Any, title: str) -> Section:
    shapes = shapes_of(page)
    pictured = pictured_share(page)
    annotations = annotations_of(page)
    with closing(page.get_textpage()) as text_page:
        text = text_page.get_text_bounded().replace("\r\n", "\n").replace(LINE_END_HYPHEN, "-\n").strip()
        if _is_garbled(text):
            return Section(title, [], "all")
        lettering = lettering_of(text_page, shapes)
    is_drawn = any(True for _ in page.get_objects()) or annotations.are_drawn
    is_scan = (is_drawn and not text) or (pictured >= 0.25 and len("".join(text.split())) < STAMP_CHARACTERS)
    rows, tables = arranged(lettering.rows)
    if tables or any(run.is_mended for row in rows for run in row):
        text = f"{written(rows, tables)}\n{lettering.slanted}".strip()
    pieces = ["\n".join(filter(None, [_LEADER.sub(" …", text), *annotations.comments]))]

    has_picture = pictured >= LOGO_SHARE
    is_ruled_figure = not tables and len(shapes.across) > 2 and len(shapes.down) > 2
    if is_scan or (pictured >= 0.25 and has_invisible_text(page)):  # what OCR has made of it may be anything
        return Section(title, pieces, "all")
    if has_picture or shapes.has_figure or is_ruled_figure or annotations.are_drawn or _MATHS.search(text):
        return Section(title, pieces, "needed")
    if tables or RIGHT_TO_LEFT.search(text) or JOINED_SCRIPTS.search(text):
        return Section(title, pieces, "helpful")
    return Section(title, pieces)


def _is_garbled(text: str) -> bool:
    marks = "".join(text.split())
    return 3 * sum(mark == "\ufffd" or unicodedata.category(mark)[0] == "C" for mark in marks) > len(marks)


# XFA forms. Their pages only ask for Adobe's reader; the labels and the values are XML beside those.

MAX_BYTES = 10_000_000


def form_text(document: Any) -> str:
    """Returns the form's own wording, and then what is filled in. It is empty if the XML cannot be read."""
    parser = etree.XMLParser(resolve_entities=False, recover=True)
    packets = b"".join(_packets(document))
    root = etree.fromstring(packets, parser) if packets.strip() else None
    if root is None:
        return ""
    wording = []
    for part in root.iterfind("{*}template//*"):
        if etree.QName(part).localname in ("draw", "caption"):
            text = " ".join(" ".join(value.itertext()) for value in part.iterfind("{*}value") if not _is_image(value))
            field = part.getparent().get("name") if etree.QName(part).localname == "caption" else None
            wording.append(" ".join(text.split()) + (f" [{field}]" if field else ""))
    values = [
        f"{_path(leaf)}: {leaf.text.strip()}"
        for leaf in root.iterfind("{*}datasets/{*}data//*")
        if not len(leaf) and leaf.text and leaf.text.strip()
    ]
    return "\n".join([*filter(None, wording), *(["Filled in:", *values] if values else [])])


def _packets(document: Any) -> Iterator[bytes]:
    left = MAX_BYTES
    for index in range(pdfium.raw.FPDF_GetXFAPacketCount(document)):
        size = ctypes.c_ulong()
        pdfium.raw.FPDF_GetXFAPacketContent(document, index, None, 0, size)
        if size.value <= left:
            left -= size.value
            buffer = ctypes.create_string_buffer(size.value)
            pdfium.raw.FPDF_GetXFAPacketContent(document, index, buffer, size.value, size)
            yield buffer.raw


def _is_image(value: Any) -> bool:
    return value.find("{*}image") is not None


def _path(leaf: Any) -> str:
    names = [etree.QName(element).localname for element in (leaf, *leaf.iterancestors())][::-1]
    return ".".join(names[names.index("data") + 1 :])
