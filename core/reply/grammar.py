"""Write the grammar of an answer, in llguidance's terms: the caller's schema or grammar, and the calls of tools."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from llguidance import gbnf_to_lark as converter

from core.reply.tools import Function, allowed
from core.request.errors import SettingError
from core.request.groups import Structure

Part = dict[str, Any]  # one grammar of several; the others refer to it as @name
Reference = Callable[[Any], str]
"""Adds a schema to the parts, and returns its @name."""
_JSON_STYLE = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,24}", "coerce_one_of": True, "lenient": True}
_VALUE_END = "\n</parameter>\n"
_COMBINED = {"allOf", "anyOf", "oneOf", "$ref"}
_ANNOTATIONS = {"description", "title", "default", "examples"}
_TEXT_BOUNDS = {"pattern", "format", "minLength", "maxLength"}
_KEY = re.compile(r"[\w.-]+")  # that can stand without quotes
_OPEN_OBJECT = {"additionalProperties", "patternProperties", "minProperties", *_COMBINED}


def answer_part(structure: Structure) -> tuple[str, Part] | None:
    """The setting that shapes the answer, and its grammar."""
    if structure.json_schema is not None and structure.grammar:
        raise SettingError("grammar", "there is a JSON schema too: send only one.")
    if structure.json_schema is not None:
        return "json_schema", _json_part("answer", structure.json_schema)
    if not structure.grammar:
        return None
    try:
        return "grammar", {"name": "answer", "lark_grammar": as_lark(structure.grammar)}
    except Exception as error:  # the converter raises nothing more exact
        raise SettingError("grammar", f"this is neither GBNF nor Lark ({str(error)[:300]}): mend it.") from error


def with_calls(
    answer: Part | None,
    functions: Mapping[str, Function],
    choice: str,
    rules: str,
    body_rules: Callable[[Function, Reference], Iterator[str]],
    before_answer: str = "",
) -> list[Part]:
    """The whole grammar, or none if the model may write as it likes. The format's `rules` say where a body stands."""
    headed = f"{quoted(before_answer)} @answer" if before_answer else "@answer"
    if not functions or (choice == "auto" and not answer and not any(f.strict for f in functions.values())):
        return [] if not answer else [{"lark_grammar": f"start: {headed}"}, answer] if before_answer else [answer]
    if choice == "auto":
        start = f"{headed} | calls" if answer else "text_or_calls"
    else:
        start = "calls" if choice == "required" else "call"
        answer = None
    usable = [f for f in functions.values() if choice in ("auto", "required", f.name)]
    parts: dict[str, Part] = {}
    bodies = " | ".join(body for f in usable for body in body_rules(f, partial(_reference, f, parts)))
    return [{"lark_grammar": f"start: {start}\nbody: {bodies}{rules}"}, *([answer] if answer else []), *parts.values()]


def tagged_rules(call_start: str, call_end: str, around: str) -> str:
    start, end = quoted(call_start), quoted(call_end)
    gap = quoted(around) if around else ""
    return f"""
call: {start} after_tag
calls: call ({gap} call)*
text_or_calls: (text_then_tag after_tag)* TEXT
after_tag: {gap} body {gap} {end}
text_then_tag[lazy]: TEXT {start}
text_value[lazy]: (TEXT & ~(TEXT ("<parameter=" | {end}) TEXT)) {quoted(_VALUE_END)}
TEXT: /(?s:.*)/
"""


# A call without tags is the whole answer, so there is only one.
BARE_RULES = r"""
call: body
calls: call
text_or_calls: call | /\s*([^{\s](?s:.*))?/
"""


def _reference(function: Function, parts: dict[str, Part], schema: Any) -> str:
    """llguidance's time grows faster than the number of parts, so schemas that allow the same share one."""
    standalone = _standalone(schema if isinstance(schema, Mapping) else {}, function)
    standalone = {key: inner for key, inner in standalone.items() if key not in _ANNOTATIONS}
    if (written := json.dumps(standalone)) not in parts:
        parts[written] = _json_part(f"part{len(parts)}", standalone)
    return f"@{parts[written]['name']}"


def arguments_schema(function: Function) -> dict[str, Any]:
    return {"properties": {}, **function.parameters, "type": "object"}


def json_arguments(function: Function, reference: Reference) -> str:
    return reference(arguments_schema(function))


def json_body(function: Function, reference: Reference, arguments_key: str) -> str:
    opening = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "{arguments_key}": '
    return f'{quoted(opening)} {json_arguments(function, reference)} "}}"'


def xml_body(function: Function, reference: Reference) -> str:
    lines = text_arguments(function, reference, lambda key: quoted(f"<parameter={key}>\n"), _VALUE_END, "text_value")
    return f'{quoted(f"<function={function.name}>" + chr(10))} {lines} "</function>"'


def text_arguments(function: Function, reference: Reference, opening: Callable[[str], str], end: str, text: str) -> str:
    """Arguments that stand between tags, where a string has no quotes. `text` names the rule of any, with its `end`."""
    required = function.parameters.get("required")
    lines = []
    for key, schema in function.properties.items():
        value = _choices(function, key, end) or text
        types = function.types(key)
        if types and "string" not in types:
            python = "".join(f' | "{word}"' for word in ("True", "False") if schema == {"type": "boolean"})
            value = f"({reference(schema)}{python}) {quoted(end)}"
        line = f"({opening(key)} {value})"
        lines.append(line if isinstance(required, list) and key in required else f"{line}?")
    return " ".join(lines)


def plain_kind(schema: Any) -> str | None:
    """`string`, `words`, `array` or `object`, if the schema asks no more than that and its parts."""
    if not isinstance(schema, Mapping):
        return None
    asks = {key for key in schema if (key not in _ANNOTATIONS and not key.startswith("$")) or key == "$ref"} - {"type"}
    kind, words, properties = schema.get("type"), schema.get("enum"), schema.get("properties")
    if asks == {"enum"} and isinstance(words, list) and words and all(isinstance(word, str) for word in words):
        return "words"
    if kind == "object" and isinstance(properties, Mapping) and not schema.get("additionalProperties"):
        required = schema.get("required", [])
        is_listed = isinstance(required, list) and all(str(key) in properties for key in required)
        is_plain = asks <= {"properties", "required", "additionalProperties"} and all(map(_KEY.fullmatch, properties))
        return "object" if is_listed and is_plain else None
    return str(kind) if (kind, asks) in (("string", set()), ("array", {"items"})) else None


def members(rules: Mapping[str, str], schema: Mapping[str, Any], separator: str) -> str:
    """An object's members in order, of which the required ones must be there. The first has no separator."""
    required = schema.get("required", [])
    later = [f"({quoted(separator)} {rule}){'' if key in required else '?'}" for key, rule in rules.items()]
    beginnings = []
    for number, (key, rule) in enumerate(rules.items()):
        beginnings.append(" ".join([rule, *later[number + 1 :]]))
        if key in required:
            return f"({' | '.join(beginnings)})"
    return f"({' | '.join(beginnings)})?" if beginnings else ""


def fits_xml(function: Function) -> bool:
    """XML has a list of parameters, and text that only an enum can bind."""
    bounds = (_TEXT_BOUNDS & schema.keys() for key in function.properties for schema in function.branches(key))
    return not _COMBINED & function.parameters.keys() and not (function.strict and any(bounds))


def _standalone(schema: Mapping[str, Any], function: Function) -> dict[str, Any]:
    """A part of the parameters, with just what it refers to as its own definitions."""
    references: list[str] = []

    def rebased(node: Any) -> Any:
        if not isinstance(node, Mapping):
            return [rebased(item) for item in node] if isinstance(node, list) else node
        copied = {key: rebased(inner) for key, inner in node.items()}
        if isinstance(reference := copied.get("$ref"), str) and reference.startswith("#"):
            references.extend({reference}.difference(references))
            copied["$ref"] = f"#/$defs/{references.index(reference)}"
        return copied

    def alone(node: Mapping[str, Any]) -> dict[str, Any]:
        return rebased({key: inner for key, inner in node.items() if key not in ("$defs", "definitions", "$id")})

    top = alone(schema)
    return top | {
        "$defs": {str(at): alone(function.target(reference)) for at, reference in enumerate(references)}
    }  # which grows


def _choices(function: Function, key: str, end: str) -> str | None:
    branches = [schema for schema in function.branches(key) if schema.get("type") == "string" or allowed(schema)]
    if not branches or not all(map(allowed, branches)):
        return None
    words = [value if isinstance(value, str) else json.dumps(value) for schema in branches for value in allowed(schema)]
    return "(" + " | ".join(quoted(word + end) for word in words) + ")"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json_part(name: str, schema: Mapping[str, Any]) -> Part:
    closed = schema if '"allOf"' in json.dumps(schema) else _closed(schema)
    return {"name": name, "json_schema": {**closed, "x-guidance": _JSON_STYLE}}


def _closed(schema: Any) -> Any:
    """An object that lists its properties gets no others unless it says so: that is what people mean by one."""
    if not isinstance(schema, Mapping):
        return schema
    closed = dict(schema)
    listed = schema.get("properties")
    required = schema.get("required", [])
    for key in ("properties", "$defs", "definitions"):
        if isinstance(inner := schema.get(key), Mapping):
            closed[key] = {name: _closed(member) for name, member in inner.items()}
    if "items" in schema:
        closed["items"] = _closed(schema["items"])
    if listed is None and isinstance(schema.get("anyOf"), list):
        closed["anyOf"] = [_closed(branch) for branch in schema["anyOf"]]
    named = isinstance(listed, Mapping) and isinstance(required, list) and all(str(key) in listed for key in required)
    return {**closed, "additionalProperties": False} if named and not _OPEN_OBJECT & schema.keys() else closed


# llama.cpp's grammars in Lark, by llguidance's converter, mending what it would change or refuse.

_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")


def as_lark(grammar: str) -> str:
    """llguidance matches each rule without recursion as one greedy word, and never gives a character back.

    So the root becomes such a rule too where it can, which leaves no border between words to get wrong.
    """
    if not re.search(r"(?m)^\s*[\w-]+\s*::=", grammar) and converter.is_lark_syntax(grammar):
        return grammar
    parsed = converter.GrammarParser().parse(_ESCAPE.sub(_unescaped, grammar))
    names = {name: f"rule{number}" for number, name in enumerate(parsed)}  # Lark's names differ in fewer ways
    if "root" not in names:
        raise ValueError("it has no rule called root")
    nodes: list[converter.ASTNode] = [*parsed.values()]
    for node in nodes:
        nodes += node.children()
        if isinstance(node, converter.RuleNode | converter.RuleRefNode):
            node.name = names.get(node.name, node.name)
        elif isinstance(node, converter.RegexNode) and node.rx in (".", "[^]"):
            node.rx = "(?s:.)"
    root = converter.RuleNode("root", converter.RuleRefNode(names["root"]), "")
    rules = {rule.name: rule for rule in (root, *parsed.values())}
    converter.resolve(rules)
    return "\n".join(map(str, rules.values()))


def _unescaped(escape: re.Match[str]) -> str:
    if not (digits := escape[1] or escape[2]):
        return escape[0]
    return chr(code) if (code := int(digits, 16)) > 0x7F else f"\\x{code:02x}"
