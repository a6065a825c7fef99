"""Plan a run: its variants with their names, and how each case is asked."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any

from core.bench.extraction.columns import parse_columns, table_prompt, table_schema
from core.bench.inputs import Inputs, Task, printable
from core.bench.records import Case, Kind, RunPlan, RunRecord
from core.bench.variant import MAX_VARIANTS, NAMES, SLOT, Variant
from core.conversation.pending import PendingTurn
from core.engine.manager import ModelManager
from core.prompt.segments import Preview
from core.request.errors import RequestError, SettingError
from core.request.events import silent
from core.speech.listener import Transcripts
from core.tools.approval import Approval
from core.tools.servers import Servers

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


@dataclass(frozen=True)
class Asker:
    """Who asks a run's questions, and of what. Nobody is there to approve a tool, so only --allow-tool does."""

    manager: ModelManager
    owner: str = ""
    servers: Servers = field(default_factory=Servers)

    def turn(self, inputs: Inputs, task: Task, variant: Variant, **request_fields: Any) -> PendingTurn:
        if variant.tools and not self.servers.entries:
            raise SettingError("tools", "there are no MCP servers: name some with --mcp, or switch it off.")
        question = variant.asking(task.case.question)
        if task.case.columns:
            columns = parse_columns(task.case.columns)
            question = table_prompt(columns, question)
            variant = variant.model_copy(update={"json_schema": table_schema(columns)})
        options = variant.options(owner=self.owner, **request_fields)
        return PendingTurn(
            options=options if variant.tools else replace(options, tools_off=frozenset(self.servers.entries)),
            earlier=inputs.history(task),
            last=inputs.question(task, question),
            transcripts=Transcripts(
                self.manager.listener, self.owner, hears_clips=not self.manager.settings.no_listening
            ),
            servers=self.servers,
            approval=Approval(self.servers.settings.allow_tool),
            drops_old_turns=False,
        )

    def preview(self, plan: RunPlan, source: str = "", *, confined: bool = False) -> Preview:
        """Of the first case under the first variant, made by the steps that a run takes."""
        inputs = Inputs.of(plan, confined=confined)
        with (lease := self.manager.lease(source)) as engine:
            variant = plan.to_run[0].complete(engine.info, lease.source, media=plan.has_files)
            turn = self.turn(inputs, inputs.tasks(plan)[0], variant)
            return engine.preview(turn.made_ready(silent).first_request(engine))
