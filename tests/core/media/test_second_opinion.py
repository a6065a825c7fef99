"""Every word and number that LibreOffice or poppler shows of a public file is in what the model gets, in order.

MULL_PUBLIC_FILES names a folder of such files, at any depth. docs/media.md says which were used.
"""

import hashlib
import os
import shutil
import subprocess
import unicodedata
from bisect import bisect_left
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
import regex

from core import Attachment
from core.media.documents import contents_of
from core.media.formats import document_of
from core.request.errors import MediaError

SHEETS = (".xlsx", ".xls", ".ods")
SUFFIXES = (".pdf", ".docx", ".doc", ".odt", ".rtf", ".pptx", ".ppsx", ".ppt", ".odp", *SHEETS)
FOLDER = os.environ.get("MULL_PUBLIC_FILES")
FILES = sorted(path for path in Path(FOLDER).rglob("*") if path.suffix in SUFFIXES) if FOLDER else []
MIN_IN_ORDER = 0.9  # of the words that stand once. Notes, headers and text boxes have no one right place.


def words_of(text):
    return regex.findall(
        r"\p{Han}|\p{Hiragana}|\p{Katakana}|\p{L}+|\d+", unicodedata.normalize("NFKC", text).casefold()
    )


def shown_pages(path, cache):
    """Returns the text of each page, or of each sheet."""
    if path.suffix != ".pdf":
        folder = cache / hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        form = "csv:Text - txt - csv (StarCalc):9,34,76,1,,0,false,true,true,false,false,-1"
        if not folder.exists():
            folder.mkdir()
            command = ["soffice", f"-env:UserInstallation={(cache / 'profile').as_uri()}", "--convert-to"]
            command += [form if path.suffix in SHEETS else "pdf", "--outdir", folder, path]
            subprocess.run(command, capture_output=True, timeout=120, check=False)
        made = sorted(folder.iterdir())
        if path.suffix in SHEETS or not made:
            return [sheet.read_text("utf-8", "replace") for sheet in made]
        (path,) = made
    return subprocess.run(["pdftotext", "-raw", path, "-"], capture_output=True, text=True, check=False).stdout.split(
        "\f"
    )


def missing(theirs, ours, *, pages):
    """A word may be broken at a line's end, or stand close to the next. A page's number is no part of the text."""
    whole = {*words_of(ours), *map("".join, pairwise(words_of(ours)))}
    unspaced = "".join(words_of(ours))

    def is_there(word):
        return word in whole or (int(word) <= pages if word.isdecimal() else word in unspaced)

    return [word for word in dict.fromkeys(words_of(theirs)) if not is_there(word)]


def share_in_order(theirs, ours):
    theirs, ours = words_of(theirs), words_of(ours)
    counts = Counter(theirs), Counter(ours)
    places = {word: place for place, word in enumerate(ours) if counts[0][word] == counts[1][word] == 1}
    rising = []
    for place in (places[word] for word in theirs if word in places):
        rising[(at := bisect_left(rising, place)) : at + 1] = [place]
    return len(rising) / len(places) if len(places) > 20 else 1


def differences(path, cache):
    """None if the other program shows no word of it."""
    pages = shown_pages(path, cache)
    if not words_of("".join(pages)):
        return None
    file = Attachment.from_path(path)
    try:
        pairs = [("\n".join(pages), contents_of(file).text)]
    except MediaError as error:
        return [str(error)]
    if path.suffix == ".pdf":
        sections = zip(pages, document_of(file).sections, strict=False)
        pairs = [(page, section.text) for page, section in sections if section.picture_is == "spare"]
    found = [
        word
        for theirs, ours in pairs
        for word in missing(theirs, ours, pages=len(pages) * (path.suffix not in (".pdf", *SHEETS)))
    ]
    if path.suffix not in SHEETS:  # whose files come in the order of their names
        found += [f"only {share:.0%} in order" for pair in pairs if (share := share_in_order(*pair)) < MIN_IN_ORDER]
    return found


def test_the_comparison_finds_a_lost_word_a_changed_number_and_a_wrong_order():
    assert missing("Pay 1245 by Fri-\nday, or else. 2", "Pay 12450 by Friday.", pages=2) == ["1245", "or", "else"]
    words = [f"{number}" for number in range(40)]
    assert share_in_order(" ".join(words), " ".join(words[::2] + words[1::2])) < MIN_IN_ORDER


@pytest.mark.real
@pytest.mark.skipif(not (shutil.which("soffice") and shutil.which("pdftotext")), reason="needs LibreOffice and poppler")
@pytest.mark.parametrize("path", FILES or [None], ids=lambda path: path.name if path else "")
def test_the_model_gets_every_word_that_another_program_shows(path, pytestconfig):
    if path is None:
        pytest.skip("needs a folder of public documents in MULL_PUBLIC_FILES")
    if (found := differences(path, pytestconfig.cache.mkdir("second-opinion"))) is None:
        pytest.skip("the other program shows no word of it")
    assert found == []
