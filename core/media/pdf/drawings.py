"""What a page has besides its letters: pictures, shapes, rules and annotations."""

import ctypes
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import pypdfium2 as pdfium

IMAGE = pdfium.raw.FPDF_PAGEOBJ_IMAGE
_SHAPES = [pdfium.raw.FPDF_PAGEOBJ_PATH, pdfium.raw.FPDF_PAGEOBJ_SHADING]
_UNSEEN_ANNOTATIONS = (pdfium.raw.FPDF_ANNOT_LINK, pdfium.raw.FPDF_ANNOT_POPUP, pdfium.raw.FPDF_ANNOT_TEXT)
THIN = 3.5  # points. A shape that is thinner is a rule, and one that is smaller both ways than a dot is a bullet.
DOT = 7
MANY_DOTS = 60  # so many are a plot, and no list
MAX_SHAPES = 3000  # a page with so many is a drawing, whatever the rest are


class Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.top - self.bottom


@dataclass
class Shapes:
    across: list[Box] = field(default_factory=list)  # rules
    down: list[Box] = field(default_factory=list)
    has_figure: bool = False


def shapes_of(page: Any) -> Shapes:
    shapes = Shapes()
    dots = 0
    page_area = page.get_width() * page.get_height()
    objects = list(islice(page.get_objects(_SHAPES), MAX_SHAPES))
    for shape in objects:
        box = _box(shape)
        if max(box.width, box.height) < DOT:
            dots += 1
        elif box.height < THIN:
            shapes.across.append(box)
        elif box.width < THIN:
            shapes.down.append(box)
        elif not _is_paper(shape, box, page_area):
            shapes.has_figure = True
    shapes.has_figure |= dots >= MANY_DOTS or len(objects) == MAX_SHAPES
    return shapes


def _is_paper(shape: Any, box: Box, page_area: float) -> bool:
    """Whether it is a background: a rectangle with no outline, which is white or fills the page."""
    fill_mode, stroked = ctypes.c_int(), ctypes.c_int()
    if not pdfium.raw.FPDFPath_GetDrawMode(shape, fill_mode, stroked) or stroked.value:
        return False
    red, green, blue, alpha = (ctypes.c_uint() for _ in range(4))
    pdfium.raw.FPDFPageObj_GetFillColor(shape, red, green, blue, alpha)
    is_white = min(red.value, green.value, blue.value) >= 250 or not alpha.value
    is_rectangle = pdfium.raw.FPDFPath_CountSegments(shape) <= 6
    return is_white or (is_rectangle and box.width * box.height > 0.7 * page_area)


def pictured_share(page: Any) -> float:
    """The share of the page that pictures cover."""
    boxes = map(_box, page.get_objects([IMAGE]))
    return sum(abs(box.width * box.height) for box in boxes) / max(page.get_width() * page.get_height(), 1)


def has_invisible_text(page: Any) -> bool:
    """OCR lays such text over a scan."""
    modes = map(pdfium.raw.FPDFTextObj_GetTextRenderMode, page.get_objects([pdfium.raw.FPDF_PAGEOBJ_TEXT]))
    return pdfium.raw.FPDF_TEXTRENDERMODE_INVISIBLE in modes


def _box(drawn: Any) -> Box:
    bounds = drawn.get_bounds()
    inside = drawn
    while inside := inside.container:
        bounds = inside.get_matrix().on_rect(*bounds)
    return Box(*bounds)


@dataclass
class Annotations:
    comments: list[str] = field(default_factory=list)
    are_drawn: bool = False  # as a form's fields, a highlight or a stamp are. None of these is in the page's text.


def annotations_of(page: Any) -> Annotations:
    found = Annotations()
    for index in range(pdfium.raw.FPDFPage_GetAnnotCount(page)):
        annotation = pdfium.raw.FPDFPage_GetAnnot(page, index)
        kind = pdfium.raw.FPDFAnnot_GetSubtype(annotation)
        found.are_drawn |= kind not in _UNSEEN_ANNOTATIONS
        if kind == pdfium.raw.FPDF_ANNOT_WIDGET:
            if value := _string(annotation, b"V"):
                found.comments.append(f"[Field {_string(annotation, b'T')}: {value}]")
        elif kind not in (pdfium.raw.FPDF_ANNOT_LINK, pdfium.raw.FPDF_ANNOT_POPUP):  # noqa: SIM102
            if comment := _string(annotation, b"Contents"):
                found.comments.append(f"[Comment: {comment}]")
        pdfium.raw.FPDFPage_CloseAnnot(annotation)
    return found


def _string(annotation: Any, key: bytes) -> str:
    size = pdfium.raw.FPDFAnnot_GetStringValue(annotation, key, None, 0)
    buffer = ctypes.create_string_buffer(size)
    pdfium.raw.FPDFAnnot_GetStringValue(annotation, key, ctypes.cast(buffer, ctypes.POINTER(ctypes.c_ushort)), size)
    return buffer.raw.decode("utf-16-le", errors="replace").strip("\0 \r\n")
