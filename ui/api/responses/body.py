"""The body of a Responses request, and its translation to a `Request`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from core.engine.base import Engine
from core.engine.fitting import room_in
from core.reply.tools import read_json
from core.request.errors import SettingError
from core.request.groups import Thinking
from core.request.request import Attachment, Message, Request, ToolUse
from ui.api.agents import MAX_ITEMS, Transcript, apart, check_one_reply, unsealed
from ui.api.bodies import EFFORTS, ResponseFormat, Watched
from ui.api.media import MediaReader, Sent
from ui.api.messages import PICTURE_DETAILS
from ui.api.responses.store import OwnResponses
from ui.api.wire import Json, Many

_NEEDED = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "custom_tool_call": ("call_id", "name", "input"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call_output": ("call_id", "output"),
    "item_reference": ("id",),
}


def flat_name(namespace: str | None, name: str) -> str:
    """A model knows no namespaces."""
    return f"{namespace}__{name}" if namespace else name


class ItemPart(BaseModel):
    type: Literal[
        "input_text", "output_text", "text", "summary_text", "reasoning_text", "refusal", "input_image", "input_file"
    ]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None

    @model_validator(mode="after")
    def _holds_something(self) -> Self:
        if self.type == "input_image" and not self.image_url:
            raise ValueError("an image needs image_url, since Mull keeps no files by id")
        if self.type == "input_file" and not (self.file_data or self.file_url):
            raise ValueError("a file needs file_data or file_url, since Mull keeps no files by id")
        if self.type.endswith("text") and self.text is None:
            raise ValueError(f"a part of type {self.type} needs text")
        return self

    def read(self, media: MediaReader, name: str) -> str | Sent:
        if self.type == "input_image":
            picture = media.urls.read(self.image_url or "", name)
            return Sent(replace(picture, detail=PICTURE_DETAILS.get(self.detail or "auto")), is_document=False)
        if self.type == "input_file":
            return Sent(media.urls.read(self.file_data or self.file_url or "", self.filename or name), is_document=True)
        return self.text or self.refusal or ""


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Parts = Annotated[Many[ItemPart], BeforeValidator(_as_parts)]


class Item(BaseModel):
    """Of any type. Those of hosted tools have content of many shapes, which is left out."""

    type: str = "message"
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Parts | None = None
    summary: Parts | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: Parts | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_what_is_not_read(cls, item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        kind = item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")
        return item | {"type": kind} if isinstance(kind, str) and kind in _NEEDED else {"type": kind}

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> Self:
        if missing := [name for name in _NEEDED.get(self.type, ()) if getattr(self, name) is None]:
            raise ValueError(f"an item of type {self.type} needs {missing[0]}")
        return self

    def message(self, media: MediaReader, place: str) -> Message | None:
        match self.type:
            case "message":
                role = "system" if self.role == "developer" else self.role
                return Message(role or "user", _read(self.content, media, f"{place}.content"))
            case "reasoning":
                texts = [part.text or "" for part in self.content or self.summary or []]
                return Message("assistant", [], unsealed(self.encrypted_content) or "\n\n".join(texts))
            case "function_call" | "custom_tool_call":
                call = ToolUse(flat_name(self.namespace, self.name or ""), self._arguments(place), self.call_id)
                return Message("assistant", [], tool_calls=[call])
            case "function_call_output" | "custom_tool_call_output":
                return Message("tool", _read(self.output, media, f"{place}.output"), tool_call_id=self.call_id)
        return None

    def _arguments(self, place: str) -> Json:
        if self.type == "custom_tool_call":
            return {"input": self.input}
        try:
            arguments = read_json(self.arguments or "{}")
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            raise SettingError(f"{place}.arguments", "this must be the text of a JSON object.")
        return arguments


def _read(parts: Sequence[ItemPart] | None, media: MediaReader, place: str) -> list[str | Attachment]:
    return media.parts(apart([part.read(media, f"{place}.{number}") for number, part in enumerate(parts or [])]))


def read_items(
    items: Sequence[Item], transcript: Transcript, media: MediaReader, stored_item: Callable[[str], Json]
) -> set[str]:
    """Adds the items to the transcript, and returns the types of those that are left out."""
    left_out = set()
    for number, item in enumerate(items):
        if item.type == "item_reference":
            item = Item.model_validate(stored_item(item.id or ""))
        if message := item.message(media, f"input.{number}"):
            transcript.add(message)
        else:
            left_out.add(item.type)
    return left_out


_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_INCLUDED = ("reasoning.encrypted_content", "message.output_text.logprobs")


class ResponsesTool(BaseModel, extra="allow"):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    tools: "Many[ResponsesTool] | None" = None

    def definition(self, name: str) -> Json:
        """A custom tool takes free text, which the model writes as one argument."""
        description = self.description or ""
        if grammar := (self.format or {}).get("definition"):
            description += f"\nThe input follows this grammar:\n{grammar}"
        parameters = _FREE_TEXT if self.type == "custom" else self.parameters or {}
        function = {"name": name, "description": description, "parameters": parameters}
        return {"type": "function", "function": function | ({"strict": True} if self.strict else {})}


class NamedTool(BaseModel, extra="allow"):
    type: str
    name: str = ""
    namespace: str | None = None


class ResponsesToolChoice(NamedTool):
    mode: Literal["auto", "required"] = "auto"
    tools: Many[NamedTool] = []


class ReasoningOptions(BaseModel):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: str | None = Field(default=None, description="With any value, the whole thought is its own summary.")


class TextFormat(ResponseFormat, extra="allow"):
    """Its `name` and the like are sent back in the response."""


class TextOptions(BaseModel):
    format: TextFormat | None = None
    verbosity: str | None = None


def _as_items(sent: Any) -> Any:
    return [{"role": "user", "content": sent}] if isinstance(sent, str) else sent


class ResponsesRequest(Watched):
    input: Annotated[Many[Item], BeforeValidator(_as_items), Field(max_length=MAX_ITEMS)] = Field(default=[])
    instructions: str | None = None
    tools: Many[ResponsesTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice | None = None  # type: ignore[assignment]
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    previous_response_id: str | None = None
    store: bool | None = None
    include: Many[str] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: dict[str, str] | None = Field(default=None, description="Sent back as it is.")
    background: Literal[False] | None = None
    conversation: None = Field(default=None, description="Use `previous_response_id`.")
    prompt: None = Field(default=None, description="Mull keeps no prompts by id.")

    def sent_as(self, name: str) -> str:
        ours = {"enable_thinking": "reasoning.effort", "json_schema": "text.format", "max_tokens": "max_output_tokens"}
        return ours.get(name) or super().sent_as(name)

    @cached_property
    def callable_tools(self) -> dict[str, tuple[str | None, ResponsesTool]]:
        """Each with its namespace, by the name under which the model knows it."""
        found: list[tuple[str | None, ResponsesTool]] = []
        for tool in self.tools or []:
            found += [(tool.name, inner) for inner in tool.tools or []] if tool.type == "namespace" else [(None, tool)]
        return {flat_name(space, tool.name): (space, tool) for space, tool in found if _is_callable(tool)}

    @property
    def notes(self) -> list[str]:
        hosted = dict.fromkeys(t.type[:50] for t in self.tools or [] if not _is_callable(t) and t.type != "namespace")
        notes = [f"The tool {kind!a} is of a hosted kind, and is left out." for kind in hosted]
        notes += [f"include has no effect for {name[:50]!a}." for name in self.include or [] if name not in _INCLUDED]
        if self.text and self.text.verbosity:
            notes.append("text.verbosity has no effect in Mull.")
        if any(tool.format and tool.format.get("definition") for _, tool in self.callable_tools.values()):
            notes.append("A custom tool's grammar is shown to the model, but does not bind it.")
        return [*super().notes, *notes[:20]]

    def read(self, engine: Engine, media: MediaReader, stored: OwnResponses) -> tuple[Request, list[Message]]:
        """Returns the request, and its messages without the instructions, which a later response does not inherit."""
        check_one_reply(self)
        if self.previous_response_id and not self.input:  # or the model would go on with an answer that has ended
            raise SettingError("input", "it is empty: send the next message, or the results of the calls.")
        earlier = stored.response(self.previous_response_id).messages if self.previous_response_id else []
        transcript = Transcript(earlier)
        left_out = sorted(read_items(self.input, transcript, media, stored.item))
        instructions = [Message("system", self.instructions)] if self.instructions else []
        request = self.request(
            engine,
            messages=[*instructions, *transcript.messages],
            tools=[tool.definition(name) for name, (_, tool) in self.callable_tools.items() if name in self._allowed],
            notes=(*(f"Items of type {kind[:50]!a} are left out." for kind in left_out[:20]), *media.notes),
            temporary=self.store is False,
        )
        return request, transcript.messages

    @cached_property
    def _allowed(self) -> set[str]:
        choice = self.tool_choice
        if not isinstance(choice, ResponsesToolChoice) or choice.type != "allowed_tools":
            return set(self.callable_tools)
        return {flat_name(tool.namespace, tool.name) for tool in choice.tools}

    def _tool_choice(self) -> str | None:
        choice = self.tool_choice
        if not isinstance(choice, ResponsesToolChoice):
            return None if choice == "auto" else choice
        if choice.type not in ("allowed_tools", "function", "custom"):
            raise SettingError("tool_choice", "Mull has no hosted tools: name a function.")
        return choice.mode if choice.type == "allowed_tools" else flat_name(choice.namespace, choice.name)

    def _translated(self, engine: Engine) -> Iterator[tuple[str, Any]]:
        yield from super()._translated(engine)
        if self.reasoning and (effort := self.reasoning.effort):
            implied = Thinking(enable_thinking=effort != "none", reasoning_budget_tokens=EFFORTS.get(effort))
            yield from self.settings.thinking.over(implied)
        if self.text and self.text.format and (schema := self.text.format.read()) is not None:
            yield "json_schema", schema
        if self.max_output_tokens:
            yield "max_tokens", self.max_output_tokens
        if self.truncation == "auto":
            yield "max_input_tokens", room_in(engine.info.context)
        if "message.output_text.logprobs" in (self.include or ()):
            yield "top_logprobs", self.settings.returns.top_logprobs or 0


def _is_callable(tool: ResponsesTool) -> bool:
    return tool.type in ("function", "custom")
