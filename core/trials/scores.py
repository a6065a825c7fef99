"""How a run did, and how it differs from another."""

import difflib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from core.trials.checks import judge
from core.trials.journal import Journal
from core.trials.records import Case, Row
from core.trials.run import Run

Z = 1.959964  # for 95%
MOST_COMPARED_WORDS = 4000


@dataclass(frozen=True)
class Score:
    passed: int
    judged: int
    seconds: float  # for each case
    broke: frozenset[str]  # cases, since the earlier run
    mended: frozenset[str]

    @property
    def rate(self) -> float:
        return self.passed / max(self.judged, 1)

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, which holds for few cases and for rates near the ends."""
        rate, count = self.rate, self.judged
        if not count:
            return 0, 1
        centre, half = rate + Z**2 / (2 * count), Z * math.sqrt(rate * (1 - rate) / count + Z**2 / (4 * count**2))
        return max((centre - half) / (1 + Z**2 / count), 0), min((centre + half) / (1 + Z**2 / count), 1)


def scores(run: Run, earlier: Journal | None = None) -> list[Score]:
    """One for each variant. It is held against the earlier run's variant in the same place, or else its first."""
    found, before = [], dict(earlier.entries) if earlier else {}
    for number in range(len(run.plan.variants)):
        own = {task.id: entry for task in run.tasks if (entry := run.journal.entries.get((number, task.id)))}
        twin = number if any(variant == number for variant, _ in before) else 0
        was = {case: entry.passed for (variant, case), entry in before.items() if variant == twin}
        flipped = {
            task.id
            for task in run.tasks
            if earlier and task.id in own and was.get(task.id) not in (None, own[task.id].passed)
            if _passes(earlier.row((twin, task.id)), task.case) != own[task.id].passed
        }
        found.append(
            Score(
                sum(bool(entry.passed) for entry in own.values()),
                len(own),
                sum(entry.seconds for entry in own.values()) / max(len(own), 1),
                frozenset(case for case in flipped if not own[case].passed),
                frozenset(case for case in flipped if own[case].passed),
            )
        )
    return found


def _passes(earlier: Row | None, case: Case) -> bool:
    """By what is expected today, so that an edit of the case does not look like a change in the model."""
    if not earlier or earlier.error or not case.check:
        return False
    return judge(case.check, case.expected, case.tolerance, earlier.answer) is None


def departures(run: Run, original: Run) -> list[str]:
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
        notes.append(f"The files of {changed:,} rows have changed.")
    same = sum((row.answer, row.reasoning, row.error) == (old.answer, old.reasoning, old.error) for row, old in pairs)
    return [*dict.fromkeys(notes), *([f"{same:,} of {len(pairs):,} replies are the same as before."] if pairs else [])]


def differing(text: str, other: str) -> Iterator[tuple[str, bool]]:
    """The text in stretches, each with whether the other lacks it."""
    words, others = (re.findall(r"\s*(?:[A-Za-z0-9À-ӿ]+|\S)|\s+", own) for own in (text, other))
    bare = [[word.strip() for word in own[:MOST_COMPARED_WORDS]] for own in (words, others)]
    for kind, start, stop, _, _ in difflib.SequenceMatcher(None, bare[0], bare[1]).get_opcodes():
        yield "".join(words[start:stop]), kind != "equal"
    yield "".join(words[MOST_COMPARED_WORDS:]), words[MOST_COMPARED_WORDS:] != others[MOST_COMPARED_WORDS:]
