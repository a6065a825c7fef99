"""Office files, made by changing one of ours."""

import gzip
import io
import struct
import zipfile

import xlsxwriter

from core import Attachment
from core.media.documents import contents_of
from tests.support.toy import DOCUMENTS


def attached(name, **choices):
    zipped = DOCUMENTS / f"{name}.gz"
    return Attachment(gzip.decompress(zipped.read_bytes()) if zipped.exists() else DOCUMENTS / name, name, **choices)


def changed(name, change, **added):
    """The file, with `change(part, data)` in place of each part."""
    with zipfile.ZipFile(DOCUMENTS / name) as old, zipfile.ZipFile(file := io.BytesIO(), "w", 8) as new:
        for part in old.namelist():
            new.writestr(part, change(part, old.read(part)))
        for part, data in added.items():
            new.writestr(part, data)
    return Attachment(file.getvalue(), name)


def inserted(name, **insertions):
    """The text of the file, with each insertion before the first of its tag, which is written with _ for :."""

    def change(part, data):
        for tag, markup in insertions.items():
            mark = f"<{tag.replace('_', ':')}".encode()
            if "Layout" not in part and "Master" not in part and part.endswith(".xml"):
                data = data.replace(mark, markup.encode() + mark, 1)
        return data

    return contents_of(changed(name, change)).text


def written_by_xlsxwriter(fill, **options):
    with xlsxwriter.Workbook(file := io.BytesIO(), options) as book:
        fill(book.add_worksheet(), book.add_format)
    return Attachment(file.getvalue(), "a.xlsx")


def outlook_message(texts):
    """A compound file with those properties, by their ids. Each stream fills eight sectors, and so is no small one."""
    entries = b"".join(struct.pack("<HHIQ", 0x1F, key, 6, 4098) for key in texts)
    streams = {"__properties_version1.0": (bytes(32) + entries * 256)[:4096]}
    streams |= {f"__substg1.0_{key:04X}001F": text.ljust(2048).encode("utf-16-le") for key, text in texts.items()}

    def entry(name, kind, right, child, start, size):
        label = name.encode("utf-16-le")
        return struct.pack("<64sHBBiii36xiQ", label, len(label) + 2, kind, 1, -1, right, child, start, size)

    directory = entry("Root Entry", 5, -1, 1, -2, 0)
    chains = [-3, 2, -2]  # the table itself, and two sectors of directory
    for number, name in enumerate(streams, 1):
        directory += entry(name, 2, number + 1 if number < len(streams) else -1, -1, len(chains), 4096)
        chains += [*range(len(chains) + 1, len(chains) + 8), -2]
    header = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(16)
    header += struct.pack("<5H6x10i", 0x3E, 3, 0xFFFE, 9, 6, 0, 1, 1, 0, 4096, -2, 0, -2, 0, 0)
    table = struct.pack(f"<{len(chains)}i", *chains)
    sectors = [header.ljust(512, b"\xff"), table.ljust(512, b"\xff"), directory.ljust(1024, b"\0"), *streams.values()]
    return Attachment(b"".join(sectors), "a.msg")
