"""For models that know only pictures: each has one placeholder, and a video is its frames with their times."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from core.media.loader import Clip, open_media
from core.media.picture import Picture
from core.media.pixels import Size
from core.media.storyboard import Storyboard
from core.prompt.segments import Media, Segment, Shot, View, with_media
from core.prompt.tokenizer import Tokenizer
from core.request.errors import LoadError, MediaError
from core.request.groups import Detail
from core.request.request import Attachment

_INTRODUCTION = "A video:"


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


class ResizingProcessor(FrameProcessor):
    """For a tower that takes an image of any shape, with a token for each square of `unit` pixels."""

    FRAME_TOKENS = 64  # frames are dropped before one gets fewer

    def __init__(self, tokenizer: Tokenizer, placeholder: str, *, unit: int, around: tuple[str, ...] = ()) -> None:
        """`around` has the tokens that stand before and after an image's own, if any do."""
        super().__init__(tokenizer, placeholder)
        self._unit = unit
        self._around = around

    @abstractmethod
    def _grid(self, size: Size, budget: int) -> Size:
        """The squares across and down, for an image of this size."""

    @abstractmethod
    def _tokens(self, grid: Size) -> Sequence[int]: ...

    def view(self, attachment: Attachment, detail: Detail) -> View:
        view = super().view(attachment, detail)
        return replace(view, tokens=view.tokens + len(self._around) * len(view.pieces))

    def shot(self, piece: Media) -> Shot:
        return replace(super().shot(piece), cell=self._unit)

    def segments(self, text: str, views: Sequence[View]) -> list[Segment]:
        marked = self._placeholder.join(self._around or ("", ""))
        return super().segments(text.replace(self._placeholder, marked), views)

    def _view_picture(self, picture: Picture, detail: Detail) -> View:
        grid = self._grid(picture.size, budget := picture.budget(detail))
        size = Size(*(self._unit * count for count in grid))
        piece = Media(self._tokens(grid), picture.attachment.identity + repr(grid), picture.pixels(size)[None])
        return picture_view(picture, piece, budget, size)

    def _view_clip(self, clip: Clip, detail: Detail) -> View:
        board = Storyboard.of(clip, detail)
        label = len(self.tokenizer.encode(frame_label(clip.timeline.duration))) + len(self._around)
        spare = board.tokens - len(self.tokenizer.encode(f"{_INTRODUCTION}\n\n"))
        count = max(min(board.count, spare // (self.FRAME_TOKENS + label)), 1)
        grid = self._grid(clip.size, max(spare // count - label, 1))
        frames = clip.frames(board.indices(count), Size(*(self._unit * squares for squares in grid)))
        tokens, digest = self._tokens(grid), f"{clip.attachment.digest} {grid}"
        pieces = [Media(tokens, f"{digest} {time}", pixels[None], (time,)) for time, pixels in frames]
        return frames_view(board, _INTRODUCTION, pieces, self.tokenizer)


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
