"""XFA forms. Their pages only ask for Adobe's reader; the labels and the values are XML beside those."""

import ctypes
from collections.abc import Iterator
from typing import Any

import pypdfium2 as pdfium
from lxml import etree

MAX_BYTES = 10_000_000


def form_text(document: Any) -> str:
    """Returns the form's own wording, and then what is filled in. It is empty if the XML cannot be read."""
    parser = etree.XMLParser(resolve_entities=False, recover=True)
    packets = b"".join(_packets(document))
    root = etree.fromstring(packets, parser) if packets.strip() else None
    if root is None:
        return ""
    wording = []
    for part in root.iterfind("{*}template//*"):
        if etree.QName(part).localname in ("draw", "caption"):
            text = " ".join(" ".join(value.itertext()) for value in part.iterfind("{*}value") if not _is_image(value))
            field = part.getparent().get("name") if etree.QName(part).localname == "caption" else None
            wording.append(" ".join(text.split()) + (f" [{field}]" if field else ""))
    values = [
        f"{_path(leaf)}: {leaf.text.strip()}"
        for leaf in root.iterfind("{*}datasets/{*}data//*")
        if not len(leaf) and leaf.text and leaf.text.strip()
    ]
    return "\n".join([*filter(None, wording), *(["Filled in:", *values] if values else [])])


def _packets(document: Any) -> Iterator[bytes]:
    left = MAX_BYTES
    for index in range(pdfium.raw.FPDF_GetXFAPacketCount(document)):
        size = ctypes.c_ulong()
        pdfium.raw.FPDF_GetXFAPacketContent(document, index, None, 0, size)
        if size.value <= left:
            left -= size.value
            buffer = ctypes.create_string_buffer(size.value)
            pdfium.raw.FPDF_GetXFAPacketContent(document, index, buffer, size.value, size)
            yield buffer.raw


def _is_image(value: Any) -> bool:
    return value.find("{*}image") is not None


def _path(leaf: Any) -> str:
    names = [etree.QName(element).localname for element in (leaf, *leaf.iterancestors())][::-1]
    return ".".join(names[names.index("data") + 1 :])
