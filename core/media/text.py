"""Text on its way in from a file."""

import codecs
import re
from contextlib import suppress

import chardet

from core.request.errors import MediaError
from core.request.request import Attachment

MAX_TEXT_BYTES = 10_000_000
# A few signs among ASCII fit many code pages about equally: Central Europe's has Ł where Western Europe's has £.
_HEAD_START = {"Windows-1252": 0.04}
USUAL_ENCODINGS = {
    "windows-1252": "Western European",
    "windows-1250": "Central European",
    "windows-1257": "Baltic",
    "windows-1251": "Cyrillic",
    "windows-1253": "Greek",
    "windows-1254": "Turkish",
    "windows-1255": "Hebrew",
    "windows-1256": "Arabic",
    "windows-1258": "Vietnamese",
    "cp874": "Thai",
    "gb18030": "Chinese, simplified",
    "big5": "Chinese, traditional",
    "cp932": "Japanese",
    "cp949": "Korean",
    "mac-roman": "Western European, Mac",
}
_WIDE = re.compile("[^\0-\x7f\ufffd]")
_BINARY = re.compile(rb"^\xff\xfe|^\xfe\xff|[\x01-\x08\x0e-\x19]")  # or UTF-16
_NOT_FOR_FILES = ("idna", "punycode", "unicode-escape", "raw-unicode-escape")


def encoding_of(data: bytes) -> str:
    """The likeliest encoding. The library would take a stray byte in UTF-8 as proof of a code page."""
    text = data.decode(errors="replace")
    if _WIDE.search(text) and _is_sound(text) and "\0" not in text:
        return "utf-8"
    era = chardet.EncodingEra.MODERN_WEB
    guesses = chardet.detect_all(data, ignore_threshold=True, encoding_era=era, max_bytes=len(data) + 1)
    best = max(guesses, key=lambda guess: guess["confidence"] + _HEAD_START.get(guess["encoding"] or "", 0))
    return best["encoding"] or "windows-1252"


def _unpadded(data: bytes) -> bytes:
    """Without the few NULs that an export may leave in what is plainly text."""
    is_padded = 0 < data.count(b"\0") <= max(len(data) // 20, 1) and not _BINARY.search(data)
    return data.replace(b"\0", b"") if is_padded else data


def _is_sound(text: str) -> bool:
    """Whether no more of it failed to decode than a cut or a stray byte explains."""
    marks = text.removesuffix("\ufffd").count("\ufffd")
    return not marks or marks <= (_WIDE.subn("", text)[1] + 9) // 10


def check_encoding(name: str) -> None:
    with suppress(LookupError, ValueError):
        if codecs.lookup(name).name not in _NOT_FOR_FILES and "a".encode(name):
            return
    raise MediaError(f"{name!r} is not a text encoding: name one such as utf-8, windows-1250 or shift_jis.")


def decoded(data: bytes, encoding: str | None = None) -> str | None:
    """The text with plain line ends, or None if the bytes are not text in that encoding, or in the likeliest."""
    data = _unpadded(data)
    try:
        text = data.decode(encoding or encoding_of(data), "replace")
    except LookupError:
        return decoded(data)
    is_text = "\0" not in text and (_is_sound(text) or text.count("\ufffd") == data.count("\ufffd".encode()))
    return None if not is_text else text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(attachment: Attachment) -> tuple[str, str]:
    """Returns a text file's text, and the encoding in which it was read."""
    name = attachment.name
    with attachment.open() as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        most = f"{MAX_TEXT_BYTES // 10**6} MB"
        raise MediaError(
            f"{name} is no picture, video, sound or document, and over {most}: cut out the text that matters."
        )
    if attachment.encoding:
        check_encoding(attachment.encoding)
    encoding = attachment.encoding or encoding_of(_unpadded(data))
    text = decoded(data, encoding)
    if text is None and attachment.encoding:
        raise MediaError(f"{name} is not text in {encoding}: name another encoding, or none.")
    if text is None:
        raise MediaError(f"{name} is not a file that Mull can read: save it as a PDF, an Office file or plain text.")
    return text, encoding
