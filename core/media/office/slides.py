"""pptx, through python-pptx: each slide in order, from the top down, and then its speaker's notes."""

from collections.abc import Iterable, Iterator
from typing import Any

import pptx
from pptx.shapes.group import GroupShape

from core.media.limits import limits
from core.media.office.charts import chart_text
from core.media.office.package import Package, opened, parsed, words_in
from core.media.sections import Document, Piece, Section, table_row
from core.request.attachment import Attachment
from core.request.errors import MediaError

_RELATION = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}"


def read_pptx(attachment: Attachment) -> Document:
    with opened(attachment) as package, attachment.open() as file:
        package.check_xml_size(2 * limits().markup_bytes)
        if len(package.parts(r"ppt/slides/[^/]+\.xml")) > limits().pages:
            raise MediaError(f"{attachment.name} has over {limits().pages:,} slides: attach the part that matters.")
        slides = list(pptx.Presentation(file).slides)
        sections = []
        for number, slide in enumerate(slides, 1):
            hidden = " (hidden)" if slide.element.get("show") == "0" else ""
            sections.append(Section(f"slide {number} of {len(slides)}{hidden}", list(_slide(slide, package))))

        def count(tag: str) -> int:
            return sum(len(slide.element.findall(f".//{{*}}{tag}")) for slide in slides)

        lost = {
            "equation": count("oMath"),
            "line or arrow": count("cxnSp"),
            "clip or sound": count("videoFile") + count("audioFile"),
        }
        return Document("pptx", "slide", sections, package.notes(lost))


def _slide(slide: Any, package: Package) -> Iterator[Piece]:
    _take_one_of_each_alternative(slide.element)
    title = slide.shapes.title
    if title is not None and title.has_text_frame and title.text_frame.text.strip():
        yield f"# {' '.join(title.text_frame.text.split())}\n"
    yield from _shapes([shape for shape in slide.shapes if shape != title], slide, package)
    for relation in slide.part.rels.values():
        if relation.reltype.endswith("/comments"):
            comments = parsed(relation.target_part.blob)
            texts = [text.text for text in comments.iter("{*}text", "{*}t") if text.text]
            yield f"Comments: {' '.join(texts)}\n"
    frame = slide.notes_slide.notes_text_frame if slide.has_notes_slide else None
    if frame is not None and frame.text.strip():
        yield f"Notes: {frame.text.strip()}\n"


def _take_one_of_each_alternative(slide: Any) -> None:
    """A shape that uses a newer feature, such as an equation, is stored twice, and python-pptx reads neither."""
    for both in slide.findall("{*}cSld//{*}AlternateContent"):
        shapes = both.findall("{*}Choice/{*}sp") or both.findall("{*}Fallback/*")
        for shape in shapes:
            both.addprevious(shape)
        both.getparent().remove(both)


def _shapes(shapes: Iterable[Any], slide: Any, package: Package) -> Iterator[Piece]:
    def related(element: Any, attribute: str) -> bytes:
        return slide.part.related_part(element.get(_RELATION + attribute)).blob

    for shape in sorted(shapes, key=lambda shape: (shape.top or 0, shape.left or 0)):
        if isinstance(shape, GroupShape):
            yield from _shapes(shape.shapes, slide, package)
            continue
        if shape.has_text_frame:
            for paragraph in shape.text_frame.paragraphs:
                if text := paragraph.text.replace("\v", "\n").strip():
                    yield f"{'  ' * paragraph.level}{text}\n"
        if getattr(shape, "has_table", False):
            yield from (table_row(cell.text for cell in row.cells) + "\n" for row in shape.table.rows)
            yield "\n"
        for chart in shape.element.iter("{*}chart"):
            yield chart_text(parsed(related(chart, "id"))) + "\n\n"
        for diagram in shape.element.iter("{*}relIds"):
            yield f"Diagram: {words_in(parsed(related(diagram, 'dm')))}\n"
        for picture in shape.element.iter("{*}blip"):
            is_embedded = picture.get(_RELATION + "embed")
            yield from [package.picture(related(picture, "embed") if is_embedded else b""), "\n"]
