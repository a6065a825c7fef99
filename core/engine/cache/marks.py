"""Where in a prompt to take snapshots. Recurrent state cannot be cut back, so a later prompt resumes only at these."""

from collections.abc import Collection
from itertools import accumulate

from core.prompt.segments import Media, Prompt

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
