"""Have the model propose columns, from what it reads in the first files."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from core.bench.checks import json_in
from core.bench.extraction.columns import EXAMPLE, RESERVED, Column, Kind, object_schema, parse_columns
from core.bench.extraction.values import typed_value
from core.bench.inputs import Inputs
from core.bench.plans import Asker, plan_for
from core.bench.records import Case
from core.bench.variant import Variant
from core.request.errors import MediaError, RequestError
from core.request.events import silent

FILES_READ = 3
FILES_TRIED = 10
MAX_PROPOSED = 6
QUESTION = 'List the main facts in this file as JSON: [{"field": what the fact is, "value": the fact}].'
_FACT = object_schema({"field": {"type": "string", "maxLength": 30}, "value": {"type": "string", "maxLength": 60}})
_SCHEMA = {"type": "array", "items": _FACT, "minItems": 3, "maxItems": MAX_PROPOSED}
_KINDS_TRIED: tuple[Kind, ...] = ("number", "date", "yes/no")


def propose_columns(asker: Asker, folder: Path, variant: Variant) -> str:
    """Returns a list of columns, as one would type it. It has the fields that the files share."""
    engine = asker.manager.engine
    asking = variant.for_tables().changed({"prompt": None, "json_schema": _SCHEMA})
    plan = plan_for("batch", "", folder, [Case(question=QUESTION)], [asking])
    inputs = Inputs.of(plan)
    asking = asking.complete(engine.info, asker.manager.status.source, media=True)
    answers = []
    problem = "there are no files"
    for task in inputs.tasks(plan)[:FILES_TRIED]:
        try:
            loop = asker.turn(inputs, task, asking).made_ready(silent).start(engine).begin()
            loop.wait()
            answers.append(json_in(loop.result().answer))
        except (MediaError, RequestError) as error:
            problem = str(error).rstrip(".")
        if len(answers) == FILES_READ:
            break
    proposal = columns_for(answers)
    if not proposal:
        reason = "the model named none" if answers else problem
        raise RequestError(f"No columns can be proposed ({reason}). Type them, as in: {EXAMPLE}")
    return proposal


def columns_for(answers: Sequence[Any]) -> str:
    values = defaultdict(list)
    files_with = Counter[str]()
    for answer in answers:
        facts = _facts(answer)
        files_with.update(facts.keys())
        for name, value in facts.items():
            values[name].append(value)
    names = [name for name, _ in files_with.most_common(MAX_PROPOSED)]
    shared = [name for name in names if files_with[name] > 1]  # a field of one file is often only an item in it
    return ", ".join(_entry(name, values[name]) for name in shared or names)


def _facts(answer: Any) -> dict[str, str]:
    """Returns values by name. A name keeps only its letters, so it cannot be mistaken for a part of the list."""
    facts: dict[str, str] = {}
    for fact in answer if isinstance(answer, list) else ():
        if isinstance(fact, dict):
            name = " ".join(re.findall(r"[^\W\d_]+", str(fact.get("field", "")))).casefold()
            if name and name not in RESERVED:
                facts.setdefault(name, str(fact.get("value", "")))
    return facts


def _entry(name: str, values: Sequence[str]) -> str:
    """Gives the name the first type that all its values fit. Without one, the name alone decides."""
    kind = next((kind for kind in _KINDS_TRIED if all(_fits(Column(name, kind), value) for value in values)), None)
    try:
        is_implied = kind in (None, parse_columns(name)[0].kind)
    except RequestError:  # alone, the name could be several columns
        is_implied = False
    return name if is_implied else f"{name}: {kind or 'text'}"


def _fits(column: Column, value: str) -> bool:
    try:
        return typed_value(column, value) is not None
    except ValueError:
        return False
