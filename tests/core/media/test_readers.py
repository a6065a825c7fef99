"""A document of any format reads as it looks."""

import base64
import contextlib
import re
from email.message import EmailMessage
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core import Attachment
from core.engine.fitting import cost_of, offer_for
from core.media.documents import contents_of, parts_of
from core.media.formats import document_of
from core.media.loader import open_media
from core.media.sections import PART_TOKENS, Block, in_parts, rough_tokens
from core.request.errors import ContextError, MediaError
from core.request.groups import Detail
from tests.support.offices import attached, changed, inserted, outlook_message, written_by_xlsxwriter
from tests.support.toy import DOCUMENTS, MEDIA

pytestmark = pytest.mark.unit

MATH = (
    '<m:oMath xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math"><m:f>'
    "<m:num><m:r><m:t>17</m:t></m:r></m:num><m:den><m:r><m:t>43</m:t></m:r></m:den></m:f></m:oMath>"
)
PICTURE = (MEDIA / "red-top.png").read_bytes()


def run(text, look=""):
    return f'<w:r><w:rPr>{look}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def docx(body):
    return inserted("report.docx", w_sectPr=body)


def slide(*paragraphs, left=0, top=0):
    place = f'<p:spPr><a:xfrm><a:off x="{left}" y="{top}"/></a:xfrm></p:spPr>'
    return f"<p:sp>{place}<p:txBody>{''.join(f'<a:p>{inside}</a:p>' for inside in paragraphs)}</p:txBody></p:sp>"


def pptx(shapes):
    return inserted("regatta.pptx", **{"/p_spTree": shapes})


def words(text, look=""):
    return f"<a:r><a:rPr {look}/><a:t>{text}</a:t></a:r>"


def test_a_row_that_starts_late_keeps_each_cell_under_its_heading():
    def row(before, *cells):
        late = f'<w:trPr><w:gridBefore w:val="{before}"/></w:trPr>'
        return f"<w:tr>{late}{''.join(f'<w:tc><w:p>{run(cell)}</w:p></w:tc>' for cell in cells)}</w:tr>"

    text = docx(f"<w:tbl>{row(0, 'Debit', 'Credit')}<w:sdt><w:sdtContent>{row(1, '75')}</w:sdtContent></w:sdt></w:tbl>")
    assert "| Debit | Credit |\n|  | 75 |" in text


@pytest.mark.parametrize(
    ("middle", "shown"),
    [
        (run("m", '<w:rFonts w:ascii="Symbol"/>'), "μ"),
        (run("\uf06d", '<w:rFonts w:ascii="Symbol"/>'), "μ"),
        ('<w:r><w:sym w:font="Symbol" w:char="F0B3"/></w:r>', "≥"),
        ('<w:r><w:sym w:font="Wingdings" w:char="F0FE"/></w:r>', "☑"),
        (run("k", "<w:dstrike/>"), "~~k~~"),
        (run("k", "<w:vanish/>"), ""),
        (run("k", '<w:vanish w:val="0"/>'), "k"),
        (run("1", '<w:vertAlign w:val="subscript"/>') + run("2", '<w:vertAlign w:val="subscript"/>'), "_(12)"),
        ("<w:r><w:noBreakHyphen/></w:r>", "-"),
        (f"<w:moveFrom>{run('a')}</w:moveFrom><w:moveTo>{run('b')}</w:moveTo>", "b"),
        (MATH, r"$\frac{17}{43}$"),
    ],
)
def test_a_docx_run_reads_as_it_looks(middle, shown):
    assert f"\n50 {shown}g\n" in docx(f"<w:p>{run('50 ')}{middle}{run('g')}</w:p>")


def test_a_style_can_hide_text():
    style = '<w:style w:type="character" w:styleId="Key"><w:rPr><w:vanish/></w:rPr></w:style>'
    answer = run("42", '<w:rStyle w:val="Key"/>')
    assert "\nAnswer:\n" in inserted(
        "report.docx", **{"/w_styles": style}, w_sectPr=f"<w:p>{run('Answer:')}{answer}</w:p>"
    )


def test_clauses_are_numbered_as_with_the_changes_accepted():
    rule = '<w:lvl w:ilvl="0"><w:start w:val="1"/><w:numFmt w:val="decimal"/><w:lvlText w:val="§%1"/></w:lvl>'
    rules = f'<w:abstractNum w:abstractNumId="90">{rule}</w:abstractNum>'
    rules += '<w:num w:numId="90"><w:abstractNumId w:val="90"/></w:num>'
    number = '<w:numPr><w:ilvl w:val="0"/><w:numId w:val="90"/></w:numPr>'
    clauses = [
        (number, run("Rent")),
        (f"{number}<w:rPr><w:del/></w:rPr>", f"<w:del>{run('Pets')}</w:del>"),
        (f"{number}<w:rPr><w:moveFrom/></w:rPr>", f"<w:moveFrom>{run('Keys')}</w:moveFrom>"),
        (f"<w:pPrChange><w:pPr>{number}</w:pPr></w:pPrChange>", run("No longer a clause")),
        (f"{number}<w:rPr><w:del/></w:rPr>", run("Heat and ")),
        (number, run("light")),
        (f"{number}<w:rPr><w:moveTo/></w:rPr>", f"<w:moveTo>{run('Keys')}</w:moveTo>"),
    ]
    body = "".join(f"<w:p><w:pPr>{look}</w:pPr>{inside}</w:p>" for look, inside in clauses)
    text = inserted("report.docx", **{"/w_numbering": rules}, w_sectPr=body)
    assert "§1 Rent\n\nNo longer a clause\n\n§2 Heat and light\n§3 Keys\n" in text


def test_a_file_that_is_inserted_in_a_docx_is_read_where_it_stands():
    def change(part, data):
        relation = b'<Relationship Id="c" Type="x/aFChunk" Target="more.html"/></Relationships>'
        data = data.replace(b"</Relationships>", relation) if part == "word/_rels/document.xml.rels" else data
        return data.replace(b"<w:body>", b'<w:body><w:altChunk r:id="c"/>')

    text = contents_of(changed("report.docx", change, **{"word/more.html": "<p>Annex <b>B</b>"})).text
    assert text.index("Annex **B**") < text.index("Harbour report")


def test_a_slide_has_its_equations_marks_numbers_and_columns():
    equation = f'<a14:m xmlns:a14="http://schemas.microsoft.com/office/drawing/2010/main">{MATH}</a14:m>'
    marks = words("10") + words("6", 'baseline="30000"') + words(" ") + words("old", 'strike="dblStrike"')
    numbered = [f'<a:pPr><a:buAutoNum type="alphaLcParenR" startAt="3"/></a:pPr>{words(text)}' for text in "xy"]
    places = {"Pros": (0, 0), "Cheap": (0, 9), "Cons": (9, 0), "Slow": (9, 9)}
    columns = "".join(slide(words(text), left=left, top=top) for text, (left, top) in places.items())
    text = pptx(slide(equation, marks, *numbered) + columns)
    assert "$$\\frac{17}{43}$$\n\n10^(6) ~~old~~\n\nc) x\nd) y\n\nPros\n\nCheap\n\nCons\n\nSlow" in text


def test_an_arrow_is_given_by_what_it_joins():
    boxes = "".join(
        slide(words(text)).replace("<p:sp>", f'<p:sp><p:nvSpPr><p:cNvPr id="9{n}"/></p:nvSpPr>')
        for n, text in enumerate(["Order", "Ship"])
    )
    arrow = '<p:cxnSp><a:stCxn id="90"/><a:endCxn id="91"/><a:tailEnd type="arrow"/></p:cxnSp>'
    assert "Order → Ship" in pptx(boxes + arrow)


def test_a_sheet_reads_as_it_looks():
    def fill(sheet, look):
        sheet.write_column("B1", [900, 345, "=SUM(B1:B2)"])
        sheet.write_formula("B4", "=B1*2", None, 1800)
        sheet.write_rich_string("C1", look({"font_strikeout": True}), "120", look({}), "95")
        sheet.write_rich_string("C2", "10", look({"font_script": 1}), "6")
        sheet.write("C3", 7, look({"font_strikeout": True}))
        sheet.write("C4", "one\rtwo")
        sheet.merge_range("A1:A3", "North")
        sheet.write_url("XFD1", "https://example.com/a", string="Terms")
        sheet.merge_range("D1:D2", 50)

    assert contents_of(written_by_xlsxwriter(fill)).text.splitlines()[1:6] == [
        "|  | A | B | C | D | XFD |",
        "| 1 | North | 900 | ~~120~~95 | 50 | Terms (https://example.com/a) |",
        "| 2 | North | 345 | 10^(6) | (merged with the cell above) |  |",
        "| 3 | North | =SUM(B1:B2) | ~~7~~ |  |  |",
        "| 4 |  | 1800 | one two |  |  |",
    ]


def ledger(rows, columns):
    def fill(sheet, _):
        sheet.write("A1", "Ledger")
        sheet.write_row("A3", [f"Heading {column}" for column in range(columns)])
        for row in range(rows):
            sheet.write_row(row + 3, 0, [1000 * row + column + 0.25 for column in range(columns)])

    return written_by_xlsxwriter(fill)


def test_each_part_of_a_sheet_has_its_title_and_headings_and_those_of_a_later_table():
    assert "| 1 | Ledger |  |\n| 3 | Heading 0 | Heading 1 |\n" in contents_of(ledger(300, 2).but(pages=(2,))).text

    def fill(sheet, _):
        for top, headings in ((0, ["Boat", "Fee"]), (5, ["Berth", "Depth"])):
            for row, cells in enumerate([headings, *[[number, 1.5] for number in range(3 + 100 * top)]], top):
                sheet.write_row(row, 0, cells)

    last = document_of(written_by_xlsxwriter(fill)).sections[-1].text
    assert "| 6 | Berth | Depth |" in last and "Boat" not in last


def test_each_part_of_a_long_table_in_a_docx_has_its_headings():
    rows = "".join(f"<w:tr><w:tc><w:p>{run(cell)}</w:p></w:tc></w:tr>" for cell in ["Fee", *range(900)])
    assert re.search(r"part 2 of \d+\n\| Fee \|\n\| \d+ \|", docx(f"<w:tbl>{rows}</w:tbl>"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ledger(300, 24),
        lambda: ledger(3, 4000),
        lambda: Attachment(("字" * 90_000).encode(), "a.txt"),
        lambda: Attachment(b"<p>" + b"word " * 90_000, "a.html"),
    ],
)
def test_as_much_of_a_long_file_is_offered_as_fits(engine, make):
    with pytest.raises(ContextError):
        cost_of(engine, file := make(), Detail())
    pages = tuple(offer_for(engine, file, Detail()).choice["pages"])
    assert engine.info.context / 4 < cost_of(engine, file.but(pages=pages), Detail()).tokens < engine.info.context


@given(st.lists(st.tuples(st.text("a1字 \n", max_size=4), st.integers(0, 3000)), max_size=6))
def test_parts_lose_nothing_and_are_small(repeats):
    texts = [text * times for text, times in repeats]
    parts = in_parts(Block([text]) for text in texts)
    assert "".join(part.text for part in parts) == "".join(texts)
    assert all(rough_tokens(part.text) <= 3 * PART_TOKENS for part in parts)


@pytest.mark.parametrize("name", ["report.docx", "fees.xlsx", "regatta.pptx"])
def test_strict_files_shows_and_templates_read_as_the_usual_ones(name):
    def strict(_, data):
        names = rb"http://schemas.openxmlformats.org/(officeDocument|\w+ml)/2006/"
        return re.sub(names, rb"http://purl.oclc.org/ooxml/\1/", data)

    def retyped(kind):
        return lambda _, data: re.sub(rb"(presentation|sheet|document)\.main", kind + b".main", data)

    for change in (strict, retyped(b"slideshow"), retyped(b"template")):
        assert contents_of(changed(name, change)).text == contents_of(attached(name)).text


@pytest.mark.parametrize("kind", ["odt", "doc", "rtf", "epub"])
def test_a_report_in_another_format(kind):
    before, picture, after = parts_of(attached(f"report.{kind}"))
    assert "| May | 250.00 |  |\n| May |  | 250.00 |" in before and open_media(picture).size == (320, 256)
    if kind != "epub":  # to which LibreOffice exports none of these
        text = before + after
        assert "reopens in June, with 10" in text and "^(2) berths" in text and "1. Dredge" in text
        assert "Check this figure." in text and "Confidential" in text


@pytest.mark.parametrize(("kind", "chart"), [("ods", "Chart: Shares\n|  | Share |"), ("xls", "(left out: chart)")])
def test_a_workbook_in_another_format(kind, chart):
    text = contents_of(attached(f"fees.{kind}")).text
    assert "| 2 | Gull [Comment: Paid late.] | 1 Mar 2026 | £1,234.50 | 25.6% |\n" in text
    assert "sheet “Old” (hidden)\n|  | C |\n| 5 | Secret |" in text and chart in text


@pytest.mark.parametrize(("kind", "chart"), [("odp", "| 2026 | 19 |"), ("ppt", "charts and embedded objects are left")])
def test_slides_in_another_format(kind, chart):
    before, picture, after = parts_of(attached(f"regatta.{kind}"))
    assert "- Rowing\n- Sailing\n\nNotes: Mention the kettle.\n\n" in before and chart in before + after
    assert open_media(picture).size == (320, 256)


def test_rtf_has_its_signs_and_no_hidden_text():
    fonts = r"{\fonttbl{\f0\fswiss Arial;}{\f1\fcharset2 Symbol;}}"
    source = rf"{{\rtf1\ansi{fonts}\f0 caf\'e9 50 {{\f1 m}}g H\sub 2\nosupersub O{{\v secret}}\par}}"
    assert contents_of(Attachment(source.encode(), "a.rtf")).text == "File: a.rtf\ncafé 50 μg H_(2)O\n\n"


def test_an_rtf_drawing_is_named_where_it_stood():
    source = rb"{\rtf1 Before {\shp{\*\shpinst{\sp{\sn shapeType}{\sv 1}}}} after\par}"
    assert "Before (left out: drawing) after" in contents_of(Attachment(source, "a.rtf")).text


def test_an_odp_has_its_masters_words_once():
    box = b"<draw:frame><draw:text-box><text:p>Secret</text:p></draw:text-box></draw:frame></style:master-page>"
    text = contents_of(changed("regatta.odp", lambda _, data: data.replace(b"</style:master-page>", box))).text
    assert "Secret" in text[: text.index("slide 2")] and "Click to" not in text


def test_a_saved_web_page_gives_its_words_and_on_request_its_source():
    source = (
        "<!doctype html><title>Tides</title><style>.up{vertical-align:super}</style><script>track()</script>"
        '<h1>High&nbsp;water</h1><p hidden>Old</p><p>5 m<span class="up">3</span> <del>6</del> <o:p>x</o:p>'
        f'<img src="data:image/png;base64,{base64.b64encode(PICTURE).decode()}"><img src="map.png" alt="A map">'
        "<table><tr><th>Port<th>Time<tr><td>Hull<td>9:00</table>"
    )
    file = Attachment(source.encode(), "tides.html")
    before, _, after = parts_of(file)
    assert before == "File: tides.html\nTides\n\n# High water\n\n5 m^(3) ~~6~~ x "
    assert "(left out: linked picture) A map" in after and "| Port | Time |\n| Hull | 9:00 |" in after
    assert source in contents_of(file.but(form="source")).text


def mail(subject, *files):
    message = EmailMessage()
    message["From"], message["To"], message["Subject"] = "Büro <a@example.com>", "b@example.com", subject
    message.set_content("Bitte überweisen.", charset="iso-8859-1", cte="base64")
    for name, data in files:
        message.add_attachment(data, "application", "octet-stream", filename=name)
    return message


def test_a_mail_has_its_headers_words_and_attachments():
    files = [("fees.xlsx", (DOCUMENTS / "fees.xlsx").read_bytes()), ("a.png", PICTURE), ("a.bin", bytes(99))]
    message = mail("Gebühr", *files)
    message.add_attachment(mail("Earlier"))
    before, picture, after = parts_of(Attachment(message.as_bytes(), "a.eml"))
    assert "From: Büro <a@example.com>\nTo: b@example.com\nSubject: Gebühr\n\nBitte überweisen.\n" in before
    assert "£1,234.50" in before and picture.name == "a.png"
    assert "Attachment: a.bin (left out: attachment)" in after and "Subject: Earlier" in after


def test_a_mail_with_html_has_its_words_once_and_its_picture_in_place():
    message = mail("Map")
    message.add_alternative('<p>Bitte überweisen: <img src="cid:m"> danke', subtype="html")
    message.get_payload()[1].add_related(PICTURE, "image", "png", cid="<m>")
    before, _, after = parts_of(Attachment(message.as_bytes(), "a.eml"))
    assert before.count("überweisen") == 1 and after.strip() == "danke"


def test_mails_inside_mails_end():
    data = b"Innermost"
    for depth in range(8):
        data = mail(f"Level {depth}", ("inner.eml", data)).as_bytes()
    text = contents_of(Attachment(data, "a.eml")).text
    assert "Level 4" in text and "Level 1" not in text and "(left out: attachment)" in text


def test_an_outlook_message():
    file = outlook_message({0x37: "Gebühr", 0x0C1A: "Büro", 0x0C1F: "a@example.com", 0x1000: "Bitte\r\nzahlen."})
    text = contents_of(file).text
    assert "a@example.com" in text and text.endswith("Subject: Gebühr\n\nBitte\nzahlen.\n\n")


def test_one_long_text_in_many_cells_is_refused():
    file = written_by_xlsxwriter(lambda sheet, _: sheet.write_column(0, 0, ["a" * 30_000] * 700))
    with pytest.raises(MediaError, match=r"a\.xlsx has over 20 MB"):
        contents_of(file)


@settings(max_examples=60)
@given(st.sampled_from(["report.doc", "fees.xls", "a.rtf", "a.html", "a.eml", "a.msg"]), st.integers())
def test_a_damaged_file_that_is_no_zip_gives_text_or_a_message(name, seed):
    made = {
        "a.rtf": rb"{\rtf1{\fonttbl{\f1 Symbol;}}\u956?{\super \'e9\bin2 ab}{\*\annotation x}\trowd a\cell\row}",
        "a.html": b'<html><p style="display:none">a<sup><b>2</b></sup><img src="data:,a"><table><td rowspan=9>b',
        "a.eml": mail("A", ("a.txt", b"b")).as_bytes(),
        "a.msg": outlook_message({0x37: "A", 0x1000: "B"}).source,
    }
    data = bytearray(made.get(name) or (DOCUMENTS / name).read_bytes())
    random = Random(seed)
    for _ in range(1 + len(data) // 400):
        data[random.randrange(8, len(data))] = random.randrange(256)
    with contextlib.suppress(MediaError):
        assert contents_of(Attachment(bytes(data), name)).text.startswith(f"File: {name}")
