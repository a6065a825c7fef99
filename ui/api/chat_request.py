"""The body of a chat completion. It inherits the core's settings, and adds only the protocol's other names for them."""

from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictBool, model_validator

from core.media.urls import UrlReader
from core.request import DEFAULT_THINKING_BUDGET, Detail, Group, Request, Sampling, Speed, Stopping, Thinking
from ui.api.messages import ChatMessage

G = TypeVar("G", bound=Group)
ALIASES = {"max_completion_tokens": "max_tokens", "thinking_budget_tokens": "reasoning_budget_tokens"}
EFFORTS = {"none": 0, "minimal": 64, "low": 256, "medium": DEFAULT_THINKING_BUDGET, "high": -1, "xhigh": -1}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class TemplateVariables(BaseModel, extra="allow"):
    enable_thinking: StrictBool | None = None


class ChatRequest(Sampling, Thinking, Stopping, Detail, Speed):
    model_config = ConfigDict(extra="allow")

    messages: list[ChatMessage] = Field(min_length=1)
    model: str | None = Field(default=None, description="Any name means the model that is loaded.")
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    chat_template_kwargs: TemplateVariables | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    tools: list[dict[str, Any]] | None = None
    n: Literal[1] | None = None

    @model_validator(mode="before")
    @classmethod
    def _respelled(cls, body: Any) -> Any:
        """Other servers' spellings: aliases, a lone stop string, and -1 for off."""
        if not isinstance(body, dict):
            return body
        body = {ALIASES.get(name, name): value for name, value in body.items() if value is not None}
        if isinstance(stop := body.get("stop"), str):
            body["stop"] = [stop] if stop else []
        return body | {name: off for name, off in (("max_tokens", None), ("top_k", 0)) if body.get(name) == -1}

    def read(self, urls: UrlReader) -> Request:
        variables = self.chat_template_kwargs or TemplateVariables()
        thinking = Thinking(enable_thinking=variables.enable_thinking)
        if effort := self.reasoning_effort:
            thinking = thinking.over(
                Thinking(enable_thinking=effort != "none", reasoning_budget_tokens=EFFORTS[effort] or None)
            )
        return Request(
            messages=[message.read(urls, f"messages.{number}") for number, message in enumerate(self.messages)],
            sampling=self._group(Sampling),
            thinking=self._group(Thinking).over(thinking),
            stopping=self._group(Stopping),
            detail=self._group(Detail),
            speed=self._group(Speed),
            tools=self.tools or (),
            template_variables=variables.model_extra or {},
        )

    def _group(self, kind: type[G]) -> G:
        return kind(**{name: getattr(self, name) for name in kind.model_fields})

    @property
    def notes(self) -> list[str]:
        notes = [f"{name!a} has no effect in Mull." for name in self.model_extra or {}]
        return notes + (
            ["The model is shown the tools, but its calls come back as text in content."] if self.tools else []
        )
