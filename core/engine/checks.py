"""Settings that cannot be, and settings that can but will have no effect."""

from collections.abc import Collection, Iterator
from itertools import chain

from core.engine.writer import Prepared
from core.prompt.chat import ChatTemplate
from core.prompt.tokenizer import Tokenizer
from core.reply.tools import check_choice
from core.request.errors import SettingError
from core.request.groups import Group
from core.request.request import Request

MAX_NUMBERS = 64_000_000  # in the vectors that one streamed reply may have to hold
MAX_UNPOOLED_TOKENS = 8192
MAX_SELECTED = 65536
_DRAW = ("temperature", "top_k", "top_p", "min_p", "seed", "top_p_decay", "top_p_min", "top_p_reset_ids")
_VECTORS = ("return_logits", "return_all_probs", "return_hidden_states")
_CALLING = ("tool_choice", "parallel_tool_calls", "tool_call_message_extract_strategy")


def check(request: Request, tools: Collection[str], tokenizer: Tokenizer) -> None:
    choices = request.choices
    for name, ids in _token_ids(request):
        tokenizer.check(name, ids)
    _check_draft(request, tokenizer)
    if choices.count > choices.beams > 0:
        raise SettingError("n", f"{choices.count} replies need as many beams: raise num_beams.")
    check_choice(request.structure.tool_choice, tools if request.offered_tools else ())
    ending = request.thinking.end_think_token_ids
    if ending and not b"".join(map(tokenizer.piece, ending)).strip():
        raise SettingError("end_think_token_ids", "these spell no text, so they cannot close a thought: use others.")


def _token_ids(request: Request) -> Iterator[tuple[str, Collection[int]]]:
    for sampling in (request.sampling, *(request.choices.per_sequence or ())):
        yield "logit_bias", sampling.logit_bias or ()
        yield "top_p_reset_ids", sampling.top_p_reset_ids or ()
        yield "bad_words_list", list(chain(*sampling.bad_words_list or ()))
    yield "stop_words_list", list(chain(*request.stopping.stop_words_list or ()))
    yield "eos_token_id", request.stopping.eos_token_id or ()
    yield "end_think_token_ids", request.thinking.end_think_token_ids or ()
    yield "select_tokens_id", request.returns.select_tokens_id or ()


def _check_draft(request: Request, tokenizer: Tokenizer) -> None:
    try:
        tokenizer.check("draft_token_ids", request.speed.draft_token_ids or ())
    except SettingError as error:  # the caller may know the setting only by its other name
        raise SettingError(error.name, f"{error.problem} Its other name is sp_advice_prompt_token_ids.") from error


def check_sizes(prepared: Prepared) -> None:
    request = prepared.request
    returns = request.returns
    vocabulary = prepared.tokenizer.size
    logits = len(returns.select_tokens_id or ()) or vocabulary
    if not returns.return_logits:
        logits = 0
    probabilities = vocabulary if returns.return_all_probs else 0
    each_step = (logits + probabilities) * (request.choices.beams or request.choices.count)
    if logits > vocabulary + MAX_SELECTED:
        raise SettingError("select_tokens_str", f"these come to {logits:,} tokens: select fewer.")
    if request.every_step and each_step * prepared.limit > MAX_NUMBERS:
        cure = f"write at most {MAX_NUMBERS // each_step:,} tokens, select some logits, or do not stream"
        raise SettingError("max_tokens", f"each step would send {each_step:,} numbers: {cure}.")
    if request.pooling == "none" and len(prepared.prompt) > MAX_UNPOOLED_TOKENS:
        raise SettingError("pooling", f"without it, send at most {MAX_UNPOOLED_TOKENS:,} tokens.")


def without_effect(sent: Request, prepared: Prepared, template: ChatTemplate, *, speculates: bool) -> Iterator[str]:
    """Each rule is a group, some of its settings, and a reason why they have no effect if that is so."""
    speed = sent.speed
    returns = sent.returns
    raw = sent.raw is not None
    advised = speed.draft_text or speed.draft_token_ids
    thinks = prepared.prompt.thought != "closed"
    unswitched = sent.thinking.enable_thinking != thinks and (raw or not template.switches_thinking)
    rules: list[tuple[Group, Collection[str], object, str]] = [
        (sent.thinking, ["enable_thinking"], unswitched, "the prompt or its template has no switch for thinking"),
        (sent.thinking, ["reasoning_format"], raw, "a raw prompt's reply is sent as it is"),
        (speed, ["draft_text", "draft_token_ids"], not speculates, "this request does not speculate"),
        (speed, ["draft_in_order"], speed.draft_in_order and not advised, "there is no draft_text"),
        (sent.sampling, _DRAW, sent.choices.beams, "beams do not sample"),
        (sent.choices, ["per_sequence"], sent.choices.beams, "all beams use the first's settings"),
        (
            sent.sampling,
            ["top_p_min", "top_p_reset_ids"],
            not any(s.top_p_decay for s in prepared.samplings),
            "there is no top_p_decay",
        ),
        (
            sent.sampling,
            ["repeat_penalty", "repeat_last_n"],
            sent.sampling.repetition_penalty,
            "repetition_penalty takes its place",
        ),
        (returns, ["select_tokens_id", "select_tokens_str"], not returns.return_logits, "return_logits is off"),
        (returns, _VECTORS, prepared.limit == 0, "no token is written"),
        (sent.structure, _CALLING, not sent.tools or raw, "there are no tools to call"),
    ]
    for group, names, holds, reason in rules:
        yield from (
            f"{name} has no effect: {reason}." for name in names if holds and getattr(group, name) not in (None, ())
        )
    if sent.after_sampling and (sent.choices.beams or not returns.probabilities):
        yield "post_sampling_probs has no effect: it needs n_probs, and no beams."
    if sent.tools and raw:
        yield "tools has no effect: a raw prompt has no template to show them."
    elif sent.offered_tools and not template.shows_tools:
        yield "The template has no place for tools, so the model was not shown them."
