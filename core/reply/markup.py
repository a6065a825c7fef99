"""An answer as HTML that needs no script: text that stays text, and its boxes and points drawn on the picture."""

import re
from collections.abc import Sequence

import regex

from core.reply.marks import Mark

COLOURS = 6


def literal(text: str) -> str:
    """Text for the inside of an HTML element, with nothing left that Markdown or maths would act on."""
    return re.sub(r"[^\w ,.]|_", lambda match: f"&#{ord(match[0])};" if match[0].isascii() else match[0], text)


def visible(text: str) -> str:
    """Spells out the characters that would hide or reorder others, for text that a user must judge before acting."""
    return regex.sub(r"[\p{C}--\n]", lambda match: ascii(match[0])[1:-1], text, flags=regex.VERSION1)


def marked_picture(address: str, name: str, size: tuple[int, int], marks: Sequence[Mark], seen_at: str = "") -> str:
    labels = list(dict.fromkeys(mark.label for mark in marks))
    drawn = "".join(_drawn(mark, size, labels.index(mark.label) % COLOURS) for mark in marks)
    seen = f". The model saw it at {literal(seen_at)}." if seen_at else ""
    return (
        f'<figure class="marked"><div class="frame"><img src="{address}" alt="{literal(name)}">{drawn}</div>'
        f"<figcaption>{literal(name)}, {size[0]} × {size[1]}{seen}</figcaption></figure>"
    )


def _drawn(mark: Mark, size: tuple[int, int], colour: int) -> str:
    left, top, right, bottom = mark.pixels(*size)
    where = f"({left}, {top})" if mark.is_point else f"({left}, {top}) to ({right}, {bottom})"
    place = f"left:{mark.left:.2%};top:{mark.top:.2%}"
    place += "" if mark.is_point else f";width:{mark.right - mark.left:.2%};height:{mark.bottom - mark.top:.2%}"
    classes = ["point" if mark.is_point else "box", f"colour-{colour}"]
    if mark.top < 0.1:
        classes.append("high")
    if mark.left > 0.7:
        classes.append("far")
    label = f"<span>{literal(mark.label)}</span>" if mark.label else ""
    return f'<div class="{" ".join(classes)}" style="{place}" title="{where}">{label}</div>'
