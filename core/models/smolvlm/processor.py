"""How pictures and videos enter a SmolVLM2 prompt: a picture as square tiles and an overview, a frame as one tile."""

import math
from collections.abc import Sequence
from datetime import timedelta

import numpy as np
from num2words import num2words
from PIL import Image

from core.media.loader import Clip, open_media
from core.media.picture import Picture
from core.media.pixels import Size, at_most
from core.media.storyboard import Storyboard
from core.models.frames import FrameProcessor, frame_label, frames_view, picture_view
from core.models.smolvlm.config import SiglipConfig
from core.prompt.segments import Media, Shot, View
from core.prompt.tokenizer import Tokenizer
from core.request.attachment import Attachment
from core.request.errors import LoadError
from core.request.groups import Detail

PAD = "<image>"
AROUND = "<fake_token_around_image>"
OVERVIEW = "<global-img>"
FPS = 1  # as the model was trained


class SmolVlmProcessor(FrameProcessor):
    def __init__(self, tokenizer: Tokenizer, config: SiglipConfig) -> None:
        if any(tokenizer.id_of(token) is None for token in (PAD, AROUND)):
            raise LoadError("The tokenizer has no tokens for pictures: use files that belong to one model.")
        super().__init__(tokenizer, PAD)
        self._config = config

    def view(self, attachment: Attachment, detail: Detail) -> View:
        media = open_media(attachment)
        return self._view_picture(media, detail) if isinstance(media, Picture) else self._view_clip(media, detail)

    def shot(self, piece: Media) -> Shot:
        return Shot(list(piece.inputs), piece.times, len(piece.tokens))

    def _view_picture(self, picture: Picture, detail: Detail) -> View:
        side = self._config.image_size
        budget = picture.budget(detail)
        across = self._tiles_across(picture.size, budget)
        scaled = _with_longer_side(picture.size, across * side)
        grid = self._grid(scaled)
        image = Image.fromarray(picture.pixels(at_most(picture.size, 2 * across * side)))
        image = _resized(_resized(image, scaled), Size(grid.width * side, grid.height * side))
        tiles = [_resized(image, Size(side, side))]
        if across > 1:
            corners = [(x * side, y * side) for y in range(grid.height) for x in range(grid.width)]
            tiles = [*(image.crop((x, y, x + side, y + side)) for x, y in corners), *tiles]
        piece = Media(self._tokens(grid), f"{picture.attachment.identity} {grid}", np.array(tiles))
        return picture_view(picture, piece, budget, scaled)

    def _tiles_across(self, size: Size, budget: int) -> int:
        """The model's own number if the budget allows it. Otherwise as many as fit and the picture has pixels for."""
        side = self._config.image_size
        most = self._config.tiles_across
        for across in (most, *range(min(math.ceil(max(size) / side), most), 1, -1)):
            if len(self._tokens(self._grid(_with_longer_side(size, across * side)))) <= budget:
                return across
        return 1

    def _grid(self, size: Size) -> Size:
        """The tiles that cover a picture of this size."""
        return Size(*(math.ceil(length / self._config.image_size) for length in size))

    def _tokens(self, grid: Size) -> Sequence[int]:
        pads = PAD * self._config.tile_tokens
        text = ""
        if grid != (1, 1):
            for row in range(1, grid.height + 1):
                text += "".join(f"{AROUND}<row_{row}_col_{column}>{pads}" for column in range(1, grid.width + 1)) + "\n"
            text += "\n"
        return self.tokenizer.encode(f"{text}{AROUND}{OVERVIEW}{pads}{AROUND}")

    def _view_clip(self, clip: Clip, detail: Detail) -> View:
        board = Storyboard.of(clip, detail, FPS)
        timeline = clip.timeline
        side = self._config.image_size
        tokens = self._tokens(Size(1, 1))
        room = board.tokens - len(self.tokenizer.encode(_introduction(board.count, timeline.duration) + "\n\n"))
        each = len(tokens) + len(self.tokenizer.encode(frame_label(timeline.duration)))
        indices = board.indices(max(min(board.count, room // each), 1))
        pieces = []
        for time, pixels in clip.frames(indices, at_most(clip.size, 2 * side)):
            tile = _resized(Image.fromarray(pixels), Size(side, side))
            pieces.append(Media(tokens, f"{clip.attachment.digest} {time}", np.array([tile]), (time,)))
        introduction = _introduction(len(pieces), timeline.duration)
        return frames_view(board, introduction, pieces, self.tokenizer)


def _introduction(frames: int, seconds: float) -> str:
    """In the words that the model was trained on."""
    length = timedelta(seconds=int(seconds))
    return f"You are provided the following series of {num2words(frames)} frames from a {length} [H:MM:SS] video.\n"


def _with_longer_side(size: Size, longer: int) -> Size:
    """The shorter side is rounded up to an even number, as the model's own processor does."""
    shorter = max(longer * min(size) // max(size), 1)
    shorter = min(shorter + shorter % 2, longer)
    return Size(longer, shorter) if size.width >= size.height else Size(shorter, longer)


def _resized(image: Image.Image, size: Size) -> Image.Image:
    return image.resize(size, Image.Resampling.LANCZOS)
