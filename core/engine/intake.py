"""Turn a request into a job, on the caller's thread.

A bad request raises here, before it can join a batch and fail the other requests in it.
"""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from core.engine.cache.prefixes import Prefixes
from core.engine.cache.snapshots import Openings, snapshot_marks
from core.engine.cache.store import Store
from core.engine.draft_model import DraftModel, ModelDrafter
from core.engine.job import Job
from core.engine.prefill import SCORED_CHUNK, Measures, Prefill
from core.engine.scheduler import BatchLimits
from core.engine.speculation import Drafter, Lookup, Source
from core.engine.writer import Prepared
from core.models.base import LoadedModel, Model
from core.prompt.chat import ChatTemplate
from core.prompt.segments import Prompt
from core.prompt.tokenizer import Tokenizer, cleaned
from core.reply.tools import check_choice, functions_of
from core.request.errors import SettingError, memory_explained
from core.request.groups import Group, Returns, Sampling, Setup, Stopping
from core.request.request import Request
from core.sampling.defaults import NEUTRAL, for_each_reply
from core.sampling.guide import Guides

DRAFT_CHARACTERS_PER_TOKEN = 8  # about twice what prose has


class Intake:
    def __init__(self, loaded: LoadedModel, store: Store, limits: BatchLimits) -> None:
        self._loaded = loaded
        self._store = store
        self._limits = limits
        self._system_prompts = Openings()
        self._draft_model = DraftModel(loaded.draft, loaded) if loaded.draft else None
        self._tokenizer = loaded.prompts.tokenizer
        self._guides = Guides(self._tokenizer, loaded.end_ids, loaded.prompts.reply_format)

    def job(self, request: Request, prompt: Prompt | None = None) -> Job:
        """Checks the request, and makes its job. Pass `prompt` if another process has already built it."""
        arrived = time.perf_counter()
        loaded = self._loaded
        functions = functions_of(request.tools)
        check(request, functions, self._tokenizer)
        scales = self._scales(request.setup)
        model = loaded.adapters.model(scales) if loaded.adapters and any(scales) else loaded.model
        prepared = self._prepared(request, prompt or self.prompt(request))
        check_sizes(prepared)
        callable_functions = functions if request.offered_tools else {}  # none, if `tool_choice` is "none"
        guide = self._guides.guide(request.structure, callable_functions)
        prepared = replace(prepared, functions=callable_functions, guide=guide)
        # Speculation needs a model that can take back the tokens of a rejected draft.
        speculates = model.rewinds and not request.speed.no_speculation and not request.choices.beams
        notes = [*request.notes, *prepared.prompt.notes]
        notes += without_effect(request, prepared, loaded.prompts.template, speculates=speculates)
        notes += prepared.guide.notes if prepared.guide else ()
        make_prefill = partial(self._prefill, model, scales, prepared)  # the job calls it when it starts
        drafter = (
            partial(self._drafter, request, prepared.prompt, self._draft(request), arrived) if speculates else None
        )
        return Job(
            model,
            prepared,
            make_prefill,
            batch_slots=self._limits.slots,
            notes=notes,
            drafter=drafter,
            arrived=arrived,
        )

    def text(self, request: Request, marker: str) -> str:
        """Returns the prompt as text, with `marker` in the place of each picture or clip."""
        check(request, functions_of(request.tools), self._tokenizer)
        return self._loaded.prompts.text(self._with_token_budgets(request), self._loaded.context, marker)

    @memory_explained()
    def prompt(self, request: Request) -> Prompt:
        return self._loaded.prompts.build(self._with_token_budgets(request), self._loaded.context)

    @memory_explained()
    def length(self, request: Request) -> int:
        return self._loaded.prompts.length(self._with_token_budgets(request), self._loaded.context)

    def _with_token_budgets(self, request: Request) -> Request:
        """Gives pictures and video the model's default budgets, where the request has none."""
        return replace(request, detail=request.detail.over(self._loaded.detail))

    def _prepared(self, request: Request, prompt: Prompt) -> Prepared:
        """Fills in the request's defaults, and turns the settings that are given as text into token ids."""
        loaded = self._loaded
        sampling = self._sampling(request, prompt)
        complete = replace(
            request, sampling=sampling, returns=self._returns(request.returns), stopping=self._stopping(request)
        )
        return Prepared(
            request=complete,
            prompt=prompt,
            tokenizer=self._tokenizer,
            end_ids=self._end_ids(request),
            room=loaded.context - len(prompt),
            reply_format=loaded.prompts.reply_format,
            samplings=for_each_reply(request, sampling),
        )

    def _sampling(self, request: Request, prompt: Prompt) -> Sampling:
        if request.choices.beams:
            defaults = NEUTRAL
        else:
            may_think = prompt.thought != "closed"
            has = {"media": bool(request.attachments), "tools": bool(request.offered_tools)}
            defaults = self._loaded.sampling.of_mode(thinking=may_think, **has)
        sampling = request.sampling.over(defaults)
        # Raise for a token id outside the vocabulary. The request's own ids were validated earlier,
        # so a bad one came from the flag --sampling, and the error names that.
        self._tokenizer.check("--sampling", sampling.logit_bias or ())
        return sampling

    def _returns(self, returns: Returns) -> Returns:
        """Adds the tokens of `select_tokens_str` to `select_tokens_id`."""
        selected = list(returns.select_tokens_id or ())
        for text in returns.select_tokens_str or ():
            selected += self._tokenizer.encode(cleaned(text))
        return returns.model_copy(update={"select_tokens_id": tuple(selected)})

    def _end_ids(self, request: Request) -> set[int]:
        """Returns the tokens that end the reply: the request's, or else the model's and the template's."""
        if request.stopping.eos_token_id is not None:
            return set(request.stopping.eos_token_id)
        end_ids = set(self._loaded.end_ids)
        if request.raw is None:  # a raw prompt uses no template
            template_ends = self._loaded.prompts.template.extras.end_ids
            end_ids.update(token for token in template_ends if token < self._tokenizer.size)
        return end_ids

    def _stopping(self, request: Request) -> Stopping:
        """Adds the template's stop strings to the request's.

        Control tokens produce no text, so a stop string that contains one is also matched by its token ids.
        """
        texts = list(request.stopping.stop or ())
        if request.raw is None:
            texts += self._loaded.prompts.template.extras.stops
        token_runs = list(request.stopping.stop_words_list or ())
        for text in texts:
            ids = self._tokenizer.encode(cleaned(text))
            if self._has_control_token(ids):
                token_runs.append(tuple(ids))
        return request.stopping.model_copy(update={"stop": tuple(texts), "stop_words_list": tuple(token_runs)})

    def _has_control_token(self, ids: Sequence[int]) -> bool:
        return any(self._tokenizer.piece(token) == b"" for token in ids)  # a control token has no text

    def _scales(self, setup: Setup) -> tuple[float, ...]:
        """Returns the strength at which the request applies each LoRA adapter. It is 0 for an unused one."""
        names = self._loaded.adapters.names if self._loaded.adapters else ()
        scales = dict.fromkeys(names, 0.0)
        cure = f"use one of {', '.join(names)}" if names else "leave it out"
        advice = "Adapters are added with --lora."
        if setup.adapter_name:
            if setup.adapter_name not in names:
                problem = f"there is no adapter {setup.adapter_name!r}: {cure}."
                raise SettingError("adapter_name", problem, advice=advice)
            scales[setup.adapter_name] = 1.0
        for share in setup.lora or ():
            if share.id >= len(names):
                problem = f"there is no adapter {share.id}: this server has {len(names)}, numbered from 0."
                raise SettingError("lora", problem, advice=advice)
            scales[names[share.id]] = share.scale
        return tuple(scales.values())

    def _prefill(self, model: Model, scales: tuple[float, ...], prepared: Prepared, measures: Measures) -> Prefill:
        request = prepared.request
        prompt = prepared.prompt
        scope = self._cache_scope(request.owner, scales)
        cache = None
        if request.speed.cache_prompt is not False and not measures.need_every_token:
            cache = Prefixes(self._store, prompt, scope, not request.temporary, request.chat, request.project)
        where_to_snapshot = self._snapshot_planner(prompt, scope, uses_cache=cache is not None)
        chunk = self._limits.chunk
        if measures.scores:  # scoring a prompt keeps the logits of every token in the chunk, which takes memory
            chunk = min(chunk, SCORED_CHUNK)
        return Prefill(model, prompt, chunk, cache, where_to_snapshot, measures)

    def _snapshot_planner(self, prompt: Prompt, scope: str, *, uses_cache: bool) -> Callable[[int], list[int]]:
        """Returns a function that says where in the prompt to save the model's state for the prompt cache.

        It takes the number of tokens that are cached already, and lists the positions after those.
        """
        positions_in_system_prompt: set[int] = set()
        if uses_cache:
            # A long system prompt is saved at several positions, in case the next request changes only its end.
            system_prompt = prompt.tokens[: prompt.instruction_tokens]
            positions_in_system_prompt = self._system_prompts.snapshot_positions(scope, system_prompt)
        # `snapshot_marks` uses these ids to find where turns end and a thought starts. The next prompt diverges there.
        think_id = self._tokenizer.control_at_start(self._loaded.prompts.reply_format.tags.thought_start)
        return partial(snapshot_marks, prompt, self._loaded.end_ids, think_id, extra=positions_in_system_prompt)

    def _cache_scope(self, owner: str, scales: tuple[float, ...]) -> str:
        """Requests share cached prompts only if they have the same model, owner and mix of LoRA adapters."""
        loaded = self._loaded
        if loaded.adapters and any(scales):
            return repr((loaded.identity, owner, loaded.adapters.identity, scales))
        return repr((loaded.identity, owner))

    def _draft(self, request: Request) -> tuple[int, ...]:
        """Returns the caller's prediction of the reply, as tokens. A text is first cut to about the context's size."""
        if text := request.speed.draft_text:
            max_characters = DRAFT_CHARACTERS_PER_TOKEN * self._loaded.context
            return tuple(self._tokenizer.encode(cleaned(text[:max_characters])))
        return request.speed.draft_token_ids or ()

    def _drafter(self, request: Request, prompt: Prompt, draft: Sequence[int], arrived: float, own: Source) -> Drafter:
        """Speculation copies from the caller's draft first, and then from the prompt."""
        # `match` is how many of the reply's last tokens must be found in the source.
        from_draft = Lookup(draft, match=2, from_start=True, forward_only=bool(request.speed.draft_in_order))
        sources: list[Source] = [from_draft, Lookup(prompt.tokens, match=3), own]
        return ModelDrafter(self._draft_model, prompt, arrived, sources) if self._draft_model else Drafter(sources)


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
    unswitched = sent.thinking.enable_thinking != thinks and (
        raw or not (template.switches_thinking or prepared.reply_format.switches_thinking)
    )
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
