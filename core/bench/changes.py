"""What has changed in a suite's results since an earlier run. Cases and variants pair by what they are."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

from core.bench.inputs import Inputs
from core.bench.plans import difference
from core.bench.records import Case, Journal, Row, RunRecord
from core.bench.rows import why_it_fails
from core.bench.run import BenchRun
from core.bench.variant import Variant

Change = Literal["broke", "mended", "edited", "new"]
NO_COUNTERPART = "No variant of the earlier run is this one"
Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")


@dataclass(frozen=True)
class Earlier:
    """The run that another is held against."""

    journal: Journal
    record: RunRecord | None
    """Rows that `--against` names may come without it. They can then be paired only if they are of one variant."""


@dataclass(frozen=True)
class Since:
    """One variant, held against itself in the earlier run."""

    cases: Mapping[str, Change]  # by task id
    formerly: str  # the settings and the model that it had then, where they differ

    def __str__(self) -> str:
        counts = Counter(self.cases.values())
        told = [f"{counts['broke']:,} broke", f"{counts['mended']:,} mended"]
        if counts["edited"]:
            told.append(f"{counts['edited']:,} edited")
        if counts["new"]:
            told.append(f"{counts['new']:,} new")
        which = f" (with {self.formerly})" if self.formerly else ""
        return f"Since the earlier run{which}: {', '.join(told)}"


def changes(run: BenchRun, earlier: Earlier) -> dict[int, Since]:
    """Give the changes for each variant that the earlier run has too."""
    cases = {task.id: task.case for task in run.tasks}
    before = _earlier_cases(run, earlier, cases)
    paired = _paired(cases, before, _whole, _as_asked, _as_expected, _same_files, _same_text)
    found = {}
    for number, then in _paired_variants(run.record, earlier).items():
        changed: dict[str, Change] = {}
        for task, case in cases.items():
            if not (entry := run.journal.entries.get((number, task))):
                continue
            if task not in paired:
                changed[task] = "new"
            elif before[paired[task]] != case:
                changed[task] = "edited"
            elif _flipped(earlier.journal, (then, paired[task]), case, passes=bool(entry.passed)):
                changed[task] = "mended" if entry.passed else "broke"
        found[number] = Since(changed, _formerly(run.record, number, earlier.record, then))
    return found


def _paired(
    now: Mapping[Key, Item], before: Mapping[Key, Item], *likenesses: Callable[[Item], Hashable | None]
) -> dict[Key, Key]:
    """Pair items that are alike by the first likeness, those that are left by the second, and so on.

    None is like nothing.
    """
    pairs: dict[Key, Key] = {}
    for likeness in likenesses:
        taken = set(pairs.values())
        waiting = defaultdict(list)
        for key in reversed(list(before)):
            if key not in taken and (mark := likeness(before[key])) is not None:
                waiting[mark].append(key)
        for key, item in now.items():
            if key not in pairs and (alike := waiting[likeness(item)]):
                pairs[key] = alike.pop()
    return pairs


def _whole(case: Case) -> Hashable:
    return case.model_dump_json()


def _as_asked(case: Case) -> Hashable:
    return case.file, case.question


def _as_expected(case: Case) -> Hashable:
    return case.file, case.expected


def _same_files(case: Case) -> Hashable:
    return case.file or None


def _same_text(case: Case) -> Hashable:
    return case.question, case.expected


def _earlier_cases(run: BenchRun, earlier: Earlier, today: Mapping[str, Case]) -> dict[str, Case]:
    """Without a record, what the rows do not tell of a case is taken to be as it is today."""
    if earlier.record:
        return {task.id: task.case for task in Inputs(run.inputs.folder).tasks(earlier.record.plan)}
    cases = {}
    for row in earlier.journal.rows():
        case = today.get(row.case) or Case(file=row.file, question=row.question)
        cases[row.case] = case.model_copy(update={"expected": row.expected, "check": row.check})
    return cases


def _paired_variants(record: RunRecord, earlier: Earlier) -> dict[int, int]:
    """Variants pair by their settings, or else by what sets them apart. One left over in each run was edited."""
    now = {number: _marks(record, number) for number in range(len(record.plan.variants))}
    before = {number: _marks(earlier.record, number) for number, _ in earlier.journal.entries}
    pairs = _paired(now, before, lambda marks: marks[0], lambda marks: marks[1], lambda marks: marks[2])
    unpaired = now.keys() - pairs.keys()
    left = before.keys() - set(pairs.values())
    if len(unpaired) == len(left) == 1:
        pairs[unpaired.pop()] = left.pop()
    return pairs


def _marks(record: RunRecord | None, number: int) -> tuple[str | None, str | None, str | None]:
    """Give a variant as it was asked for, as it came out, and as it is labelled."""
    if not record or number >= len(record.plan.variants):
        return None, None, None
    used = record.used.get(number)
    return (
        record.plan.variants[number].model_dump_json(),
        used.settings.model_dump_json() if used else None,
        record.plan.labels[number] or None,
    )


def _flipped(journal: Journal, slot: tuple[int, str], case: Case, *, passes: bool) -> bool:
    """The earlier answer is judged again too, so that a mend of a check does not look like a change in the model."""
    if slot not in journal.entries or bool(journal.entries[slot].passed) == passes:
        return False
    return _passes(journal.row(slot), case) != passes


def _passes(row: Row | None, case: Case) -> bool:
    return bool(row and case.check and why_it_fails(case, row) is None)


def _formerly(record: RunRecord, number: int, earlier: RunRecord | None, then: int) -> str:
    if not earlier or (number in record.used and then in earlier.used and record.used[number] == earlier.used[then]):
        return ""
    return difference(_with_model_name(earlier, then), [_with_model_name(record, number)])


def _with_model_name(record: RunRecord, number: int) -> Variant:
    used = record.used.get(number)
    return record.plan.variants[number].model_copy(update={"model": used.name if used else None})
