"""The reply formats that have a syntax of their own, and how a chat template tells which one a model was taught."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from core.reply import grammar
from core.reply.calls import Call, from_json
from core.reply.format import BARE_JSON_CALLS, COMMON_FORMAT, JSON_CALLS, Mappings, ReplyFormat, ThoughtState, as_json
from core.reply.grammar import Reference, quoted
from core.reply.harmony import CHANNEL, MESSAGE, Harmony
from core.reply.reasoning import TAGS, Tags
from core.reply.tools import Function, read_json
from core.request.request import ToolUse

Escape = Callable[[str], str]

QUOTE = '<|"|>'
_GEMMA_CALL = re.compile(r"call:([^{\s]+)\s*(\{.*\})", re.DOTALL)
_GEMMA_WORD = re.compile(
    rf'{re.escape(QUOTE)}(?P<text>.*?){re.escape(QUOTE)}|"(?:[^"\\]|\\.)*"|(?<=[{{,])\s*(?P<key>[^"<:,{{}}\[\]]+):|\bNone\b',
    re.DOTALL,
)


@dataclass(frozen=True)
class GemmaCalls(ReplyFormat):
    """Gemma 4's: `call:name{key:value}`, which is JSON with bare keys, and with a token for a quote and no escapes."""

    tags: Tags = Tags("<|channel>thought", "<channel|>", "<|tool_call>", "<tool_call|>")
    other_markers = (QUOTE,)
    after_thought = around_call = ""

    def thought_state(self, prompt: str, *, may_open: bool = False) -> ThoughtState:
        """Some templates turn thinking off only by leaving a token out of the system turn."""
        return super().thought_state(prompt, may_open=may_open and "<|think|>" in prompt)

    def _body(self, call: ToolUse, escape: Escape) -> str:
        def written(value: Any) -> str:
            if isinstance(value, Mapping):
                return "{" + ",".join(f"{escape(key)}:{written(value[key])}" for key in sorted(value)) + "}"
            if isinstance(value, list):
                return "[" + ",".join(map(written, value)) + "]"
            return QUOTE + escape(value) + QUOTE if isinstance(value, str) else as_json(value)

        return f"call:{escape(call.name)}{written(call.arguments)}"

    def _read(self, body: str) -> list[Call]:
        def in_json(word: re.Match[str]) -> str:
            if word["key"]:
                return f"{json.dumps(word['key'].strip())}:"
            return json.dumps(word["text"]) if word["text"] is not None else "null" if word[0] == "None" else word[0]

        if not (call := _GEMMA_CALL.fullmatch(body)):
            raise ValueError("no call")
        return [Call(call[1], read_json(_GEMMA_WORD.sub(in_json, call[2])))]

    def _rules(self) -> str:
        return super()._rules() + f"quoted_text[lazy]: TEXT {quoted(QUOTE)}\n"

    def _body_rules(self, function: Function, reference: Reference) -> Iterator[str]:
        def value(schema: Any) -> str:
            """What is more than a list of parts is left to JSON, which the parser reads too."""
            match grammar.plain_kind(schema):
                case "string":
                    return f"{quoted(QUOTE)} quoted_text"
                case "words":
                    return "(" + " | ".join(quoted(QUOTE + word + QUOTE) for word in schema["enum"]) + ")"
                case "array":
                    return f'"[" ({(item := value(schema["items"]))} ("," {item})*)? "]"'
                case "object":
                    members = {key: f"{quoted(f'{key}:')} {value(own)}" for key, own in schema["properties"].items()}
                    return f'"{{" {grammar.members(dict(sorted(members.items())), schema, ",")} "}}"'
            return reference(schema)

        yield f"{quoted(f'call:{function.name}')} {value(grammar.arguments_schema(function))}"


_MISTRAL_CALL = re.compile(r"([^\s{]+?)(?:\[CALL_ID]\w*)?(?:\[ARGS])?\s*(\{.*\})", re.DOTALL)


@dataclass(frozen=True)
class MistralCalls(ReplyFormat):
    """`[TOOL_CALLS]name[ARGS]{…}` for each call, with no closing tag. The first models write one JSON list."""

    tags: Tags = Tags("[THINK]", "[/THINK]", "[TOOL_CALLS]", "")
    in_a_list: bool = False
    writes_ids: bool = False
    other_markers = ("[ARGS]", "[CALL_ID]")
    inside_thought = after_thought = around_call = ""

    @property
    def switches_thinking(self) -> bool:  # type: ignore[override]
        return self.model_opens_thought

    def after_template(self, prompt: str, thinking: bool | None) -> str:
        return self.opening + self.closing if self.model_opens_thought and thinking is False else ""

    def for_template(self, messages: Mappings, tools: Mappings) -> tuple[Mappings, Mappings]:
        """A thought is a part of the content. Only those since the last question are shown."""
        asked = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
        shown = list(messages)
        for at, message in enumerate(messages):
            if self.model_opens_thought and at > asked and (thought := message.get("reasoning_content")):
                parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": message["content"]}]
                shown[at] = {**message, "content": parts}
        return shown, tools

    def _body(self, call: ToolUse, escape: Escape) -> str:
        if self.in_a_list:
            return escape(as_json([{"name": call.name, "arguments": call.arguments}]))
        return f"{escape(call.name)}[ARGS]{escape(as_json(call.arguments))}"

    def _read(self, body: str) -> list[Call]:
        if body.startswith("["):
            return [from_json(call) for call in read_json(body)]
        if not (call := _MISTRAL_CALL.fullmatch(body)):
            raise ValueError("no call")
        return [Call(call[1], read_json(call[2]))]

    def _rules(self) -> str:
        start = quoted(self.tags.call_start)
        return f"""
call: {start} body
calls: call+
text_or_calls: TEXT | text_then_tag body call*
text_then_tag[lazy]: TEXT {start}
TEXT: /(?s:.*)/
"""

    def _body_rules(self, function: Function, reference: Reference) -> Iterator[str]:
        if self.in_a_list:
            yield f'"[" {grammar.json_body(function, reference, "arguments")} "]"'
        else:
            call_id = '"[CALL_ID]" /[a-zA-Z0-9]{9}/' if self.writes_ids else ""
            yield f'{quoted(function.name)} {call_id} "[ARGS]" {grammar.json_arguments(function, reference)}'


_GLM_ARGUMENT = re.compile(
    r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|\Z))", re.DOTALL
)


@dataclass(frozen=True)
class GlmCalls(ReplyFormat):
    """The tool's name, and then each argument's key and value between tags. JSON serves where a schema needs more."""

    other_markers = ("<arg_key></arg_key><arg_value></arg_value>",)
    inside_thought = after_thought = around_call = ""

    def _body(self, call: ToolUse, escape: Escape) -> str:
        values = {key: value if isinstance(value, str) else as_json(value) for key, value in call.arguments.items()}
        pairs = (
            f"<arg_key>{escape(key)}</arg_key><arg_value>{escape(text)}</arg_value>" for key, text in values.items()
        )
        return escape(call.name) + "".join(pairs)

    def _read(self, body: str) -> list[Call]:
        if body.startswith("{"):
            return [from_json(read_json(body))]
        if not (name := re.match(r"[^\s<>]+", body)):
            raise ValueError("no name")
        arguments, done = {}, name.end()
        while done < len(body):
            if not (argument := _GLM_ARGUMENT.match(body, done)):
                raise ValueError("no argument")
            arguments[argument[1].strip()], done = argument[2], argument.end()
        return [Call(name[0], arguments, as_text=True)]

    def _rules(self) -> str:
        return (
            super()._rules() + 'value_text[lazy]: (TEXT & ~(TEXT ("<arg_key>" | "</tool_call>") TEXT)) "</arg_value>"\n'
        )

    def _body_rules(self, function: Function, reference: Reference) -> Iterator[str]:
        if not grammar.fits_xml(function):
            yield grammar.json_body(function, reference, "arguments")
            return
        opening = '"\\n"? {} "\\n"? "<arg_value>"'
        lines = grammar.text_arguments(
            function,
            reference,
            lambda key: opening.format(quoted(f"<arg_key>{key}</arg_key>")),
            "</arg_value>",
            "value_text",
        )
        yield f'{quoted(function.name)} {lines} "\\n"?'


_PYTHON_NAME = re.compile(
    r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=[\[(,])\s*([^\s'"=,()\[\]{}*]+)(?=\(|=)""", re.DOTALL
)
_JSON_WORDS = {"true": True, "false": False, "null": None}


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


@dataclass(frozen=True)
class PythonCalls(ReplyFormat):
    """LFM2's: a Python list of calls with keyword arguments. It is parsed, and never run."""

    tags: Tags = Tags(call_start="<|tool_call_start|>", call_end="<|tool_call_end|>")
    around_call = ""

    def for_template(self, messages: Mappings, tools: Mappings) -> tuple[Mappings, Mappings]:
        thoughts = [
            {"thinking": message["reasoning_content"]} if message.get("reasoning_content") else {}
            for message in messages
        ]
        return [{**message, **thought} for message, thought in zip(messages, thoughts, strict=True)], tools

    def _body(self, call: ToolUse, escape: Escape) -> str:
        arguments = ", ".join(f"{key}={as_json(value)}" for key, value in call.arguments.items())
        return escape(f"[{call.name}({arguments})]")

    def _read(self, body: str) -> list[Call]:
        if re.match(r"\[?\s*\{", body):  # it writes JSON if the system prompt asks for that
            return [from_json(call) for call in read_json(body if body.startswith("[") else f"[{body}]")]
        names: list[str] = []

        def numbered(found: re.Match[str]) -> str:
            """A tool's or an argument's name need not be one of Python's, and a text may hold a bare newline."""
            if found[1]:
                return found[1].replace("\n", "\\n").replace("\r", "\\r")
            names.append(found[2])
            return f"_{len(names) - 1}"

        calls = []
        try:
            listed: Any = ast.parse(_PYTHON_NAME.sub(numbered, body), mode="eval").body
            for call in listed.elts:
                arguments: dict[str, Any] = {}
                for keyword in call.keywords:
                    value = ast.literal_eval(_JsonWords().visit(keyword.value))
                    arguments |= {names[int(keyword.arg[1:])]: value} if keyword.arg else value
                if call.args:
                    raise ValueError("an argument has no name")
                # Through JSON, which joins the halves of a surrogate pair, and refuses what it cannot hold.
                calls.append(Call(names[int(call.func.id[1:])], read_json(json.dumps(arguments))))
        except (SyntaxError, AttributeError, TypeError, IndexError, MemoryError, RecursionError) as error:
            raise ValueError("no list of calls") from error
        return calls

    def _body_rules(self, function: Function, reference: Reference) -> Iterator[str]:
        schema = grammar.arguments_schema(function)
        if grammar.plain_kind(schema) == "object":
            members = {key: f"{quoted(f'{key}=')} {reference(own)}" for key, own in schema["properties"].items()}
            arguments = grammar.members(members, schema, ", ")
        else:
            arguments = f'"**" {reference(schema)}'
        yield f'{quoted(f"[{function.name}(")} {arguments} ")]"'


_EMPTY_THOUGHT = re.compile(rf"{TAGS.thought_start}(\\n|\s)*{TAGS.thought_end}")


def format_of(template: str, otherwise: ReplyFormat = COMMON_FORMAT) -> ReplyFormat:
    """From a template's source. One that writes an empty thought for no thinking lets the model open the others."""
    if CHANNEL in template and MESSAGE in template:
        return Harmony()
    if "<|channel>" in template or "<|tool_call>" in template:
        return GemmaCalls(model_opens_thought=True)
    if "[TOOL_CALLS]" in template or "[THINK]" in template:
        in_a_list = "[TOOL_CALLS]" in template and "[ARGS]" not in template
        return MistralCalls(
            model_opens_thought="[THINK]" in template, in_a_list=in_a_list, writes_ids="[CALL_ID]" in template
        )
    found = otherwise
    if "<arg_key>" in template:
        found = GlmCalls()
    elif "<|tool_call_start|>" in template or "List of tools: " in template:
        found = PythonCalls()
    elif TAGS.call_start in template:
        found = COMMON_FORMAT if "<function=" in template else JSON_CALLS
    elif '"parameters": ' in template and "<|start_header_id|>" in template:
        found = BARE_JSON_CALLS
    return replace(found, model_opens_thought=bool(_EMPTY_THOUGHT.search(template)))
