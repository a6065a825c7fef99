"""Look for a quotation or a figure in a passage. Case, spacing and punctuation do not count; words and digits do."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property

from num2words import num2words

Span = tuple[int, int]
FIGURE = re.compile(
    r"(?<![\d_])(?<!\d[.,])(?:(?<![A-Za-z])|(?<=[A-Z]{3}))"  # after letters, only if they may be a currency's
    r"(?:\d{1,3}(?:[ \u00a0\u202f]\d{3})+(?!\d)(?:[.,]\d+)?|\d+(?:[.,:/'’-]\d+)*|(?<![\w.)\]])\.\d+)"
)
STAMP = re.compile(r"^\[(\d+(?::\d\d){1,2})\]", re.MULTILINE)  # with which a transcript's line begins
MAX_SPELT = 1_000_000
_NUMERAL = "|".join([*map(num2words, [*range(20), *range(20, 100, 10)]), "hundred", "thousand", "million"])
_SPELT = re.compile(rf"\b(?:{_NUMERAL})(?:(?:[\s-]|(?<=d),?(?: and)?\s)(?:{_NUMERAL})\b)*\b", re.IGNORECASE)
_GAP = re.compile(r"…|\.\s?\.\s?\.|\[(?:sic|\d+(?::\d\d){1,2})\]")  # where a quotation leaves out, or puts in
_GROUPED = re.compile(r"([1-9]\d{0,2}([.,'’\s])\d{3}(?:\2\d{3})*|[1-9]\d?(?:,\d\d)+,\d{3}|\d*)(?:[.,](\d+))?")
_BETWEEN_DIGITS = {".": ".", ",": ",", ":": ".", "/": "/", "-": "-", "–": "-"}
_SPACED = re.compile(r"[0-9A-Za-z\u00c0-\u052f]{2}")  # two letters of one word, in a script that parts its words


def value_of(figure: str) -> tuple[Decimal, ...]:
    """1,200.50 and 1.200,5 have the same. A date, a time or a range has one for each of its parts."""
    if plain := _GROUPED.fullmatch(figure):
        return (Decimal(f"0{re.sub(r'[^0-9]', '', _ascii(plain[1]))}.{_ascii(plain[3] or '0')}"),)
    parts = figure.split("-") if "-" in figure else re.findall(r"\d+", figure)
    return tuple(value for part in parts for value in value_of(part))


def _ascii(digits: str) -> str:
    return re.sub(r"\d", lambda digit: str(int(digit[0])), digits)


class Wording:
    """A text, ready to be looked in."""

    def __init__(self, text: str, *, is_timed: bool = False) -> None:
        self.text = STAMP.sub(lambda stamp: " " * len(stamp[0]), text) if is_timed else text

    @cached_property
    def _letters(self) -> tuple[str, list[int]]:
        """Those that count, and the place of each."""
        text, letters, places = self.text, [], []
        for place, character in enumerate(text):
            if (
                character in _BETWEEN_DIGITS
                and text[place - 1 : place].isdigit()
                and text[place + 1 : place + 2].isdigit()
            ):
                letters.append(_BETWEEN_DIGITS[character])
                places.append(place)
            for letter in unicodedata.normalize("NFKD", character).casefold():
                if letter == "%" or unicodedata.category(letter).startswith(("L", "M", "N", "Sc")):
                    letters.append(letter)
                    places.append(place)
        return "".join(letters), places

    def quotation(self, quoted: str) -> Span | None:
        spans: list[Span] = []
        for piece in filter(None, (Wording(piece)._letters[0] for piece in _GAP.split(quoted))):
            after = spans[-1][1] if spans else 0
            if not (span := next((span for span in self._spans(piece) if span[0] >= after), None)):
                return None
            spans.append(span)
        return (spans[0][0], spans[-1][1]) if spans else None

    def words(self, wanted: str) -> Span | None:
        """As they are, with no gaps."""
        letters = Wording(wanted)._letters[0]
        return next(self._spans(letters), None) if letters else None

    def _spans(self, piece: str) -> Iterator[Span]:
        letters, places = self._letters
        at = letters.find(piece)
        while at >= 0:
            start, end = places[at], places[at + len(piece) - 1] + 1
            if not self._is_within_a_word(start) and not self._is_within_a_word(end):
                yield start, end
            at = letters.find(piece, at + 1)

    def _is_within_a_word(self, place: int) -> bool:
        in_a_number = any(re.fullmatch(r"\d[.,]\d", self.text[at : at + 3]) for at in (place - 2, place - 1) if at >= 0)
        return in_a_number or bool(place and _SPACED.match(self.text, place - 1))

    @cached_property
    def _figures(self) -> dict[tuple[Decimal, ...], Span]:
        found: dict[tuple[Decimal, ...], Span] = {}
        for figure in FIGURE.finditer(self.text):
            whole = value_of(figure[0])
            for value in (whole, *zip(whole), *map(value_of, figure[0].split(" "))):  # a table's cells, perhaps
                found.setdefault(value, figure.span())
        return found

    def figure(self, written: str) -> Span | None:
        """The text may have it in English words."""
        if not FIGURE.fullmatch(written):  # an imported chat's check may point at anything
            return None
        value = value_of(written)
        if span := self._figures.get(value):
            return span
        if len(value) > 1:  # such as 9:40 for 9.40, or 3-5 for "3 to 5"
            return self.words(re.sub(r"\D", ".", written)) or self.words(written.replace("-", " to "))
        if value[0] > MAX_SPELT or value[0] % 1:
            return None
        return self._spelt.get(_bare(num2words(int(value[0])))) if self._spelt else None

    @cached_property
    def _spelt(self) -> dict[str, Span]:
        return {_bare(run[0]): run.span() for run in reversed([*_SPELT.finditer(self.text)])}


def _bare(numeral: str) -> str:
    return re.sub(r"\W|\band\b", "", numeral.lower())
