"""How a run did, and how a repeat differs from it."""

import difflib
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

from core.bench.records import Row
from core.bench.run import BenchRun
from core.bench.wording import counted

Z = 1.959964  # for 95%


@dataclass(frozen=True)
class Score:
    passed: int
    judged: int
    seconds: float  # for each case

    @property
    def rate(self) -> float:
        return self.passed / max(self.judged, 1)

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, which holds for few cases and for rates near the ends."""
        rate = self.rate
        count = self.judged
        if not count:
            return 0, 1
        centre = rate + Z**2 / (2 * count)
        half = Z * math.sqrt(rate * (1 - rate) / count + Z**2 / (4 * count**2))
        return max((centre - half) / (1 + Z**2 / count), 0), min((centre + half) / (1 + Z**2 / count), 1)


def scores(run: BenchRun) -> list[Score]:
    """One for each variant."""
    found = []
    for number in range(len(run.plan.variants)):
        entries = [entry for task in run.tasks if (entry := run.journal.entries.get((number, task.id)))]
        passed = sum(bool(entry.passed) for entry in entries)
        found.append(Score(passed, len(entries), sum(entry.seconds for entry in entries) / max(len(entries), 1)))
    return found


def departures(run: BenchRun, original: BenchRun) -> list[str]:
    """How a repeat differs from the run that it repeats."""
    notes = []
    for number, used in run.record.used.items():
        if before := original.record.used.get(number):
            changes = {
                "files": before.files != used.files,
                "template": before.template_sha256 != used.template_sha256,
                **{f"--{flag}": value != before.loading.get(flag) for flag, value in used.loading.items()},
            }
            notes += [f"{used.name} differs from the record in its {what}." for what, so in changes.items() if so]
    pairs = [(row, old) for row in run.journal.rows() if (old := original.journal.row((row.variant, row.case)))]
    if changed := sum(row.sha256 != old.sha256 for row, old in pairs):
        notes.append(f"The files of {counted(changed, 'row')} have changed.")
    now = run.journal.entries.keys()
    then = original.journal.entries.keys()
    if run.whole and then and now != then:
        notes.append(
            f"This run has {counted(len(now - then), 'row')} that the record has not, and lacks {len(then - now):,}."
        )
    same = sum(
        (row.answer, row.reasoning, row.error) == (old.model_answer or old.answer, old.reasoning, old.error)
        for row, old in pairs
    )
    if len(pairs) == 1:
        notes.append("The reply is the same as before." if same else "The reply is not the same as before.")
    elif pairs:
        notes.append(f"{same:,} of {len(pairs):,} replies are the same as before.")
    return list(dict.fromkeys(notes))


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
