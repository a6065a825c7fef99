"""What an attachment will take of the context."""

from dataclasses import dataclass

from core.engine.base import Engine
from core.engine.fitting import room_in
from core.media.documents import parts_of
from core.request.attachment import Attachment
from core.request.errors import ContextError
from core.request.groups import Detail


@dataclass(frozen=True)
class Cost:
    tokens: int
    seen: str  # how the model gets a picture or a clip
    notes: list[str]


def _what_is_seen(frames: int, attachment: Attachment) -> str:
    if frames:
        return "1 frame" if frames == 1 else f"{frames} frames"
    return "pages" if attachment.page else ""


def cost_of(engine: Engine, attachment: Attachment, detail: Detail) -> Cost:
    """One that cannot fit is refused as soon as that is plain."""
    tokens = 0
    seen = ""
    context = engine.info.context
    for part in parts_of(attachment):
        if isinstance(part, str):
            tokens += engine.text_tokens(part)
        else:
            sight = engine.sight(part, detail)
            frames = len({time for shot in sight.shots for time in shot.times})
            count = _what_is_seen(frames, part)
            seen = " of ".join(filter(None, [count, sight.shots[0].size]))
            tokens += sight.tokens
        if tokens >= context:
            cure = "lower Detail, or attach a part of it" if seen else "attach a part of it"
            raise ContextError(f"{attachment.name} takes more than the context's {context:,} tokens: {cure}.")
    crowded = "It nearly fills the context: the reply may be cut off, and the file will soon leave the prompt."
    return Cost(tokens, seen, [crowded] if tokens > room_in(context) else [])
