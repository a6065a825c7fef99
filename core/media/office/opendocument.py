"""Mark in an odt, an ods or an odp where each sheet or slide begins, and what anydoc would pass over."""

import posixpath
from collections.abc import Iterator
from typing import Any

from lxml import etree

from core.media.office.marks import LOWERED, NEW_SECTION, RAISED, Inserts, in_font, marked
from core.media.office.package import Package, locked
from core.media.office.pptx import check_slides, slide_titles
from core.media.sections import Piece, table_row

OFFICE, STYLE, TEXT, TABLE, DRAW, PRESENTATION = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}"
    for name in ("office", "style", "text", "table", "drawing", "presentation")
)
HREF = "{http://www.w3.org/1999/xlink}href"
_RUNS = (f"{TEXT}p", f"{TEXT}h", f"{TEXT}span", f"{TEXT}a")
_SPACES = [TEXT + tag for tag in ("p", "h", "s", "tab", "line-break")]
Styles = dict[str | None, dict[str, str]]


def mark_opendocument(package: Package, inserts: Inserts) -> list[str]:
    """Returns the titles of its sheets or slides."""
    if b"encryption-data" in package.read("META-INF/manifest.xml"):
        raise locked(package.name)
    content, shared = package.xml("content.xml"), package.xml("styles.xml")
    styles = _styles(shared, content)
    (body,) = content.find(f"{OFFICE}body")
    etree.strip_elements(body, f"{TEXT}tracked-changes", f"{TEXT}ruby-text", f"{TEXT}page-number", with_tail=False)
    for table in body.iterfind(f".//{DRAW}frame/{TABLE}table"):
        etree.strip_elements(table.getparent(), f"{DRAW}image")  # of the table itself
    _mark_runs(body, styles, {})
    for comment in list(body.iter(f"{OFFICE}annotation", "{http://openoffice.org/2009/office}annotation")):
        _write_comment(comment)
    for embedded in list(body.iter(f"{DRAW}object", f"{DRAW}object-ole")):
        if (pieces := _embedded(embedded, package, inserts)) is not None:
            embedded.getparent()[:] = _frame(inserts.stand_in(*pieces))
    titles = []
    if pages := body.findall(f"{DRAW}page"):
        check_slides(len(pages), package.name)
        masters = {master.get(f"{STYLE}name"): master for master in shared.iter(f"{STYLE}master-page")}
        for page in pages:
            shapes = (
                shape for shape in masters.pop(page.get(f"{DRAW}master-page-name"), ()) if shape.tag.startswith(DRAW)
            )
            words = (_words(shape) for shape in shapes if not shape.get(f"{PRESENTATION}class"))
            page.append(_frame(" ".join(filter(None, words))))  # once for each master
            page.insert(0, _frame(NEW_SECTION))
            page[0].set(f"{PRESENTATION}class", "title")  # titles are read first
        looks = [styles.get(page.get(f"{DRAW}style-name"), {}) for page in pages]
        titles = slide_titles([look.get("visibility") == "hidden" for look in looks])
    elif body.tag == f"{OFFICE}spreadsheet":
        titles = [_mark_sheet(sheet, styles) for sheet in body.findall(f"{TABLE}table")]
    else:
        for kind, place in (("header", 0), ("footer", len(body) + 1)):
            found = shared.iterfind(f".//{STYLE}master-page/*")
            texts = dict.fromkeys(_words(margin) for margin in found if kind in margin.tag)
            body.insert(place, _paragraph(" ".join(f"{kind.title()}: {text}" for text in texts if text)))
    package.change("content.xml", content)
    return titles


def _styles(*roots: Any) -> Styles:
    """Returns each style's properties, with those that it inherits."""
    styles: Styles = {}
    for root in roots:
        for style in root.iter(f"{STYLE}style"):
            own = {key.rpartition("}")[2]: value for group in style for key, value in group.items()}
            styles[style.get(f"{STYLE}name")] = styles.get(style.get(f"{STYLE}parent-style-name"), {}) | own
    return styles


def _mark_runs(element: Any, styles: Styles, inherited: dict[str, str]) -> None:
    look = inherited | styles.get(element.get(f"{TEXT}style-name"), {}) if element.tag in _RUNS else {}
    if "none" in (look.get("display"), element.get(f"{TEXT}display")) and element.tag.startswith(TEXT):
        element.clear(keep_tail=True)
        element.tag = f"{TEXT}soft-page-break"  # which shows nothing, and has no number
        return
    shift = look.get("text-position", "0").split()[0].rstrip("%")
    mark = LOWERED if shift == "sub" or shift.startswith("-") else RAISED if shift.strip("0.") else None

    def shown(text: str | None) -> str | None:
        return text and marked(in_font(text, look.get("font-name", "").rstrip("1")), mark)

    element.text = shown(element.text)
    for child in element:
        _mark_runs(child, styles, look)
        child.tail = shown(child.tail)


def _mark_sheet(sheet: Any, styles: Styles) -> str:
    """Gives it a first row that is not its own, which keeps the empty rows and columns before its cells."""
    name = sheet.get(f"{TABLE}name")
    row = etree.Element(f"{TABLE}table-row")
    cell = etree.SubElement(row, f"{TABLE}table-cell")
    cell.append(_paragraph(NEW_SECTION))
    cell.append(drawings := _paragraph(""))
    drawings.extend([*sheet.iterfind(f"{TABLE}shapes/*"), *sheet.iterfind(f".//{TABLE}table-cell/{DRAW}*")])
    sheet.insert(0, row)
    for cell in sheet.iter(f"{TABLE}table-cell"):
        if (formula := cell.get(f"{TABLE}formula")) and not len(cell) and not cell.get(f"{OFFICE}value-type"):
            cell.append(_paragraph(formula.removeprefix("of:")))
    is_hidden = styles.get(sheet.get(f"{TABLE}style-name"), {}).get("display") == "false"
    return f"sheet “{name}”{' (hidden)' * is_hidden}"


def _embedded(embedded: Any, package: Package, inserts: Inserts) -> list[Piece] | None:
    """None for an equation, which anydoc reads."""
    folder = posixpath.normpath(embedded.get(HREF, ""))
    root = package.xml(f"{folder}/content.xml")
    if root.tag.endswith("}math") or embedded.find("{*}math") is not None:
        return None
    if root.find(f"{OFFICE}body") is None:
        return list(inserts.file(package.read(folder), folder, "embedded object"))
    titles = " / ".join(map(_words, root.iter("{*}title", "{*}subtitle")))
    rows = [table_row(map(_words, row)) for row in root.iter(f"{TABLE}table-row")]
    is_chart = root.find(f"{OFFICE}body/{OFFICE}chart") is not None
    return ["\n".join([f"Chart: {titles}", *rows]) if is_chart else "\n".join(rows) or _words(root)]


def _words(element: Any) -> str:
    return " ".join("".join(_texts(element, is_running=False)).split())


def _texts(element: Any, *, is_running: bool) -> Iterator[str]:
    """Only what is in a paragraph shows."""
    is_running |= element.tag in _RUNS
    yield " " if element.tag in _SPACES else ""
    yield is_running * (element.text or "")
    for child in element:
        yield from [*_texts(child, is_running=is_running), is_running * (child.tail or "")]


def _write_comment(comment: Any) -> None:
    """At the end of its paragraph, its cell or its slide."""
    text = f" [Comment: {_words(comment)}]"
    owner = next(comment.iterancestors(f"{TEXT}p", f"{TEXT}h"), comment.getparent())
    owner.append(_frame(text) if owner.tag == f"{DRAW}page" else _paragraph(text))
    if owner.tag in _RUNS:
        owner[-1].tag = f"{TEXT}span"
    comment.clear(keep_tail=True)


def _paragraph(text: str) -> Any:
    paragraph = etree.Element(f"{TEXT}p")
    paragraph.text = text
    return paragraph


def _frame(text: str) -> Any:
    frame = etree.Element(f"{DRAW}frame")
    etree.SubElement(frame, f"{DRAW}text-box").append(_paragraph(text))
    return frame
