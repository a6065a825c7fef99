"""Write one reply: from each step's logits to the next token, and to events."""

import copy
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from core.prompt.segments import Prompt
from core.prompt.tokenizer import Tokenizer
from core.reply.format import ReplyFormat
from core.reply.reader import ReplyReader, StopStrings, as_characters, style_for
from core.reply.tools import Function
from core.request.events import Event, Reason, Token
from core.request.groups import Sampling
from core.request.request import Request
from core.sampling.budget import ThinkingBudget
from core.sampling.guide import Guide
from core.sampling.sampler import BANNED, Sampler, Shortlist, Wanted, log_probabilities, scored


@dataclass(frozen=True)
class Prepared:
    """What all the sequences of a request share. Its settings are checked, and complete."""

    request: Request
    prompt: Prompt
    tokenizer: Tokenizer
    end_ids: Collection[int]
    room: int  # in the context
    reply_format: ReplyFormat
    samplings: Sequence[Sampling]  # one for each sequence
    functions: Mapping[str, Function] = field(default_factory=dict)
    guide: Guide | None = None

    @property
    def limit(self) -> int:
        most = self.request.stopping.max_tokens
        return self.room if most is None else min(most, self.room)


@dataclass(frozen=True)
class Step:
    """The model's own numbers for one token."""

    logits: np.ndarray
    hidden: np.ndarray | None = None
    logprobs: np.ndarray | None = None


class Writer:
    def __init__(self, prepared: Prepared, sampling: Sampling) -> None:
        request = prepared.request
        tokenizer = prepared.tokenizer
        stopping = prepared.request.stopping
        self._prepared = prepared
        self._sampler = Sampler(sampling, prepared.prompt.tokens)
        self._guide = copy.deepcopy(prepared.guide)
        self.budget = ThinkingBudget(request.thinking.reasoning_budget_tokens, prepared.room)
        closing = b"".join(map(tokenizer.piece, request.thinking.end_think_token_ids or ())).decode(errors="replace")
        keep = bool(stopping.print_stop_words)
        self._stop_ids = StopStrings([as_characters(run) for run in stopping.stop_words_list or ()], keep=keep)
        skip = request.structure.skips_bad_calls
        self.reader = ReplyReader(
            prepared.reply_format.thought_parser(
                thinking=prepared.prompt.opens_thinking,
                begun=prepared.prompt.thought == "begun",
                closing=closing,
                calls_close=not self._guide,
            ),
            StopStrings(stopping.stop or (), keep=keep),
            prepared.reply_format.call_parser(prepared.functions, skip_failures=skip) if prepared.functions else None,
            style="verbatim" if request.raw is not None else style_for(request.thinking.reasoning_format),
            after_space=prepared.prompt.continued or prepared.prompt.text[-1:].isspace(),
        )
        self._forced = deque[int]()
        self.tokens: list[int] = []
        self.reason: Reason | None = None

    def fork(self) -> Self:
        shared = (self._prepared, self._prepared.functions, self._sampler.settings)
        return copy.deepcopy(self, {id(self.tokens): self.tokens.copy()} | {id(part): part for part in shared})

    @property
    def sampling(self) -> Sampling:
        return self._sampler.settings

    @property
    def room(self) -> int:
        return self._prepared.limit - len(self.tokens)

    @property
    def stop(self) -> str | None:
        ids = self._stop_ids.found
        return self._prepared.tokenizer.decode(list(map(ord, ids))) if ids else self.reader.stops.found

    @property
    def shortlist(self) -> Wanted | None:
        """The few tokens that are usually all that `write` needs."""
        return None if self._guide or self._prepared.request.returns.tokens else self._sampler.shortlist

    def write(
        self, logits: np.ndarray | Shortlist, hidden: np.ndarray | None = None, *, force_answer: bool = False
    ) -> list[Event]:
        """Add one token. `reason` is set if it is the last. The logits are overwritten."""
        if isinstance(logits, Shortlist):
            token = self._drawn_from(logits, force_answer=force_answer)
            if token is not None:
                return self.accept(token, Step(logits.logits))
            logits = logits.whole()
        returns = self._prepared.request.returns
        step = Step(logits)
        if returns.tokens:
            step = Step(logits.copy(), hidden, log_probabilities(logits) if returns.probabilities else None)
        self.constrain(logits, force_answer=force_answer)
        if self._prepared.request.after_sampling and returns.probabilities:
            step = replace(step, logprobs=self._sampler.log_chances(logits))
        return self.accept(self._sampler.draw(logits), step)

    def _drawn_from(self, shortlist: Shortlist, *, force_answer: bool) -> int | None:
        """The token that all the logits would give. None if the shortlist cannot tell which that is."""
        scores = np.zeros(shortlist.vocabulary, np.float32)  # only the shortlist's places are read again
        scores[shortlist.ids] = shortlist.logits
        self.constrain(scores, force_answer=force_answer)
        if self._forced:
            return None
        return self._sampler.draw_above(shortlist.floor, shortlist.ids, scores[shortlist.ids])

    def constrain(self, scores: np.ndarray, *, force_answer: bool = False) -> None:
        """Apply to the next token's scores every setting but those of the draw."""
        prepared = self._prepared
        ends = self._prepared.end_ids
        early = len(self.tokens) < (self._sampler.settings.min_new_tokens or 0)
        self._sampler.adjust(scores, ends if early or prepared.request.stopping.ignore_eos else ())
        if self.reader.thinking:
            if self._guide:  # a thought that ended in another way than by its tag would slip past the grammar
                exits = [*ends, *filter(None, [prepared.tokenizer.id_of(prepared.reply_format.tags.call_start)])]
                force_answer |= int(scores.argmax()) in exits
                scores[exits] = BANNED
            circling = self.reader.watch.circling and prepared.request.thinking.loop_watch is not False
            if not self._forced and self.budget.must_close(
                len(self.tokens), circling=circling, force_answer=force_answer
            ):
                self._forced.extend(self._closing())
        if self._forced:
            scores.fill(-np.inf)
            scores[self._forced[0]] = 0
        elif self._guide and not self.reader.thinking:
            exempt = self._thought_openers()
            kept = scores[exempt]
            self._guide.restrict(scores, ends)
            scores[exempt] = kept

    def _thought_openers(self) -> list[int]:
        """The token with which the model may now open its thought. A grammar binds only what comes after that."""
        prepared = self._prepared
        token = prepared.tokenizer.control_at_start(prepared.reply_format.tags.thought_start)
        return [token] if token is not None and prepared.prompt.thought == "expected" and not self.tokens else []

    def _closing(self) -> Sequence[int]:
        """The tokens that close a thought by force: the caller's own, or the tag in a line of its own."""
        prepared = self._prepared
        if closing_ids := prepared.request.thinking.end_think_token_ids:
            return closing_ids
        line_ended = self.tokens and prepared.tokenizer.piece(self.tokens[-1]).endswith(b"\n")
        closing = prepared.reply_format.closing
        return prepared.tokenizer.encode(closing.removeprefix("\n") if line_ended else closing)

    def accept(self, token: int, step: Step) -> list[Event]:
        forced = bool(self._forced)
        thinking = self.reader.thinking
        opens = self._guide and not thinking and token in self._thought_openers()
        ended = token in self._prepared.end_ids
        if forced:
            self._forced.popleft()
            self.reader.drop_unfinished_character()
        self._sampler.record(token)
        self.tokens.append(token)
        events = self._read(self._stop_ids.finish()) + self.reader.feed(b"") if ended else self._before_stop(token)
        if opens:  # the rest of the tag, where that is several tokens
            self._forced.extend(self._prepared.tokenizer.encode(self._prepared.reply_format.tags.thought_start)[1:])
        elif self._guide and not forced and not ended and not self.reader.thinking:
            if thinking:  # this token closed the thought, and the grammar starts after the gap
                self._forced.extend(self._prepared.tokenizer.encode(self._prepared.reply_format.after_thought))
            else:
                self._guide.follow(token)
        if ended or self._has_ended():
            events += self.end("stop")
        elif self.room <= 0:
            events += self.end("length")
        returns = self._prepared.request.returns
        return [*events, self._token(token, step, self.reader.answering and not ended)] if returns.tokens else events

    def end(self, reason: Reason) -> list[Event]:
        """Give up the text that was held back."""
        events = self._read(self._stop_ids.finish())
        if reason != "stop":
            self.reader.drop_unfinished_character()
        events += self.reader.finish()
        self.reason = "stop" if self.stop else reason
        if self.reason == "stop" and self.reader.calls and self.reader.calls.calls:
            self.reason = "tool_calls"
        return events

    def _before_stop(self, token: int) -> list[Event]:
        early = len(self.tokens) < (self._sampler.settings.min_new_tokens or 0)
        self.reader.stops.paused = early
        self._stop_ids.paused = early or not self.reader.stoppable
        return self._read(self._stop_ids.feed(chr(token)))

    def _read(self, tokens: str) -> list[Event]:
        return [event for token in tokens for event in self.reader.feed(self._prepared.tokenizer.piece(ord(token)))]

    def _has_ended(self) -> bool:
        calls = self.reader.calls
        called = calls and calls.calls and self._prepared.request.structure.parallel_tool_calls is False
        return bool(self.stop or called or (self._guide and not self.reader.thinking and self._guide.complete))

    def _token(self, token: int, step: Step, in_answer: bool) -> Token:
        request = self._prepared.request
        returns = self._prepared.request.returns
        vectors = {}
        if self.reason or request.every_step:
            if returns.return_logits:
                vectors["logits"] = step.logits[list(returns.select_tokens_id or ()) or ...]
            if returns.return_all_probs and step.logprobs is not None:
                vectors["all_probs"] = np.exp(step.logprobs)
            if returns.return_hidden_states and step.hidden is not None:
                vectors["hidden_states"] = step.hidden.copy()
        numbers = Token(token) if step.logprobs is None else scored(token, step.logprobs, returns.top_logprobs)
        return replace(numbers, in_answer=in_answer, vectors=vectors)
