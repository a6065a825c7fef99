"""Lay a document's chosen sections out for a model, each as text, as pictures or as both."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from core.media.pixels import Size
from core.media.sections import Document, DocumentKind, Look, Piece, Section, counted, named
from core.request.errors import MediaError
from core.request.request import Attachment


@dataclass(frozen=True)
class Contents:
    """What an attachment amounts to, with the choices that were made for it."""

    kind: Literal["picture", "clip", "sound"] | DocumentKind
    pieces: Sequence[Piece]
    summary: str
    notes: Sequence[str] = ()
    size: Size | None = None
    duration: float = 0
    has_sound: bool = False
    encoding: str | None = None  # in which a text file was read
    unit: str = ""  # what a document's sections are called
    sections: Mapping[int, Sequence[Piece]] = field(default_factory=dict)  # the pieces of each chosen one
    optional: Sequence[Piece] = ()  # the pictures that it can do without, the most needed first

    @property
    def text(self) -> str:
        return "".join(piece for piece in self.pieces if isinstance(piece, str))

    @property
    def is_one_picture(self) -> bool:
        """Whether the model sees it whole, so that a box in a reply can be drawn on it."""
        return self.kind == "picture" and len(self.pieces) == 1


_UNSEEN = {
    "all": "(This page is a scan, which is left out. The text is the file's own reading of it, and may be wrong.)",
    "needed": "(This page's pictures and drawings are left out.)",
    "helpful": "(This page's layout is left out.)",
    "spare": "(a picture, which is left out)",
}


class _Layout(NamedTuple):
    bodies: dict[int, list[Piece]]
    unseen: list[int]  # the sections that should have had a picture, and have none
    optional: list[Piece]


def laid_out(document: Document, attachment: Attachment) -> Contents:
    name = attachment.name
    chosen = _chosen(document, attachment)
    if document.kind == "text":
        return _text_file(document, attachment, chosen)
    bodies, unseen, optional = (_pages if document.kind == "pages" else _with_embedded_pictures)(chosen, attachment)
    if unseen and attachment.form == "text" and not any(section.text.strip() for section in chosen.values()):
        raise MediaError(f"{name} has only pictures, and is taken as text: choose pictures, and a model that sees.")
    sections = {}
    for number, body in bodies.items():
        title = "" if chosen[number].title == "part 1 of 1" else f", {chosen[number].title}"
        sections[number] = [f"File: {name}{title}\n", *(_trimmed(body) or ["(blank)"]), "\n\n"]
    pieces = [piece for section in sections.values() for piece in section]
    if len(document.sections) == 1 and bodies[1] == [Look(page=1)]:  # one scan, which is as good as a picture
        pieces = [Look(page=1)]
    notes = list(document.notes)
    if unseen:
        cure = "" if attachment.form else " They do not fit the context: choose fewer."
        where = named(unseen, document.unit)
        notes.append(f"The model reads the text of {name}, but does not see the pictures or layout on {where}.{cure}")
    summary = _summary(document, attachment)
    if scans := sum(section.picture_is == "all" for section in chosen.values()):
        summary += ", scanned" if scans == len(chosen) else f", {scans} scanned"
    return Contents(
        document.kind,
        pieces,
        summary,
        notes,
        encoding=document.encoding,
        unit=document.unit,
        sections=sections,
        optional=() if attachment.form else optional,
    )


def _chosen(document: Document, attachment: Attachment) -> dict[int, Section]:
    count = len(document.sections)
    numbers = sorted(set(attachment.pages or range(1, count + 1)))
    if missing := [number for number in numbers if not 1 <= number <= count]:
        raise MediaError(f"{attachment.name} has no {document.unit} {missing[0]}: it has {count}.")
    return {number: document.sections[number - 1] for number in numbers}


def _summary(document: Document, attachment: Attachment) -> str:
    count = len(document.sections)
    if attachment.pages:
        return f"{named(sorted(set(attachment.pages)), document.unit).capitalize()} of {count:,}"
    if document.kind == "text":
        return counted(sum(section.text.count("\n") for section in document.sections) + 1, "line")
    if document.kind in ("prose", "web"):
        return counted(sum(len(section.text.split()) for section in document.sections), "word")
    return counted(count, document.unit)


def _text_file(document: Document, attachment: Attachment, chosen: Mapping[int, Section]) -> Contents:
    name = attachment.name
    sections = {number: [_fenced(f"{name}, {section.title}", section.text)] for number, section in chosen.items()}
    if attachment.pages:
        pieces = [piece for section in sections.values() for piece in section]
    else:
        pieces = [_fenced(name, "".join(section.text for section in chosen.values()))]
    summary = _summary(document, attachment)
    return Contents(
        "text", pieces, summary, document.notes, encoding=document.encoding, unit=document.unit, sections=sections
    )


def _fenced(title: str, text: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`+|$", text)))
    return f"File: {title}\n{fence}\n{text.rstrip(chr(10))}\n{fence}\n\n"


def _pages(chosen: Mapping[int, Section], attachment: Attachment) -> _Layout:
    """A scan needs its picture. Among the other pages, one with a drawing gets its picture before one with a table."""

    def those(need: str) -> list[int]:
        return [number for number, page in chosen.items() if page.picture_is == need]

    form = attachment.form
    scans = set(those("all"))
    illustrated = [*those("needed"), *those("helpful")]
    pictured = set({"text": [], None: [*scans, *illustrated[: attachment.max_pictures]]}.get(form, list(chosen)))
    unseen = {*scans, *illustrated} - pictured
    bodies: dict[int, list[Piece]] = {}
    for number, page in chosen.items():
        is_picture_alone = form == "pictures" or (form is None and number in scans)
        bodies[number] = [Look(page=number)] if number in pictured else []
        if page.text and not is_picture_alone:
            bodies[number].append(f"\n{page.text}" if bodies[number] else page.text)
        if number in unseen:
            bodies[number].append("\n" * bool(page.text) + _UNSEEN[page.picture_is if page.text else "spare"])
    return _Layout(bodies, sorted(unseen), [Look(page=number) for number in illustrated])


def _with_embedded_pictures(chosen: Mapping[int, Section], attachment: Attachment) -> _Layout:
    """The text is always taken."""
    allowed = {"text": 0, None: attachment.max_pictures}.get(attachment.form)
    bodies: dict[int, list[Piece]] = {number: [] for number in chosen}
    pictures: list[Piece] = []
    unseen = set()
    for number, section in chosen.items():
        for piece in section.pieces:
            pictures += [] if isinstance(piece, str) else [piece]
            is_left_out = not isinstance(piece, str) and allowed is not None and len(pictures) > allowed
            bodies[number].append(_UNSEEN["spare"] if is_left_out else piece)
            unseen.update([number] * is_left_out)
    return _Layout(bodies, sorted(unseen), pictures)


def _trimmed(body: Sequence[Piece]) -> list[Piece]:
    """Without the line ends at its close."""
    pieces = list(body)
    while pieces and isinstance(last := pieces[-1], str):
        pieces.pop()
        if last.strip():
            return [*pieces, last.rstrip()]
    return pieces
