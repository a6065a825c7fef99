"""A prompt as the engine reads it: runs of text tokens, and media."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from core.reply.format import ThoughtState
from core.request.groups import Detail
from core.request.request import Attachment

MAX_CHARACTERS_PER_TOKEN = 32  # no real text comes near, so what is longer need not be tokenised


@dataclass(frozen=True)
class TextTokens:
    tokens: Sequence[int]


@dataclass(frozen=True)
class Media:
    """Tokens that stand for pixels. All pictures share one token id, so only `digest` tells them apart."""

    tokens: Sequence[int]
    digest: str
    inputs: Any = field(repr=False)  # in the form that the model's own `look` takes
    times: tuple[float, ...] = ()  # of its frames, if it is from a clip
    ends_attachment: bool = False

    @property
    def nbytes(self) -> int:
        return sum(
            part.nbytes for part in (self.inputs.values() if isinstance(self.inputs, Mapping) else [self.inputs])
        )


Segment = TextTokens | Media


def with_media(tokens: Sequence[int], placeholders: Collection[int], views: Sequence["View"]) -> list[Segment]:
    """The tokens, with each placeholder replaced by the views' next piece."""
    pieces = [replace(piece, ends_attachment=piece is view.pieces[-1]) for view in views for piece in view.pieces]
    segments: list[Segment] = []
    start = 0
    for place, piece in zip((at for at, token in enumerate(tokens) if token in placeholders), pieces, strict=True):
        segments += [TextTokens(tokens[start:place]), piece]
        start = place + 1
    return [segment for segment in (*segments, TextTokens(tokens[start:])) if segment.tokens]


@dataclass(frozen=True)
class Prompt:
    text: str
    segments: Sequence[Segment]
    notes: tuple[str, ...] = ()
    shared: int = 0  # so many tokens open other requests' prompts too
    continued: bool = False  # whether the reply goes on from the caller's own text
    thought: ThoughtState = "closed"
    preamble: int = 0  # so many tokens are no chat's own: the template's default system prompt, or a project's
    instruction_tokens: int = 0  # those before the first question, if the request has a system prompt or tools

    @property
    def tokens(self) -> list[int]:
        return [token for segment in self.segments for token in segment.tokens]

    def __len__(self) -> int:
        return sum(len(segment.tokens) for segment in self.segments)

    @property
    def opens_thinking(self) -> bool:
        return self.thought in ("opened", "begun")


@dataclass(frozen=True)
class Shot:
    """One piece of media, read back from the inputs that the model is fed."""

    frames: Sequence[np.ndarray]  # [height, width, 3] bytes: a picture, its tiles, or a clip's frames
    times: tuple[float, ...]
    tokens: int
    cell: int | None = None  # the side of one token in pixels, where that is known

    @property
    def size(self) -> str:
        if not len(frames := self.frames):
            return ""
        tiles = f"{len(frames)} tiles of " if len(frames) > max(len(self.times), 1) else ""
        return f"{tiles}{frames[0].shape[1]} × {frames[0].shape[0]}"


@dataclass(frozen=True)
class View:
    """A whole attachment as one model gets it."""

    tokens: int
    notes: Sequence[str]
    parts: Sequence[Mapping[str, Any]]  # what stands for it in a message
    pieces: Sequence[Media] = ()  # the inputs for a model on this machine
    text: str = ""  # replaces the template's placeholder, in a family that writes more than that
    shots: Sequence[Shot] = ()  # reading them back takes time, so only `Engine.sight` gives them


@dataclass(frozen=True)
class Preview:
    parts: Sequence[str | Shot]
    tokens: int
    notes: Sequence[str]


class MediaProcessor(Protocol):
    """Turns pictures and video into a model's tokens and inputs."""

    def placeholder(self, kind: str) -> str:
        """What a template writes for a part of type `image` or `video`."""

    def view(self, attachment: Attachment, detail: Detail) -> View:
        """Decode an attachment within the token budget of `detail`."""

    def shot(self, piece: Media) -> Shot: ...

    def segments(self, text: str, views: Sequence[View]) -> list[Segment]:
        """Tokenise a rendered prompt, putting each view where the template left its placeholder."""
