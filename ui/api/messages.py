"""OpenAI's chat messages, and their translation to ours."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, model_validator

from core.attachment import Attachment
from core.errors import RequestError
from core.media.urls import UrlReader
from core.reply.json_values import read_json
from core.request import Message, ToolUse
from ui.api.wire import Many


class Source(BaseModel):
    url: str | None = None
    data: str | None = None


_Source = Annotated[Source | None, BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)]


class Part(BaseModel):
    """Text or media, under the key that its type names. The bytes decide between picture and video."""

    type: Literal["text", "image_url", "image", "video_url", "video", "input_video"]
    text: str | None = None
    image_url: _Source = None
    image: _Source = None
    video_url: _Source = None
    video: _Source = None
    input_video: _Source = None

    @model_validator(mode="after")
    def _holds_what_its_type_says(self) -> Self:
        held = [name for name, value in self if name != "type" and value is not None]
        if held != [self.type]:
            raise ValueError(f"a part of type {self.type} needs the key {self.type}, and no other content")
        return self

    def read(self, urls: UrlReader, name: str) -> str | Attachment:
        if self.text is not None:
            return self.text
        source: Source = getattr(self, self.type)
        return urls.read(source.url or source.data or "", name)


def _decoded(arguments: Any) -> Any:
    try:
        return read_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise ValueError(f"this must be the text of a JSON object ({error})") from error


class Function(BaseModel):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_decoded)] = {}


class ToolCall(BaseModel):
    function: Function


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Part] | None = None
    reasoning_content: str | None = None
    tool_calls: Many[ToolCall] | None = None

    def read(self, urls: UrlReader, name: str) -> Message:
        """`name` says where the message stands in the request, for errors."""
        if self.content is None and self.role != "assistant":
            raise RequestError(f"{name}.content is missing: a {self.role} message needs text or a list of parts.")
        content: Any = self.content or ""
        if isinstance(content, list):
            content = [part.read(urls, f"{name}.content.{number}") for number, part in enumerate(content)]
        calls = [ToolUse(call.function.name, call.function.arguments) for call in self.tool_calls or []]
        return Message("system" if self.role == "developer" else self.role, content, self.reasoning_content, calls)


def read_messages(messages: list[ChatMessage], urls: UrlReader) -> list[Message]:
    return [message.read(urls, f"messages.{number}") for number, message in enumerate(messages)]
