"""For models that know only pictures: each has one placeholder, and a video is its frames with their times."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from core.media.loader import Clip, open_media
from core.media.picture import Picture
from core.media.pixels import Size
from core.media.storyboard import Storyboard
from core.prompt.segments import Media, Segment, Shot, View, with_media
from core.prompt.tokenizer import Tokenizer
from core.request.errors import LoadError, MediaError
from core.request.groups import Detail
from core.request.request import Attachment


class FrameProcessor(ABC):
    """The part of `MediaProcessor` that such models share."""

    def __init__(self, tokenizer: Tokenizer, placeholder: str) -> None:
        self.tokenizer = tokenizer
        self._placeholder = placeholder

    def placeholder(self, kind: str) -> str:
        return self._placeholder

    def view(self, attachment: Attachment, detail: Detail) -> View:
        media = open_media(attachment)
        return self._view_picture(media, detail) if isinstance(media, Picture) else self._view_clip(media, detail)

    @abstractmethod
    def _view_picture(self, picture: Picture, detail: Detail) -> View: ...

    @abstractmethod
    def _view_clip(self, clip: Clip, detail: Detail) -> View: ...

    def shot(self, piece: Media) -> Shot:
        return Shot(list(piece.inputs), piece.times, len(piece.tokens))

    def segments(self, text: str, views: Sequence[View]) -> list[Segment]:
        self.check_shown(text, views)
        return with_media(self.tokenizer.encode(text), self.tokenizer.encode(self._placeholder), views)

    def check_shown(self, text: str, views: Sequence[View]) -> None:
        pieces = sum(len(view.pieces) for view in views)
        if (shown := text.count(self._placeholder)) != pieces:
            raise MediaError(f"The chat template shows {shown} of {pieces} pictures: put them in user messages.")


def require_tokens(tokenizer: Tokenizer, *tokens: str) -> None:
    if None in map(tokenizer.id_of, tokens):
        raise LoadError("The tokenizer has no tokens for pictures: use files that belong to one model.")


def frame_label(seconds: float) -> str:
    return f"\nFrame from {int(seconds // 60):02}:{int(seconds % 60):02}:"


def picture_view(picture: Picture, piece: Media, budget: int, seen: Size) -> View:
    tokens = len(piece.tokens)
    notes = picture.notes_at(seen) + _over_budget(picture, tokens, budget)
    return View(tokens, notes, [{"type": "image"}], [piece])


def frames_view(board: Storyboard, introduction: str, pieces: Sequence[Media], tokenizer: Tokenizer) -> View:
    said = [tokenizer.escape(words) for words in board.words_after([piece.times[0] for piece in pieces])]
    parts = [{"type": "text", "text": introduction}]
    for piece, words in zip(pieces, said, strict=True):
        parts += [{"type": "text", "text": frame_label(piece.times[0])}, {"type": "image"}]
        if words:
            parts.append({"type": "text", "text": words})
    parts.append({"type": "text", "text": "\n\n"})
    tokens = sum(len(piece.tokens) for piece in pieces)
    tokens += sum(len(tokenizer.encode(part.get("text", ""))) for part in parts)
    without_speech = tokens - sum(len(tokenizer.encode(words)) for words in said)
    notes = [*board.notes(len(pieces)), *_over_budget(board.clip, without_speech, board.tokens)]
    return View(tokens, notes, parts, pieces)


def _over_budget(media: Picture | Clip, tokens: int, budget: int) -> list[str]:
    if tokens <= budget:
        return []
    return [f"This model cannot see {media.attachment.name} in {budget} tokens; it took {tokens}."]
