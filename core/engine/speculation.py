"""Guess the next tokens, so that one pass through the weights can confirm several.

A guess is never taken on trust. The sampler chooses each token from the model's own logits as it always does, and a
draft only decides whether the logits for the next are at hand already. So text and distribution are unchanged.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

Source = Callable[[Sequence[int], int], Sequence[int]]
"""From the reply so far, at most so many tokens that may follow."""

FIRST_LENGTH = 2
LONGEST_REST = 64


class Lookup:
    """Drafts from a text that the reply may repeat: find the reply's last tokens there, and propose what follows."""

    def __init__(
        self, text: Sequence[int], *, match: int, from_start: bool = False, forward_only: bool = False
    ) -> None:
        self._text = text
        self._match = match
        self._forward_only = forward_only
        self._cursor = 0
        self._following = from_start
        self._seen = 0

    @cached_property
    def _places(self) -> dict[tuple[int, ...], list[int]]:
        places = defaultdict(list)
        for end in range(self._match, len(self._text)):
            places[tuple(self._text[end - self._match : end])].append(end)
        return dict(places)

    def __call__(self, reply: Sequence[int], count: int) -> Sequence[int]:
        for token in reply[self._seen :]:
            self._following = self._following and self._cursor < len(self._text) and self._text[self._cursor] == token
            self._cursor += self._following
        self._seen = len(reply)
        if not self._following and (places := self._places.get(tuple(reply[-self._match :]))):
            ahead = bisect_left(places, self._cursor)
            if ahead < len(places) or not self._forward_only:
                self._cursor = places[min(ahead, len(places) - 1)]
                self._following = True
        return self._text[self._cursor : self._cursor + count] if self._following else ()


@dataclass
class _Record:
    """A source whose drafts hold may draft more; one whose drafts miss rests for ever longer."""

    source: Source
    length: int = FIRST_LENGTH
    rest: int = 1
    resting_until: int = 0


class Drafter:
    def __init__(self, sources: Sequence[Source]) -> None:
        """The first source that has something to say is heard."""
        self._records = [_Record(source) for source in sources]
        self._latest: _Record | None = None
        self.drafted = self.accepted = 0

    def draft(self, reply: Sequence[int], most: int) -> Sequence[int]:
        self._latest = None
        for record in self._records if most > 0 else ():
            if record.resting_until <= len(reply) and (tokens := record.source(reply, min(record.length, most))):
                self._latest = record
                return tokens
        return ()

    def learn(self, drafted: int, accepted: int, reply_length: int) -> None:
        self.drafted += drafted
        self.accepted += accepted
        if not (record := self._latest):
            return
        record.length = max(2 * drafted, record.length) if accepted == drafted else accepted + 1
        if accepted:
            record.rest = max(record.rest // 2, 1)
        else:
            record.resting_until = reply_length + record.rest - 1
            record.rest = min(3 * record.rest, LONGEST_REST)
