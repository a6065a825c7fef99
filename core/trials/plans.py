"""Make the plan for each kind of run."""

from collections.abc import Sequence
from pathlib import Path

from core.errors import RequestError
from core.trials.inputs import printable
from core.trials.records import Case, Kind, Plan, Record
from core.trials.variant import MOST_VARIANTS, SLOT, Variant, labels


def plan_for(
    kind: Kind, name: str, folder: Path, cases: Sequence[Case], variants: Sequence[Variant], suite: str = ""
) -> Plan:
    if not 1 <= len(variants) <= (most := MOST_VARIANTS if kind in ("compare", "suite") else 1):
        raise RequestError(f"There are {len(variants)} variants: give from 1 to {most}.")
    if not cases:
        raise RequestError("The suite has no cases: add one.")
    if kind == "suite" and any(own.prompt and SLOT not in own.prompt for own in variants):
        raise RequestError(f"A variant's prompt would replace every case's question: put {SLOT} in it.")
    if not all(own.asking(case.question).strip() for own in variants for case in cases):
        raise RequestError("The question is empty: write one.")
    if printable(place := str(folder.resolve())) != place:
        raise RequestError(f"The name of {printable(place)} is not text, so it cannot be recorded: rename it.")
    return Plan(
        kind=kind, name=name, folder=place, cases=tuple(cases), variants=tuple(variants),
        labels=tuple(labels(variants)), suite=suite,
    )  # fmt: skip


def repeated(record: Record) -> Plan:
    """With each variant as it came out: its model, every setting and the seed."""
    plan = record.plan
    variants = [record.used[at].settings if at in record.used else own for at, own in enumerate(plan.variants)]
    return plan.model_copy(update={"variants": tuple(variants)})
