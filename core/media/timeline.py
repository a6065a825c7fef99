"""When a video's frames are shown, and which of them to take."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from core.attachment import Span
from core.errors import RequestError
from core.request import Detail

FPS, MIN_FRAMES, MAX_FRAMES = 2.0, 4, 768


@dataclass(frozen=True)
class Timeline:
    times: Sequence[float]  # seconds from the first frame, rising
    duration: float
    steady: bool
    span: Span | None = None  # frames are taken only from here, and keep their times

    @classmethod
    def of(cls, times: Sequence[float], duration: float, rate: float) -> "Timeline":
        """Containers round times to milliseconds; if they follow `rate` that closely, the rate is the truth."""
        exact = np.arange(len(times)) / rate
        if np.abs(exact - times).max() < 0.002:
            return cls(exact.tolist(), len(times) / rate, steady=True)
        return cls(times, duration, steady=False)

    def within(self, span: Span) -> "Timeline":
        return replace(self, span=(span[0], min(span[1], self.duration)))

    @property
    def _taken(self) -> range:
        """The frames that are on screen at some time in the span."""
        start, end = self.span or (0, math.inf)
        first = max(bisect_right(self.times, start + 1e-6) - 1, 0)
        return range(first, max(bisect_left(self.times, end - 1e-6), first + 1))

    def count(self, detail: Detail) -> int:
        """How many frames to take, before any token budget."""
        if detail.video_frames and detail.video_fps:
            raise RequestError("video_frames and video_fps both set the number of frames: give only one.")
        start, end = self.span or (0, self.duration)
        wanted = detail.video_frames or max(math.floor((end - start) * (detail.video_fps or FPS)), MIN_FRAMES)
        return min(wanted, detail.video_max_frames or MAX_FRAMES, len(self._taken))

    def spread(self, count: int) -> list[int]:
        """Indices of frames evenly spaced in time, from the first to the last. A frame that lingers comes once."""
        first, last = self._taken[0], self._taken[-1]
        if self.steady or count == len(self._taken):
            return [round(index) for index in np.linspace(first, last, count)]
        times = np.linspace(self.times[first], self.times[last], count)
        return sorted({bisect_right(self.times, time) - 1 for time in times})


def time_label(seconds: float) -> str:
    """As Qwen3.5 was trained to read it, before a frame."""
    return f"<{seconds:.1f} seconds>"
