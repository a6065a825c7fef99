"""Open a PDF, and render its pages."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pypdfium2 as pdfium

from core.media.pdf.drawings import IMAGE, pictured_share
from core.media.picture import Picture
from core.media.pixels import Size, resized
from core.request.errors import MediaError
from core.request.request import Attachment

MAX_DPI = 150
MAX_SIDE = 4096
PDFIUM = threading.RLock()  # it is not safe across threads, even for different files


@dataclass(frozen=True)
class PagePicture(Picture):
    def pixels(self, size: Size) -> np.ndarray:
        with _page(self.attachment) as page:
            image = page.render(scale=self.whole.width / page.get_width()).to_pil().convert("RGB")
        return resized(self.cropped(image), size)


def is_pdf(attachment: Attachment) -> bool:
    with attachment.open() as file:
        start = file.read(1024)
    return start.startswith(b"%PDF-") or (b"%PDF-" in start and attachment.name.lower().endswith(".pdf"))


@contextmanager
def opened(attachment: Attachment) -> Iterator[Any]:
    try:
        with PDFIUM, attachment.open() as file, closing(pdfium.PdfDocument(file)) as document:
            if document.get_formtype() != pdfium.raw.FORMTYPE_XFA_FULL:
                document.init_forms()
            yield document
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise MediaError(f"{attachment.name} is locked with a password: save a copy without one.") from error
        raise MediaError(f"{attachment.name} is cut off or damaged: save or export it again.") from error


def let_others_in() -> None:
    """For between the pages of an open file, so that nobody waits for the whole of a long one."""
    PDFIUM.release()
    time.sleep(0.001)
    PDFIUM.acquire()


@contextmanager
def _page(attachment: Attachment) -> Iterator[Any]:
    with opened(attachment) as document:
        if not 1 <= (number := attachment.page or 1) <= len(document):
            raise MediaError(f"{attachment.name} has no page {number}: it has {len(document)}.")
        yield document[number - 1]


@contextmanager
def lettered_page(attachment: Attachment) -> Iterator[tuple[int, str, Callable[[int, int], list[list[float]]]]]:
    """Gives the number of pages, this one's text, and what finds the lines of a stretch of that.

    A line is its left, top, right and bottom, as shares of the page.
    """
    with _page(attachment) as page, closing(page.get_textpage()) as letters:
        codes = (pdfium.raw.FPDFText_GetUnicode(letters, index) for index in range(letters.count_chars()))
        text = "".join(chr(min(code, sys.maxunicode)) for code in codes)
        view = pdfium.PdfPosConv(page, (0, 0, MAX_SIDE, MAX_SIDE, 0))  # which turns and crops as a viewer does

        def lines_of(start: int, end: int) -> list[list[float]]:
            lines: list[list[float]] = []
            for index in (index for index in range(start, end) if not text[index].isspace()):
                left, bottom, right, top = letters.get_charbox(index, loose=True)
                corners = np.array([view.to_bitmap(left, top), view.to_bitmap(right, bottom)]) / MAX_SIDE
                box = [*corners.min(0).tolist(), *corners.max(0).tolist()]
                if lines and text[index - 1] != "\n" and lines[-1][1] < (box[1] + box[3]) / 2 < lines[-1][3]:
                    lines[-1] = [*map(min, lines[-1][:2], box[:2]), *map(max, lines[-1][2:], box[2:])]
                else:
                    lines.append(box)
            return lines

        yield len(page.pdf), text, lines_of


def open_page(attachment: Attachment) -> PagePicture:
    """A scan has its own size, since more pixels would show no more."""
    with _page(attachment) as page:
        width, height = page.get_size()
        scale = min(MAX_DPI / 72, MAX_SIDE / max(width, height))
        images = list(page.get_objects([IMAGE]))
        if len(images) == 1 and pictured_share(page) > 0.9:
            scale = min(scale, max(images[0].get_px_size()) / max(width, height))
    return PagePicture(attachment, Size(max(round(width * scale), 1), max(round(height * scale), 1)), ())
