"""JSON is a list of cases, or objects one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any

from core.bench.columns import RawCase, find_columns

_COMMENT_LINE = re.compile(r"^[ \t]*(#|//).*", re.MULTILINE)
_BEFORE_AN_OBJECT = re.compile(r'^(?=\ufeff?\{|[ \t]+\{ ?")', re.MULTILINE)


def looks_like_json(text: str) -> bool:
    return bool(re.match(r"""\s*(\[\s*)?\{\s*["']""", _COMMENT_LINE.sub("", text)))


def read_json_cases(text: str) -> Iterator[RawCase]:
    """An object that is not JSON does not keep the others from being read."""
    text = _COMMENT_LINE.sub("", text)
    line = 1
    for piece in [text] if text.lstrip().startswith("[") else _BEFORE_AN_OBJECT.split(text):
        try:
            value = json.loads(piece.rstrip(", \t\r\n").removeprefix("\ufeff") or "[]")
        except (ValueError, RecursionError) as error:
            reason, place = getattr(error, "msg", "nested too deep"), f"line {line + getattr(error, 'lineno', 1) - 1}"
            yield RawCase(place, problem=f"it is not JSON ({reason}): mend it; a \\ is written \\\\")
        else:
            listed = [(f"case {n}", case) for n, case in enumerate(value, 1)] if isinstance(value, list) else None
            yield from (_raw_case(*placed) for placed in ([(f"line {line}", value)] if listed is None else listed))
        line += piece.count("\n")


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
