"""What plain extraction would distort, in PDFs that Chromium and LibreOffice printed."""

import io
from random import Random

import pypdfium2 as pdfium
import pytest
from PIL import Image

from core import Attachment, Detail
from core.engine.fitting import cost_of, room_in
from core.engine.shares import Shares
from core.media.documents import contents_of, in_words, parts_of
from core.media.loader import open_media
from core.media.pdf import letters
from core.media.pdf.letters import Letter, _in_reading_order
from core.media.pixels import Size
from core.request.errors import MediaError
from tests.support.pdfs import write_pdf
from tests.support.toy import DOCUMENTS, MEDIA

CHROMIUM = Attachment.from_path(DOCUMENTS / "chromium.pdf")
TABLE = """\
| Date | Details | Paid out | Paid in | Balance |
| 1 May | Rent for the flat | 250.00 |  | 750.00 |
| 2 May | Refund |  | 250.00 | 1,000.00 |
"""


def pictured(attachment):
    return [part.page for part in parts_of(attachment) if isinstance(part, Attachment)]


def by_hand(*objects, catalog=b"", page=b""):
    """A PDF of one page, whose further objects are numbered from 4. PDFium finds them without an index."""
    first = [
        b"<< /Type /Catalog /Pages 2 0 R %s >>" % catalog,
        b"<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 400 400] /Contents 4 0 R %s "
        b"/Resources << /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >> >>" % page,
    ]
    streams = [b"<< /Length %d >>\nstream\n%s\nendstream" % (len(data), data) for data in objects]
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % pair for pair in enumerate([*first, *streams], 1))
    return Attachment(b"%PDF-1.7\n" + body + b"trailer\n<< /Root 1 0 R >>\n%%EOF", "a.pdf")


def cells(*placed):
    return b" ".join(b"BT /F 10 Tf %d %d Td (%s) Tj ET" % cell for cell in placed)


@pytest.mark.parametrize("name", ["chromium.pdf", "libreoffice.pdf"])
@pytest.mark.parametrize(
    "wanted",
    [
        TABLE,
        "السلام عليكم ورحمة الله، السعر هو 250 دولار في لندن (London) اليوم.",
        "שלום עולם, המחיר הוא 17.5 שקלים.",
        "The word for peace is سلام عليكم in Arabic.",
        "The area is 10^(2) m, of H_(2)O. The price is ~~500~~ 300.",
    ],
)
def test_the_text_says_what_the_page_does(name, wanted):
    assert wanted in contents_of(Attachment.from_path(DOCUMENTS / name)).text


def test_columns_of_prose_stay_prose_and_only_layout_gets_a_picture():
    contents = contents_of(CHROMIUM)
    assert "runs for a good\nwhile with many words" in contents.text
    assert (pictured(CHROMIUM), contents.notes) == ([2, 3, 6], [])  # the table, the Arabic and the chart


def test_a_table_is_found_in_any_order_and_on_a_turned_page():
    table = cells((20, 300, b"Out"), (20, 285, b"5"), (90, 300, b"In"), (90, 270, b"7"), (160, 300, b"Sum"))
    table += b" " + cells((160, 285, b"-5"), (160, 270, b"2"))
    for file in (by_hand(table), by_hand(b"0 1 -1 0 400 0 cm " + table, page=b"/Rotate 90")):
        assert "| Out | In | Sum |\n| 5 |  | -5 |\n|  | 7 | 2 |" in contents_of(file).text


def test_a_comment_and_a_fields_value_are_read():
    annotations = b"/Annots [<< /Subtype /Text /Rect [0 0 9 9] /Contents (Too dear) >> "
    annotations += b"<< /Subtype /Widget /FT /Tx /Rect [20 20 90 40] /T (Name) /V (Gull) >>]"
    file = by_hand(cells((20, 300, b"Offer")), page=annotations)
    assert "Offer\n[Comment: Too dear]\n[Field Name: Gull]" in contents_of(file).text and pictured(file) == [1]


def test_an_xfa_form_gives_its_wording_and_values_in_place_of_its_stand_in():
    form = b"""<xdp:xdp xmlns:xdp="http://ns.adobe.com/xdp/"><template xmlns="t"><subform>
        <draw><value><text>Mooring permit</text></value></draw>
        <field name="boat"><caption><value><text>Name of boat</text></value></caption></field></subform></template>
        <x:datasets xmlns:x="d"><x:data><permit><boat>Gull</boat></permit></x:data></x:datasets></xdp:xdp>"""
    catalog = b"/NeedsRendering true /AcroForm << /Fields [] /XFA 5 0 R >>"
    contents = contents_of(by_hand(cells((20, 300, b"Please wait...")), form, catalog=catalog))
    assert "Mooring permit\nName of boat [boat]\nFilled in:\npermit.boat: Gull" in contents.text
    assert "Please wait" not in contents.text and "is an XFA form" in contents.notes[0]
    with pytest.raises(MediaError, match="XFA form whose contents cannot be read"):
        contents_of(by_hand(cells((20, 300, b"Please wait...")), b"", catalog=catalog))


def test_pages_and_their_form_can_be_chosen():
    assert pictured(CHROMIUM.but(pages=(1, 2), form="both")) == [1, 2]
    assert "Refund" not in contents_of(CHROMIUM.but(form="pictures")).text
    as_text = contents_of(CHROMIUM.but(pages=(2, 4), form="text"))
    assert TABLE in as_text.text and "Dear Sir" not in as_text.text and as_text.summary == "Pages 2, 4 of 6"
    assert as_text.notes[0].endswith("does not see the pictures or layout on page 2.")


def test_all_illustrated_pages_that_fit_are_seen_and_the_prompt_names_the_others(engine):
    def report(tables, charts):
        document = pdfium.PdfDocument.new()
        document.import_pages(pdfium.PdfDocument(CHROMIUM.source), [1] * tables + [5] * charts)
        document.save(file := io.BytesIO())
        return Attachment(file.getvalue(), "a.pdf")

    (small,) = Shares(engine, Detail(picture_tokens=16)).fitted([report(0, 12)])
    assert pictured(small) == list(range(1, 13)) and not contents_of(small).notes
    detail = Detail(picture_tokens=engine.info.context // 12)
    (many,) = Shares(engine, detail).fitted([report(2, 12)])
    seen = pictured(many)
    assert 1 < len(seen) < 12 and seen == list(range(3, 3 + len(seen)))  # a table's text has its columns
    assert room_in(engine.info.context) / 2 < cost_of(engine, many, detail).tokens < room_in(engine.info.context)
    assert contents_of(many).text.count("(This page's pictures and drawings are left out.)") == 12 - len(seen)
    assert "14. They do not fit the context" in contents_of(many).notes[0]


def test_a_model_that_cannot_see_gets_what_text_there_is(tmp_path):
    assert pictured(in_words(CHROMIUM)) == []
    scan = Attachment.from_path(write_pdf(tmp_path / "a.pdf", MEDIA / "red-top.png"))
    assert pictured(in_words(scan)) == [1]  # so the engine refuses it


def test_a_hyphen_at_the_end_of_a_line_stays():
    assert "re-\nsign" in contents_of(by_hand(cells((20, 300, b"They will re-"), (20, 288, b"sign today.")))).text


@pytest.mark.parametrize("mode", [0, 3], ids=["text on a picture", "a scan with OCR"])
def test_a_picture_that_fills_the_page_is_seen_and_a_hidden_reading_is_only_for_a_model_that_cannot(mode):
    picture = b"q 400 0 0 400 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q %d Tr " % mode
    lines = [(20, 380 - 12 * line, b"Many words stand in every line of this page.") for line in range(20)]
    file = by_hand(picture + cells(*lines))
    assert pictured(file) == [1] and ("Many words" in contents_of(file).text) == (mode == 0)
    assert "Many words" in (blind := contents_of(in_words(file)).text) and "left out" in blind


@pytest.mark.parametrize("by_rows", [False, True], ids=["stored by columns", "stored by rows"])
@pytest.mark.parametrize("gutter", [7, 40])
def test_columns_are_read_in_turn(gutter, by_rows):
    """Each line has the same letters, and so the same width."""
    words = ["the", "tide", "came", "in", "and", "then", "went", "out"]
    lines = [f"{' '.join(Random(number).sample(words, len(words)))} {number}" for number in range(10, 26)]
    placed = [(20 + n // 8 * (165 + gutter), 380 - n % 8 * 12, line.encode()) for n, line in enumerate(lines)]
    raised = b" BT /F 10 Tf 20 200 Td (10) Tj /F 6 Tf 4 Ts (6) Tj ET"
    text = contents_of(
        by_hand(cells(*(sorted(placed, key=lambda cell: -cell[1]) if by_rows else placed)) + raised)
    ).text
    assert "\n".join([*lines, "10^(6)"]) in text


def test_justified_lines_are_no_table():
    lines = [
        b"[(It is quick.) -1300 (It is also small, and it has few options.)] TJ",
        b"[(Each file is replaced by a smaller one.) -1300 (See below.)] TJ",
        b"[(Six) -1500 (routines) -1500 (make) -1500 (up) -1500 (its) -1500 (interface)] TJ",
        b"(which the next chapter describes one at a time.) Tj",
    ]
    page = b" ".join(b"BT /F 10 Tf 20 %d Td %s ET" % (380 - 12 * row, line) for row, line in enumerate(lines))
    text = contents_of(by_hand(page)).text
    assert "|" not in text and "It is quick. It is also small" in text and "Six routines make up" in text


def test_a_large_ruled_table_looks_only_at_the_rules_near_each_row(monkeypatch):
    looked_at = []
    near = letters._Rules.near
    monkeypatch.setattr(letters._Rules, "near", lambda *given: looked_at.append(len(found := near(*given))) or found)
    rows = range(2, 398, 2)
    rules = b"0.1 w " + b" ".join(b"20 %d m 200 %d l S" % (y, y) for y in rows)
    page = b" ".join(b"BT /F 1 Tf %d %d.3 Td (%d) Tj ET" % (x, y, y) for y in rows for x in (30, 120))
    assert "| 396 | 396 |\n| 394 | 394 |" in contents_of(by_hand(rules + b" " + page)).text
    assert max(looked_at) < len(rows) / 5


def test_a_tiffs_pages_are_read_as_a_pdfs_in_their_true_shape():
    pages = [Image.new("1", (1728, 1078), 1) for _ in range(3)]
    pages[2].paste(0, (0, 539, 1728, 1078))
    pages[0].save(
        file := io.BytesIO(), "tiff", save_all=True, append_images=pages[1:], dpi=(204, 98), compression="group4"
    )
    fax = Attachment(file.getvalue(), "fax.tif")
    assert pictured(fax) == [1, 2, 3] and pictured(fax.but(pages=(3,))) == [3]
    assert open_media(fax.but(page=3)).size == (1728, 2244)
    halves = [open_media(fax.but(page=3, region=(0, top, 99, top + 99))).pixels(Size(9, 9)) for top in (1000, 2100)]
    assert [half.mean() for half in halves] == [255, 0]


@pytest.mark.parametrize(
    ("seen", "read"),
    [
        ("50% החנה", "הנחה 50%"),
        ("03-1234567 ןופלט", "טלפון 03-1234567"),
        ("-5.5 הרתי", "יתרה -5.5"),
        ("%50 مصخ", "خصم 50%"),
    ],
)
def test_numbers_keep_their_order_in_a_line_that_runs_from_the_right(seen, read):
    letters = [Letter(text, at, 5 * at, 5 * at + 5, 0, 10, 0) for at, text in enumerate(seen) if text != " "]
    assert _in_reading_order(letters) == read
