"""Word stores no number with a clause or a list's item, only the rules for counting. This counts by them."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
LEVELS = 9
MOST_SPELLED = 4000  # a larger number is written in digits
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}


@dataclass(frozen=True)
class _Level:
    start: int = 1
    kind: str = "none"  # of numerals
    pattern: str = ""  # such as "%1.%2"
    is_all_digits: bool = False
    style: str | None = None

    @classmethod
    def of(cls, level: Any) -> "_Level":
        return cls(
            start=int(_value(level, "start") or 0),
            kind=_value(level, "numFmt") or "decimal",
            pattern=(_value(level, "lvlText") or "")[:100],
            is_all_digits=level.find(f"{W}isLgl") is not None,
            style=_value(level, "pStyle"),
        )


@dataclass
class _List:
    levels: list[_Level]
    counts: dict[int, int]  # the last number of each level. Lists of one definition share these.
    restarts: dict[int, int]  # the numbers at which levels begin anew, the first time that this list uses them


class Numbering:
    def __init__(self, numbering: Any, styles: Any) -> None:
        self._styles = {style.get(f"{W}styleId"): style for style in styles.iterfind(f"{W}style")}
        definitions = {found.get(f"{W}abstractNumId"): found for found in numbering.iterfind(f"{W}abstractNum")}
        by_style = {_value(found, "styleLink"): key for key, found in definitions.items()}
        counts = defaultdict[str | None, dict[int, int]](dict)
        self._lists = {}
        for listed in numbering.iterfind(f"{W}num"):
            key = _value(listed, "abstractNumId")
            if key in definitions and (style := _value(definitions[key], "numStyleLink")):
                key = by_style.get(style)
            if key in definitions:
                self._lists[listed.get(f"{W}numId")] = _list_of(listed, definitions[key], counts[key])

    def next_label(self, paragraph: Any) -> str:
        """Counts the paragraph, and returns its number as it is shown: "4.2(b)", say. A bullet gives nothing."""
        key, depth = self._place_of(paragraph)
        if (found := self._lists.get(key)) is None or not 0 <= depth < LEVELS:
            return ""
        level = found.levels[depth]
        counts = found.counts
        counts[depth] = found.restarts.pop(depth, counts.get(depth, level.start - 1) + 1)
        for deeper in range(depth + 1, LEVELS):
            counts.pop(deeper, None)

        def numeral(mark: re.Match[str]) -> str:
            meant = int(mark[1]) - 1
            kind = "decimal" if level.is_all_digits else found.levels[meant].kind
            return _numeral(counts.setdefault(meant, found.levels[meant].start), kind)

        return "" if level.kind == "bullet" else re.sub("%([1-9])", numeral, level.pattern)

    def _place_of(self, paragraph: Any) -> tuple[str | None, int]:
        """Returns its list and its depth, which it may have from its style, or from one that this is based on."""
        owners = [paragraph]
        name = style_name = _value(paragraph, "pPr", "pStyle")
        while name in self._styles and self._styles[name] not in owners:
            owners.append(self._styles[name])
            name = _value(owners[-1], "basedOn")

        def first(tag: str) -> str | None:
            return next(filter(None, (_value(owner, "pPr", "numPr", tag) for owner in owners)), None)

        key = first("numId")
        if depth := first("ilvl"):
            return key, int(depth)
        styles = [level.style for level in self._lists[key].levels] if key in self._lists else []
        return key, styles.index(style_name) if style_name and style_name in styles else 0


def _list_of(listed: Any, definition: Any, counts: dict[int, int]) -> _List:
    written = [*definition.iterfind(f"{W}lvl"), *listed.iterfind(f"{W}lvlOverride/{W}lvl")]
    levels = {int(level.get(f"{W}ilvl", 0)): _Level.of(level) for level in written}
    restarts = {}
    for override in listed.iterfind(f"{W}lvlOverride"):
        if start := _value(override, "startOverride"):
            restarts[int(override.get(f"{W}ilvl", 0))] = int(start)
    return _List([levels.get(depth, _Level()) for depth in range(LEVELS)], counts, restarts)


def _value(element: Any, *path: str) -> str | None:
    found = element.find("/".join(W + tag for tag in path))
    return None if found is None else found.get(f"{W}val")


def _numeral(number: int, kind: str) -> str:
    if kind in ("none", "bullet"):
        return ""
    if not kind.endswith(("Letter", "Roman")) or not 0 < number < MOST_SPELLED:
        return f"{number:02}" if kind == "decimalZero" else str(number)
    if kind.endswith("Letter"):  # after z come aa and bb
        rounds, letter = divmod(number - 1, 26)
        text = chr(ord("a") + letter) * (rounds + 1)
    else:
        text = ""
        for letters, worth in _ROMAN.items():
            times, number = divmod(number, worth)
            text += letters * times
    return text.upper() if kind.startswith("upper") else text
