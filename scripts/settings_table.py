"""Print the table of settings in `docs/api.md`: python -m scripts.settings_table"""

from collections.abc import Iterator, Mapping
from typing import Any

from core.request.groups import GROUPS, SETTINGS
from ui.api.bodies import ALIASES, INERT, PER_SEQUENCE, Generation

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
    sections = {key: list(group.model_fields) for key, group in GROUPS.items()}
    sections[_OTHER] = [name for name in Generation.model_fields if name not in SETTINGS]
    for key, settings in sections.items():
        yield f"| **{key.title()}** | | |"
        for name in settings:
            names = ", ".join(f"`{spelling}`" for spelling in (name, *ALIASES.get(name, ())))
            meaning = f"No effect: {INERT[name]}." if name in INERT else fields[name]["description"]
            yield f"| {names} | {_values(fields[name])}{' †' * (name in PER_SEQUENCE)} | {meaning} |"


def table() -> str:
    return "\n".join(["| Setting and its other names | Values | Meaning |", "|---|---|---|", *_rows()])


if __name__ == "__main__":
    print(table())
