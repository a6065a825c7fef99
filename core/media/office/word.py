"""docx. Mammoth makes plain HTML of it, with tracked changes accepted, and that is written as Markdown."""

from collections.abc import Iterator
from typing import Any

import mammoth
from lxml import html

from core.media.limits import limits
from core.media.office.charts import chart_text
from core.media.office.package import Package, opened, words_in
from core.media.office.word_markup import simplified
from core.media.sections import Document, Piece, in_parts, table_row
from core.request.attachment import Attachment

_STYLES = "comment-reference => span\np[style-name='Title'] => h1:fresh"
_AROUND = {"strong": ("**", "**"), "s": ("~~", "~~"), "sup": ("^(", ")"), "sub": ("_(", ")")}
_AROUND |= {"tr": ("[", "] "), "td": ("", "; "), "th": ("", "; ")}  # of a table inside a cell
_BLOCKS = ("p", "li", "dt", "dd")
_NOT_READ = {"equation": b"<m:oMath>", "inserted file": b"<w:altChunk"}
MOST_SPAN = 63  # Word has no more columns


def read_docx(attachment: Attachment) -> Document:
    with opened(attachment) as package:
        package.check_xml_size(limits().markup_bytes)
        writer = _Writer(package)
        pictures = mammoth.images.img_element(writer.keep_picture)
        markup = mammoth.convert_to_html(
            simplified(package), style_map=_STYLES, include_embedded_style_map=False, convert_image=pictures
        ).value
        body = html.fragment_fromstring(markup, create_parent="div", parser=html.HTMLParser(huge_tree=True))
        blocks = list(writer.blocks(body))
        blocks += [[f"{text}\n\n"] for text in _outside_the_body(package)]
        parts = [package.archive.read(part) for part in package.parts(r"word/\w+\.xml")]
        lost = {noun: sum(part.count(tag) for part in parts) for noun, tag in _NOT_READ.items()}
        return Document("docx", "part", in_parts(blocks), package.notes(lost))


def _outside_the_body(package: Package) -> Iterator[str]:
    for part in package.parts(r"word/charts/chart\d*\.xml"):
        yield chart_text(package.xml(part))
    for label, pattern in (("Diagram", "diagrams/data"), ("Header", "header"), ("Footer", "footer")):
        texts = [words_in(package.xml(part)) for part in package.parts(rf"word/{pattern}\d*\.xml")]
        yield from (f"{label}: {text}" for text in dict.fromkeys(texts) if text)


class _Writer:
    def __init__(self, package: Package) -> None:
        self._package = package
        self._pictures: list[Piece] = []

    def keep_picture(self, image: Any) -> dict[str, str]:
        """Gives the HTML a number in place of the picture. One that is only a link is never fetched."""
        try:
            with image.open() as file:
                data = file.read()
        except mammoth.docx.files.InvalidFileReferenceError:
            data = b""
        self._pictures.append(self._package.picture(data))
        return {"src": str(len(self._pictures) - 1)}

    def blocks(self, parent: Any) -> Iterator[list[Piece]]:
        for element in parent:
            if element.tag == "table":
                yield from self._table(element)
            elif element.tag in ("ul", "ol"):
                yield from self._list(element, "")
                yield ["\n"]
            else:
                is_heading = element.tag[0] == "h" and element.tag[1:].isdigit()
                yield ["#" * int(element.tag[1:]) + " " if is_heading else "", *self._inline(element), "\n\n"]

    def _list(self, element: Any, indent: str) -> Iterator[list[Piece]]:
        for number, item in enumerate(element, 1):
            inner_lists = [child for child in item if child.tag in ("ul", "ol")]
            for inner in inner_lists:
                item.remove(inner)
            marker = "- " if element.tag == "ul" else ""  # a numbered item has its number in its text
            if item.get("id"):  # a footnote
                marker = f"{number}. "
            yield [indent + marker, *self._inline(item), "\n"]
            for inner in inner_lists:
                yield from self._list(inner, indent + "  ")

    def _table(self, table: Any) -> Iterator[list[Piece]]:
        """A merged cell has its text in its first place, and leaves the others empty. Pictures follow their row."""
        covered: set[tuple[int, int]] = set()
        for number, row in enumerate(table.xpath("tr | */tr")):
            cells: list[str] = []
            pictures: list[Piece] = []
            for cell in row:
                while (number, len(cells)) in covered:
                    cells.append("")
                across = min(int(cell.get("colspan", 1)), MOST_SPAN)
                down = int(cell.get("rowspan", 1))
                covered |= {(number + y, len(cells) + x) for y in range(down) for x in range(across)}
                pieces = list(self._inline(cell))
                cells.append("".join(piece if isinstance(piece, str) else "(picture)" for piece in pieces))
                pictures += [piece for piece in pieces if not isinstance(piece, str)]
            while (number, len(cells)) in covered:
                cells.append("")
            yield [table_row(cells), *pictures, "\n"]
        yield ["\n"]

    def _inline(self, element: Any) -> Iterator[Piece]:
        yield element.text or ""
        for child in element:
            address = child.get("href", "")
            if child.tag == "img":
                yield self._pictures[int(child.get("src"))]
            elif child.tag == "input":
                yield "[x] " if child.get("checked") else "[ ] "
            elif child.tag == "br":
                yield "\n"
            elif not (address.startswith("#") and "-ref-" in address):  # an arrow back from a footnote
                before, after = _AROUND.get(child.tag, ("", " " if child.tag in _BLOCKS else ""))
                yield from [before, *self._inline(child), after]
                if address[:1] not in ("", "#") and address != child.text:
                    yield f" ({address})"
            yield child.tail or ""
