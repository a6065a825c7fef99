"""Where in a prompt the cache takes snapshots."""

from collections import deque
from collections.abc import Collection, Sequence
from itertools import accumulate, takewhile

from core.prompt.segments import Media, Prompt

# Where in a prompt to take snapshots. Recurrent state cannot be cut back, so a later prompt resumes only at these.

WORTH_A_SNAPSHOT = 64  # tokens
LONG_PREAMBLE = 16  # tokens; every new chat gains them
GENERATION_PROMPT = 8  # at least as many tokens as follow the tag that opens the last thought


def snapshot_marks(
    prompt: Prompt, end_ids: Collection[int], think_id: int | None, start: int, extra: Collection[int] = ()
) -> list[int]:
    """Lengths past `start`: after the system prompt, after each attachment, and before the last thought.

    The template drops old thinking, so the next turn's prompt departs from this one just there. A long history that
    was not read here also gets a snapshot before its last question, for an edit of that.
    """
    tokens = prompt.tokens
    turn_ends = [place + 1 for place, token in enumerate(tokens) if token in end_ids]
    stops = accumulate(len(segment.tokens) for segment in prompt.segments)
    marks = {stop for stop, s in zip(stops, prompt.segments, strict=True) if isinstance(s, Media) and s.ends_attachment}
    tail = range(max(len(tokens) - GENERATION_PROMPT, 0), len(tokens))
    marks.add(next((place for place in tail if tokens[place] == think_id), len(tokens) - 1))
    marks.add(prompt.shared - 1)  # its last token may merge with what follows
    marks.update([prompt.instruction_tokens, *extra])
    if prompt.preamble >= LONG_PREAMBLE:
        marks.add(prompt.preamble)
    for before_question in turn_ends[-2:-1]:
        if before_question - max([start, *(mark for mark in marks if mark <= before_question)]) >= WORTH_A_SNAPSHOT:
            marks.add(before_question)
    return sorted(mark for mark in marks if start < mark < len(tokens))


LONG_INSTRUCTIONS = 1024  # tokens
NEAREST_CHECKPOINT = 256  # tokens before the instructions' end. Each further one lies twice as far back.
RUN = 16  # tokens
REMEMBERED = 16


class Openings:
    """Where long instructions have differed from earlier ones. Agents vary a line of theirs, such as the date.

    It holds a hash for each run of tokens, and none of the text.
    """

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
