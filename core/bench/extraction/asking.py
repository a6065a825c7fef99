"""The prompt and the JSON schema that a list of columns makes."""

from collections.abc import Sequence
from typing import Any

from core.bench.extraction.columns import Column

ITEMS = "[items]"
"""The key of the list of items. No column can have this name."""
MAX_TEXT = 2000  # characters in a value, so that a model that repeats itself still ends its JSON
MAX_FIGURES = 40  # the same for a number or a date
_DESCRIPTIONS = {"text": "text", "number": "a number", "date": "a date as YYYY-MM-DD", "yes/no": "true or false"}


def table_prompt(columns: Sequence[Column], remark: str) -> str:
    """`remark` is whatever else the user wants to tell the model."""
    lines = ["Read the file, and answer in JSON with these fields:"]
    lines += [f"- {_described(column)}" for column in columns if not column.per_item]
    if per_item := [column for column in columns if column.per_item]:
        lines.append(f"- {ITEMS}: a list with an object for each item, which has:")
        lines += [f"  - {_described(column)}" for column in per_item]
    lines.append("Use null for a value that is not there. Do not guess.")
    return "\n".join([*lines, remark]).strip()


def _described(column: Column) -> str:
    kind = f"one of {', '.join(column.choices)}" if column.choices else _DESCRIPTIONS[column.kind]
    return f"{column.name}: {kind}"


def table_schema(columns: Sequence[Column]) -> dict[str, Any]:
    """Every value may be null, so the model is never forced to invent one."""
    fields = {column.name: _value_schema(column) for column in columns if not column.per_item}
    if per_item := {column.name: _value_schema(column) for column in columns if column.per_item}:
        fields[ITEMS] = {"type": "array", "items": object_schema(per_item)}
    return object_schema(fields)


def object_schema(fields: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def _value_schema(column: Column) -> dict[str, Any]:
    if column.choices:
        return {"enum": [*column.choices, None]}
    if column.kind == "yes/no":
        return {"type": ["boolean", "null"]}
    if column.kind == "number":  # as a string, the model can copy `18,40` as it is printed
        return {"type": ["number", "string", "null"], "maxLength": MAX_FIGURES}
    return {"type": ["string", "null"], "maxLength": MAX_TEXT if column.kind == "text" else MAX_FIGURES}
