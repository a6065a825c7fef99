"""The items of a Responses request's input, and their translation to messages."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, model_validator

from core.reply.json_values import read_json
from core.request.attachment import Attachment
from core.request.errors import SettingError
from core.request.messages import Message, ToolUse
from ui.api.agents import Transcript, apart, unsealed
from ui.api.media import MediaReader, Sent
from ui.api.messages import PICTURE_DETAILS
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
