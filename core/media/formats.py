"""Read a document of any format."""

import re
import threading
from collections.abc import Sequence
from contextvars import ContextVar
from pathlib import PurePath

from cachetools import LRUCache, cached

from core.media.limits import limits
from core.media.office.marks import Inserts
from core.media.office.package import ZIP, bytes_of, directory_of, locked, opened, refusing_damage
from core.media.pdf.file import is_pdf
from core.media.pdf.reading import read_pdf
from core.media.picture import tiff_pages
from core.media.sections import Block, Document, Piece, Section, in_parts
from core.media.text import read_text
from core.request.errors import MediaError
from core.request.request import Attachment

MAX_INNER_FILES = 100  # attachments and embedded documents, at any depth
MAX_DEPTH = 4
_OLE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"  # holds the formats from before 2007, and encrypted files
_PACKAGED = re.compile(r"\.((do[ct]|xl[st]|p[po][ts])[xm]|o[dt][tsp]|epub)$", re.IGNORECASE)
_OPENDOCUMENT = {b"text": "odt", b"spreadsheet": "ods", b"presentation": "odp"}
_FOLDERS = {"word/": "docx", "xl/": "xlsx", "ppt/": "pptx"}
_STREAMS = {"EncryptedPackage": "locked", "WordDocument": "doc", "PowerPoint Document": "ppt"}
_STREAMS |= {"Workbook": "xls", "Book": "xls", "__properties_version1.0": "msg"}
_MAIL = re.compile(
    rb"(?:From .*\n)?(?:[\w-]+:.*\n(?:[ \t].*\n)*)*?(?:mime-version|message-id|received):", re.IGNORECASE
)
_reading: ContextVar[tuple[int, list[int]] | None] = ContextVar("reading", default=None)  # depth, inner files' sizes


def format_of(attachment: Attachment) -> str | None:
    """None for plain text, and for what is no document."""
    with attachment.open() as file:
        start = file.read(20_000)
    suffix = PurePath(attachment.name).suffix.lower()
    if is_pdf(attachment):
        return "pdf"
    if start.startswith(ZIP):
        return _packaged_format(attachment)
    if start.startswith(_OLE):
        return _compound_format(attachment)
    if tiff_pages(attachment) > 1:
        return "tiff"
    if attachment.form == "source" or not start:
        return None
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if start.startswith(b"{\\rtf"):
        return "rtf"
    if suffix in (".eml", ".mht", ".mhtml") or (suffix in ("", ".doc") and _MAIL.match(start)):
        return "eml"
    is_html = re.match(rb"(<\?xml[^>]*>\s*)?<(!doctype html|html|table)", start, re.IGNORECASE)
    return "html" if suffix in (".html", ".htm", ".xhtml") or (suffix in ("", ".doc", ".xls") and is_html) else None


def _packaged_format(attachment: Attachment) -> str | None:
    if not _PACKAGED.search(attachment.name) and not re.search(rb"\[Content_Types]|mimetype", directory_of(attachment)):
        return None
    with opened(attachment) as package:
        names = package.archive.namelist()
        media_type = package.read("mimetype")
    if "xl/workbook.bin" in names:
        raise MediaError(f"{attachment.name} is a binary workbook: save it as xlsx.")
    if "[Content_Types].xml" in names:
        return next((kind for folder, kind in _FOLDERS.items() if any(part.startswith(folder) for part in names)), None)
    if found := re.search(rb"opendocument\.(\w+)", media_type):
        return _OPENDOCUMENT.get(found[1])
    return "epub" if "META-INF/container.xml" in names else None


def _compound_format(attachment: Attachment) -> str | None:
    import olefile

    with refusing_damage(attachment.name), attachment.open() as file, olefile.OleFileIO(file) as streams:
        kind = next((kind for stream, kind in _STREAMS.items() if streams.exists(stream)), None)
    if kind == "locked":
        raise locked(attachment.name)
    return kind


@cached(
    LRUCache(400_000_000, lambda document: document.nbytes + 2_000_000),
    key=lambda attachment: (attachment.digest, attachment.name, attachment.encoding, attachment.form == "source"),
    condition=threading.Condition(),
)
def document_of(attachment: Attachment) -> Document:
    """Each turn brings its files again, so they are remembered."""
    name = attachment.name
    match kind := format_of(attachment):
        case None:
            return _text_file(attachment)
        case "pdf":
            return read_pdf(attachment)
        case "tiff":
            count = tiff_pages(attachment)
            return Document("pages", "page", [Section(f"page {n + 1} of {count}", [], "all") for n in range(count)])
    depth, sizes = _reading.get() or (0, [])
    token = _reading.set((depth + 1, sizes))
    try:
        document = _through_a_library(attachment, kind, Inserts(name, _inner_file))
    finally:
        _reading.reset(token)
    if any(not isinstance(piece, str) or piece.strip() for section in document.sections for piece in section.pieces):
        return document
    if kind == "html":  # an application's page, which its scripts fill
        return _text_file(attachment)
    raise MediaError(" ".join([f"{name} has no text and no picture: check the file.", *document.notes]))


def _through_a_library(attachment: Attachment, kind: str, inserts: Inserts) -> Document:
    from core.media.mail import inline_picture, read_mail  # the libraries take a moment to import
    from core.media.office.reading import read_office, web_page

    if kind in ("eml", "msg"):
        return read_mail(attachment, kind, inserts)
    if kind != "html":
        return read_office(attachment, kind, inserts)
    source, encoding = read_text(attachment)
    blocks = web_page(source, inserts, inline_picture)
    return Document("web", "part", in_parts(blocks), inserts.notes(), encoding)


def _inner_file(file: Attachment) -> Sequence[Piece]:
    from core.media.documents import contents_of, parts_of  # which reads a document through this module

    depth, sizes = _reading.get() or (0, [])
    sizes.append(len(bytes_of(file)))
    if depth > MAX_DEPTH or len(sizes) > MAX_INNER_FILES or sum(sizes) > limits().unpacked_bytes:
        raise MediaError(f"{file.name} lies too deep inside other files.")
    if contents_of(file).kind in ("sound", "clip"):
        raise MediaError(f"{file.name} is heard only if it is attached by itself.")
    return parts_of(file)


def _text_file(attachment: Attachment) -> Document:
    text, encoding = read_text(attachment)
    notes = []
    guessed = not attachment.encoding and not encoding.lower().startswith("utf")
    if guessed and (word := telling_word(text)):
        notes.append(f"{attachment.name} was read as {encoding}. If “{word}” looks wrong, choose its encoding.")
    lines = re.findall(r"[^\n]+\n?|\n", text.rstrip())
    return Document("text", "part", in_parts(Block([line]) for line in lines), notes, encoding)


def telling_word(text: str) -> str:
    """Returns the first word that is not ASCII, by which the user can judge an encoding."""
    word = re.search(r"\w{0,12}[^\0-\x7f]\S{0,12}", text)
    return word[0] if word else ""
