"""Marks that pass through a library inside a document's own text, and carry what the library would drop.

They are Unicode's noncharacters, which are set aside for such use.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from core.media.loader import find_media
from core.media.picture import Picture
from core.media.sections import Piece, counted
from core.request.errors import MediaError
from core.request.request import Attachment

RAISED = "\ufdd0{}\ufdd1"
LOWERED = "\ufdd2{}\ufdd3"
STRUCK = "\ufdd4{}\ufdd5"
NEW_SECTION = "\ufdd6"  # a slide or a sheet begins
MIN_SIDE = 48  # pixels; a smaller picture is a bullet or an icon
_NEIGHBOURS = re.compile("\ufdd1\ufdd0|\ufdd3\ufdd2|\ufdd5\ufdd4")
_WRITTEN = str.maketrans(dict(zip("\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4\ufdd5", "^( ) _( ) ~~ ~~".split(), strict=True)))  # noqa: SIM905
_STAND_IN = re.compile("\ufdd7([0-9]{1,9})\ufdd8")

# These fonts show other signs than the letters that are typed in them.
_SYMBOL_LOW = " !∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼"
_SYMBOL_HIGH = "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑⎛⎜⎝⎡⎢⎣⎧⎨⎩⎪ ⟩∫⌠⎮⌡⎞⎟⎠⎤⎥⎦⎫⎬⎭"
_SYMBOL = dict([*enumerate(_SYMBOL_LOW, 0x20), *enumerate(_SYMBOL_HIGH, 0xA0)])
_WINGDINGS = b" (*CDJKLlnopqrux\x9f\xa1\xa7\xa8\xab\xd8\xdf\xe0\xe1\xe2\xe7\xe8\xe9\xea\xf0\xfb\xfc\xfd\xfe"
_DINGBATS = {
    "wingdings": dict(zip(_WINGDINGS, " ☎✉👍👎☺😐☹●■☐☐☐☐◆☒•○▪☐★➢←→↑↓←→↑↓⇨✗✓☒☑", strict=True)),
    "wingdings 2": dict(zip(b" OPQRST\xa3", " ✗✓☒☑☒☒☐", strict=True)),
    "wingdings 3": {},
    "webdings": dict(zip(b" acr", " ✓☐✗", strict=True)),
}


def in_font(text: str, font: str | None) -> str:
    """Returns what the font shows for the text. Programs store such letters as they are typed, or from U+F000."""
    name = (font or "").strip("'\" ").lower()
    signs = _SYMBOL if name == "symbol" else _DINGBATS.get(name)
    if signs is None:
        return text
    return re.sub("[!-\xff\uf020-\uf0ff]", lambda sign: signs.get(ord(sign[0]) & 0xFF, "\ufffd"), text)


def marked(text: str, mark: str | None) -> str:
    """Spaces stay outside the mark."""
    words = text.strip()
    return text.replace(words, mark.format(words), 1) if mark and words else text


def written(text: str) -> str:
    """Returns the text with its marks as the model gets them: `10^(6)`, `H_(2)O`, `~~120~~`."""
    return _NEIGHBOURS.sub("", text).translate(_WRITTEN)


@dataclass
class Inserts:
    """What stands in a document besides its running text: pictures, charts, other files, and word of what is lost."""

    name: str
    read: Callable[[Attachment], Sequence[Piece]]  # a file inside this one
    letters: dict[int, str] = field(default_factory=dict)  # what those stand for that a doc was given as marks
    _waiting: list[Sequence[Piece]] = field(default_factory=list)
    _pictures: dict[bytes, Piece] = field(default_factory=dict)
    _lost: Counter[str] = field(default_factory=Counter)

    def stand_in(self, *pieces: Piece) -> str:
        """Returns a mark that `pieces_of` replaces."""
        self._waiting.append(pieces)
        return f"\ufdd7{len(self._waiting) - 1}\ufdd8"

    def pieces_of(self, text: str) -> Iterator[Piece]:
        """Each stand-in is replaced once, so that a file cannot multiply one."""
        for place, part in enumerate(_STAND_IN.split(text.translate(self.letters))):
            if place % 2 == 0:
                yield written(part)
            elif int(part) < len(self._waiting):
                pieces, self._waiting[int(part)] = self._waiting[int(part)], ()
                yield from (written(piece) if isinstance(piece, str) else piece for piece in pieces)

    def without_stand_ins(self, text: str) -> str:
        return written(_STAND_IN.sub("", text).translate(self.letters))

    def lost(self, noun: str) -> str:
        """Returns the words that stand in its place."""
        self._lost[noun] += 1
        return f"(left out: {noun})"

    def picture(self, data: bytes) -> Piece:
        """Returns an embedded picture, or words in its place. One that is used again, as a logo is, is shown once."""
        if data in self._pictures:
            return "(a picture that is used earlier too)" if self._pictures[data] else ""
        picture = Attachment(data, f"picture {len(self._pictures) + 1} of {self.name}")
        try:
            media = find_media(picture)
        except MediaError:
            media = None
        if media is None:
            return self.lost("EMF, WMF, SVG or damaged picture" if data else "linked picture")
        is_icon = isinstance(media, Picture) and max(media.size) < MIN_SIDE
        self._pictures[data] = "" if is_icon else picture
        return self._pictures[data]

    def file(self, data: bytes, name: str, noun: str) -> Sequence[Piece]:
        try:
            return ["\n", *self.read(Attachment(data, name))]
        except MediaError:
            return [self.lost(noun)]

    def notes(self) -> list[str]:
        listed = ", ".join(counted(count, noun) for noun, count in self._lost.items())
        cure = "attach each by itself" if "attachment" in self._lost else "save it as a PDF"
        return [f"Left out of {self.name}: {listed}. To show those, {cure}."] if listed else []
