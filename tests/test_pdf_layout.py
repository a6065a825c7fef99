"""What plain extraction would distort, in PDFs that Chromium and LibreOffice printed."""

import io

import pypdfium2 as pdfium
import pytest

from core import Attachment
from core.media.documents import contents_of, in_words, parts_of
from core.media.pdf.letters import Letter, _in_reading_order
from core.request.errors import MediaError
from tests.pdfs import write_pdf
from tests.toy import DOCUMENTS, MEDIA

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


def test_of_many_illustrated_pages_those_without_a_picture_are_named():
    document = pdfium.PdfDocument.new()
    document.import_pages(pdfium.PdfDocument(CHROMIUM.source), [1] * 4 + [5] * 7)
    document.save(file := io.BytesIO())
    many = Attachment(file.getvalue(), "a.pdf")
    assert pictured(many) == [1, *range(5, 12)]  # charts before tables, whose text has their columns
    assert "on pages 2–4. Choose fewer" in contents_of(many).notes[0]


def test_a_model_that_cannot_see_gets_what_text_there_is(tmp_path):
    assert pictured(in_words(CHROMIUM)) == []
    scan = Attachment.from_path(write_pdf(tmp_path / "a.pdf", MEDIA / "red-top.png"))
    assert pictured(in_words(scan)) == [1]  # so the engine refuses it


def test_a_hyphen_at_the_end_of_a_line_stays():
    assert "re-\nsign" in contents_of(by_hand(cells((20, 300, b"They will re-"), (20, 288, b"sign today.")))).text


@pytest.mark.parametrize(("mode", "pages"), [(0, [1]), (3, [])], ids=["text on a picture", "a scan with OCR"])
def test_a_picture_that_fills_the_page_is_sent_unless_the_text_is_a_reading_of_it(mode, pages):
    picture = b"q 400 0 0 400 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q %d Tr " % mode
    lines = [(20, 380 - 12 * line, b"Many words stand in every line of this page.") for line in range(20)]
    assert pictured(by_hand(picture + cells(*lines))) == pages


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
