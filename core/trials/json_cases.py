"""Read the cases of a suite from JSON: objects one after another, on a line each or not, or in a list."""

import json
import re
from collections.abc import Iterator
from typing import Any

from core.trials.columns import RawCase, find_columns

_OPENING = re.compile(
    r"""
    (\s* (\#|//) .* \n)*  # comments
    \s* (\[ \s*)?         # perhaps a list
    \{ \s* ["']           # an object, up to its first key
    """,
    re.VERBOSE,
)
_GAP = re.compile(r"(?:[\s,\[\]\ufeff]|(?:#|//).*)*")  # spaces, a list's punctuation, and comments
_NEXT_OBJECT = re.compile(r"\n[ \t]*\{")


def looks_like_json(text: str) -> bool:
    return bool(_OPENING.match(text))


def read_json_cases(text: str) -> Iterator[RawCase]:
    """After an object that is not JSON, reading goes on at the next line that opens one."""
    start = _after_gap(text, 0)
    line = 1 + text.count("\n", 0, start)
    while start < len(text):
        place = f"line {line}"
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "nested too deep")
            yield RawCase(place, problem=f"it is not JSON ({reason}): mend it; a \\ is written \\\\")
            following = _NEXT_OBJECT.search(text, start)
            end = following.start() if following else len(text)
        else:
            yield _raw_case(place, value)
        next_start = _after_gap(text, end)
        line += text.count("\n", start, next_start)
        start = next_start


def _after_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    assert gap  # it may be empty
    return gap.end()


def _raw_case(place: str, value: Any) -> RawCase:
    if not isinstance(value, dict):
        return RawCase(place, problem='it is no case: write {"file": …, "question": …, "expected": …}')
    keys = list(value)
    cells = {column: value[keys[position]] for column, position in find_columns(keys).items()}
    if value and not cells:
        return RawCase(place, problem="it has no question or expected: name its fields so")
    if isinstance(cells.get("file"), list):
        cells["file"] = " | ".join(map(str, cells["file"]))
    return RawCase(place, cells)
