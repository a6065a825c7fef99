"""Name each variant of a run by what sets it apart from the others."""

import os
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

from core.bench.variant import NAMES, Variant

LETTERS = "ABCD"
PROSE = ("prompt", "system")
LONGEST_VALUE = 40  # characters
LEAD = 12  # so many of them come before the place where two values part


def labels(variants: Sequence[Variant]) -> list[str]:
    """No two are the same. A variant that stands alone has an empty one."""
    names: list[str] = []
    for number, variant in enumerate(variants):
        name = difference(variant, variants)
        if variant in variants[:number]:
            name = f"the same as {LETTERS[variants.index(variant)]}"
        elif not name and len(variants) > 1:
            name = "the settings as given"
        names.append(f"{name} ({LETTERS[number]})" if name in names else name)
    return names


def difference(variant: Variant, others: Sequence[Variant]) -> str:
    """Tell this variant's value for each setting in which any of the others differs from it."""
    told = []
    for name in sorted(NAMES):
        value = variant.flat.get(name)
        if rivals := [other.flat.get(name) for other in others if other.flat.get(name) != value]:
            text = _told(name, value, rivals)
            told.append(f"{name} “{text}”" if value and name in PROSE else f"{name.replace('_', ' ')} {text}")
    return ", ".join(told)


def _told(name: str, value: Any, rivals: Sequence[Any]) -> str:
    """Give a value's short form or, if a rival has that too, the part in which they differ."""
    short = _short(name, value)
    alike = [_text(rival) for rival in rivals if _short(name, rival) == short]
    if not alike:
        return short
    text = _text(value)
    shared = max(len(os.path.commonprefix([text, other])) for other in alike)  # noqa: RUF071 (of letters)
    return _cut(text if shared <= LEAD else f"…{text[shared - LEAD :]}")


def _short(name: str, value: Any) -> str:
    text = _text(value)
    if name == "model":
        text = text.partition("://")[2] or PureWindowsPath(text).name  # which knows both kinds of slash
    return _cut(text)


def _text(value: Any) -> str:
    return " ".join(str("default" if value in (None, "") else value).split())


def _cut(text: str) -> str:
    return text if len(text) <= LONGEST_VALUE else f"{text[: LONGEST_VALUE - 1]}…"
