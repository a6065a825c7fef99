"""Give a cell's value its column's type, whether the model wrote it or a person typed it."""

import datetime
import json
import math
import re
import unicodedata
from typing import Any

from dateutil import parser as dates

from core.bench.checks import number_of
from core.bench.extraction.columns import Column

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
