"""Text on its way in from a file."""

import codecs
from contextlib import suppress

import chardet

from core.request.attachment import Attachment
from core.request.errors import MediaError

MAX_TEXT_BYTES = 10_000_000
# What Windows, Excel and editors write. Other code pages must be named, since bytes cannot tell them from these:
# Central Europe's has Ł where Western Europe's has £.
_DETECTED = (
    "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32",
    "cp1252", "cp1251", "gb18030", "big5", "cp932", "cp949",
)  # fmt: skip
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
_NOT_FOR_FILES = ("idna", "punycode", "unicode-escape", "raw-unicode-escape")


def encoding_of(data: bytes) -> str:
    """The likeliest encoding. The library names none for bytes that begin as some format does, as "BMI" does."""
    return chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_DETECTED)["encoding"] or "utf-8"


def check_encoding(name: str) -> None:
    with suppress(LookupError, ValueError):
        if codecs.lookup(name).name not in _NOT_FOR_FILES and "a".encode(name):
            return
    raise MediaError(f"{name!r} is not a text encoding: name one such as utf-8, windows-1250 or shift_jis.")


def decoded(data: bytes, encoding: str | None = None) -> str | None:
    """The text with plain line ends, or None if the bytes are not text in that encoding, or in the likeliest."""
    try:
        text = data.decode(encoding or encoding_of(data))
    except UnicodeError:
        return None
    return None if "\0" in text else text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(attachment: Attachment) -> tuple[str, str]:
    """Returns a text file's text, and the encoding in which it was read."""
    name = attachment.name
    with attachment.open() as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        most = f"{MAX_TEXT_BYTES // 10**6} MB"
        raise MediaError(
            f"{name} is no picture, video, sound or document, and over {most}: attach the text that matters."
        )
    if attachment.encoding:
        check_encoding(attachment.encoding)
    encoding = attachment.encoding or encoding_of(data)
    text = decoded(data, encoding)
    if text is None and attachment.encoding:
        raise MediaError(f"{name} is not text in {encoding}: name another encoding, or none.")
    if text is None:
        raise MediaError(f"{name} is not a file that Mull can read: save it as a PDF, docx, xlsx, pptx or plain text.")
    return text, encoding
