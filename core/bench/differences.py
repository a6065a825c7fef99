"""Where the answers of a comparison differ from the first."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from core.bench.records import Row

MAX_COMPARED_WORDS = 4000
Kind = Literal["same", "different", "omitted"]


class Stretch(NamedTuple):
    text: str
    kind: Kind
    """What is `omitted` is no part of this answer: the first one has it at this place."""


def marked_rows(rows: Iterable[Row]) -> dict[int, list[Stretch]]:
    """Mark the answers of the rows that have one, by variant. The others are compared with the first of them."""
    answers = {row.variant: row.answer for row in rows if not row.error}
    return dict(zip(answers, marked_answers(list(answers.values())), strict=True))


def marked_answers(answers: Sequence[str]) -> list[list[Stretch]]:
    """Cut each answer into stretches. In the first, a stretch is different if any other answer lacks it."""
    if not answers:
        return []
    first, *others = (re.findall(r"\s*(?:[A-Za-z0-9À-ӿ]+|\S)|\s+", answer) for answer in answers)
    kinds: list[Kind] = ["same"] * len(first)
    marked = []
    for words in others:
        stretches = []
        for equal, before, after in _aligned(first, words):
            text = "".join(words[after])
            if equal:
                stretches.append(Stretch(text, "same"))
                continue
            kinds[before] = ["different"] * len(first[before])
            if text.strip():
                stretches.append(Stretch(text, "different"))
            else:
                stretches += [Stretch("".join(first[before]), "omitted"), Stretch(text, "same")]
        marked.append([stretch for stretch in stretches if stretch.text])
    runs = groupby(zip(first, kinds, strict=True), key=lambda pair: pair[1])
    return [[Stretch("".join(word for word, _ in run), kind) for kind, run in runs], *marked]


def _aligned(first: Sequence[str], other: Sequence[str]) -> Iterator[tuple[bool, slice, slice]]:
    """Yield whether two stretches are equal but for spacing, and where each lies. Long answers end in one pair."""
    before, after = ([word.strip() for word in words] for words in (first, other))
    matcher = difflib.SequenceMatcher(None, before[:MAX_COMPARED_WORDS], after[:MAX_COMPARED_WORDS])
    places = [(slice(*code[1:3]), slice(*code[3:5])) for code in matcher.get_opcodes()]
    rest = slice(MAX_COMPARED_WORDS, None)
    for here, there in [*places, (rest, rest)]:
        yield list(filter(None, before[here])) == list(filter(None, after[there])), here, there
