"""What an attachment will take of the context, and how much of it fits if the whole does not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from core.engine.base import Engine
from core.engine.fitting import room_in
from core.media.documents import as_parts, contents_of, parts_of
from core.media.notation import clock_time
from core.media.sections import counted, named
from core.media.storyboard import lines_of, transcript
from core.request.attachment import Attachment
from core.request.errors import ContextError
from core.request.groups import Detail

LINE_OVERHEAD = 2  # tokens around a line of speech


@dataclass(frozen=True)
class Cost:
    tokens: int
    seen: str  # how the model gets a picture or a clip
    notes: list[str]


@dataclass(frozen=True)
class Offer:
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
            count = counted(frames, "frame") if frames else "pages" if part.page else ""
            seen = " of ".join(filter(None, [count, sight.shots[0].size]))
            tokens += sight.tokens
            notes += sight.notes
        if tokens >= most:
            break
    return Cost(tokens, seen, notes)


def offer_for(engine: Engine, attachment: Attachment, detail: Detail) -> Offer | None:
    if contents_of(attachment).sections:
        return _first_sections(engine, attachment, detail)
    return _first_stretch(engine, attachment, detail)


def _first_sections(engine: Engine, attachment: Attachment, detail: Detail) -> Offer | None:
    contents = contents_of(attachment)
    room = room_in(engine.info.context)
    numbers: list[int] = []
    tokens = 0
    for number, pieces in contents.sections.items():
        tokens += _cost(engine, as_parts(pieces, attachment), detail, most=room).tokens
        if tokens >= room:
            break
        numbers.append(number)
    # Among fewer pages, more may get a picture.
    while numbers and _cost(engine, parts_of(attachment.but(pages=tuple(numbers))), detail, most=room).tokens >= room:
        numbers.pop()
    return Offer(named(numbers, contents.unit), {"pages": numbers}) if numbers else None


def _first_stretch(engine: Engine, attachment: Attachment, detail: Detail) -> Offer | None:
    room = room_in(engine.info.context)
    if contents_of(attachment).kind == "clip" and attachment.form != "text":
        room -= detail.over(engine.info.detail).video_tokens or 0
    start = attachment.span[0] if attachment.span else 0
    for line in lines_of(attachment):
        room -= engine.text_tokens(transcript([line])) + LINE_OVERHEAD
        if room < 0:
            end = int(line.start)
            return Offer(f"{clock_time(start)}–{clock_time(end)}", {"span": (start, end)}) if end > start else None
    return None
