"""A cell's value as its number format shows it, in English. A format that is not understood shows the plain value."""

import datetime as dt
import re
from decimal import ROUND_HALF_UP, Decimal, DecimalException
from fractions import Fraction
from functools import lru_cache
from operator import eq, ge, gt, le, lt, ne
from typing import cast

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import WINDOWS_EPOCH, from_excel

_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()  # noqa: SIM905
_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|y+|m+|d+|h+|s+(?:\.0+)?|e[+-]0+|[0#?]+/[\d#?]+|[0#?.,]+|.',
    re.IGNORECASE | re.DOTALL,
)
_DIGITS = re.compile(r"[.,]*[0#?][0#?.,]*")
_FRACTION = re.compile(r"[0#?]+/([\d#?]+)")
_OTHER_CALENDAR = {"b", "e", "g"}  # the codes for the years and eras of Thailand, Taiwan and Japan
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?[\d.]+)\]")
_COMPARISONS = {"<": lt, "<=": le, ">": gt, ">=": ge, "=": eq, "<>": ne}
_EPOCH = dt.datetime(1899, 12, 30)


def as_meant(value: object, number_format: str, epoch: dt.datetime = WINDOWS_EPOCH) -> object:
    """A date or a time is stored as a number of days, which only its format tells from any other."""
    if type(value) not in (int, float) or not (kind := _date_kind(number_format)):
        return value
    try:
        return from_excel(value, epoch, timedelta=kind == "duration")
    except (ValueError, OverflowError):
        return _plain(cast(float, value))


@lru_cache(1000)
def _date_kind(number_format: str) -> str | None:
    return "duration" if is_timedelta_format(number_format) else "date" if is_date_format(number_format) else None


def shown(value: object, number_format: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, dt.datetime | dt.time | dt.timedelta | dt.date):
        # Two formats follow the region of whoever opens the file, which does not say what its author saw.
        if number_format == "mm-dd-yy" or _OTHER_CALENDAR.intersection(_sections(number_format.lower())[0]):
            number_format = "yyyy-mm-dd"
        elif number_format in ("m/d/yy h:mm", "General"):
            number_format = "yyyy-mm-dd hh:mm"
        return _date(value, _sections(number_format)[0]).strip()
    if not isinstance(value, int | float):
        return str(value)
    if number_format == "General":
        return _plain(value)
    sections = _sections(number_format)
    try:
        if _CONDITION.search(number_format):
            sections = [section for section in sections if _applies(section, value)][:1] or [["General"]]
        return _signed(value, sections).strip()
    except (DecimalException, ArithmeticError, ValueError):
        return _plain(value)


@lru_cache(1000)
def _sections(number_format: str) -> list[list[str]]:
    """Returns the tokens for positive numbers, and for negative ones and zero if the format has those."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format[:255]):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _applies(section: list[str], value: float) -> bool:
    conditions = filter(None, map(_CONDITION.fullmatch, section))
    return all(_COMPARISONS[condition[1]](value, float(condition[2])) for condition in conditions)


def _literal(token: str) -> str:
    if token[0] == '"':
        return token[1:-1]
    if token.startswith("[$"):  # a currency, and perhaps a region
        return token[2:-1].partition("-")[0]
    if token[0] in "[_*":  # a colour, or padding
        return ""
    return token.removeprefix("\\")


def _plain(value: float) -> str:
    return f"{value:.15g}"


def _signed(value: float, sections: list[list[str]]) -> str:
    if value < 0 and len(sections) > 1 and sections[1] != ["@"]:
        return _number(-value, sections[1])
    if value == 0 and len(sections) > 2:
        return _number(0, sections[2])
    text = _number(abs(value), sections[0])
    return f"-{text.strip()}" if value < 0 and re.search("[1-9]", text) else text


def _number(value: float, tokens: list[str]) -> str:
    number = Decimal(_plain(value)) * 100 ** tokens.count("%")
    places = [place for place, token in enumerate(tokens) if _DIGITS.fullmatch(token)]
    texts = [_plain(value) if token.lower() in ("general", "@") else _literal(token) for token in tokens]
    for place, token in enumerate(tokens):
        if fraction := _FRACTION.fullmatch(token):
            whole = int(number) if places else 0
            texts[place] = _fraction(number - whole, fraction[1])
            number = Decimal(whole)
            if not whole and not texts[place]:
                return "0"
        elif re.fullmatch("e[+-]0+", token, re.IGNORECASE):
            power = number.adjusted() if number else 0
            texts[place] = f"E{power:+0{len(token) - 1}}"
            number = number.scaleb(-power)
    if len(places) == 1:
        texts[places[0]] = _digits(number, tokens[places[0]])
    elif places:  # as in a telephone number, where the digits fill each group from the right
        digits = _digits(number, "".join(tokens[place] for place in places))
        for place in reversed(places[1:]):
            texts[place] = digits[-len(tokens[place]) :]
            digits = digits[: -len(tokens[place])]
        texts[places[0]] = digits
    return "".join(texts)


def _fraction(part: Decimal, below: str) -> str:
    if below.isdecimal() and int(below):
        numerator, denominator = round(part * int(below)), int(below)
    else:
        numerator, denominator = Fraction(part).limit_denominator(10 ** len(below) - 1).as_integer_ratio()
    return f"{numerator}/{denominator}" if numerator else ""


def _digits(number: Decimal, pattern: str) -> str:
    thousands = len(pattern) - len(pattern.rstrip(","))  # each comma at the end divides by a thousand
    before, point, after = pattern.rstrip(",").partition(".")
    rounded = (number / 1000**thousands).quantize(Decimal(1).scaleb(-len(after)), ROUND_HALF_UP)
    whole, _, decimals = f"{rounded:f}".partition(".")
    whole = whole.lstrip("0").zfill(before.count("0"))
    if "," in before:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    decimals = decimals.rstrip("0").ljust(after.count("0"), "0")
    return f"{whole}{point}{decimals}" if decimals else whole


def _date(value: dt.date | dt.time | dt.timedelta, tokens: list[str]) -> str:
    if isinstance(value, dt.timedelta):
        moment = _EPOCH + abs(value)
    elif isinstance(value, dt.time):
        moment = dt.datetime.combine(_EPOCH, value)
    else:
        moment = value if isinstance(value, dt.datetime) else dt.datetime.combine(value, dt.time())
    codes = [token.lower() for token in tokens]
    if not any(code.startswith("s") and "." in code for code in codes) and moment.year < dt.MAXYEAR:
        moment += dt.timedelta(seconds=0.5)  # so that it is rounded to a whole second
    fields = [code.strip("[]")[0] for code in codes if re.fullmatch(r"\[?[ymdhs]+(\.0+)?\]?", code)]
    has_half_days = "am/pm" in codes or "a/p" in codes
    text = "-" if isinstance(value, dt.timedelta) and value < dt.timedelta() else ""
    field = 0
    for token, code in zip(tokens, codes, strict=True):
        if code in ("am/pm", "a/p"):
            text += code.upper().split("/")[moment.hour >= 12]
        elif re.fullmatch(r"\[?[ymdhs]+(\.0+)?\]?", code):
            means_minutes = fields[:field][-1:] == ["h"] or fields[field + 1 :][:1] == ["s"]
            text += _field(moment, code, means_minutes=means_minutes, has_half_days=has_half_days)
            field += 1
        else:
            text += _literal(token)
    return text


def _field(moment: dt.datetime, code: str, *, means_minutes: bool, has_half_days: bool) -> str:
    width = min(len(code.strip("[]")), 2)
    if code[0] == "[":  # time that has passed, which may be more than a day
        unit = {"h": 3600, "m": 60}.get(code[1], 1)
        return f"{int((moment - _EPOCH).total_seconds() // unit):0{width}}"
    if code[0] == "y":
        return f"{moment.year}" if len(code) > 2 else f"{moment.year % 100:02}"
    if code[0] == "h":
        return f"{(moment.hour % 12 or 12) if has_half_days else moment.hour:0{width}}"
    if code[0] == "s":
        seconds, point, decimals = code.partition(".")
        return f"{moment.second:0{min(len(seconds), 2)}}{point}{f'{moment.microsecond:06}'[: len(decimals)]}"
    if len(code) > 2:
        name = _MONTHS[moment.month - 1] if code[0] == "m" else _DAYS[moment.weekday()]
        return name[:3] if len(code) == 3 else name
    number = moment.day if code[0] == "d" else moment.minute if means_minutes else moment.month
    return f"{number:0{width}}"
