"""Gather a page's letters into rows of runs, by where they stand. A run is a line of prose, or a cell of a table."""

import ctypes
import math
import statistics
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, Literal, NamedTuple

import pypdfium2 as pdfium
import regex

from core.media.pdf.drawings import Box, Shapes

# Each of these is a share of a letter's height.
SAME_ROW = 0.45
WORD_GAP = 0.14
CELL_GAP = 0.8
JUSTIFIED_GAP = 1.6  # what one typed space may be stretched to
RAISED = 0.12

FAR_IN_THE_FILE = 60  # letters. Neighbours that are stored so far apart belong to different columns.
MIN_COLUMN_ROWS = 4
LARGEST_PAGE = 15_000  # points
Break = Literal["space", "gutter", "rule"]

_ARABIC_OR_HEBREW = r"\p{bc=R}\p{bc=AL}"  # and the other scripts of their bidirectional classes
RIGHT_TO_LEFT = regex.compile(f"[{_ARABIC_OR_HEBREW}]")
JOINED_SCRIPTS = regex.compile(r"\p{Spacing_Mark}")  # as in India. PDFium puts spaces into their words.
# These find what runs from left to right, in a line that has been reversed. A minus then follows its number.
_WORDS = rf"\p{{bc=L}}(?:[^{_ARABIC_OR_HEBREW}()]*[\p{{bc=L}}\d])?"
_SIGN = r"(?:[+\u2212-](?!\S))?"
_LEFT_TO_RIGHT_IN_ARABIC = regex.compile(rf"{_WORDS}|\d+(?:[.,:/]\d+)*{_SIGN}")
_LEFT_TO_RIGHT_IN_HEBREW = regex.compile(rf"{_WORDS}|\p{{bc=ET}}*\d+(?:[.,:/+-]\d+)*\p{{bc=ET}}*{_SIGN}")
_RIGHT_TO_LEFT_RUN = regex.compile(rf"[{_ARABIC_OR_HEBREW}][{_ARABIC_OR_HEBREW}\p{{M}} ]*(?<! )")
_BULLET = regex.compile(r"[^\w]|\(?(\d{1,3}|\p{L}|[ivx]+)[.)]")


class Letter(NamedTuple):
    text: str
    order: int  # in the file
    left: float
    right: float
    baseline: float
    height: float
    typed_spaces: int  # before it, in the file
    begins_word: bool = False  # by PDFium's judgement, which knows the font's widths


@dataclass(frozen=True)
class LetterRun:
    text: str
    order: int
    left: float
    right: float
    is_mended: bool  # whether PDFium's own text would have it wrong
    height: float
    after: Break  # what parts it from the run to its left


@dataclass(frozen=True)
class Lettering:
    rows: list[list[LetterRun]]  # from the top, each from the left
    slanted: str  # the letters that are not upright, such as those of an axis or a stamp


def lettering_of(text_page: Any, shapes: Shapes) -> Lettering:
    letters, slanted = _letters(text_page)
    rows = _rows(letters)
    across, down, column_starts = _Rules(shapes.across), _Rules(shapes.down), _column_starts(rows)
    return Lettering([_runs(row, across, down, column_starts) for row in rows], slanted)


def _letters(text_page: Any) -> tuple[list[Letter], str]:
    """Returns the letters that stand the way most do, with the page turned to suit them, and the text of the rest."""
    raw = pdfium.raw
    page = text_page.raw
    count = text_page.count_chars()
    turns = [round(math.degrees(raw.FPDFText_GetCharAngle(page, index)) / 30) % 12 for index in range(count)]
    usual = Counter(turns).most_common(1)[0][0] if turns else 0
    cos, sin = math.cos(usual * math.pi / 6), math.sin(usual * math.pi / 6)
    box, x, y = raw.FS_RECTF(), ctypes.c_double(), ctypes.c_double()
    letters = []
    slanted = ""
    spaces = 0
    begins_word = False
    for index in range(count):
        code = raw.FPDFText_GetUnicode(page, index)
        text = "-" if code == 2 else chr(code) if code <= 0x10FFFF else "\ufffd"  # 2 is a hyphen at a line's end
        if text.isspace():
            spaces += not raw.FPDFText_IsGenerated(page, index)
            begins_word = text == " "
            slanted += " " if slanted[-1:].strip() else ""
        elif turns[index] != usual:
            slanted += text
        else:
            raw.FPDFText_GetLooseCharBox(page, index, box)
            raw.FPDFText_GetCharOrigin(page, index, x, y)
            left, right = sorted((box.left * cos - box.bottom * sin, box.right * cos - box.top * sin))
            height = abs((box.right - box.left) * sin + (box.top - box.bottom) * cos)
            baseline = x.value * sin + y.value * cos
            letters.append(Letter(text, index, left, right, baseline, max(height, 1), spaces, begins_word))
            spaces = 0
            begins_word = False
    return letters, slanted.strip()


def _rows(letters: Sequence[Letter]) -> list[list[Letter]]:
    rows: list[list[Letter]] = []
    tallest = None  # of the last row
    for letter in sorted(letters, key=lambda letter: -letter.baseline):
        if tallest is None or tallest.baseline - letter.baseline > SAME_ROW * max(tallest.height, letter.height):
            rows.append([])
            tallest = letter
        elif letter.height > tallest.height:
            tallest = letter
        rows[-1].append(letter)
    return [sorted(row, key=lambda letter: letter.left + letter.right) for row in rows]


def _gaps(row: Sequence[Letter]) -> list[float]:
    """Before each letter but the first."""
    return [(letter.left - before.right) / max(before.height, letter.height) for before, letter in pairwise(row)]


def _column_starts(rows: Sequence[Sequence[Letter]]) -> set[int]:
    """Returns the places at which many rows go on after a gap that is wider than their other spaces."""
    starts = Counter[int]()
    for row in rows:
        spaces = [(gap, letter) for gap, letter in zip(_gaps(row), row[1:], strict=True) if gap > WORD_GAP]
        if len(spaces) > MIN_COLUMN_ROWS:
            usual = statistics.median(gap for gap, _ in spaces)
            starts.update(round(letter.left) for gap, letter in spaces if gap > 1.4 * usual)
    return {start for start, count in starts.items() if count >= max(MIN_COLUMN_ROWS, len(rows) // 8)}


class _Rules:
    """Finds those at a height, without looking through all of the page's."""

    STEP = 20  # points

    def __init__(self, rules: Sequence[Box]) -> None:
        self._bands = defaultdict(list)
        for rule in rules:
            first, last = (
                int(min(max(edge, -LARGEST_PAGE), LARGEST_PAGE) // self.STEP) for edge in (rule.bottom, rule.top)
            )
            for band in range(first - 1, last + 2):
                self._bands[band].append(rule)

    def near(self, height: float) -> list[Box]:
        return self._bands.get(int(height // self.STEP), [])


def _runs(row: Sequence[Letter], across: _Rules, down: _Rules, column_starts: set[int]) -> list[LetterRun]:
    baseline = row[0].baseline
    borders = sorted(rule.left for rule in down.near(baseline) if rule.bottom <= baseline <= rule.top)
    groups = [[row[0]]]
    breaks: list[Break] = ["space"]
    for gap, (before, letter) in zip(_gaps(row), pairwise(row), strict=True):
        parted: Break | None = None
        if gap > 0 and bisect_left(borders, before.right - 1) < bisect_right(borders, letter.left):
            parted = "rule"
        elif gap > WORD_GAP and (
            abs(letter.order - before.order) > FAR_IN_THE_FILE or round(letter.left) in column_starts
        ):
            parted = "gutter"
        elif gap > (JUSTIFIED_GAP if letter.typed_spaces == 1 else CELL_GAP):
            parted = "space"
        if parted:
            groups.append([])
            breaks.append(parted)
        groups[-1].append(letter)
    if len(groups) == 2 and _BULLET.fullmatch("".join(letter.text for letter in groups[0])):
        groups, breaks = [list(row)], breaks[:1]
    return [_run(group, after, across.near(baseline)) for group, after in zip(groups, breaks, strict=True)]


def _run(letters: Sequence[Letter], after: Break, rules: Sequence[Box]) -> LetterRun:
    if any(RIGHT_TO_LEFT.match(letter.text) for letter in letters):
        text = _in_reading_order(letters)
        is_mended = True
    else:
        text, is_mended = _with_styles(sorted(letters, key=lambda letter: letter.order), rules)
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # PDFium gives an emoji in halves
    order = min(letter.order for letter in letters)
    return LetterRun(text, order, letters[0].left, letters[-1].right, is_mended, letters[0].height, after)


def _with_styles(letters: Sequence[Letter], rules: Sequence[Box]) -> tuple[str, bool]:
    """Returns the text, and whether it is mended. Raised, lowered and struck-out letters are marked: 10² is not 102."""
    height = max(letter.height for letter in letters)
    baseline = statistics.median(letter.baseline for letter in letters if letter.height > 0.85 * height)
    strokes = [rule for rule in rules if 0.12 * height < (rule.bottom + rule.top) / 2 - baseline < 0.42 * height]

    def style(letter: Letter) -> str:
        if any(stroke.left < (letter.left + letter.right) / 2 < stroke.right for stroke in strokes):
            return "~~{}~~"
        shift = (letter.baseline - baseline) / height
        is_level = letter.height > 0.9 * height or abs(shift) < RAISED / 2
        if is_level or letter.text == "*" or unicodedata.combining(letter.text):
            return "{}"
        return "^({})" if shift > 0 else "_({})"

    text = ""
    right = letters[0].left
    is_styled = False
    for form, group in groupby(letters, style):
        words = ""
        for letter in group:
            is_apart = letter.left - right > WORD_GAP * height and not unicodedata.category(letter.text).startswith("M")
            is_apart |= letter.begins_word and letter.text.isascii() and form == "{}" and words[-1:].isalpha()
            words += f" {letter.text}" if letter.typed_spaces or is_apart else letter.text
            right = max(right, letter.right)
        text += (" " if words.startswith(" ") else "") + form.format(words.lstrip())
        is_styled |= form != "{}"
    return text.strip(), is_styled or bool(JOINED_SCRIPTS.search(text))


def _in_reading_order(letters: Sequence[Letter]) -> str:
    """Of a run with Arabic or Hebrew in it. The order and the spaces in the file cannot be trusted, but places can."""
    bases = [letter for letter in letters if not unicodedata.combining(letter.text)] or list(letters)
    vowels = dict.fromkeys(bases, "")
    for mark in set(letters) - set(bases):
        vowels[min(bases, key=lambda base: abs(base.left + base.right - mark.left - mark.right))] += mark.text
    seen = ""  # from left to right
    right = bases[0].left
    height = max(letter.height for letter in bases)
    for letter in bases:
        seen += (" " if letter.left - right > WORD_GAP * height else "") + vowels[letter] + letter.text
        right = max(right, letter.right)
    if 2 * len(RIGHT_TO_LEFT.findall(seen)) < sum(map(str.isalpha, seen)):  # a few such words, in another language
        text = _RIGHT_TO_LEFT_RUN.sub(lambda run: run[0][::-1], seen)
    else:
        # Unicode keeps "50%" and "03-1234" together in Hebrew, but not in Arabic.
        left_to_right = _LEFT_TO_RIGHT_IN_ARABIC if regex.search(r"\p{bc=AL}", seen) else _LEFT_TO_RIGHT_IN_HEBREW
        text = left_to_right.sub(lambda run: run[0][::-1], seen[::-1])
        text = regex.sub(r"[()]([^()]*)[()]", r"(\1)", text)  # some programs store brackets mirrored, and some do not
    return unicodedata.normalize("NFKC", text)  # plain letters, in place of their joined forms
