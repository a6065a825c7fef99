"""Mark in a doc what anydoc would pass over. Nothing can be inserted, so a letter is swapped for one that is unused."""

import io
import re
import struct
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import olefile

from core.media.office.marks import LOWERED, RAISED, STRUCK, Inserts, in_font, marked
from core.media.office.package import locked
from core.request.errors import MediaError

WORD_97 = b"\xec\xa5"
PAGE = 512  # bytes, of a list of formats
# The stories, in the order of their lengths in the file's header. Those without a label are read by anydoc.
_STORIES = ("", "", "Header or footer", "", "Comment", "", "Text box", "Header or footer")
_IS_NARROW = 1 << 30
_FIELD_CODE = re.compile("\x13[^\x13\x14\x15]*")
_LOST = {"\x08": "drawing", "\x13 EMBED ": "embedded object"}
_NOTHING = "\x1f"  # an optional hyphen
_DELETED, _HIDDEN, _SHIFT, _DOUBLY_STRUCK, _FONT, _SYMBOL = 0x0800, 0x083C, 0x2A48, 0x2A53, 0x4A4F, 0x6A09


class _Piece(NamedTuple):
    """A stretch of the text, in the main stream."""

    start: int
    end: int
    width: int  # of a letter

    @property
    def encoding(self) -> str:
        return "cp1252" if self.width == 1 else "utf-16-le"


def marked_doc(data: bytes, inserts: Inserts) -> tuple[bytes, list[str]]:
    """Returns the file, and its headers, comments and text boxes."""
    with olefile.OleFileIO(file := io.BytesIO(data), write_mode=True) as streams:
        main = bytearray(streams.openstream("WordDocument").read())
        if not main.startswith(WORD_97):
            raise MediaError(f"{inserts.name} is from Word 95 or earlier: open it, and save it as docx.")
        if main[0x0B] & 1:
            raise locked(inserts.name)
        table = streams.openstream(f"{main[0x0B] >> 1 & 1}Table").read()
        pieces = list(_pieces(main, table))
        inserts.letters.update(_swap_letters(main, table, pieces))
        main[0x06:0x08], main[0x0B] = b"\x09\x04", main[0x0B] & ~0x40  # so that anydoc reads narrow text as cp1252
        streams.write_stream("WordDocument", bytes(main))
    text = _text(main, pieces)
    lost = [f"{inserts.lost(noun)}\n" for mark, noun in _LOST.items() if mark in text]
    return file.getvalue(), [*_side_texts(main, text), *lost]


def _pieces(main: bytearray, table: bytes) -> Iterator[_Piece]:
    (place,) = struct.unpack_from("<I", main, 0x1A2)
    while table[place] == 1:  # formatting
        place += 3 + struct.unpack_from("<H", table, place + 1)[0]
    count = struct.unpack_from("<I", table, place + 1)[0] // 12
    bounds = struct.unpack_from(f"<{count + 1}I", table, place + 5)
    if bounds[-1] > len(main) or list(bounds) != sorted(bounds):
        raise ValueError("its pieces overlap")
    for number, (first, stop) in enumerate(pairwise(bounds)):
        (offset,) = struct.unpack_from("<I", table, place + 11 + 4 * count + 8 * number)
        start, width = ((offset - _IS_NARROW) // 2, 1) if offset & _IS_NARROW else (offset, 2)
        yield _Piece(start, start + width * (stop - first), width)


def _text(main: bytearray, pieces: list[_Piece]) -> str:
    """Each half of an emoji is a letter, as in the file's counts."""
    narrow = (main[start:end].decode("cp1252", "replace") if width == 1 else None for start, end, width in pieces)
    wide = (memoryview(main[piece.start : piece.end]) for piece in pieces)
    return "".join(text or "".join(map(chr, units.cast("H"))) for text, units in zip(narrow, wide, strict=True))


def _side_texts(main: bytearray, text: str) -> Iterator[str]:
    ends = accumulate(struct.unpack_from("<8I", main, 0x4C), initial=0)
    for label, (start, end) in zip(_STORIES, pairwise(ends), strict=True):
        story = text[start:end].encode("utf-16", "surrogatepass").decode("utf-16", "replace") if label else ""
        for paragraph in dict.fromkeys(_FIELD_CODE.sub("", story).replace(_NOTHING, "").split("\r")):
            if words := " ".join(re.sub("[\0-\x1f]", " ", paragraph).split()):
                yield f"{label}: {words}\n"


def _swap_letters(main: bytearray, table: bytes, pieces: list[_Piece]) -> dict[int, str]:
    """Returns what each new letter stands for."""
    unused = sorted(set(map(chr, range(0xA1, 0x100))) - {"\xad", *_text(main, pieces)})
    swaps: dict[str, str] = {}
    fonts = dict(enumerate(_fonts(main, table)))
    pieces = sorted(pieces)
    for start, end, look in _runs(main, table):
        font = fonts.get(int.from_bytes(look.get(_SYMBOL, look.get(_FONT, b"\xff\xff"))[:2], "little"))
        is_gone = any(look.get(code, b"\0")[0] & 1 for code in (_DELETED, _HIDDEN))
        mark = {b"\1": RAISED, b"\2": LOWERED}.get(look.get(_SHIFT, b""), STRUCK * (look.get(_DOUBLY_STRUCK) == b"\1"))
        if not (is_gone or mark or in_font("m", font) != "m"):
            continue
        for piece in pieces[bisect_right(pieces, start, key=lambda piece: piece.end) : bisect_right(pieces, (end,))]:
            for place in range(max(start, piece.start), min(end, piece.end), piece.width):
                letter = main[place : place + piece.width].decode(piece.encoding, "replace")
                if letter < " " and not (is_gone and letter == "\r"):
                    continue
                typed = look[_SYMBOL][2:].decode("utf-16-le", "replace") if _SYMBOL in look else letter
                shown = marked(in_font(typed, font), mark)
                if not is_gone and shown not in swaps and unused:
                    swaps[shown] = unused.pop()
                if new := _NOTHING if is_gone else swaps.get(shown):
                    main[place : place + piece.width] = new.encode(piece.encoding)
    return {ord(letter): shown for shown, letter in swaps.items()}


def _fonts(main: bytearray, table: bytes) -> Iterator[str]:
    start, size = struct.unpack_from("<II", main, 0x112)
    place = start + 4
    while place < start + size:
        yield table[place + 40 : (place := place + 1 + table[place])].decode("utf-16-le", "replace").partition("\0")[0]


def _runs(main: bytearray, table: bytes) -> Iterator[tuple[int, int, dict[int, bytes]]]:
    """Yields where each run of letters begins and ends, and its properties by their codes."""
    start, size = struct.unpack_from("<II", main, 0xFA)
    count = size // 8
    reached = 0
    for number in struct.unpack_from(f"<{count}I", table, start + 4 * (count + 1)):
        page = bytes(main[number * PAGE : (number + 1) * PAGE])
        bounds = struct.unpack_from(f"<{page[-1] + 1}I", page)
        for run, (first, stop) in enumerate(pairwise(bounds)):
            if (place := 2 * page[4 * len(bounds) + run]) and first >= reached:
                yield first, (reached := stop), dict(_properties(page[place + 1 : place + 1 + page[place]]))


def _properties(data: bytes) -> Iterator[tuple[int, bytes]]:
    while len(data) > 2:
        code = int.from_bytes(data[:2], "little")
        size = (1, 1, 2, 4, 2, 2, 1 + data[2], 3)[code >> 13]
        yield code, data[2 : 2 + size]
        data = data[2 + size :]
