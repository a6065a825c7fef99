"""An Office file is a zip of XML parts. This checks it before a library opens it, and reads what those pass over."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from lxml import etree

from core.media.limits import limits
from core.media.loader import find_media
from core.media.picture import Picture
from core.media.sections import DocumentKind, Piece, counted
from core.request.attachment import Attachment
from core.request.errors import MediaError

MOST_MEMBERS = 20_000
MOST_DIRECTORY_BYTES = 4_000_000
LEAST_SIDE = 48  # pixels; a smaller picture is a bullet or an icon
_FOLDERS: dict[str, DocumentKind] = {"word/": "docx", "xl/": "xlsx", "ppt/": "pptx"}
_ZIP = b"PK\x03\x04"
_OLE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"  # holds the formats from before 2007, and encrypted files


def office_kind(attachment: Attachment) -> DocumentKind | None:
    """None if the bytes are no Office file. One that cannot be read raises."""
    name = attachment.name
    with attachment.open() as file:
        start = file.read(len(_OLE))
    has_new_suffix = re.search(r"\.(doc|xls|ppt)[xm]$", name, re.IGNORECASE)
    if start == _OLE:
        if has_new_suffix or _is_encrypted(attachment):
            raise MediaError(f"{name} is locked with a password, or in an old format: save a plain, new copy.")
        raise MediaError(f"{name} is in an old Office format: save it as docx, xlsx, pptx or PDF.")
    if not start.startswith(_ZIP) or (not has_new_suffix and not _may_be_package(attachment)):
        return None
    with opened(attachment) as package:
        names = package.archive.namelist()
    if "[Content_Types].xml" not in names:
        return None
    return next((kind for folder, kind in _FOLDERS.items() if any(part.startswith(folder) for part in names)), None)


def _is_encrypted(attachment: Attachment) -> bool:
    with attachment.open() as file:
        return "EncryptedPackage".encode("utf-16-le") in file.read(100_000)


def _may_be_package(attachment: Attachment) -> bool:
    return b"[Content_Types].xml" in _tail(attachment, MOST_DIRECTORY_BYTES)


def _tail(attachment: Attachment, size: int) -> bytes:
    with attachment.open() as file:
        file.seek(max(file.seek(0, 2) - size, 0))
        return file.read()


@dataclass
class Package:
    name: str
    archive: zipfile.ZipFile
    _pictures: dict[bytes, Piece] = field(default_factory=dict)
    _unreadable_pictures: int = 0

    def parts(self, pattern: str) -> list[str]:
        """The names that match, with `chart2` before `chart10`."""
        names = [name for name in self.archive.namelist() if re.fullmatch(pattern, name)]
        return sorted(names, key=lambda name: (len(name), name))

    def xml(self, part: str) -> Any:
        return parsed(self.archive.read(part))

    def check_xml_size(self, most: int, *, besides: str = "") -> None:
        """A library builds a tree of these parts, which takes many times their size in memory."""
        members = [member for member in self.archive.infolist() if not re.fullmatch(besides, member.filename)]
        if sum(member.file_size for member in members if member.filename.endswith((".xml", ".rels"))) > most:
            raise MediaError(f"{self.name} has over {most // 10**6} MB of text and markup: attach a part of it.")

    def picture(self, data: bytes) -> Piece:
        """Returns an embedded picture, or words in its place. One that is used again, as a logo is, is shown once."""
        if data in self._pictures:
            return "(a picture that is used earlier too)" if isinstance(self._pictures[data], Attachment) else ""
        picture = Attachment(data, f"picture {len(self._pictures) + 1} of {self.name}")
        try:
            media = find_media(picture)
        except MediaError:
            media = None
        if media is None:
            self._unreadable_pictures += 1
            self._pictures[data] = "(a picture that cannot be read)"
        else:
            is_icon = isinstance(media, Picture) and max(media.size) < LEAST_SIDE
            self._pictures[data] = "" if is_icon else picture
        return self._pictures[data]

    def notes(self, lost: dict[str, int]) -> list[str]:
        """Names what the model does not get. `lost` has the counts, by noun, of what only one format has."""
        lost = {
            "EMF, WMF or damaged picture": self._unreadable_pictures,
            "embedded object": len(self.parts(r".*/embeddings/oleObject.*")),
            **lost,
        }
        listed = ", ".join(counted(count, noun) for noun, count in lost.items() if count)
        return [f"Left out of {self.name}: {listed}. To show those, save it as a PDF."] if listed else []


@contextmanager
def opened(attachment: Attachment) -> Iterator[Package]:
    """Python's zip reader never gives more of a part than its stated size, so the sizes can be trusted."""
    name = attachment.name
    most = limits().unpacked_bytes
    if _tail(attachment, MOST_DIRECTORY_BYTES).count(b"PK\x01\x02") > MOST_MEMBERS:  # each opens an entry
        raise MediaError(f"{name} has over {MOST_MEMBERS:,} files inside: attach a part of it.")
    try:
        with attachment.open() as file, zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > most:
                raise MediaError(f"{name} unpacks to over {most // 10**6} MB: attach a part of it.")
            yield Package(name, archive)
    except (MediaError, MemoryError):
        raise
    except Exception as error:  # the libraries meet damage with errors of every kind
        raise MediaError(f"{name} is cut off or damaged: open it, and save it again.") from error


def parsed(xml: bytes) -> Any:
    return etree.fromstring(xml, etree.XMLParser(resolve_entities=False))


def words_in(element: Any) -> str:
    """Returns the text of each paragraph below an element, in any of the three formats."""
    paragraphs = ("".join(text.text or "" for text in p.iter("{*}t")) for p in element.iter("{*}p"))
    return "\n".join(filter(None, paragraphs))
