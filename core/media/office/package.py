"""Most documents are a zip of XML parts. This checks one before a library opens it."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import unquote

from lxml import etree

from core.media.limits import limits
from core.request.errors import MediaError
from core.request.request import Attachment

MAX_MEMBERS = 20_000
MAX_DIRECTORY_BYTES = 4_000_000
ZIP = b"PK\x03\x04"
MARKUP = (".xml", ".rels", ".xhtml", ".html", ".htm")
_RELATIONS = b"http://schemas.openxmlformats.org/officeDocument/2006/relationships"
RELATION = f"{{{_RELATIONS.decode()}}}"
_STRICT = re.compile(rb"http://purl\.oclc\.org/ooxml/(\w+)/")  # the same markup, under other names


class Relation(NamedTuple):
    kind: str  # such as "chart"
    target: str  # a part, or an address


@dataclass
class Package:
    name: str
    archive: zipfile.ZipFile
    _changed: dict[str, bytes] = field(default_factory=dict)
    _parsed_bytes: int = 0

    def parts(self, pattern: str) -> list[str]:
        """The names that match, with `chart2` before `chart10`."""
        names = [name for name in self.archive.namelist() if re.fullmatch(pattern, name)]
        return sorted(names, key=lambda name: (len(name), name))

    def read(self, part: str) -> bytes:
        """A part that is missing is empty."""
        data = self.archive.read(part) if part in self.archive.NameToInfo else b""
        return _STRICT.sub(rb"http://schemas.openxmlformats.org/\1/2006/", data) if part.endswith(MARKUP) else data

    def xml(self, part: str) -> Any:
        """Many slides may refer to one part, so what is parsed is counted too."""
        data = self.read(part)
        self._parsed_bytes += len(data)
        if self._parsed_bytes > 3 * limits().markup_bytes:
            raise too_much_markup(self.name, limits().markup_bytes)
        return parsed(data or b"<missing/>")

    def related(self, part: str) -> dict[str, Relation]:
        """Returns what a part refers to, by id. The package's own relations are those of ""."""
        folder, name = posixpath.split(part)
        found = {}
        for relation in self.xml(posixpath.join(folder, "_rels", f"{name}.rels")).iterfind("{*}Relationship"):
            target = relation.get("Target", "")
            if relation.get("TargetMode") != "External":
                target = posixpath.normpath(posixpath.join("/", folder, unquote(target))).lstrip("/")
            found[relation.get("Id")] = Relation(relation.get("Type", "").rpartition("/")[2], target)
        return found

    def targets(self, part: str, *kinds: str) -> list[str]:
        return [relation.target for relation in self.related(part).values() if relation.kind in kinds]

    def check_markup_size(self, most: int, *, besides: str = "") -> None:
        """A library builds a tree of these parts, which takes many times their size in memory."""
        members = [member for member in self.archive.infolist() if not re.fullmatch(besides, member.filename)]
        if sum(member.file_size for member in members if member.filename.endswith(MARKUP)) > most:
            raise too_much_markup(self.name, most)

    def change(self, part: str, root: Any) -> None:
        self._changed[part] = etree.tostring(root)

    def copy(self) -> bytes:
        """The file with its changes. A library gets only this, whose sizes are known to be true."""
        with zipfile.ZipFile(copy := io.BytesIO(), "w") as archive:
            for part in dict.fromkeys(self.archive.namelist()):
                archive.writestr(part, self._changed.get(part) or self.read(part))
        return copy.getvalue()


def too_much_markup(name: str, most: int) -> MediaError:
    return MediaError(f"{name} has over {most // 10**6} MB of text and markup: split it.")


def locked(name: str) -> MediaError:
    return MediaError(f"{name} is locked with a password: save a copy without one.")


@contextmanager
def refusing_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (MediaError, MemoryError):
        raise
    except Exception as error:  # the libraries meet damage with errors of every kind
        raise MediaError(f"{name} is cut off or damaged: open it, and save it again.") from error


def bytes_of(attachment: Attachment) -> bytes:
    """Of a document that is no zip."""
    most = limits().unpacked_bytes
    with attachment.open() as file:
        if file.seek(0, 2) > most:
            raise MediaError(f"{attachment.name} has over {most // 10**6} MB: split it.")
        file.seek(0)
        return file.read()


def directory_of(attachment: Attachment) -> bytes:
    """The end of a zip, where its parts are listed."""
    with attachment.open() as file:
        file.seek(max(file.seek(0, 2) - MAX_DIRECTORY_BYTES, 0))
        return file.read()


@contextmanager
def opened(attachment: Attachment) -> Iterator[Package]:
    """Python's zip reader never gives more of a part than its stated size, so the sizes can be trusted."""
    name = attachment.name
    most = limits().unpacked_bytes
    if directory_of(attachment).count(b"PK\x01\x02") > MAX_MEMBERS:  # each opens an entry
        raise MediaError(f"{name} has over {MAX_MEMBERS:,} files inside: split it.")
    with refusing_damage(name), attachment.open() as file, zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > most:
            raise MediaError(f"{name} unpacks to over {most // 10**6} MB: split it.")
        yield Package(name, archive)


def parsed(xml: bytes) -> Any:
    return etree.fromstring(xml, etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True))


def remove(element: Any) -> None:
    element.getparent().remove(element)


def words_in(element: Any) -> str:
    """Returns the text of each paragraph below an element of a docx, an xlsx or a pptx."""
    texts: list[str] = []
    for found in element.iter("{*}p", "{*}t", "{*}tab", "{*}ptab", "{*}br"):
        tag = found.tag.rpartition("}")[2]
        texts.append({"t": found.text or "", "p": "\n"}.get(tag, " "))
    return "\n".join(filter(None, map(str.strip, "".join(texts).split("\n"))))
