"""PDFs, through PDFium: a page's text, or its pixels where the text would not tell what is on it."""

import threading
import unicodedata
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pypdfium2 as pdfium

from core.media.limits import limits
from core.media.picture import Picture
from core.media.pixels import Size, resized
from core.request.attachment import Attachment
from core.request.errors import MediaError
from core.request.groups import Detail

MAX_CHARACTERS = 10_000_000
PAGE_BUDGETS = 3  # print needs more pixels than a photograph does
MOST_DPI = 150
MOST_SIDE = 4096
STAMP_CHARACTERS = 300  # a scan may carry this much real text: a header, a stamp, a scanner's name
_IMAGE = pdfium.raw.FPDF_PAGEOBJ_IMAGE
_pdfium = threading.RLock()  # it is not safe across threads, even for different files


@dataclass(frozen=True)
class Page:
    text: str
    scan: bool
    has_pictures: bool


@dataclass(frozen=True)
class ScannedPage(Picture):
    def budget(self, detail: Detail) -> int:
        return PAGE_BUDGETS * super().budget(detail)

    def pixels(self, size: Size) -> np.ndarray:
        with _page(self.attachment) as page:
            image = page.render(scale=self.size.width / page.get_width()).to_pil().convert("RGB")
        return resized(image, size)


def is_pdf(attachment: Attachment) -> bool:
    with attachment.open() as file:
        start = file.read(1024)
    return start.startswith(b"%PDF-") or (b"%PDF-" in start and attachment.name.lower().endswith(".pdf"))


@contextmanager
def _opened(attachment: Attachment) -> Iterator[Any]:
    try:
        with _pdfium, attachment.open() as file, closing(pdfium.PdfDocument(file)) as document:
            document.init_forms()
            yield document
    except pdfium.PdfiumError as error:
        if error.err_code == pdfium.raw.FPDF_ERR_PASSWORD:
            raise MediaError(f"{attachment.name} is locked with a password: save a copy without one.") from error
        raise MediaError(f"{attachment.name} is cut off or damaged: save or export it again.") from error


@contextmanager
def _page(attachment: Attachment) -> Iterator[Any]:
    with _opened(attachment) as document:
        if not 1 <= (number := attachment.page or 1) <= len(document):
            raise MediaError(f"{attachment.name} has no page {number}: it has {len(document)}.")
        yield document[number - 1]


def open_page(attachment: Attachment) -> ScannedPage:
    """Its size is that of the scan, since more pixels would show no more."""
    with _page(attachment) as page:
        width, height = page.get_size()
        scale = min(MOST_DPI / 72, MOST_SIDE / max(width, height))
        images = list(page.get_objects([_IMAGE]))
        if len(images) == 1 and _covered(page) > 0.9:
            scale = min(scale, max(images[0].get_px_size()) / max(width, height))
    return ScannedPage(attachment, Size(max(round(width * scale), 1), max(round(height * scale), 1)), ())


def read_pages(attachment: Attachment) -> list[Page]:
    with _opened(attachment) as document:
        if len(document) > limits().pages:
            raise MediaError(f"{attachment.name} has over {limits().pages:,} pages: attach the part that matters.")
        pages = []
        characters = 0
        for number in range(len(document)):
            with closing(document[number]) as page:
                pages.append(_read(page))
            if (characters := characters + len(pages[-1].text)) > MAX_CHARACTERS:
                raise MediaError(f"{attachment.name} has too much text for any model: attach the part that matters.")
    return pages


def _read(page: Any) -> Page:
    with closing(page.get_textpage()) as letters:
        text = letters.get_text_bounded().replace("\r\n", "\n").replace("\x02", "").strip()  # 2 is a soft hyphen
    marks = "".join(text.split())
    garbled = 3 * sum(mark == "\ufffd" or unicodedata.category(mark)[0] == "C" for mark in marks) > len(marks)
    covered = _covered(page)
    drawn = any(True for _ in page.get_objects())
    filled_in = any(_is_field(page, at) for at in range(pdfium.raw.FPDFPage_GetAnnotCount(page)))
    scan = garbled or filled_in or (drawn and not text) or (covered >= 0.25 and len(marks) < STAMP_CHARACTERS)
    return Page(text, scan, 0.05 <= covered < 0.9)


def _is_field(page: Any, index: int) -> bool:
    """What is typed into a form is no part of the page's text."""
    annotation = pdfium.raw.FPDFPage_GetAnnot(page, index)
    kind = pdfium.raw.FPDFAnnot_GetSubtype(annotation)
    pdfium.raw.FPDFPage_CloseAnnot(annotation)
    return kind in (pdfium.raw.FPDF_ANNOT_WIDGET, pdfium.raw.FPDF_ANNOT_FREETEXT)


def _covered(page: Any) -> float:
    """The share of the page that is pictures."""
    area = 0.0
    for image in page.get_objects([_IMAGE]):
        bounds = image.get_bounds()
        inside = image
        while inside := inside.container:
            bounds = inside.get_matrix().on_rect(*bounds)
        area += abs((bounds[2] - bounds[0]) * (bounds[3] - bounds[1]))
    return area / max(page.get_width() * page.get_height(), 1)
