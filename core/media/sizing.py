"""Qwen's rules for the size at which pictures and frames are seen, and how a token budget bends them."""

import math
from dataclasses import dataclass

from core.media.pixels import Size
from core.request.groups import Detail

PAIR_FLOOR = 64  # tokens; frames are dropped before a pair shrinks below this
CPU_DETAIL, GPU_DETAIL = Detail(picture_tokens=384, video_tokens=1024), Detail(picture_tokens=2048, video_tokens=8192)


@dataclass(frozen=True)
class Sizing:
    """One token covers `unit` by `unit` pixels. Limits are areas: of a picture, and of all of a clip's frames."""

    unit: int = 32
    picture_area: tuple[int, int] = (65536, 16777216)
    clip_area: tuple[int, int] = (4096, 25165824)

    def tokens(self, size: Size) -> int:
        return size.width * size.height // self.unit**2

    def picture(self, size: Size, budget: int) -> Size:
        return self._within(self._fit(size, *self.picture_area), size, budget)

    def clip(self, size: Size, frames: int, budget: int, label_tokens: int) -> tuple[int, Size]:
        """How many of the frames to keep, and their size. Each pair costs its pixels and a label."""
        pairs = math.ceil(frames / 2)
        natural = self._pairs(size, pairs)
        if pairs * (self.tokens(natural) + label_tokens) <= budget:
            return frames, natural
        floor = min(PAIR_FLOOR, self.tokens(self._pairs(size, 1)))
        for kept in range(pairs, 0, -1):
            fitted = self._within(self._pairs(size, kept), size, max(budget // kept - label_tokens, 1))
            if self.tokens(fitted) >= floor and kept * (self.tokens(fitted) + label_tokens) <= budget:
                break
        return min(frames, 2 * kept), fitted

    def _pairs(self, size: Size, pairs: int) -> Size:
        if (scale := self.unit / min(size)) > 1:
            size = Size(int(size.width * scale), int(size.height * scale))
        return self._fit(size, *self.clip_area, frames=2 * pairs)

    def _fit(self, size: Size, least: int, most: int, frames: int = 1) -> Size:
        units = [round(side / self.unit) for side in size]
        area = frames * size.width * size.height
        rounded = frames * math.prod(units) * self.unit**2
        if rounded > most:
            units = [math.floor(side / math.sqrt(area / most) / self.unit) for side in size]
        elif rounded < least:
            units = [math.ceil(side * math.sqrt(least / area) / self.unit) for side in size]
        return Size(*(max(count, 1) * self.unit for count in units))

    def _within(self, natural: Size, original: Size, budget: int) -> Size:
        """The natural size if the budget allows it, else the largest that it does."""
        if self.tokens(natural) <= budget:
            return natural
        scale = math.sqrt(budget / (original.width * original.height))
        return Size(*(min(max(math.floor(side * scale + 1e-9), 1), budget) * self.unit for side in original))
