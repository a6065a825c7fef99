"""Where long instructions have differed from earlier ones. Agents vary a line of theirs, such as the date."""

from collections import deque
from collections.abc import Sequence
from itertools import takewhile

LONG_INSTRUCTIONS = 1024  # tokens
NEAREST_CHECKPOINT = 256  # tokens before the instructions' end. Each further one lies twice as far back.
RUN = 16  # tokens
REMEMBERED = 16


class Openings:
    """It holds a hash for each run of tokens, and none of the text."""

    def __init__(self) -> None:
        self._seen = deque[tuple[str, list[int]]](maxlen=REMEMBERED)

    def snapshot_positions(self, scope: str, instructions: Sequence[int]) -> set[int]:
        """Returns places for snapshots inside the instructions, which it then remembers.

        When a line first changes, at most twice what follows it is read again. From then on, only what follows it is.
        """
        length = len(instructions)
        if length < LONG_INSTRUCTIONS:
            return set()
        places = set()
        back = NEAREST_CHECKPOINT
        while back < length:
            places.add(length - back)
            back *= 2
        runs = [hash(tuple(instructions[start : start + RUN])) for start in range(0, length, RUN)]
        alike = [_common(runs, earlier) for other_scope, earlier in self._seen if other_scope == scope]
        if len(runs) not in alike:
            self._seen.append((scope, runs))
            # One run earlier, since more of that line may change the next time: an hour, after its minutes.
            places.add((max(alike, default=0) - 1) * RUN)
        return {place for place in places if place > 0}


def _common(these: Sequence[int], those: Sequence[int]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(these, those, strict=False)))
