"""What a caller asks for. Each setting is declared here once; the page, the API and the command line derive theirs.

A setting left at None takes the server's value, then the model's own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from core.attachment import Attachment

DEFAULT_THINKING_BUDGET = 2048


class Group(BaseModel):
    """A few settings that belong together."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def over(self, defaults: Self) -> Self:
        """These settings, with the gaps filled from `defaults`."""
        return defaults.model_copy(update={name: value for name, value in self if value is not None})


class Sampling(Group):
    temperature: float | None = Field(
        default=None, ge=0, le=100, description="Higher is more varied; 0 always takes the likeliest token."
    )
    top_k: int | None = Field(default=None, ge=0, description="Choose among this many likeliest tokens; 0 is off.")
    top_p: float | None = Field(
        default=None, ge=0, le=1, description="Choose among the likeliest tokens that add up to this probability."
    )
    min_p: float | None = Field(
        default=None, ge=0, le=1, description="Drop tokens less likely than this share of the likeliest."
    )
    presence_penalty: float | None = Field(
        default=None, ge=-100, le=100, description="Discourage each token that the reply has used."
    )
    frequency_penalty: float | None = Field(
        default=None, ge=-100, le=100, description="Discourage a token again for each use."
    )
    repeat_penalty: float | None = Field(
        default=None, ge=0.01, le=100, description="Divide the scores of recent tokens by this; 1 is off."
    )
    repeat_last_n: int | None = Field(
        default=None, ge=-1, description="How many tokens count as recent; -1 is all, 0 none."
    )
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-1e9, le=1e9)]] | None = Field(
        default=None, description="Added to the scores of these token ids."
    )
    seed: int | None = Field(default=None, description="One seed gives one text; -1 is random.")


class Thinking(Group):
    enable_thinking: bool | None = Field(
        default=None, description="Think before answering. By default the model's template decides."
    )
    reasoning_budget_tokens: int | None = Field(
        default=None,
        ge=-1,
        description="Close the thought after this many tokens, and go on to the answer; -1 is no limit.",
    )


class Stopping(Group):
    max_tokens: int | None = Field(default=None, ge=1, description="The most tokens to write, thinking included.")
    stop: tuple[Annotated[str, Field(min_length=1, max_length=1000)], ...] | None = Field(
        default=None, max_length=256, description="End the answer before any of these texts."
    )
    ignore_eos: bool | None = Field(default=None, description="Never choose an end token.")


class Detail(Group):
    picture_tokens: int | None = Field(default=None, ge=4, description="The most tokens that one picture may take.")
    video_tokens: int | None = Field(
        default=None, ge=32, description="The most tokens that one video may take, timestamps included."
    )
    video_fps: float | None = Field(
        default=None, gt=0, le=1000, description="Frames taken from each second of a video; 2 by default."
    )
    video_max_frames: int | None = Field(
        default=None, ge=1, le=768, description="The most frames taken from one video."
    )
    video_frames: int | None = Field(
        default=None, ge=1, le=768, description="Take this many frames, in place of `video_fps`."
    )


class Speed(Group):
    """These change how long a reply takes, and never what it says."""

    cache_prompt: bool | None = Field(default=None, description="Use the prompt cache; true by default.")
    force_disable_sp_run: bool | None = Field(default=None, description="No speculative decoding.")
    sp_advice_prompt: str | None = Field(default=None, description="A text that the reply is expected to resemble.")
    sp_advice_prompt_token_ids: tuple[Annotated[int, Field(ge=0)], ...] | None = Field(
        default=None, max_length=262144, description="The same as token ids. Text comes first if both are given."
    )
    sp_edit: bool | None = Field(default=None, description="The reply is an edited copy of the advice, in its order.")


@dataclass(frozen=True)
class ToolUse:
    """A call that the assistant made earlier in the chat."""

    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str | Sequence[str | Attachment]
    reasoning: str | None = None
    """An assistant's thinking. With None, a thought inlined in `content` is split off."""
    tool_calls: Sequence[ToolUse] = ()

    @property
    def parts(self) -> Sequence[str | Attachment]:
        return [self.content] if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def attachments(self) -> list[Attachment]:
        return [part for part in self.parts if isinstance(part, Attachment)]


@dataclass(frozen=True)
class Request:
    messages: Sequence[Message]
    sampling: Sampling = field(default_factory=Sampling)
    thinking: Thinking = field(default_factory=Thinking)
    stopping: Stopping = field(default_factory=Stopping)
    detail: Detail = field(default_factory=Detail)
    tools: Sequence[Mapping[str, Any]] = ()
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    speed: Speed = field(default_factory=Speed)
    owner: str = ""
    """Owners share no cached state, and take turns in the queue."""
    temporary: bool = False
    """Nothing of this request goes to disk."""
