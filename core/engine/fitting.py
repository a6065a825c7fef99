"""Fit a chat into the context, and say what each file costs there."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from core.engine.base import Engine
from core.media.documents import as_parts, contents_of, parts_of
from core.media.notation import clock_time
from core.media.sections import counted, named
from core.media.storyboard import lines_of, transcript
from core.request.errors import ContextError
from core.request.groups import Detail
from core.request.request import Attachment, Request
from core.request.speech import Line

# Keep a long chat inside the context.
# Leaving out a turn changes the prompt from its start, so nothing cached can be used. Turns therefore go in large
# steps, and between steps the prompt only grows.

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


LINE_OVERHEAD = 2  # tokens around a line of speech


@dataclass(frozen=True)
class Cost:
    """What an attachment will take of the context, and how much of it fits if the whole does not."""

    tokens: int
    seen: str  # how the model gets a picture or a clip
    notes: list[str]


@dataclass(frozen=True)
class FittingPart:
    """The beginning of a file, as much as leaves room for a reply."""

    words: str  # names it for the user
    choice: dict[str, Any]  # the fields of the attachment that take just that


def cost_of(engine: Engine, attachment: Attachment, detail: Detail) -> Cost:
    """One that cannot fit is refused as soon as that is plain."""
    context = engine.info.context
    cost = _cost(engine, parts_of(attachment), detail, most=context)
    if cost.tokens >= context:
        cure = "lower Detail, or attach a part of it" if cost.seen else "attach a part of it"
        raise ContextError(f"{attachment.name} takes more than the context's {context:,} tokens: {cure}.")
    if cost.tokens > room_in(context):
        cost.notes.append(
            "It nearly fills the context: the reply may be cut off, and the file will soon leave the prompt."
        )
    return cost


def tokens_of(engine: Engine, parts: Sequence[str | Attachment], detail: Detail, most: int) -> int:
    return _cost(engine, parts, detail, most).tokens


def line_tokens(engine: Engine, lines: Sequence[Line]) -> list[int]:
    return [engine.text_tokens(transcript([line])) + LINE_OVERHEAD for line in lines]


def _cost(engine: Engine, parts: Sequence[str | Attachment], detail: Detail, most: int) -> Cost:
    """Stops counting at `most` tokens."""
    tokens = 0
    seen = ""
    notes: list[str] = []
    for part in parts:
        if isinstance(part, str):
            tokens += engine.text_tokens(part)
        else:
            sight = engine.sight(part, detail)
            frames = len({time for shot in sight.shots for time in shot.times})
            count = counted(frames, "frame") if frames else ""
            seen = " of ".join(filter(None, [count, sight.shots[0].size]))
            tokens += sight.tokens
            notes += sight.notes
        if tokens >= most:
            break
    pictures = [part for part in parts if isinstance(part, Attachment)]
    if pictures and len(parts) > 1:
        are_tiles = all(picture.region and not picture.page for picture in pictures)
        seen = counted(len(pictures), "tile") if are_tiles else f"text and {counted(len(pictures), 'picture')}"
    return Cost(tokens, seen, notes)


def offer_for(engine: Engine, attachment: Attachment, detail: Detail) -> FittingPart | None:
    contents = contents_of(attachment)
    room = room_in(engine.info.context)
    if contents.sections:
        bare = attachment.but(max_pictures=0)
        numbers = first_sections(engine, bare, detail, room)
        return FittingPart(named(numbers, contents.unit), {"pages": numbers}) if numbers else None
    if contents.kind == "picture":
        return _first_tiles(engine, attachment, detail, room)
    if contents.kind == "clip" and attachment.form != "text":
        room -= detail.over(engine.info.detail).video_tokens or 0
    left_out = lines_of(attachment)[len(first_lines(engine, attachment, room)) :]
    start = attachment.span[0] if attachment.span else 0
    if not left_out or (end := int(left_out[0].start)) <= start:
        return None
    return FittingPart(f"{clock_time(start)}–{clock_time(end)}", {"span": (start, end)})


def _first_tiles(engine: Engine, picture: Attachment, detail: Detail, room: int) -> FittingPart | None:
    tiles = [part.region for part in parts_of(picture) if isinstance(part, Attachment) and part.region]
    for count in range(len(tiles) - 1, 0, -1):
        region = (*tiles[0][:2], *tiles[count - 1][2:])
        if tokens_of(engine, parts_of(picture.but(region=region)), detail, room) < room:
            return FittingPart(f"the first {counted(count, 'tile')}", {"region": region})
    return None


def first_sections(engine: Engine, document: Attachment, detail: Detail, room: int) -> list[int]:
    """Returns the numbers of as many of the chosen sections as take under `room` tokens."""
    numbers: list[int] = []
    tokens = 0
    for number, pieces in contents_of(document).sections.items():
        tokens += tokens_of(engine, as_parts(pieces, document), detail, room)
        if tokens >= room:
            break
        numbers.append(number)
    return numbers


def first_lines(engine: Engine, clip: Attachment, room: int) -> list[Line]:
    """The same for what is said."""
    lines = lines_of(clip)
    for count, line in enumerate(lines):
        room -= line_tokens(engine, [line])[0]
        if room < 0:
            return lines[:count]
    return lines
