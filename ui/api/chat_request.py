"""The body of a chat completion."""

from typing import Any

from pydantic import BaseModel, Field, StrictBool

from core.engine.base import Engine
from core.media.urls import UrlReader
from core.request import Request
from ui.api.bodies import Generation
from ui.api.messages import ChatMessage, message_notes, read_messages
from ui.api.wire import Many

MOST_MESSAGES = 10_000


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class TemplateVariables(BaseModel, extra="allow"):
    enable_thinking: StrictBool | None = None


class ChatRequest(Generation):
    messages: Many[ChatMessage] = Field(min_length=1, max_length=MOST_MESSAGES)
    tools: Many[dict[str, Any]] | None = None
    chat_template_kwargs: TemplateVariables | None = None
    logprobs: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def notes(self) -> list[str]:
        return [*super().notes, *message_notes(self.messages)]

    def read(self, engine: Engine, urls: UrlReader) -> Request:
        variables, given = self.chat_template_kwargs or TemplateVariables(), dict[str, Any]()
        if self.enable_thinking is None and variables.enable_thinking is not None:
            given["enable_thinking"] = variables.enable_thinking
        if self.logprobs is not None:
            given["top_logprobs"] = self.top_logprobs or 0 if self.logprobs else None
        messages, extra = read_messages(self.messages, urls), variables.model_extra or {}
        return self.request(engine, messages=messages, tools=self.tools or (), template_variables=extra, **given)
