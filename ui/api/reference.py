"""Print the table of settings in `docs/api.md`: python -m ui.api.reference"""

from collections.abc import Iterator, Mapping
from typing import Any

from core.request import GROUPS
from ui.api.bodies import INERT, Generation
from ui.api.spelling import ALIASES, PER_SEQUENCE

_OTHER = "other"


def _values(schema: Mapping[str, Any]) -> str:
    if branches := schema.get("anyOf"):
        return " or ".join(dict.fromkeys(_values(branch) for branch in branches if branch.get("type") != "null"))
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    least = schema.get("minimum", schema.get("exclusiveMinimum"))
    kind = {"array": "list", "string": "text", "boolean": "true or false"}.get(
        schema.get("type", ""), schema.get("type", "object")
    )
    if least is None:
        return str(kind)
    above = "above " if "exclusiveMinimum" in schema else ""
    return f"{above}{least:g} to {schema['maximum']:g}" if "maximum" in schema else f"{least:g} or more"


def _rows() -> Iterator[str]:
    fields = Generation.model_json_schema()["properties"]
    groups = {name: key for key, group in GROUPS.items() for name in group.model_fields}
    for key in (*GROUPS, _OTHER):
        yield f"| **{key.title()}** | | |"
        order = GROUPS[key].model_fields if key in GROUPS else Generation.model_fields
        for name in (name for name in order if groups.get(name, _OTHER) == key):
            names = ", ".join(f"`{own}`" for own in (name, *ALIASES.get(name, ())))
            meaning = f"No effect: {INERT[name]}." if name in INERT else fields[name]["description"]
            yield f"| {names} | {_values(fields[name])}{' †' * (name in PER_SEQUENCE)} | {meaning} |"


def table() -> str:
    return "\n".join(["| Setting and its other names | Values | Meaning |", "|---|---|---|", *_rows()])


if __name__ == "__main__":
    print(table())
