"""Small PDFs, made page by page."""

import ctypes
import io

import pypdfium2 as pdfium
from PIL import Image


def write_pdf(path, *pages, size=(595, 842)):
    """A page is a text, a picture's path (which fills it), or both: a scan, with the invisible text of OCR."""
    document = pdfium.PdfDocument.new()
    for contents in pages:
        page = document.new_page(*size)
        for content in contents if isinstance(contents, tuple) else [contents]:
            if isinstance(content, str):
                _write(document, page, content, invisible=isinstance(contents, tuple))
            else:
                _paste(document, page, content)
        page.gen_content()
    document.save(path)
    return path


def _write(document, page, text, invisible):
    for number, line in enumerate(text.splitlines()):
        own = pdfium.raw.FPDFPageObj_NewTextObj(document, b"Helvetica", 11)
        letters = ctypes.create_string_buffer(f"{line}\0".encode("utf-16-le"))
        pdfium.raw.FPDFText_SetText(own, ctypes.cast(letters, pdfium.raw.FPDF_WIDESTRING))
        if invisible:
            pdfium.raw.FPDFTextObj_SetTextRenderMode(own, pdfium.raw.FPDF_TEXTRENDERMODE_INVISIBLE)
        pdfium.raw.FPDFPageObj_Transform(own, 1, 0, 0, 1, 20, page.get_height() - 30 - 14 * number)
        pdfium.raw.FPDFPage_InsertObject(page, own)


def _paste(document, page, picture):
    Image.open(picture).convert("RGB").save(file := io.BytesIO(), "jpeg", quality=95)
    (image := pdfium.PdfImage.new(document)).load_jpeg(file, inline=True)
    image.set_matrix(pdfium.PdfMatrix().scale(*page.get_size()))
    page.insert_obj(image)
