"""How a run did, and how a repeat differs from it."""

import math
from dataclasses import dataclass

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
