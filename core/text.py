"""Text on its way in from a file."""

import chardet

# What Windows, Excel and editors write. Rarer code pages would only be mistaken for these.
_ENCODINGS = (
    "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32",
    "cp1252", "cp1250", "cp1251", "gb18030", "big5", "cp932", "cp949",
)  # fmt: skip


def decoded(data: bytes) -> str | None:
    """With plain line ends; None if the bytes are not text."""
    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    try:
        text = data.decode(encoding or "utf-8")  # the library names none for a text that begins as a format does: "BMI"
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text.replace("\r\n", "\n").replace("\r", "\n")
