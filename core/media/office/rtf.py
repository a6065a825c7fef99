"""Mark in an RTF file what anydoc would pass over."""

import re
from typing import NamedTuple

from core.media.office.marks import LOWERED, RAISED, Inserts, in_font

_TOKEN = re.compile(
    r"(?P<text>(?:[^\\{}]++|\\'..|\\u-?\d+ ?|\\[\\{}~_-])++)|\\(?P<word>[a-zA-Z]+)(?P<number>-?\d{1,10})? ?|\\?.",
    re.DOTALL,
)
_LETTER = re.compile(r"\\u(-?\d+) ?(?:\\'..|[^\\])?|\\'([0-9a-fA-F]{2})|\\?([^\r\n])")
_SIGN_FONT = re.compile(r"\\f(\d+)(?:[^;{}]|\{[^{}]*\}){0,200}?(?<=[ }])(Symbol|Wingdings(?: \d)?|Webdings) ?[;{]")
MAX_DEPTH = 500  # of groups
_NO_TEXT = ("pict", "objdata", "fldinst", "fonttbl", "stylesheet", "listtable", "listtext", "pntext", "pn")
_LABELS = {f"{kind}{pages}": f"{kind.title()}: " for kind in ("header", "footer") for pages in ("", "l", "r", "f")}


class _Look(NamedTuple):
    mark: str = "{}"
    font: str | None = None
    is_hidden: bool = False
    is_deleted: bool = False
    is_text: bool = True
    closing: str = ""  # ends its group


def marked_rtf(data: bytes, inserts: Inserts) -> bytes:
    source = data.decode("latin-1").replace("{\\*\\annotation", "{\\annotation")
    fonts = {int(number): name for number, name in _SIGN_FONT.findall(source[:200_000])}
    looks = [_Look()]
    output: list[str] = []
    place = 0
    while token := _TOKEN.match(source, place):
        place = token.end()
        text, word, number = token[0], token["word"], int(token["number"] or 1)
        if text == "{":
            looks.append(looks[-1]._replace(closing="") if looks[-1].closing else looks[-1])
            if len(looks) > MAX_DEPTH:
                raise RecursionError
        elif text == "}":
            text = looks[-1].closing + text
            del looks[max(len(looks) - 1, 1) :]
        elif token["text"]:
            text = _shown(text, looks[-1])
        elif word == "bin":
            text += source[place : (place := place + max(number, 0))]
        elif word == "annotation":
            text, looks[-1] = "\\plain  [Comment: ", _Look(closing="]")
        elif word in ("shp", "do") and (start := len(output) - 1 - (output[-1] == "\\*")) > 0 and output[start] == "{":
            output.insert(start, _escaped(inserts.lost("drawing")))
        elif word in _LABELS:
            text = f"\\par {_LABELS[word]}"
        elif word:
            looks[-1] = _after(word, number, looks[-1], fonts)
            text = text.replace("striked", "strike")
        output.append(text)
    if len(looks) > 1:
        raise EOFError
    return "".join(output).encode("latin-1")


def _after(word: str, number: int, look: _Look, fonts: dict[int, str]) -> _Look:
    match word:
        case "super" | "up" if number:
            return look._replace(mark=RAISED)
        case "sub" | "dn" if number:
            return look._replace(mark=LOWERED)
        case "nosupersub" | "super" | "sub" | "up" | "dn":
            return look._replace(mark="{}")
        case "v":
            return look._replace(is_hidden=bool(number))
        case "deleted":
            return look._replace(is_deleted=bool(number))
        case "f":
            return look._replace(font=fonts.get(number))
        case "plain":
            return _Look(is_text=look.is_text, closing=look.closing)
    return look._replace(is_text=False) if word in _NO_TEXT else look


def _shown(text: str, look: _Look) -> str:
    if not look.is_text or look == _Look() or not text.strip():
        return text
    if look.is_hidden or look.is_deleted:
        return ""
    if look.font:
        letters = (
            chr(int(wide) & 0xFFFF) if wide else chr(int(code, 16)) if code else plain
            for wide, code, plain in _LETTER.findall(text)
        )
        text = _escaped(in_font("".join(letters), look.font))
    before, after = map(_escaped, look.mark.split("{}"))
    return before + text + after


def _escaped(text: str) -> str:
    return (
        "{\\uc0 " + "".join(f"\\u{unit} " for unit in memoryview(text.encode("utf-16-le", "replace")).cast("h")) + "}"
    )
