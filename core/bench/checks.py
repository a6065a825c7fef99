"""Judge an answer against what was expected."""

import json
import math
import re
import unicodedata
from collections.abc import Callable
from typing import Any, Literal

import regex
from price_parser import Price

from core.bench.wording import percent
from core.reply.marks import Mark, find_marks
from core.reply.tools import too_deep

Check = Literal["exact", "contains", "pattern", "number", "json", "box"]
USUAL_OVERLAP = 0.5
PATTERN_SECONDS = 1
_NUMBER = regex.compile(
    r"""
    (?<![\w.]) (?P<sign> [-−] )?
    (?: (?P<whole> [1-9]\d{0,2} (?:,\d{3})+ ) (?: \. (?P<fraction> \d+ ) )?                         # 1,234.5
      | (?P<whole> [1-9]\d? (?:,\d\d)+ ,\d{3} ) (?: \. (?P<fraction> \d+ ) )?                       # 1,23,456.5
      | (?P<whole> [1-9]\d{0,2} (?:[ '’\xa0\u2009\u202f]\d{3})+ ) (?: [.,] (?P<fraction> \d+ ) )?   # 1 234,5
      | (?P<whole> [1-9]\d{0,2} (?:\.\d{3})+ ) , (?P<fraction> \d+ )                                # 1.234,5
      | (?P<whole> [1-9]\d{0,2} (?:\.\d{3}){2,} )                                                   # 1.234.567
      | (?<!\d,) (?P<whole> \d+ ) , (?P<fraction> \d++ ) (?![.,]\d)                                 # 18,40, not 1,2,3
      | (?P<whole> \d* ) \. (?P<fraction> \d+ )
      | (?P<whole> \d+ )
    ) (?!\d) (?P<exponent> [eE][-+]?\d{1,3} )?
    """,
    regex.VERBOSE | regex.ASCII,
)
_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"


def judge(check: Check, expected: str, tolerance: str, answer: str) -> str | None:
    """Why the answer fails, if it does. A wrong `expected` or `tolerance` raises `ValueError`, whatever the answer."""
    if tolerance and check not in ("number", "box"):
        raise ValueError(f"a tolerance has no effect on the check {check}: leave it empty, or use number or box")
    return _JUDGES[check](expected, tolerance, answer)


def likely_check(expected: str, tolerance: str) -> Check:
    if expected.startswith(("[", "{")) and find_marks(expected):
        return "box"
    return "json" if expected.startswith("{") else "number" if tolerance else "contains"


def json_in(text: str) -> Any:
    """The first object or list in it, with or without a fence. None if there is none."""
    for start, _ in zip(re.finditer(r"[\[{]", text), range(20), strict=False):
        try:
            found = json.JSONDecoder(parse_constant=str, parse_float=_finite).raw_decode(text, start.start())[0]
            json.dumps(found, ensure_ascii=False).encode()  # half a character is no JSON that can be written
        except (ValueError, RecursionError):
            continue
        return None if too_deep(found) else found
    return None


def _finite(text: str) -> float | str:
    return float(text) if math.isfinite(float(text)) else text


def _plain(text: str) -> str:
    """Without what nobody means as a difference: case, spacing, bold, and the shape of quotes."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("**", "")
    return " ".join(text.translate(str.maketrans("‘’“”", "''\"\"")).split())


def _exact(expected: str, _: str, answer: str) -> str | None:
    return None if _plain(answer).rstrip(".。") == _plain(expected).rstrip(".。") else "It is another text."


def _contains(expected: str, _: str, answer: str) -> str | None:
    """`red` is not in `covered`, nor `5` in `15` or `5.5`; but `cat` is in `cats`."""
    text = _plain(expected)
    before = r"(?<!\d)(?<!\d[.,])" if text[:1].isdigit() else r"(?<![a-z])" if "a" <= text[:1] <= "z" else ""
    after = r"(?![.,]?\d)" if text[-1:].isdigit() else ""
    return None if re.search(before + re.escape(text) + after, _plain(answer)) else "It does not contain that."


def _pattern(expected: str, _: str, answer: str) -> str | None:
    if re.search(r"\{\d*,?\d{5}", expected) or math.prod(map(int, re.findall(r"\{([1-9]\d*)", expected))) > 10**5:
        raise ValueError("the pattern repeats too much: use smaller counts")  # compiling would unroll them
    try:
        return None if regex.search(expected, answer, timeout=PATTERN_SECONDS) else "It does not match."
    except (regex.error, RecursionError) as error:
        raise ValueError(f"the pattern is not a regular expression ({error}): mend it") from error
    except TimeoutError:
        return f"The pattern took over {PATTERN_SECONDS} s: simplify it."


def number_of(text: str, *, dot_may_separate_thousands: bool = False) -> float:
    """As people and spreadsheets write them. With `dot_may_separate_thousands`, `1.234` is refused as ambiguous."""
    bare = re.sub(r"[\s'’%]", "", _without_currency(unicodedata.normalize("NFKC", text))).replace("−", "-")
    bare = re.sub(r"^\((.+)\)$", r"-\1", bare)
    bare = re.sub(r"(?<=\d)[.,][-–—]$", "", bare)  # a whole amount, as in 99,-
    if re.fullmatch(r"[-+]?[1-9]\d?(,\d\d)+,\d{3}(\.\d*)?", bare):  # lakhs and crores
        bare = bare.replace(",", "")
    if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}[,{'.' * dot_may_separate_thousands}]\d{{3}}", bare):
        whole = re.sub("[,.]", "", bare)
        decimal = bare.replace(",", ".")
        raise ValueError(f"{text} may mean {whole} or {decimal}: write {whole} or {decimal}0")
    for group, point in (",.", ".,"):
        if re.fullmatch(
            rf"[-+]?[1-9]\d{{0,2}}(\{group}\d{{3}}){{2,}}|[-+]?\d{{1,3}}(\{group}\d{{3}})+\{point}\d*", bare
        ):
            bare = bare.replace(group, "")
    if not re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?", bare):
        raise ValueError(f"{text} is not a number: write one such as 12.5")
    return float(bare.replace(",", "."))


def _without_currency(text: str) -> str:
    """The library would guess at an ambiguous amount, so it is asked only for the currency."""
    for _ in range(2):  # as in $5 USD
        if currency := Price.fromstring(text).currency or Price.fromstring(text.upper()).currency:
            pattern = re.escape(currency) + (r"s?\.?" if currency[-1].isalpha() else "")
            text = re.sub(pattern, "", text, count=1, flags=re.IGNORECASE)
    return text.removesuffix("元")  # which it does not know


def _numbers_in(answer: str) -> list[float]:
    """A comma is a decimal mark unless it groups thousands. `1,234` and `1.234` are read as in English."""
    numbers = []
    for match in _NUMBER.finditer(answer.replace("{,}", ",").replace("\\,", " ")):  # as LaTeX writes those marks
        parts = match.groupdict("")
        whole = re.sub(r"\D", "", parts["whole"])
        size = float(f"{whole}.{parts['fraction']}{parts['exponent']}")
        numbers.append(-size if parts["sign"] else size)
    return numbers


def _number(expected: str, tolerance: str, answer: str) -> str | None:
    """The answer's last number counts, since working comes before a result."""
    wanted = number_of(expected)
    margin = abs(number_of(tolerance.lstrip("±") or "0"))
    margin *= abs(wanted) / 100 if tolerance.endswith("%") else 1
    found = _numbers_in(answer)
    words = _WORDS.split()
    found = found or [words.index(word) for word in re.findall("[a-z]+", answer.lower()) if word in words]
    if not found:
        return "It has no number."
    close = abs(found[-1] - wanted) <= margin * (1 + 1e-9)
    return None if close else f"Its last number is {found[-1]:.10g}."


def _json(expected: str, _: str, answer: str) -> str | None:
    if (wanted := json_in(expected)) is None:
        raise ValueError('the expected value is not JSON: write it as {"colour": "red"}')
    return "It has no JSON." if (found := json_in(answer)) is None else _difference(wanted, found, "")


def _difference(wanted: Any, found: Any, path: str) -> str | None:
    """Fields that are not expected do not count."""
    if isinstance(wanted, dict) and isinstance(found, dict):
        if missing := [key for key in wanted if key not in found]:
            return f"It lacks the field {f'{path}.{missing[0]}'.lstrip('.')}."
        pairs = [(value, found[key], f"{path}.{key}") for key, value in wanted.items()]
    elif isinstance(wanted, list) and isinstance(found, list) and len(wanted) == len(found):
        pairs = [(value, found[at], f"{path}.{at}") for at, value in enumerate(wanted)]
    elif isinstance(wanted, str) and isinstance(found, str) and _plain(wanted) == _plain(found):
        return None
    else:
        same = wanted == found and isinstance(wanted, bool) == isinstance(found, bool)
        return None if same else f"{path.lstrip('.') or 'It'} is {json.dumps(found, ensure_ascii=False)[:200]}."
    return next(filter(None, (_difference(*pair) for pair in pairs)), None)


def boxes_of(expected: str) -> list[Mark]:
    """Also from four bare numbers."""
    bare = re.fullmatch(r"\(?" + r"[\s,;]+".join([r"([\d.]+)"] * 4) + r"\)?", expected.strip())
    return [mark for mark in find_marks(f"[{','.join(bare.groups())}]" if bare else expected) if mark.area]


def _box(expected: str, tolerance: str, answer: str) -> str | None:
    """Each expected box needs one of its own in the answer."""
    least = number_of(tolerance) / (100 if tolerance.endswith("%") else 1) if tolerance else USUAL_OVERLAP
    if not (wanted := boxes_of(expected)):
        raise ValueError("the expected value is no box: write [left, top, right, bottom], each from 0 to 1000")
    if not 0 < least <= 1:
        raise ValueError("a box's tolerance is the least overlap: write one such as 0.5 or 50%")
    found = find_marks(answer)
    for box in wanted:
        if not found:
            return "It has too few boxes."
        found.remove(best := max(found, key=box.overlap))
        if box.overlap(best) < least - 1e-9:
            return f"Its best box overlaps by {percent(box.overlap(best), apart_from=least)}."
    return None


_JUDGES: dict[Check, Callable[[str, str, str], str | None]] = {
    "exact": _exact, "contains": _contains, "pattern": _pattern, "number": _number, "json": _json, "box": _box,
}  # fmt: skip
