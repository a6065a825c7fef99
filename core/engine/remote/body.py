"""A request's settings as the server takes them, and notes on those that it cannot honour."""

import hmac
import json
import secrets
from collections.abc import Iterator
from typing import Any

from core.engine.remote.messages import escaped
from core.engine.remote.server import BY_TEMPLATE, Json, Served
from core.request.groups import GROUPS, Detail, Sampling
from core.request.request import Request

_OURS = {  # Mull sees to these itself, whatever the server
    *Detail.model_fields, "enable_thinking", "reasoning_budget_tokens", "loop_watch", "reasoning_format", "stop",
    "print_stop_words", "timeout_ms", "json_schema", "n", "per_sequence", "top_logprobs",
    "tool_call_message_extract_strategy",
}  # fmt: skip
_SALT = secrets.token_bytes(32)


def settings_of(request: Request) -> dict[str, Any]:
    """Those that were given."""
    return {name: value for group in GROUPS for name, value in getattr(request, group) if value not in (None, ())}


def set_by_caller(request: Request) -> set[str]:
    """The names of the settings that a note may speak of."""
    rows = request.choices.per_sequence or ()
    for_each_reply = {name for row in rows for name, value in row if value is not None}
    return (settings_of(request).keys() | for_each_reply) - request.implied


def unhonoured(request: Request, served: Served) -> Iterator[str]:
    for name in set_by_caller(request) - _OURS - served.dialect.fields.keys():
        yield f"{name} has no effect: the model's server has no such setting."
    if request.thinking.enable_thinking is not None and not served.switch:
        yield "enable_thinking has no effect: the server's template has no switch for thinking."
    if request.after_sampling:
        yield "post_sampling_probs has no effect: the model's server gives the model's own."
    if request.template_variables and BY_TEMPLATE not in served.dialect.switches:
        yield "chat_template_kwargs has no effect: the model's server has no such setting."


def body_for(request: Request, sampling: Sampling, served: Served, messages: list[Json]) -> Json:
    """`sampling` is that of one reply, with the model's defaults filled in."""
    dialect = served.dialect
    given = settings_of(request) | {k: v for k, v in sampling if v is not None}
    body: Json = {"model": served.id, "messages": messages, "stream": True, "stream_options": {"include_usage": True}}
    given["top_k"] = given.get("top_k") or dialect.top_k_off
    for name in ("seed", "reasoning_budget_tokens"):
        if given.get(name) == -1:
            del given[name]
    if request.offered_tools:
        body["tools"] = json.loads(escaped(json.dumps(list(request.offered_tools), ensure_ascii=False)))
        if (choice := given.setdefault("tool_choice", "auto")) not in ("auto", "required"):
            body["tools"] = [tool for tool in body["tools"] if tool.get("function", tool)["name"] == choice]
            given["tool_choice"] = "required"  # llama-server takes no name
    else:
        given = {name: value for name, value in given.items() if name not in ("tool_choice", "parallel_tool_calls")}
    for name, theirs in dialect.fields.items():
        if name in given:
            outer, _, inner = theirs.partition(".")
            body[outer] = {inner: given[name]} if inner else given[name]
    if (schema := request.structure.json_schema) is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    if (runners_up := request.returns.top_logprobs) is not None:
        body |= {"logprobs": True, "top_logprobs": max(runners_up, 1)}
    if request.template_variables and BY_TEMPLATE in dialect.switches:
        body["chat_template_kwargs"] = dict(request.template_variables)
    if served.switch and request.thinking.enable_thinking is not None:
        body = served.switch.applied(body, thinking=request.thinking.enable_thinking)
    if dialect.salts:
        whose = request.owner.encode() if request.speed.cache_prompt is not False else secrets.token_bytes(32)
        body["cache_salt"] = hmac.new(_SALT, whose, "sha256").hexdigest()
    return body | dict(dialect.counting)


def refused_field(body: Json, served: Served, refusal: str) -> tuple[str, str] | None:
    """Our name and the server's for a setting that it refuses and a reply can do without."""
    spare = {"top_logprobs": "logprobs"} | {
        ours: theirs
        for ours, theirs in served.dialect.fields.items()
        if ours not in ("max_tokens", "grammar", "tool_choice")
    }
    return next(((ours, theirs) for ours, theirs in spare.items() if theirs in body and theirs in refusal), None)
