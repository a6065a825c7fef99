"""Rewrite what Mammoth would pass over in a docx as markup that it reads."""

import io
import zipfile
from typing import Any

from lxml import etree

from core.media.office.numbering import Numbering, W
from core.media.office.package import Package

_TEXT_PARTS = r"word/(document\d*|footnotes|endnotes|comments)\.xml"
_WRAPPERS = ("fldSimple", "ruby", "rubyBase", "dir", "bdo")  # Mammoth drops these with the text that they hold


def simplified(package: Package) -> io.BytesIO:
    """Returns a copy of the file."""
    numbering = None
    if package.parts(r"word/numbering\.xml") and package.parts(r"word/styles\.xml"):
        numbering = Numbering(package.xml("word/numbering.xml"), package.xml("word/styles.xml"))
    rewritten = {}
    for part in package.parts(_TEXT_PARTS):
        root = package.xml(part)
        _simplify(root)
        if numbering:
            _write_numbers(root, numbering)
        rewritten[part] = etree.tostring(root)
    with zipfile.ZipFile(copy := io.BytesIO(), "w") as archive:
        for part in set(package.archive.namelist()):
            archive.writestr(part, rewritten.get(part) or package.archive.read(part))
    return copy


def _simplify(root: Any) -> None:
    etree.strip_elements(root, f"{W}rt", f"{W}rubyPr")  # a reading aid over the letters
    etree.strip_tags(root, *(W + tag for tag in _WRAPPERS))
    for line_end in root.iter(f"{W}cr", f"{W}br"):  # the end of a page or a column too
        line_end.tag = f"{W}br"
        line_end.attrib.clear()
    for tab in root.iter(f"{W}ptab"):
        tab.tag = f"{W}tab"


def _write_numbers(root: Any, numbering: Numbering) -> None:
    for paragraph in list(root.iter(f"{W}p")):
        is_deleted = paragraph.find(f"{W}pPr/{W}rPr/{W}del") is not None
        has_a_twin = any(True for _ in paragraph.iterancestors("{*}Choice"))  # for older readers, such as Mammoth
        if not is_deleted and not has_a_twin and (label := numbering.next_label(paragraph)):
            run = etree.Element(f"{W}r")
            etree.SubElement(run, f"{W}t").text = f"{label} "
            paragraph.insert(0, run)
