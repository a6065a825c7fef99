"""docx, xlsx and pptx, as LibreOffice writes them."""

import contextlib
import csv
import datetime as dt
import io
import zipfile
from random import Random

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core import Attachment
from core.media.documents import contents_of, in_words, parts_of
from core.media.loader import open_media
from core.media.office.number_formats import shown
from core.request.errors import MediaError
from tests.toy import DOCUMENTS


def attached(name, **choices):
    return Attachment(DOCUMENTS / name, name, **choices)


def changed(name, change):
    """The file, with `change(part, data)` in place of each part."""
    with zipfile.ZipFile(DOCUMENTS / name) as old, zipfile.ZipFile(file := io.BytesIO(), "w", 8) as new:
        for part in old.namelist():
            new.writestr(part, change(part, old.read(part)))
    return Attachment(file.getvalue(), name)


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(file := io.BytesIO())
    return Attachment(file.getvalue(), "a.xlsx")


def test_a_docx_has_its_changes_accepted_and_its_tables_pictures_and_comments():
    before, picture, after = parts_of(attached("report.docx"))
    assert "# Harbour report\n\nThe pier reopens in June, with 10[A1]^(2) berths.\n\n1. Dredge\n2. Paint\n" in before
    assert "| Month | Paid out | Paid in |\n| May | 250.00 |  |\n|  |  | 250.00 |\n| Nothing else |  | 0.00 |" in before
    assert "March" not in before and before.endswith("The buoy:\n\n")
    assert open_media(picture).size == (320, 256)
    assert "Check this figure." in after and "Footer: Confidential" in after
    assert not contents_of(attached("report.docx")).notes


def test_an_xlsx_has_every_sheet_as_it_is_shown():
    text = contents_of(attached("fees.xlsx")).text
    assert "| 2 | Gull | 1 Mar 2026 | £1,234.50 | 25.6% |\n| 3 | Tern \\| 2 | 24 Dec 2026 |  | 50.0% |" in text
    assert "| 4 | Total |  | £2,469.00 |  |" in text
    assert "sheet “Old” (hidden)\n|  | C |\n| 5 | Secret |" in text
    assert "Chart (bar): Shares" in text and "Comment on A2: Paid late." in text
    assert "Gull" not in contents_of(attached("fees.xlsx", pages=(2,))).text


def test_a_pptx_has_its_slides_in_order_with_notes_charts_and_pictures():
    text, picture, _ = parts_of(attached("regatta.pptx"))
    assert text.startswith("File: regatta.pptx, slide 1 of 3\n# Regatta\nRowing\nSailing\nNotes: Mention the kettle.")
    assert "|  | 2025 | 2026 |\n| Boats | 12 | 19 |\n\n| Race | Start |\n| Rowing | 10:00 |" in text
    assert text.endswith("slide 3 of 3\n") and open_media(picture).size == (320, 256)


def test_numbers_and_dates_are_shown_as_libreoffice_shows_them():
    rows = openpyxl.load_workbook(DOCUMENTS / "formats.xlsx").active.iter_rows()
    with (DOCUMENTS / "formats.csv").open(encoding="utf-8") as file:
        pairs = [
            pair for row, texts in zip(rows, csv.reader(file), strict=True) for pair in zip(row, texts, strict=True)
        ]
    ours = [shown(cell.value, cell.number_format) for cell, text in pairs if text]
    assert len(ours) > 190 and ours == [" ".join(text.split()) for _, text in pairs if text]


@given(
    st.floats() | st.integers() | st.datetimes() | st.times() | st.timedeltas(dt.timedelta(-9999), dt.timedelta(9999)),
    st.text('0#?.,;%/"\\[]$-_*@ Eeymdhs+AMPG<1', max_size=14),
)
def test_any_number_format_gives_text(value, number_format):
    assert isinstance(shown(value, number_format), str)


def test_a_formula_without_a_value_is_given_as_it_is_written():
    contents = contents_of(workbook([2, "=A1*3"]))
    assert "| 1 | 2 | =A1*3 |" in contents.text and "never calculated" in contents.notes[0]


def test_each_part_of_a_long_sheet_has_its_headings():
    book = workbook(["Name"], *([f"boat {number}"] for number in range(2, 451)))
    text = contents_of(book.but(pages=(3,))).text
    assert "rows 401–450\n|  | A |\n| 1 | Name |\n| 401 | boat 401 |" in text


def test_what_is_lost_is_noted():
    def change(part, data):
        equation = b"<m:oMath></m:oMath>"
        if part == "word/document.xml":
            return data.replace(b"<w:document ", b'<w:document xmlns:m="m" ').replace(
                b"</w:p>", equation + b"</w:p>", 1
            )
        return b"no picture" if "media/" in part else data

    (note,) = contents_of(changed("report.docx", change)).notes
    assert note.startswith("Left out of report.docx: 1 EMF, WMF or damaged picture, 1 equation.")


def test_a_model_that_cannot_see_gets_the_text_and_a_note():
    file = in_words(attached("regatta.pptx"))
    (text,) = parts_of(file)
    assert "slide 3 of 3\n(a picture, which is left out)" in text
    assert "does not see the pictures or layout on slide 3" in contents_of(file).notes[0]


def test_an_entity_cannot_read_a_file(tmp_path):
    (secret := tmp_path / "secret").write_text("hunter2")
    declaration = f'?><!DOCTYPE a [<!ENTITY x SYSTEM "{secret.as_uri()}">]>'.encode()
    for name, word in (("report.docx", b"Confidential"), ("regatta.pptx", b"Sailing"), ("fees.xlsx", b"Gull")):
        file = changed(name, lambda _, data, word=word: data.replace(b"?>", declaration, 1).replace(word, b"&x;"))
        with contextlib.suppress(MediaError):
            assert "hunter2" not in contents_of(file).text


OLE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Attachment(OLE + "EncryptedPackage".encode("utf-16-le"), "a.xlsx"), "locked with a password"),
        (lambda: Attachment(OLE, "a.doc"), "old Office format"),
        (lambda: Attachment((DOCUMENTS / "report.docx").read_bytes()[:9000], "a.docx"), "cut off or damaged"),
        (lambda: changed("regatta.pptx", lambda part, data: data[:-9] if "slide2" in part else data), "damaged"),
        (lambda: changed("report.docx", lambda part, data: data + bytes(21_000_000 * ("footer1.x" in part))), "20 MB"),
        (lambda: changed("fees.xlsx", lambda part, data: data + b"</c>" * 500_001 * ("sheet1" in part)), "0 cells"),
        (lambda: attached("regatta.pptx", pages=(4,)), "has no slide 4: it has 3"),
        (workbook, "has no text and no picture"),
    ],
)
def test_a_wrong_file_is_named(make, message):
    with pytest.raises(MediaError, match=message):
        contents_of(make())


@settings(max_examples=15)
@given(st.sampled_from(["report.docx", "fees.xlsx", "regatta.pptx"]), st.integers())
def test_a_damaged_file_gives_text_or_a_message(name, seed):
    random = Random(seed)

    def change(_, data):
        cut = random.randrange(len(data))
        return data[:cut] + data[cut + random.randrange(9) :] if random.random() < 0.1 else data

    with contextlib.suppress(MediaError):
        assert contents_of(changed(name, change)).text.startswith(f"File: {name}")
