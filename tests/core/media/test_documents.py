"""Text files and PDFs as parts of a message."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core import Attachment, Detail
from core.media.documents import contents_of, parts_of
from core.media.loader import open_media
from core.request.errors import MediaError
from tests.support.pdfs import write_pdf
from tests.support.toy import MEDIA

pytestmark = pytest.mark.unit

PICTURE, PROSE = MEDIA / "red-top.png", "A line of a letter that was really typed.\n" * 12


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Où est le café ?\nÀ gauche.", name) for name in ("utf-8", "utf-8-sig", "utf-16", "cp1252")]
    + [
        ("这是一个文件，里面有中文。", "gbk"),
        ("Dzień dobry, proszę o fakturę za październik.", "cp1250"),
        ("Здравствуйте, пришлите счёт за октябрь.", "cp1251"),
        ("Καλημέρα, τι κάνετε σήμερα;", "cp1253"),
        ("Bugün hava çok güzel, dışarı çıkalım mı?", "cp1254"),
        ("שלום, מה שלומך היום?", "cp1255"),
        ("مرحبا كيف حالك اليوم", "cp1256"),
        ("Labas rytas, kaip jūs šiandien jaučiatės?", "cp1257"),
        ("สวัสดีครับ วันนี้อากาศดีมาก", "cp874"),
        ("BMW sales\nGIF89a", "ascii"),
        ("\x1b[31mred\x1b[0m is a colour", "ascii"),
    ],
)
def test_a_text_is_the_same_however_it_was_saved(text, encoding):
    saved = Attachment(f"{text}\n".replace("\n", "\r\n").encode(encoding), "notes.ts")
    assert parts_of(saved) == [f"File: notes.ts\n```\n{text}\n```\n\n"]


@pytest.mark.parametrize("sign", "£€¥°½²µ×")
@pytest.mark.parametrize("form", ["item,price\ntea,{0}2.50\ncake,{0}3.10", "name;cost\na;5 {0}\nb;7{0}"])
def test_a_short_windows_table_keeps_its_signs(form, sign):
    text = form.format(sign)
    assert text in contents_of(Attachment(text.replace("\n", "\r\n").encode("cp1252"), "a.csv")).text


@pytest.mark.parametrize("text", ["Grüße aus Köln.", "日本語のテキストです。"])
def test_a_cut_or_a_stray_byte_in_utf_8_is_one_mark(text):
    for damaged, wanted in ((b"%s\xe6\x97", "%s\ufffd"), (b"a\x92s %s", "a\ufffds %s")):
        assert wanted % text in contents_of(Attachment(damaged % text.encode(), "a.txt")).text


def test_a_nul_and_a_last_line_of_spaces_change_nothing():
    assert parts_of(Attachment("Köln\0\nBonn\n  \n".encode(), "a.txt")) == ["File: a.txt\n```\nKöln\nBonn\n```\n\n"]


def test_a_guessed_encoding_is_told_and_the_right_one_can_be_named():
    text = "Zażółć gęślą jaźń, proszę pana."
    assert not contents_of(Attachment(text.encode(), "a.txt")).notes
    guessed = contents_of(Attachment(text.encode("cp1250"), "a.txt"))
    assert f"a.txt was read as {guessed.encoding}. If “Za" in guessed.notes[0]
    named = contents_of(Attachment(text.encode("cp1250"), "a.txt", encoding="windows-1250"))
    assert (text in named.text, named.encoding, named.notes) == (True, "windows-1250", [])


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("utf-8", "a.txt is not text in utf-8")]
    + [(name, "not a text encoding") for name in ("klingon", "zlib", "rot13", "punycode", "undefined", "a\0")],
)
def test_a_wrong_encoding_is_named(encoding, message):
    with pytest.raises(MediaError, match=message):
        contents_of(Attachment("£5".encode("cp1252"), "a.txt", encoding=encoding))


def test_a_text_cannot_close_its_own_fence():
    assert parts_of(Attachment(b"```\na\n```", "a.md")) == ["File: a.md\n````\n```\na\n```\n````\n\n"]


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (b"<html>Not found</html>", "cat.jpg", "not a picture"),
        (b"PK\x03\x04" + bytes(100), "a.zip", "save it as a PDF"),
        (b"PK\x03\x04" + bytes(100), "a.docx", "cut off or damaged"),
        (b"", "a.txt", "is empty"),
        (b"%PDF-1.7\n1 0 obj", "a.pdf", "cut off or damaged"),
        (b"word " * 2_000_001, "a.log", "over 10 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_file_is_named(data, name, message):
    with pytest.raises(MediaError, match=f"{name}.*{message}"):
        contents_of(Attachment(data, name))


def test_each_page_goes_in_as_what_it_is(tmp_path):
    pages = "One word", PICTURE, (PICTURE, "Scanned with a phone"), (PICTURE, PROSE), ""
    parts = parts_of(Attachment.from_path(write_pdf(tmp_path / "a.pdf", *pages)))
    assert [part.page for part in parts if isinstance(part, Attachment)] == [2, 3, 4]
    text = "".join(part for part in parts if isinstance(part, str))
    assert "page 1 of 5\nOne word" in text and PROSE not in text and "page 5 of 5\n(blank)" in text


def test_two_scanned_pages_are_not_taken_for_each_other(tmp_path, engine):
    path = write_pdf(tmp_path / "a.pdf", PICTURE, MEDIA / "green-top-exif.jpg")
    pages = [part for part in parts_of(Attachment.from_path(path)) if isinstance(part, Attachment)]
    greens = [engine.sight(page, Detail()).shots[0].frames[0][..., 1].min() for page in pages]
    assert greens[0] != greens[1]
    assert open_media(pages[0]).size.height == 320


def test_blank_and_endless_pdfs_are_refused(tmp_path):
    for pages, message in (([""], "only blank pages"), ([""] * 1001, "over 1,000 pages")):
        with pytest.raises(MediaError, match=message):
            contents_of(Attachment.from_path(write_pdf(tmp_path / "a.pdf", *pages)))


@settings(max_examples=60)
@given(st.data())
def test_a_damaged_pdf_gives_parts_or_a_message(tmp_path_factory, data):
    whole = bytearray(write_pdf(tmp_path_factory.getbasetemp() / "whole.pdf", "Text", PICTURE).read_bytes())
    for _ in range(data.draw(st.integers(1, 20))):
        whole[data.draw(st.integers(0, 1200))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(MediaError):
        for part in parts_of(Attachment(bytes(whole), "a.pdf")):
            assert isinstance(part, str) or (page := open_media(part)).pixels(page.size).shape[1] == page.size.width
