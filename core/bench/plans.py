"""Make the plan for each kind of run."""

from collections.abc import Sequence
from pathlib import Path

from core.bench.extraction.columns import parse_columns
from core.bench.inputs import printable
from core.bench.labels import labels
from core.bench.records import Case, Kind, RunPlan, RunRecord
from core.bench.variant import MAX_VARIANTS, SLOT, Variant
from core.request.errors import RequestError


def plan_for(
    kind: Kind, name: str, folder: Path, cases: Sequence[Case], variants: Sequence[Variant], suite: str = ""
) -> RunPlan:
    if not 1 <= len(variants) <= (most := MAX_VARIANTS if kind in ("compare", "suite") else 1):
        raise RequestError(f"There are {len(variants)} variants: give from 1 to {most}.")
    if not cases:
        raise RequestError("The suite has no cases: add one.")
    if kind == "suite" and any(variant.prompt and SLOT not in variant.prompt for variant in variants):
        raise RequestError(f"A variant's prompt would replace every case's question: put {SLOT} in it.")
    if not all(case.columns or variant.asking(case.question).strip() for variant in variants for case in cases):
        raise RequestError("The question is empty: write one" + (", or name columns." if kind == "batch" else "."))
    for columns in {case.columns for case in cases if case.columns}:
        parse_columns(columns)  # so that a wrong list is refused before the model loads
        if any(variant.json_schema is not None for variant in variants):
            raise RequestError("The columns make their own JSON schema: leave out one of the two.")
    if printable(place := str(folder.resolve())) != place:
        raise RequestError(f"The name of {printable(place)} is not text, so it cannot be recorded: rename it.")
    return RunPlan(
        kind=kind,
        name=name,
        folder=place,
        cases=tuple(cases),
        variants=tuple(variants),
        labels=tuple(labels(variants)),
        suite=suite,
    )


def repeated(record: RunRecord) -> RunPlan:
    """Plan a run again with each variant as it came out: its model, every setting and the seed."""
    plan = record.plan
    in_use = next((used.settings.model for at, used in record.used.items() if not plan.variants[at].model), None)
    recorded = [
        record.used[at].settings if at in record.used else variant.model_copy(update={"model": variant.model or in_use})
        for at, variant in enumerate(plan.to_run)
    ]
    return plan.model_copy(update={"recorded": tuple(recorded)})


def with_model(plan: RunPlan, model: str) -> RunPlan:
    """Give every variant this model."""
    variants = tuple(variant.changed({"model": model}) for variant in plan.variants)
    recorded = tuple(variant.changed({"model": model}) for variant in plan.recorded)
    return plan.model_copy(update={"variants": variants, "recorded": recorded, "labels": tuple(labels(variants))})
