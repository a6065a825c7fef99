"""How pictures enter another model's prompt: each through its own processor, scaled down until it fits the budget.

Few models take video, and no two alike, so a video is shown as pictures with their times.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from core.media.loader import Clip
from core.media.picture import Picture
from core.media.pixels import Size
from core.media.sizing import PAIR_FLOOR
from core.media.storyboard import Storyboard
from core.models.frames import FrameProcessor, frame_label, frames_view, picture_view
from core.prompt.segments import Media, Shot, View
from core.prompt.tokenizer import Tokenizer
from core.request.groups import Detail

TOKEN_AREA = 64 * 64  # no model spends fewer tokens on a picture, so more pixels than this for each are never seen
MIN_SIDE = 56
_NO_TILES = {"do_image_splitting": False, "crop_to_patches": False, "do_pan_and_scan": False}


@dataclass(frozen=True)
class _Setting:
    """One way to put a picture through the processor."""

    size: Size
    options: Mapping[str, Any]


class TransformersProcessor(FrameProcessor):
    def __init__(self, processor: Any, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, str(processor.image_token))
        self._processor = processor

    def _view_picture(self, picture: Picture, detail: Detail) -> View:
        budget = picture.budget(detail)
        pixels = picture.pixels(_within(picture.size, budget * TOKEN_AREA))
        setting, piece = self._fit(pixels, budget, picture.attachment.identity)
        return picture_view(picture, piece, budget, setting.size)

    def _view_clip(self, clip: Clip, detail: Detail) -> View:
        board = Storyboard.of(clip, detail)
        introduction = f"Here are frames from a video of {clip.timeline.duration:.0f} seconds."
        room = board.tokens - len(self.tokenizer.encode(introduction)) - 2
        label = len(self.tokenizer.encode(frame_label(clip.timeline.duration)))
        count = board.count
        allowance = max(room // count - label, PAIR_FLOOR)
        size = _within(clip.size, allowance * TOKEN_AREA)
        setting, sample = self._fit(next(clip.frames([0], size))[1], allowance, "")
        count = max(min(count, room // (len(sample.tokens) + label)), 1)
        pieces = [
            replace(self._process(pixels, setting, f"{clip.attachment.digest} {time}"), times=(time,))
            for time, pixels in clip.frames(board.indices(count), size)
        ]
        return frames_view(board, introduction, pieces, self.tokenizer)

    def _fit(self, pixels: np.ndarray, budget: int, source: str) -> tuple[_Setting, Media]:
        """The richest setting that fits the budget or, if none does, the richest of the cheapest."""
        best = None
        for setting in self._settings(Size(*pixels.shape[1::-1])):
            piece = self._process(pixels, setting, source)
            if best is None or len(piece.tokens) < len(best[1].tokens):
                best = setting, piece
            if len(piece.tokens) <= budget:
                break
        assert best
        return best

    def _settings(self, size: Size) -> Iterator[_Setting]:
        """From the processor's own way, through fewer tiles and none, to ever smaller pictures."""
        pictures = self._processor.image_processor
        if tile := (getattr(pictures, "max_image_size", None) or {}).get("longest_edge"):  # would enlarge to many tiles
            for tiles in range(min(max(round(max(size) / tile), 1), pictures.size["longest_edge"] // tile), 0, -1):
                yield _Setting(size, {"size": {"longest_edge": tiles * tile}})
            return
        yield _Setting(size, {})
        options = {name: value for name, value in _NO_TILES.items() if getattr(pictures, name, None)}
        while True:
            yield _Setting(size, options)
            if min(size := _within(size, 0.8 * size.width * size.height)) < MIN_SIDE:
                return

    def _process(self, pixels: np.ndarray, setting: _Setting, source: str) -> Media:
        picture = Image.fromarray(pixels).resize(setting.size)
        inputs = self._processor(
            text=self._placeholder,
            images=[picture],
            text_kwargs={"add_special_tokens": False, "return_tensors": "pt"},
            images_kwargs={**setting.options, "return_tensors": "pt"},
        )
        tensors = {k: v for k, v in inputs.items() if torch.is_tensor(v) and k not in ("input_ids", "attention_mask")}
        return Media(inputs["input_ids"][0].tolist(), f"{source} {setting}", tensors)

    def shot(self, piece: Media) -> Shot:
        """No frames, if the processor has cut the picture into patches in a way of its own."""
        values = piece.inputs.get("pixel_values")
        pictures = self._processor.image_processor
        if values is None or values.ndim < 4 or values.shape[-3] != 3:
            return Shot([], piece.times, len(piece.tokens))
        pixels = values.reshape(-1, *values.shape[-3:]).permute(0, 2, 3, 1).float().numpy()
        if getattr(pictures, "do_normalize", False):
            pixels = pixels * np.float32(pictures.image_std) + np.float32(pictures.image_mean)
        return Shot(list((pixels * 255).round().clip(0, 255).astype(np.uint8)), piece.times, len(piece.tokens))


def _within(size: Size, area: float) -> Size:
    scale = min(1, math.sqrt(area / (size.width * size.height)))
    return Size(*(max(1, int(side * scale)) for side in size))
