"""What a request's tools declare, and arguments read by their declared types."""

import ast
import contextlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from core.request.errors import SettingError

MAX_DEPTH = 64
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can spell a lone surrogate, but UTF-8 cannot


def read_json(text: str) -> Any:
    """Raises ValueError for whatever could not be sent on as JSON."""
    try:
        rewritten = json.dumps(json.loads(text, strict=False), allow_nan=False, ensure_ascii=False)
        value = json.loads(_HALF_A_CHARACTER.sub("\ufffd", rewritten))
    except RecursionError as error:
        raise ValueError("too deep") from error
    if too_deep(value):
        raise ValueError("too deep")
    return value


def too_deep(value: Any) -> bool:
    """Templates and grammars walk JSON by recursion."""
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    return bool(level)


MAX_TOOLS = 512
_TYPES = {"null": type(None), "boolean": bool, "integer": int, "number": float, "array": list, "object": dict}


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Mapping[str, Any]  # a JSON schema
    strict: bool = False

    @property
    def properties(self) -> Mapping[str, Any]:
        return _mapping(self.parameters.get("properties"))

    def target(self, reference: str) -> Mapping[str, Any]:
        """What a `$ref` within the parameters points to; empty if nothing."""
        found: Any = self.parameters
        for step in reference.split("/")[1:]:
            steps = {str(at): item for at, item in enumerate(found)} if isinstance(found, list) else _mapping(found)
            found = steps.get(unquote(step).replace("~1", "/").replace("~0", "~"))
        return _mapping(found)

    def branches(self, key: str) -> list[Mapping[str, Any]]:
        """A parameter's schema, and those that it refers to or chooses among."""
        found = [_mapping(self.properties.get(key))]
        seen = set()
        for schema in found:
            for keyword in ("anyOf", "oneOf", "allOf"):
                found += map(_mapping, _listed(schema.get(keyword)))
            if (reference := str(schema.get("$ref", ""))).startswith("#/") and reference not in seen:
                seen.add(reference)
                found.append(self.target(reference))
        return found

    def types(self, key: str) -> set[str]:
        branches = self.branches(key)
        named = {str(kind) for schema in branches for kind in _listed(schema.get("type"))}
        return named or {"string" for schema in branches for value in allowed(schema) if isinstance(value, str)}

    def typed(self, key: str, value: Any) -> Any:
        """A value as the model wrote it, which in XML is always text."""
        types = self.types(key)
        if not isinstance(value, str):
            return json.dumps(value, ensure_ascii=False) if types == {"string"} else _whole(value, types)
        if key not in self.properties:
            return value
        try:
            read = _whole(_literal(value), types)
        except ValueError:
            return value
        fits = any(type(read) is _TYPES.get(kind) or (kind, type(read)) == ("number", int) for kind in types)
        return read if fits or "string" not in types else value


def functions_of(tools: Sequence[Mapping[str, Any]]) -> dict[str, Function]:
    if len(tools) > MAX_TOOLS:
        raise SettingError("tools", f"there are {len(tools)}: send at most {MAX_TOOLS}.")
    functions = {}
    for number, tool in enumerate(tools):
        declared = _mapping(tool.get("function", tool))
        name = declared.get("name")
        parameters = declared.get("parameters") or {}
        if not isinstance(name, str) or not re.fullmatch(r"[^\s<>]+", name) or name in functions:
            raise SettingError(f"tools.{number}.function.name", "give each tool its own name, without spaces, < or >.")
        if not isinstance(parameters, Mapping):
            raise SettingError(f"tools.{number}.function.parameters", "give a JSON schema, as an object.")
        functions[name] = Function(name, parameters, bool(declared.get("strict")))
    return functions


def check_choice(choice: str | None, offered: Collection[str]) -> None:
    if choice not in (None, "auto", "none") and not offered:
        raise SettingError("tool_choice", f"{choice!r} needs a chat with tools: send some, or use auto.")
    if choice not in (None, "auto", "none", "required", *offered):
        raise SettingError("tool_choice", f"there is no tool {choice!r}: name one, or use auto, none or required.")


def allowed(schema: Mapping[str, Any]) -> list[Any]:
    """The only values that a schema allows, if it lists them."""
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def _literal(text: str) -> Any:
    """JSON, or Python's spelling of it."""
    with contextlib.suppress(ValueError):
        return read_json(text)
    try:
        return read_json(json.dumps(ast.literal_eval(text.strip())))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(text) from error


def _whole(value: Any, types: set[str]) -> Any:
    return int(value) if "integer" in types and isinstance(value, float) and value.is_integer() else value


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
