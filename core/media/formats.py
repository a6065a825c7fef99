"""Read a document of any format."""

import re
import threading

from cachetools import LRUCache, cached

from core.media.office.package import office_kind
from core.media.pdf.file import is_pdf
from core.media.pdf.reading import read_pdf
from core.media.sections import Document, in_parts
from core.media.text import read_text
from core.request.attachment import Attachment
from core.request.errors import MediaError


def is_paged(attachment: Attachment) -> bool:
    """Whether it is a PDF or an Office file."""
    return is_pdf(attachment) or office_kind(attachment) is not None


@cached(
    LRUCache(400_000_000, lambda document: document.nbytes + 2_000_000),
    key=lambda attachment: (attachment.digest, attachment.name, attachment.encoding),
    condition=threading.Condition(),
)
def document_of(attachment: Attachment) -> Document:
    """Whatever is no PDF or Office file is read as text. Each turn brings its files again, so they are remembered."""
    if is_pdf(attachment):
        return read_pdf(attachment)
    match office_kind(attachment):  # each library takes a moment to import
        case "docx":
            from core.media.office.word import read_docx as read
        case "xlsx":
            from core.media.office.sheets import read_xlsx as read
        case "pptx":
            from core.media.office.slides import read_pptx as read
        case _:
            return _text_file(attachment)
    document = read(attachment)
    if not any(section.pieces for section in document.sections):
        raise MediaError(" ".join([f"{attachment.name} has no text and no picture: check the file.", *document.notes]))
    return document


def _text_file(attachment: Attachment) -> Document:
    text, encoding = read_text(attachment)
    notes = []
    guessed = not attachment.encoding and not encoding.lower().startswith("utf")
    if guessed and (word := telling_word(text)):
        notes.append(f"{attachment.name} was read as {encoding}. If “{word}” looks wrong, choose its encoding.")
    lines = re.findall(r"[^\n]{1,2000}\n?|\n", text.rstrip("\n"))
    return Document("text", "part", in_parts([line] for line in lines), notes, encoding)


def telling_word(text: str) -> str:
    """Returns the first word that is not ASCII, by which the user can judge an encoding."""
    word = re.search(r"\w{0,12}[^\0-\x7f]\S{0,12}", text)
    return word[0] if word else ""
