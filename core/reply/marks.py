"""The places that an answer names: boxes and points in a picture, and times in a clip."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from core.reply.format import COMMON_FORMAT

MOST_MARKS = 300
_N = r"-?\d{1,5}(?:\.\d{1,8})?"
_GAP = r"\s{0,40}"
_PAIR = rf"{_GAP}{_N}{_GAP},{_GAP}{_N}{_GAP}"
_MARK = re.compile(
    rf"""
      (?P<keyed> ["'](?:bbox_2d|box_2d|bbox|box|point_2d|point)["'] {_GAP} : {_GAP} )
      \[ (?P<list> {_PAIR} (?:,{_PAIR})? ) \]
    | (?P<corners> \( {_PAIR} \) {_GAP} , {_GAP} \( {_PAIR} \) )
    | (?<![\w\]]) \[ (?P<bare> {_PAIR} , {_PAIR} ) \]
    """,
    re.VERBOSE,
)
_LABEL = re.compile(r"""["'](?:label|name|text_content|text)["']\s*:\s*("(?:[^"\\]|\\.)*"|'[^']*')""")
_REACH, _SMALLEST_BARE = 400, 10

TIME = r"""
    (?<![\w.:/=\#?%+])
    (?: (?:\d{1,2}:)? \d{1,3}:[0-5]\d (?:\.\d{1,3})? (?![\w:]|\ ?[aApP]\.?[mM]\b)
      | \d{1,5} (?:\.\d{1,3})? (?: \ ?(?:seconds?|secs?|s)\b
                                 | (?=\ ?(?:-|–|to|and)\ ?[\d.]{1,8}\ ?(?:seconds?|secs?|s)\b) )
    )
  | (?<![0-9.:]) \d{1,5} (?:\.\d{1,3})? \ ?秒
"""
"""A verbose pattern."""


@dataclass(frozen=True)
class Mark:
    """A box, or a point if its corners are one. Coordinates are shares of the picture's sides."""

    label: str
    left: float
    top: float
    right: float
    bottom: float

    @property
    def is_point(self) -> bool:
        return (self.left, self.top) == (self.right, self.bottom)

    @property
    def area(self) -> float:
        return (self.right - self.left) * (self.bottom - self.top)

    def pixels(self, width: int, height: int) -> tuple[int, int, int, int]:
        return (
            round(self.left * width),
            round(self.top * height),
            round(self.right * width),
            round(self.bottom * height),
        )

    def overlap(self, other: "Mark") -> float:
        """Intersection over union."""
        width = min(self.right, other.right) - max(self.left, other.left)
        height = min(self.bottom, other.bottom) - max(self.top, other.top)
        shared = max(width, 0) * max(height, 0)
        return shared and shared / (self.area + other.area - shared)


def find_marks(answer: str, scale: int = COMMON_FORMAT.box_scale) -> list[Mark]:
    """Those under a key of Qwen's; or if there is none, whatever four numbers look like a box. JSON may be cut off."""
    found = list(_marks(answer, scale))
    return ([mark for keyed, mark in found if keyed] or [mark for _, mark in found])[:MOST_MARKS]


def _marks(answer: str, scale: int) -> Iterator[tuple[bool, Mark]]:
    for match in _MARK.finditer(answer):
        numbers = [float(n) for n in re.findall(_N, match["list"] or match["corners"] or match["bare"])]
        left, top, right, bottom = (numbers * 2)[:4]
        if match["keyed"]:
            (left, right), (top, bottom) = sorted((left, right)), sorted((top, bottom))
        elif min(right - left, bottom - top) < _SMALLEST_BARE or min(numbers) < 0 or max(numbers) > scale:
            continue
        shares = (min(max(value / scale, 0), 1) for value in (left, top, right, bottom))
        yield bool(match["keyed"]), Mark(_label(answer, match) if match["keyed"] else "", *shares)


def _label(answer: str, match: re.Match[str]) -> str:
    """The one in the same object."""
    before = re.split("[{}]", answer[max(match.start() - _REACH, 0) : match.start()])[-1]
    after = answer[match.end() : match.end() + _REACH]
    label = _LABEL.search(after)
    label = label if label and "}" not in after[: label.start()] else _LABEL.search(before)
    try:
        return json.loads(label[1]).encode(errors="replace").decode() if label else ""
    except ValueError:
        return label[1][1:-1] if label else ""


def seconds_of(time: str) -> float:
    """Of a text that `TIME` matched."""
    return sum(float(part) * 60**power for power, part in enumerate(reversed(re.findall(r"\d[\d.]*", time))))
