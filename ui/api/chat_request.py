"""The body of a chat completion."""

from typing import Any

from pydantic import BaseModel, Field, StrictBool

from core.engine.base import Engine
from core.request.request import Request
from ui.api.bodies import Watched
from ui.api.media import MediaReader
from ui.api.messages import ChatMessage, message_notes, read_messages
from ui.api.wire import Many

MAX_MESSAGES = 10_000


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class TemplateVariables(BaseModel, extra="allow"):
    enable_thinking: StrictBool | None = None


class ChatRequest(Watched):
    messages: Many[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Many[dict[str, Any]] | None = None
    chat_template_kwargs: TemplateVariables | None = None
    logprobs: bool | None = None
    stream_options: StreamOptions | None = None
    store: bool | None = Field(default=None, description="With false, nothing of the request goes to disk.")

    @property
    def notes(self) -> list[str]:
        return [*super().notes, *message_notes(self.messages)]

    def read(self, engine: Engine, media: MediaReader) -> Request:
        variables = self.chat_template_kwargs or TemplateVariables()
        given: dict[str, Any] = {}
        if self.settings.thinking.enable_thinking is None and variables.enable_thinking is not None:
            given["enable_thinking"] = variables.enable_thinking
        if self.logprobs:
            given["top_logprobs"] = self.settings.returns.top_logprobs or 0
        elif self.logprobs is False:
            given["top_logprobs"] = None
        messages = read_messages(self.messages, media)
        return self.request(
            engine,
            messages=messages,
            notes=tuple(media.notes),
            tools=self.tools or (),
            template_variables=variables.model_extra or {},
            temporary=self.store is False,
            **given,
        )
