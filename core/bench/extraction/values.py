"""From the model's JSON, or what a person typed, to cells of their columns' types."""

import datetime
import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dateutil import parser as dates

from core.bench.checks import number_of
from core.bench.extraction.columns import ITEMS, Column
from core.bench.records import Piece

Value = str | float | bool | None
"""A date is a text of the form 2026-03-15. None is an empty cell."""

MAX_CHARACTERS = 32_000  # a spreadsheet's cell holds little more
_NOTHING = ("", "-", "null", "none", "n/a", "unknown", "not available", "not specified", "not provided")
_YES_OR_NO = {"yes": True, "y": True, "true": True, "1": True, "no": False, "n": False, "false": False, "0": False}
_STRAY_SPACE = re.compile(r"\d\s+(?!\d{3}\b)\d")  # as in `12 50`, where it groups no thousands


def written_value(column: Column, written: Any) -> Value:
    """Reads what the model wrote. Its words for a missing value give an empty cell."""
    if written is None:
        return None
    if column.kind == "number" and type(written) in (int, float):
        return _exact(written)
    text = written if isinstance(written, str) else json.dumps(written, ensure_ascii=False)
    if text.strip().casefold() in _NOTHING and text not in column.choices:
        return None
    return typed_value(column, text)


def typed_value(column: Column, typed: str) -> Value:
    """Raises `ValueError`, with the cure, if the text is not of the column's type or could mean two things."""
    text = typed.encode(errors="replace").decode().strip()  # JSON can spell half of a character
    if not text:
        return None
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"a cell holds {MAX_CHARACTERS:,} characters: shorten it")
    match column.kind:
        case "text":
            return text
        case "number":
            return _number(text)
        case "date":
            return _date(text).isoformat()
        case "yes/no":
            if text.casefold() not in _YES_OR_NO:
                raise ValueError(f"{text} is not yes or no: write one of those")
            return _YES_OR_NO[text.casefold()]
        case "choice":
            return _choice(column, text)


def as_text(value: Value) -> str:
    """Returns the value as the grid shows it."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value if isinstance(value, str) else f"{value:.15g}"


def retyped(column: Column, value: Value) -> Value:
    """Gives a value the column's type, which may have changed since it was typed."""
    if column.kind == "number" and isinstance(value, float):
        return value
    return typed_value(column, as_text(value))


def _number(typed: str) -> float:
    if _STRAY_SPACE.search(typed):
        raise ValueError(f"{typed} is not one number: write one such as 12.5")
    return _exact(number_of(typed, dot_may_separate_thousands=True))


def _exact(number: float) -> float:
    if abs(number) >= 10**15 or math.isnan(number):
        raise ValueError("a spreadsheet keeps only 15 digits of a number: make the column text")
    return float(number)


def _choice(column: Column, text: str) -> str:
    for choice in column.choices:
        if choice.casefold() == text.casefold():
            return choice
    raise ValueError(f"{text} is none of the choices: write {' or '.join(column.choices)}")


def _date(typed: str) -> datetime.date:
    """Reads it with the day, the month and the year first, and under two defaults for what it leaves out.

    All these readings must agree.
    """
    text = re.sub("[年月]", "-", unicodedata.normalize("NFKC", typed)).replace("日", "")
    starts_with_year = re.match(r"\d{4}\D|\d{8}", text)
    orders = [{}] if starts_with_year else [{}, {"dayfirst": True}, {"yearfirst": True}]
    defaults = (datetime.datetime(2000, 1, 1), datetime.datetime(2004, 3, 2))
    try:
        readings = {
            dates.parse(text[:100], default=default, ignoretz=True, **order).date()
            for order in orders
            for default in defaults
        }
    except (ValueError, ArithmeticError) as error:
        raise ValueError(f"{typed} is not a date: write one such as 2026-03-15") from error
    if len(readings) > 1:
        raise ValueError(f"{typed} could be more than one date: write it as year-month-day, such as 2026-03-15")
    (date,) = readings
    if date.year < 1000:
        raise ValueError(f"{typed} is in the year {date.year}: write a date such as 2026-03-15")
    return date


GUESS_BELOW = 0.05
LONGEST_GUESS = 40  # characters. Any one wording of a longer text is unlikely, even a right one.
OVERRULED = 0.02  # a token that the model found so unlikely was the schema's choice
CUT_SHORT = 0.5  # the probability that is given to a number which the schema may have ended
_BEFORE_A_COMMA = re.compile(r"-?\d+(\.\d{3})?")
_STRING = r'"(?:[^"\\]|\\.)*"'
# A string is matched whole even if it is no key, so that nothing inside one is taken for a field.
_FIELD = re.compile(rf"(?P<key>{_STRING})(?:\s*:\s*(?P<value>{_STRING}|[-+.\w]+))?")


@dataclass(frozen=True)
class Reading:
    """What the model gave for one cell."""

    value: Value = None
    probability: float | None = None  # None if the engine gave none
    problem: str = ""  # why the cell is empty although the model wrote something
    guess: Value = None  # what it wrote, if that fits the column and is too unlikely to keep


@dataclass(frozen=True)
class TableAnswer:
    parsed: Any
    probabilities: Mapping[str, Sequence[float]]

    @property
    def items(self) -> list[Any]:
        items = self.parsed.get(ITEMS) if isinstance(self.parsed, dict) else None
        return items if isinstance(items, list) else []

    def reading(self, column: Column, item: int = 0) -> Reading:
        objects = self.items if column.per_item else [self.parsed]
        place = item if column.per_item else 0
        if place >= len(objects) or not isinstance(objects[place], dict):
            return Reading()
        probabilities = self.probabilities.get(column.name, ())
        probability = probabilities[place] if place < len(probabilities) else None
        try:
            value = written_value(column, objects[place].get(column.name))
        except ValueError as error:
            return Reading(None, probability, f"{error}.")
        if _is_guess(value, probability):
            return Reading(None, probability, f"The model only guessed {as_text(value)}.", guess=value)
        return Reading(value, probability)

    def typed(self, columns: Sequence[Column]) -> dict[str, Any]:
        """Returns the answer with each value as its cell has it, which is the form in which a suite judges it."""
        answer: dict[str, Any] = {column.name: self.reading(column).value for column in columns if not column.per_item}
        if per_item := [column for column in columns if column.per_item]:
            answer[ITEMS] = [
                {column.name: self.reading(column, item).value for column in per_item}
                for item in range(len(self.items))
            ]
        return answer


def _is_guess(value: Value, probability: float | None) -> bool:
    """A small model invents a value sooner than write null, but finds its own invention very unlikely."""
    if value is None or probability is None:
        return False
    return probability < GUESS_BELOW and len(as_text(value)) <= LONGEST_GUESS


def value_probabilities(pieces: Sequence[Piece]) -> dict[str, list[float]]:
    """Returns, for each key in the JSON that the pieces spell, how likely the model found each of its values.

    That is the product of the probabilities of the value's tokens, before the schema ruled any out.
    """
    text = "".join(piece.text for piece in pieces)
    piece_at = [number for number, piece in enumerate(pieces) for _ in piece.text]  # for each character
    probabilities = defaultdict(list)
    for field in _FIELD.finditer(text):
        if not field["value"]:
            continue
        start, end = field.span("value")
        if field["value"].startswith('"') and end - start > 2:
            start, end = start + 1, end - 1  # the token of a quote also tells how the JSON is laid out
        first, last = piece_at[start], piece_at[end - 1]
        probability = math.prod(piece.probability for piece in pieces[first : last + 1])
        if _may_be_cut_short(field["value"], pieces[last + 1 : last + 3]):
            probability = min(probability, CUT_SHORT)
        try:
            key = json.loads(field["key"])
        except ValueError:  # a server behind Mull may not keep to the schema
            continue
        probabilities[key].append(round(probability, 4))
    return dict(probabilities)


def _may_be_cut_short(value: str, following: Sequence[Piece]) -> bool:
    """JSON ends a number at a comma. If the model was about to write `18,40`, the schema then overrules it."""
    return bool(_BEFORE_A_COMMA.fullmatch(value)) and any(piece.probability < OVERRULED for piece in following)
