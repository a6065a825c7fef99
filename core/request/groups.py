"""A request's settings. Each is declared here once, and every route of the API takes it from here.

A setting left at None takes the server's value, then the model's own.
"""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AliasChoices, AliasGenerator, BaseModel, ConfigDict, Field

DEFAULT_THINKING_BUDGET = 2048
THINKING_LEVELS = {"Off": None, "Brief": 256, "Auto": DEFAULT_THINKING_BUDGET, "Long": -1}  # budgets
DETAIL_LEVELS = {"Low": 0.25, "Normal": 1, "High": 4}  # times the usual budgets
MAX_SEQUENCES = 64
MAX_BEAMS = 16
MAX_RUNNERS_UP = 100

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
        budgets = {name: max(round(tokens * times), least[name]) for name, tokens in self if name in least and tokens}
        return self.model_copy(update=budgets)


RTP_NAMES = {
    "force_disable_sp_run": "no_speculation",
    "sp_advice_prompt": "draft_text",
    "sp_advice_prompt_token_ids": "draft_token_ids",
    "sp_edit": "draft_in_order",
}
"""RTP-LLM's names for fields of `Speed`. Every route takes them, and so does `Speed` itself."""


def _either_name(name: str) -> AliasChoices:
    return AliasChoices(name, *(alias for alias, field in RTP_NAMES.items() if field == name))


class Speed(Group):
    """These change how long a reply takes, and never what it says."""

    model_config = ConfigDict(alias_generator=AliasGenerator(validation_alias=_either_name))

    cache_prompt: bool | None = Field(default=None, description="Use the prompt cache; true by default.")
    no_speculation: bool | None = Field(default=None, description="No speculative decoding.")
    draft_text: str | None = Field(default=None, description="A text that the reply is expected to resemble.")
    draft_token_ids: Several[TokenId] | None = Field(
        default=None, max_length=262144, description="The same as token ids. Text comes first if both are given."
    )
    draft_in_order: bool | None = Field(default=None, description="The reply is an edited copy of that, in its order.")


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
    n: int | None = Field(default=None, ge=1, le=MAX_SEQUENCES, description="Replies from one prefill of the prompt.")
    num_beams: int | None = Field(
        default=None, ge=0, le=MAX_BEAMS, description="Search with this many beams, in place of sampling."
    )
    per_sequence: Several[Sampling] | None = Field(
        default=None, max_length=MAX_SEQUENCES, description="Sampling settings for each of the `n` replies."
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
        default=None, ge=0, le=MAX_RUNNERS_UP, description="Each token's log probability, and this many likeliest."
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


GROUPS: dict[str, type[Group]] = {
    "sampling": Sampling,
    "thinking": Thinking,
    "stopping": Stopping,
    "structure": Structure,
    "choices": Choices,
    "returns": Returns,
    "setup": Setup,
    "detail": Detail,
    "speed": Speed,
}
"""By their names in a `Request`."""
SETTINGS = {name: key for key, group in GROUPS.items() for name in group.model_fields}
"""The name of each setting's group."""
