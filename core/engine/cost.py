"""What an attachment will take of the context."""

from dataclasses import dataclass

from core.attachment import Attachment
from core.engine.base import Engine
from core.errors import ContextError
from core.media.documents import parts_of
from core.prompt.segments import MAX_CHARACTERS_PER_TOKEN
from core.prompt.tokenizer import cleaned
from core.request import Detail


@dataclass(frozen=True)
class Cost:
    tokens: int
    seen: str  # how the model gets a picture or a clip


def cost_of(engine: Engine, attachment: Attachment, detail: Detail) -> Cost:
    """One that cannot fit is refused as soon as that is plain."""
    tokens, seen, context, tokenizer = 0, "", engine.info.context, engine.tokenizer
    for part in parts_of(attachment):
        if isinstance(part, str):
            tokens += len(tokenizer.encode(tokenizer.shield(cleaned(part[: context * MAX_CHARACTERS_PER_TOKEN]))))
        else:
            sight = engine.sight(part, detail)
            frames = len({time for shot in sight.shots for time in shot.times})
            seen = (
                ""
                if part.page
                else f"{frames} frames of {sight.shots[0].size}".removesuffix(" of ")
                if frames
                else sight.shots[0].size
            )
            tokens += sight.tokens
        if tokens >= context:
            raise ContextError(
                f"{attachment.name} takes more than the context's {context:,} tokens: "
                "attach a part of it, lower Detail, or raise --context."
            )
    return Cost(tokens, seen)
