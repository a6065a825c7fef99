"""Mark in an EPUB's chapters what anydoc would pass over, and bind a web page as a book of one chapter."""

import io
import re
import zipfile
from collections.abc import Callable
from typing import Any

from lxml import etree, html

from core.media.office.marks import LOWERED, RAISED, Inserts, marked
from core.media.office.package import Package
from core.media.text import decoded
from core.request.errors import MediaError

_BOOK = {
    "mimetype": "application/epub+zip",
    "META-INF/container.xml": '<container xmlns="urn:oasis:names:tc:opendocument:xmlns:container">'
    '<rootfiles><rootfile full-path="book.opf"/></rootfiles></container>',
    "book.opf": '<package xmlns="http://www.idpf.org/2007/opf"><manifest><item id="page" href="page.xhtml" '
    'media-type="application/xhtml+xml"/></manifest><spine><itemref idref="page"/></spine></package>',
}
_UNSEEN = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.IGNORECASE)
_SHIFT = re.compile(r"vertical-align\s*:\s*(sup|sub)")
MAX_CSS = 200_000  # bytes of a book's style sheet
_NAME = re.compile(r"[a-z][a-z0-9-]*", re.IGNORECASE)
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_CIPHERS = re.compile(rb'Algorithm="[^"]*(?:aes|rsa)', re.IGNORECASE)  # the others only disguise a font


def mark_epub(package: Package) -> None:
    if _CIPHERS.search(package.read("META-INF/encryption.xml")):
        raise MediaError(f"{package.name} is locked against copying: use a copy without DRM.")
    sheets = "".join(decoded(package.read(part)[:MAX_CSS]) or "" for part in package.parts(r".*\.css")[:10])
    for part in package.parts(r".*\.x?html?"):
        source = re.sub(
            r"<(title|script|style|a|span|div)\b([^<>]*)/>", r"<\1\2></\1>", decoded(package.read(part)) or ""
        )
        package.change(part, _marked(source, sheets))


def as_book(source: str, inserts: Inserts, picture_at: Callable[[str], bytes]) -> bytes:
    """`picture_at` gives the pictures that came with the page. Nothing is fetched."""
    root = _marked(source)
    for image in root.iter("img"):
        data, alt = picture_at(image.get("src", "")), image.get("alt", "").strip()
        is_tracker = image.get("width") in ("0", "1") or image.get("alt") == ""
        piece = inserts.picture(data) if data or not is_tracker else ""
        image.clear(keep_tail=True)
        image.tag, image.text = "span", f" {inserts.stand_in(piece)} {alt} "
    for title in root.findall("head/title"):
        title.tag = "p"
        root.body.insert(0, title)
    with zipfile.ZipFile(book := io.BytesIO(), "w") as archive:
        for part, data in {**_BOOK, "page.xhtml": etree.tostring(root)}.items():
            archive.writestr(part, data)
    return book.getvalue()


def _marked(source: str, sheets: str = "") -> Any:
    parser = html.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    root = html.document_fromstring(f"{_NOT_XML.sub(' ', source)}<p>".encode(errors="replace"), parser)
    rules = _class_rules(sheets + "".join(style.text or "" for style in root.iter("style")))
    for element in list(root.body.iterdescendants(etree.Element)):
        style = ";".join(
            [element.get("style", ""), *(rules.get(name, "") for name in element.get("class", "").split())]
        )
        shift = found[1] if (found := _SHIFT.search(style)) and element.tag in ("span", "a") else element.tag
        attributes = {key: value for key, value in element.items() if _NAME.fullmatch(key) and key != "xmlns"}
        element.attrib.clear()
        element.attrib.update({key: _NOT_XML.sub("", value) for key, value in attributes.items()})
        if "hidden" in attributes or _UNSEEN.search(attributes.get("style", "")) or element.tag in ("rt", "rp"):
            element.tag = "template"  # which shows nothing
        elif shift in ("sup", "sub") and not len(element):
            element.text = marked(element.text or "", RAISED if shift == "sup" else LOWERED)
        elif shift in ("sup", "sub"):
            before, after = (RAISED if shift == "sup" else LOWERED).split("{}")
            element.text = before + (element.text or "")
            element[-1].tail = (element[-1].tail or "") + after
        elif element.tag == "input" and attributes.get("type") not in ("hidden", "password"):
            is_box = attributes.get("type") in ("checkbox", "radio")
            element.text = (
                f" [{'x' if 'checked' in attributes else ' '}] " if is_box else f" {element.get('value', '')} "
            )
        elif element.tag == "math":
            element.set("xmlns", "http://www.w3.org/1998/Math/MathML")
        elif not _NAME.fullmatch(element.tag):  # such as Word's o:p
            element.tag = "span"
    root.attrib.clear()
    root.body.attrib.clear()
    root.set("xmlns", "http://www.w3.org/1999/xhtml")
    return root


def _class_rules(css: str) -> dict[str, str]:
    """Returns the declarations of each rule that names just a class."""
    rules = (rule.rpartition("{") for rule in css.split("}"))
    return {
        found[1]: body for selector, _, body in rules if (found := re.fullmatch(r"\w*\.([\w-]+)", selector.strip()))
    }
