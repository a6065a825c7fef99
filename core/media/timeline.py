"""When a video's frames are shown, and which of them to take."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from core.errors import RequestError
from core.request import Detail

FPS, MIN_FRAMES, MAX_FRAMES = 2.0, 4, 768


@dataclass(frozen=True)
class Timeline:
    times: Sequence[float]  # seconds from the first frame, rising
    duration: float
    steady: bool

    @classmethod
    def of(cls, times: Sequence[float], duration: float, rate: float) -> "Timeline":
        """Containers round times to milliseconds; if they follow `rate` that closely, the rate is the truth."""
        exact = np.arange(len(times)) / rate
        if np.abs(exact - times).max() < 0.002:
            return cls(exact.tolist(), len(times) / rate, steady=True)
        return cls(times, duration, steady=False)

    def count(self, detail: Detail) -> int:
        """How many frames to take, before any token budget."""
        if detail.video_frames and detail.video_fps:
            raise RequestError("video_frames and video_fps both set the number of frames: give only one.")
        wanted = detail.video_frames or max(math.floor(self.duration * (detail.video_fps or FPS)), MIN_FRAMES)
        return min(wanted, detail.video_max_frames or MAX_FRAMES, len(self.times))

    def spread(self, count: int) -> list[int]:
        """Indices of frames evenly spaced in time, from the first to the last. A frame that lingers comes once."""
        if self.steady or count == len(self.times):
            return [round(index) for index in np.linspace(0, len(self.times) - 1, count)]
        return sorted({bisect_right(self.times, time) - 1 for time in np.linspace(0, self.times[-1], count)})
