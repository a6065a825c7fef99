"""Keep a long chat inside the context.

Leaving out a turn changes the prompt from its start, so nothing cached can be used. Turns therefore go in large steps,
and between steps the prompt only grows.
"""

from bisect import bisect_left
from collections.abc import Callable

from core.engine.base import Engine
from core.errors import ContextError
from core.request import Request

MOST_RESERVE = 4096  # a quarter of the context is kept for the reply, up to this


def turns_to_leave_out(engine: Engine, without: Callable[[int], Request], already: int, most: int) -> int:
    """`without` gives the request less so many of the oldest turns. Once full, a prompt goes down to half its room."""
    room = engine.info.context - min(engine.info.context // 4, MOST_RESERVE)

    def fits(turns: int, tokens: int) -> bool:
        try:
            return engine.count(without(turns)) <= tokens
        except ContextError:
            return False

    if already >= most or fits(already, room):
        return min(already, most)
    return bisect_left(range(most), True, already + 1, key=lambda turns: fits(turns, room // 2))
