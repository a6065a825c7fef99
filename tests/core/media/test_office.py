"""docx, xlsx and pptx, as LibreOffice writes them."""

import contextlib
import csv
import datetime as dt
import io
import re
from random import Random

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core import Attachment
from core.media.documents import contents_of, in_words, parts_of
from core.media.loader import open_media
from core.media.office.charts import chart_text
from core.media.office.number_formats import shown
from core.media.office.package import parsed
from core.request.errors import MediaError
from tests.support.offices import attached, changed
from tests.support.toy import DOCUMENTS

pytestmark = pytest.mark.unit


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(file := io.BytesIO())
    return Attachment(file.getvalue(), "a.xlsx")


def test_a_docx_has_its_changes_accepted_and_its_tables_pictures_and_comments():
    before, picture, after = parts_of(attached("report.docx"))
    assert "# Harbour report\n\nThe pier reopens in June, with 10^(2) berths. [Comment: Check this figure.]\n" in before
    assert "\n1. Dredge\n2. Paint\n" in before
    assert (
        "| Month | Paid out | Paid in |\n| May | 250.00 |  |\n| May |  | 250.00 |\n| Nothing else |  | 0.00 |" in before
    )
    assert "March" not in before and before.endswith("The buoy:\n\n")
    assert open_media(picture).size == (320, 256)
    assert "Footer: Confidential" in after
    assert not contents_of(attached("report.docx")).notes


def test_an_xlsx_has_every_sheet_as_it_is_shown():
    text = contents_of(attached("fees.xlsx")).text
    assert "| 2 | Gull [Comment: Paid late.] | 1 Mar 2026 | £1,234.50 | 25.6% |\n" in text
    assert "| 3 | Tern \\| 2 | 24 Dec 2026 |  | 50.0% |" in text
    assert "| 4 | Total |  | £2,469.00 |  |" in text
    assert "sheet “Old” (hidden)\n|  | C |\n| 5 | Secret |" in text
    assert "Chart (bar): Shares" in text
    assert "Gull" not in contents_of(attached("fees.xlsx", pages=(2,))).text


def test_a_pptx_has_its_slides_in_order_with_notes_charts_and_pictures():
    text, picture, _ = parts_of(attached("regatta.pptx"))
    assert text.startswith(
        "File: regatta.pptx, slide 1 of 3\n## Regatta\n\n- Rowing\n- Sailing\n\nNotes: Mention the kettle."
    )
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


def test_what_is_lost_is_told_to_the_user_and_to_the_model_where_it_stood():
    contents = contents_of(changed("report.docx", lambda part, data: b"no picture" if "media/" in part else data))
    assert "The buoy:\n\n(left out: EMF, WMF, SVG or damaged picture)" in contents.text
    assert contents.notes[0].startswith("Left out of report.docx: 1 EMF, WMF, SVG or damaged picture.")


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


def old(name, before, after):
    return Attachment((DOCUMENTS / name).read_bytes().replace(before, after, 1), name)


STREAMS = ["WordDocument".encode("utf-16-le") + bytes(8), "EncryptedPackage".encode("utf-16-le")]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: old("report.doc", STREAMS[0] + bytes(32) + b"\x1a", STREAMS[1] + bytes(32) + b"\x22"),
            "locked with a password",
        ),
        (lambda: old("report.doc", b"\xec\xa5", b"\xdc\xa5"), "Word 95 or earlier"),
        (lambda: Attachment((DOCUMENTS / "report.doc").read_bytes()[:600], "a.doc"), "cut off or damaged"),
        (lambda: Attachment(rb"{\rtf1 {\b Cut", "a.rtf"), "cut off or damaged"),
        (lambda: Attachment((DOCUMENTS / "report.docx").read_bytes()[:9000], "a.docx"), "cut off or damaged"),
        (lambda: changed("regatta.pptx", lambda part, data: data[:-9] if "slide2" in part else data), "damaged"),
        (lambda: changed("report.docx", lambda part, data: data + bytes(21_000_000 * ("footer1.x" in part))), "20 MB"),
        (lambda: changed("fees.xlsx", lambda part, data: data + b"</c>" * 500_001 * ("sheet1" in part)), "0 cells"),
        (lambda: changed("fees.xlsx", lambda part, data: data + b"<c />" * 2_000_001 * ("sheet1" in part)), "0 cells"),
        (lambda: attached("regatta.pptx", pages=(4,)), "has no slide 4: it has 3"),
        (workbook, "has no text and no picture"),
    ],
)
def test_a_wrong_file_is_named(make, message):
    with pytest.raises(MediaError, match=message):
        contents_of(make())


@settings(max_examples=30)
@given(
    st.sampled_from(["report.docx", "fees.xlsx", "regatta.pptx", "report.odt", "fees.ods", "report.epub"]),
    st.integers(),
)
def test_a_damaged_file_gives_text_or_a_message(name, seed):
    random = Random(seed)

    def change(_, data):
        cut = random.randrange(len(data) + 1)
        return data[:cut] + data[cut + random.randrange(9) :] if random.random() < 0.1 else data

    with contextlib.suppress(MediaError):
        assert contents_of(changed(name, change)).text.startswith(f"File: {name}")


def docx_with(body, numbering=b""):
    def change(part, data):
        if part == "word/numbering.xml":
            return data.replace(b"<w:abstractNum ", numbering + b"<w:abstractNum ", 1)
        return data.replace(b"<w:body>", b"<w:body>" + body) if part == "word/document.xml" else data

    return contents_of(changed("report.docx", change)).text


def run(text):
    return b"<w:r><w:t>%s</w:t></w:r>" % text


def test_fields_ruby_breaks_and_inner_tables_keep_their_words():
    def table(*rows):
        cells = [b"".join(b"<w:tc>%s</w:tc>" % cell for cell in row) for row in rows]
        return b"<w:tbl>%s</w:tbl>" % b"".join(b"<w:tr>%s</w:tr>" % row for row in cells)

    a, b, empty = (b"<w:p>%s</w:p>" % run(text) for text in (b"a", b"b", b""))
    field = b'<w:fldSimple w:instr="DATE">%s</w:fldSimple>' % run(b"1 May")
    ruby = b"<w:r><w:ruby><w:rt>%s</w:rt><w:rubyBase>%s</w:rubyBase></w:ruby></w:r>" % (run(b"aid"), run(b"base"))
    breaks = b'<w:r><w:cr/><w:t>1</w:t><w:br w:type="page"/><w:t>2</w:t></w:r>'
    text = docx_with(b"<w:p>%s</w:p>%s" % (field + ruby + breaks, table([table([a, empty], [empty, b])])))
    assert "1 Maybase\n1\n2\n" in text and "| [a; ] [; b] |" in text


def test_clauses_have_the_numbers_that_word_shows():
    level = b'<w:lvl w:ilvl="%d"><w:start w:val="%d"/><w:numFmt w:val="%s"/><w:lvlText w:val="%s"/></w:lvl>'
    levels = [(0, 4, b"upperRoman", b"Part %1"), (1, 1, b"decimal", b"%1.%2"), (2, 1, b"lowerLetter", b"(%3)")]
    rules = b'<w:abstractNum w:abstractNumId="90">%s</w:abstractNum>' % b"".join(level % rule for rule in levels)
    rules += b'<w:num w:numId="90"><w:abstractNumId w:val="90"/></w:num><w:num w:numId="91">'
    rules += (
        b'<w:abstractNumId w:val="90"/><w:lvlOverride w:ilvl="0"><w:startOverride w:val="1"/></w:lvlOverride></w:num>'
    )
    clause = b'<w:p><w:pPr><w:numPr><w:ilvl w:val="%d"/><w:numId w:val="%d"/></w:numPr></w:pPr>%s</w:p><w:p>%s</w:p>'
    places = [(0, 90), (1, 90), (2, 90), (2, 90), (1, 90), (2, 90), (0, 90), (0, 91), (0, 91)]
    text = docx_with(b"".join(clause % (*place, run(b"!"), run(b"between")) for place in places), rules)
    labels = [line.strip(" !") for line in text.splitlines() if line.endswith("!")]
    assert labels == ["Part IV", "IV.1", "(a)", "(b)", "IV.2", "(a)", "Part V", "Part I", "Part II"]


def test_a_formula_that_gave_an_empty_text_is_empty_and_hidden_rows_are_noted():
    row = b'<row r="9" hidden="1"><c r="A9" t="str"><f>IF(1,"")</f><v></v></c><c r="B9"><v>7</v></c></row></sheetData>'
    contents = contents_of(changed("fees.xlsx", lambda part, data: data.replace(b"</sheetData>", row)))
    assert "| 9 (hidden) |  | 7 |" in contents.text
    assert list(contents.notes) == [
        "fees.xlsx has hidden or filtered rows or columns, which the model gets too, marked as hidden."
    ]


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (2_500_000, '[>=1000000]0.0,,"M";[>=1000]0,"K";0', "2.5M"),
        (12, '[>=1000000]0.0,,"M";[>=1000]0,"K";0', "12"),
        (dt.time(10, 29, 59, 800_000), "hh:mm:ss", "10:30:00"),
        (dt.datetime(2026, 3, 1), "[$-411]ggge.m.d", "2026-03-01"),
    ],
)
def test_conditions_rounding_and_other_calendars(value, number_format, text):
    assert shown(value, number_format) == text


def test_a_charts_labels_keep_their_levels_and_its_dates_are_dates():
    def points(*texts):
        return "".join(f'<pt idx="{place}"><v>{text}</v></pt>' for place, text in enumerate(texts) if text)

    levels = f"<cat><lvl>{points('Q4', 'Q1', 'Q2')}</lvl><lvl>{points('2025', '2026')}</lvl></cat>"
    dates = f"<cat><formatCode>mmm yy</formatCode>{points('46082')}</cat>"
    shares = f"<val><formatCode>0%</formatCode>{points('0.25')}</val>"
    text = chart_text(parsed(f"<chart><ser>{levels}</ser><ser>{dates}{shares}</ser></chart>".encode()))
    assert "|  | 2025 Q4 | 2026 Q1 | 2026 Q2 |" in text and "|  | Mar 26 |\n|  | 25% |" in text


def test_a_shape_that_is_stored_twice_is_read_once():
    def change(part, data):
        both = rb"<AlternateContent><Choice>\g<0></Choice><Fallback>\g<0></Fallback></AlternateContent>"
        return re.sub(rb"<p:sp>.*?</p:sp>", both, data) if part.startswith("ppt/slides/s") else data

    assert contents_of(changed("regatta.pptx", change)).text == contents_of(attached("regatta.pptx")).text
