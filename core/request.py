"""What a caller asks for. Each setting is declared here once; the page, the API and the command line derive theirs.

A setting left at None takes the server's value, then the model's own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from core.attachment import Attachment

DEFAULT_THINKING_BUDGET = 2048
THINKING_LEVELS = {"Off": None, "Brief": 256, "Auto": DEFAULT_THINKING_BUDGET, "Long": -1}  # budgets
DETAIL_LEVELS = {"Low": 0.25, "Normal": 1, "High": 4}  # times the usual budgets
MOST_SEQUENCES, MOST_BEAMS, MOST_RUNNERS_UP = 64, 16, 100

TokenId = Annotated[int, Field(ge=0)]
T = TypeVar("T")
Several = Annotated[tuple[T, ...], Field(fail_fast=True)]  # or each wrong item would be reported
TokenRun = Annotated[Several[TokenId], Field(min_length=1, max_length=256)]
Pooling = Literal["mean", "last", "cls", "none"]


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
    repetition_penalty: float | None = Field(
        default=None, ge=0.01, le=100, description="In place of `repeat_penalty`, over the whole prompt and reply."
    )
    no_repeat_ngram_size: int | None = Field(
        default=None, ge=0, le=256, description="Repeat no run of this many tokens of the prompt and reply; 0 is off."
    )
    bad_words_list: Several[TokenRun] | None = Field(
        default=None, max_length=4096, description="Runs of token ids that are never completed."
    )
    min_new_tokens: int | None = Field(
        default=None, ge=0, description="No end token or stop ends the reply before it has this many tokens."
    )
    top_p_decay: float | None = Field(default=None, gt=0, le=1, description="Multiplies `top_p` after each token.")
    top_p_min: float | None = Field(default=None, gt=0, le=1, description="The floor of that decay.")
    top_p_reset_ids: Several[TokenId] | None = Field(
        default=None, max_length=4096, description="Any of these tokens restores the first `top_p`."
    )
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-1e9, le=1e9)]] | None = Field(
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
    end_think_token_ids: Several[TokenId] | None = Field(
        default=None,
        max_length=256,
        description="The tokens that close a thought: by default `</think>`, in a line of its own.",
    )
    loop_watch: bool | None = Field(default=None, description="Close a thought that goes in circles; true by default.")
    reasoning_format: Literal["auto", "deepseek", "deepseek-legacy", "none"] | None = Field(
        default=None,
        description="With `none` the thought is in the content, between tags; with `deepseek-legacy`, in both places.",
    )


class Stopping(Group):
    max_tokens: int | None = Field(
        default=None, ge=0, description="The most tokens to write, thinking included; 0 only reads the prompt."
    )
    stop: Several[Annotated[str, Field(min_length=1, max_length=1000)]] | None = Field(
        default=None, max_length=256, description="End the answer before any of these texts."
    )
    ignore_eos: bool | None = Field(default=None, description="Never choose an end token.")
    stop_words_list: Several[TokenRun] | None = Field(
        default=None, max_length=256, description="End the answer before any of these runs of token ids."
    )
    print_stop_words: bool | None = Field(default=None, description="Keep the stop that matched in the text.")
    eos_token_id: Several[TokenId] | None = Field(
        default=None, max_length=256, description="End tokens, in place of the model's own."
    )
    timeout_ms: int | None = Field(
        default=None, le=2**53, description="Fail after this long, waiting included; 0 or less is never."
    )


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

    def scaled(self, times: float) -> Self:
        """With both token budgets multiplied."""
        least = {"picture_tokens": 4, "video_tokens": 32}
        own = {name: max(round(tokens * times), least[name]) for name, tokens in self if name in least and tokens}
        return self.model_copy(update=own)


class Speed(Group):
    """These change how long a reply takes, and never what it says."""

    cache_prompt: bool | None = Field(default=None, description="Use the prompt cache; true by default.")
    force_disable_sp_run: bool | None = Field(default=None, description="No speculative decoding.")
    sp_advice_prompt: str | None = Field(default=None, description="A text that the reply is expected to resemble.")
    sp_advice_prompt_token_ids: Several[TokenId] | None = Field(
        default=None, max_length=262144, description="The same as token ids. Text comes first if both are given."
    )
    sp_edit: bool | None = Field(default=None, description="The reply is an edited copy of the advice, in its order.")


class Structure(Group):
    """These bind the answer, and never the thought."""

    json_schema: dict[str, Any] | None = Field(default=None, description="The answer is JSON that fits this schema.")
    grammar: str | None = Field(
        default=None, max_length=200_000, description="The answer fits this grammar, in GBNF or Lark."
    )
    tool_choice: str | None = Field(default=None, description="`auto`, `none`, `required`, or the tool to call.")
    parallel_tool_calls: bool | None = Field(default=None, description="With false, the first call ends the reply.")
    tool_call_message_extract_strategy: Literal["default", "skip_on_failure"] | None = Field(
        default=None,
        description="A call that does not parse stays in the content, or with `skip_on_failure` is dropped.",
    )

    @property
    def skips_bad_calls(self) -> bool:
        return self.tool_call_message_extract_strategy == "skip_on_failure"


class Choices(Group):
    n: int | None = Field(
        default=None, ge=1, le=MOST_SEQUENCES, description="Replies to write from one reading of the prompt."
    )
    num_beams: int | None = Field(
        default=None, ge=0, le=MOST_BEAMS, description="Search with this many beams, in place of sampling."
    )
    per_sequence: Several[Sampling] | None = Field(
        default=None, max_length=MOST_SEQUENCES, description="Sampling settings for each of the `n` replies."
    )

    @property
    def count(self) -> int:
        return self.n or 1

    @property
    def beams(self) -> int:
        return self.num_beams if self.num_beams and self.num_beams > 1 else 0


class Returns(Group):
    """Numbers to send back. Probabilities are the model's own, before any penalty, grammar or temperature."""

    top_logprobs: int | None = Field(
        default=None, ge=0, le=MOST_RUNNERS_UP, description="Each token's log probability, and this many likeliest."
    )
    return_input_ids: bool | None = Field(default=None, description="The prompt's token ids.")
    return_output_ids: bool | None = Field(default=None, description="The reply's token ids.")
    return_softmax_probs: bool | None = Field(default=None, description="Each token's probability.")
    return_cum_log_probs: bool | None = Field(default=None, description="The sum of the tokens' log probabilities.")
    return_logits: bool | None = Field(default=None, description="The latest step's logits.")
    return_all_probs: bool | None = Field(default=None, description="The latest step's probabilities of all tokens.")
    return_hidden_states: bool | None = Field(default=None, description="The latest step's hidden vector.")
    select_tokens_id: Several[TokenId] | None = Field(
        default=None, max_length=65536, description="Keep only these tokens' logits, in this order."
    )
    select_tokens_str: Several[Annotated[str, Field(max_length=1000)]] | None = Field(
        default=None, max_length=4096, description="Texts whose tokens are added to those."
    )
    calculate_loss: int | None = Field(
        default=None, ge=0, le=2, description="1 gives the prompt's perplexity, and 2 each prompt token's loss."
    )

    @property
    def probabilities(self) -> bool:
        return self.top_logprobs is not None or any(
            (self.return_softmax_probs, self.return_cum_log_probs, self.return_all_probs)
        )

    @property
    def tokens(self) -> bool:
        """Whether the reply has `Token` events."""
        return self.probabilities or any((self.return_output_ids, self.return_logits, self.return_hidden_states))


class AdapterShare(Group):
    id: int = Field(ge=0)
    scale: float = Field(default=1, ge=-100, le=100)


class Setup(Group):
    task_id: str | int | None = Field(default=None, description="Put this prompt of the `--tasks` file in front.")
    max_input_tokens: int | None = Field(
        default=None, description="Drop the oldest turns until the prompt has at most this many tokens."
    )
    adapter_name: str | None = Field(default=None, description="Apply this adapter, one of those given as `--lora`.")
    lora: Several[AdapterShare] | None = Field(
        default=None, max_length=64, description="Adapters by number, each with a scale."
    )


RawPrompt = Sequence[str | int | Attachment]
"""Texts, token ids and media, with no template. Each text is tokenised alone, and its control tokens count."""


@dataclass(frozen=True)
class ToolUse:
    """A call that the assistant makes."""

    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Message:
    """The messages of role `tool` after an assistant's calls are their results, in the order of the calls."""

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


def with_system(prompt: str, messages: Sequence[Message]) -> list[Message]:
    """A blank system prompt is none."""
    return [*([Message("system", prompt)] if prompt.strip() else []), *messages]


@dataclass(frozen=True)
class Request:
    messages: Sequence[Message] = ()
    sampling: Sampling = field(default_factory=Sampling)
    thinking: Thinking = field(default_factory=Thinking)
    stopping: Stopping = field(default_factory=Stopping)
    detail: Detail = field(default_factory=Detail)
    tools: Sequence[Mapping[str, Any]] = ()
    """In OpenAI's form."""
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    speed: Speed = field(default_factory=Speed)
    owner: str = ""
    """Owners share no cached state, and take turns in the queue."""
    temporary: bool = False
    """Nothing of this request goes to disk."""
    structure: Structure = field(default_factory=Structure)
    choices: Choices = field(default_factory=Choices)
    returns: Returns = field(default_factory=Returns)
    setup: Setup = field(default_factory=Setup)
    raw: RawPrompt | None = None
    """In place of `messages`. The reply is then the model's text as it is, thought and all."""
    pooling: Pooling | None = None
    """Return the prompt's hidden states, pooled in this way."""
    chat: str = ""
    """The cached state of a chat that has a name is its own, and `Engine.forget` erases it."""
    party: str = ""
    """Among one owner's requests, those of one party take their turns in the queue as one."""
    every_step: bool = False
    """Each `Token` carries the vectors that `returns` asks for, and not only the last."""
    notes: tuple[str, ...] = ()
    """For the reply to pass on."""
    budget_note: str = ""
    """Said in place of the usual note, if the thought reaches its budget."""
    implied: frozenset[str] = frozenset()
    """The settings that Mull filled in, and not the caller. No note says that one of them has no effect."""

    @property
    def attachments(self) -> list[Attachment]:
        parts = (part for message in self.messages for part in message.parts) if self.raw is None else self.raw
        return [part for part in parts if isinstance(part, Attachment)]

    @property
    def offered_tools(self) -> Sequence[Mapping[str, Any]]:
        return () if self.structure.tool_choice == "none" or self.raw is not None else self.tools


GROUPS: dict[str, type[Group]] = {
    "sampling": Sampling, "thinking": Thinking, "stopping": Stopping, "structure": Structure, "choices": Choices,
    "returns": Returns, "setup": Setup, "detail": Detail, "speed": Speed,
}  # fmt: skip
