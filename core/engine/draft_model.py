"""`--draft-model`: a small model guesses the next tokens, as far as that is measured to pay.

Each reply keeps an account in seconds. It is paid a small share of the time that passes, and whatever the drafts save.
The small model runs only on what the account holds, so a useless one costs no more than that share.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache, partial
from itertools import chain

from core.engine.speculation import Drafter, Source
from core.models.base import LoadedModel
from core.models.native import NativeModel
from core.prompt.segments import Media, Prompt
from core.prompt.tokenizer import Tokenizer

ALLOWANCE = 0.025
MIN_READ, AMPLE_READ, MAX_READ = 12, 256, 1024  # of the latest tokens, with which the small model starts
MIN_DRAFTS = 4  # a step that allows fewer is shared with other replies, so its time tells nothing
PROBE_TOKENS = 48  # between tries, while drafts do not pay
GRADES = 5  # of the small model's confidence
MEMORY = 0.03  # the weight of a new guess in the measured acceptance
FIRST_SLOPE = 0.12  # of a plain step, for checking one more draft, until that is measured


def _moved(estimate: float, measured: float) -> float:
    """One slow step, as when the machine was busy, counts for little."""
    return estimate + 0.2 * (min(measured, 1.2 * estimate) - estimate)


def _translated(source: Tokenizer, target: Tokenizer, token: int) -> Sequence[int]:
    is_same = token < target.size and source.text_of(token) == target.text_of(token)
    return [token] if is_same else target.encode(source.decode([token]))


class DraftModel:
    """The small model, and what has been measured of it beside the large one. The two vocabularies may differ."""

    def __init__(self, small: LoadedModel, large: LoadedModel, clock: Callable[[], float] = time.perf_counter) -> None:
        assert isinstance(small.model, NativeModel)
        self.model, self.context, self.clock = small.model, small.context, clock
        self.to_small = cache(partial(_translated, large.prompts.tokenizer, small.prompts.tokenizer))
        self.to_large = cache(partial(_translated, small.prompts.tokenizer, large.prompts.tokenizer))
        self.plain_seconds = 0.0  # of a step without drafts. The other costs are in such steps.
        self.guessing = small.bytes_per_token / large.bytes_per_token if large.bytes_per_token else 0.1
        self.reading = self.guessing / 4  # for each token
        self._steps = {0: 1.0}  # by the number of drafts
        self.acceptance = 0.6
        self.by_grade = [(grade + 0.5) / GRADES for grade in range(GRADES)]

    def step(self, drafts: int) -> float:
        return self._steps.get(drafts) or self.step(drafts - 1) + FIRST_SLOPE

    def time_step(self, drafts: int, seconds: float) -> None:
        if not drafts:
            self.plain_seconds = _moved(self.plain_seconds or seconds, seconds)
        elif self.plain_seconds:
            self._steps[drafts] = max(_moved(self.step(drafts), seconds / self.plain_seconds), 1)

    def time_guess(self, tokens_read: int, seconds: float) -> None:
        cost = seconds / self.plain_seconds
        if tokens_read < MIN_READ:
            self.guessing = _moved(self.guessing or cost, cost)
        else:
            self.reading = max(cost - self.guessing, 0) / tokens_read

    def judge(self, grade: int, is_right: bool) -> None:
        self.acceptance += MEMORY * (is_right - self.acceptance)
        self.by_grade[grade] += MEMORY * (is_right - self.by_grade[grade])

    @property
    def pays(self) -> bool:
        gains = (sum(self.acceptance**n for n in range(k + 1)) - self.step(k) - k * self.guessing for k in (1, 2, 3))
        return max(gains) > 0


class ModelDrafter(Drafter):
    """The small model is heard when the other sources have nothing to say."""

    def __init__(self, small: DraftModel, prompt: Prompt, arrived: float, sources: Sequence[Source]) -> None:
        super().__init__(sources)
        self._small = small
        texts = (segment.tokens for segment in prompt.segments if not isinstance(segment, Media))
        self._text = self._in_small([*chain(*texts)][-MAX_READ:])
        self._unread = len(self._text)
        self._state = small.model.new_state()
        self._written = 0
        self._last_try = -PROBE_TOKENS
        self._guesses: list[tuple[Sequence[int], int]] = []  # each with its grade; the last may not have been drafted
        self._own_drafts = False
        self._timed: int | None = None  # the drafts of the step under way, if it is this reply's alone
        self._since = arrived
        self._account = 0.0

    def _in_small(self, tokens: Sequence[int]) -> list[int]:
        return [*chain(*map(self._small.to_small, tokens))]

    def draft(self, reply: Sequence[int], most: int) -> Sequence[int]:
        small = self._small
        began = self._settle(reply[self._written :])
        self._written = len(reply)
        drafts = super().draft(reply, most)
        self._own_drafts = False
        is_due = small.pays or len(reply) >= self._last_try + PROBE_TOKENS
        if not drafts and most >= MIN_DRAFTS and small.plain_seconds and is_due:
            drafts = self._guess(most)
            self._own_drafts = bool(drafts)
        self._timed = len(drafts) if most >= MIN_DRAFTS else None
        self._since = small.clock()
        self._account -= self._since - began
        return drafts

    def _settle(self, written: Sequence[int]) -> float:
        """Books the step that has ended, and returns the time."""
        small = self._small
        now = small.clock()
        seconds = now - self._since
        self._account += ALLOWANCE * seconds
        if self._own_drafts:
            self._account += len(written) * small.plain_seconds - seconds
        if self._timed is not None:
            small.time_step(self._timed, seconds)
        rest = list(written)
        for tokens, grade in self._guesses:
            if rest:
                is_right = rest[: len(tokens)] == list(tokens[: len(rest)])
                small.judge(grade, is_right)
                rest = rest[len(tokens) :] if is_right else []
        self._guesses = []
        self._text += (new := self._in_small(written))
        self._unread += len(new)
        return now

    def _guess(self, most: int) -> list[int]:
        small = self._small
        funds = self._account / small.plain_seconds - small.guessing
        affordable = min(int((funds - small.step(1) + 1) / max(small.reading, 1e-6)), MAX_READ, small.context // 2)
        if not self._unread or affordable < min(self._unread, MIN_READ):
            return []
        known, ample = self._state.position + self._unread, min(len(self._text), AMPLE_READ)
        if affordable < self._unread or known + most > small.context:
            self._state, self._unread = small.model.new_state(), min(affordable, len(self._text))
        elif 3 * known < 2 * ample <= affordable:  # it began with little, and can now afford more
            self._state, self._unread = small.model.new_state(), ample
        read, self._unread, self._last_try = self._unread, 0, self._written
        funds -= read * small.reading
        drafts: list[int] = []
        chance = 1.0  # that all drafts so far are right
        before = small.clock()
        with closing(small.model.guesses(self._state, self._text[-read:])) as guesses:
            for token, confidence in guesses:
                now = small.clock()
                small.time_guess(read, now - before)
                read, before = 1, now
                tokens, grade = small.to_large(token), min(int(confidence * GRADES), GRADES - 1)
                self._guesses.append((tokens, grade))
                count = len(drafts) + len(tokens)
                chance *= small.by_grade[grade]
                if not len(drafts) < count <= most or small.step(count) - 1 > funds:
                    break
                if chance * len(tokens) < small.step(count) - small.step(len(drafts)):
                    break
                drafts += tokens
                funds -= small.guessing
                next_cost = small.guessing + small.acceptance * (small.step(count + 1) - small.step(count))
                if count == most or funds < small.step(count + 1) - 1 or chance * small.acceptance < next_cost:
                    break
        return drafts
