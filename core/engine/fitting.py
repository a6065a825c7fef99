"""Keep a long chat inside the context.

Leaving out a turn changes the prompt from its start, so nothing cached can be used. Turns therefore go in large steps,
and between steps the prompt only grows.
"""

from bisect import bisect_left
from collections.abc import Callable

from core.engine.base import Engine
from core.request.errors import ContextError
from core.request.request import Request

MAX_RESERVE = 4096  # a quarter of the context is kept for the reply, up to this


def room_in(context: int) -> int:
    """For a prompt."""
    return context - min(context // 4, MAX_RESERVE)


def fits(engine: Engine, request: Request, tokens: int) -> bool:
    try:
        return engine.count(request) <= tokens
    except ContextError:
        return False


def turns_to_leave_out(engine: Engine, without: Callable[[int], Request], already: int, most: int) -> int:
    """`without` gives the request less so many of the oldest turns. Once full, a prompt goes down to half its room."""
    context = engine.info.context
    room = room_in(engine.info.context)

    def fits_without(turns: int, tokens: int) -> bool:
        return fits(engine, without(turns), tokens)

    already = min(already, most)
    if already and fits_without(already - 1, room // 2):  # they take less than they did, as after a change of detail
        already = 0
    if not most or fits_without(already, room):
        return already
    turns = bisect_left(range(most), True, already, key=lambda turns: fits_without(turns, room // 2))
    # A follow-up is of little use without the turn that it follows, so that may take from the reserve.
    return min(turns, most - 1) if fits_without(most - 1, (room + context) // 2) else turns
