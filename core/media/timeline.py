"""When a video's frames are shown, and which of them to take."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from core.request.errors import RequestError
from core.request.groups import Detail
from core.request.request import Span

FPS = 2.0
MIN_FRAMES = 4
MAX_FRAMES = 768
NEAR = 1.0  # seconds; frames that are further apart do not show the same moment


@dataclass(frozen=True)
class Timeline:
    """If the last frame is held for long, `times` has one more entry, near the end, which stands for that frame too."""

    times: Sequence[float]  # seconds on a player's clock, rising
    duration: float
    steady: bool
    span: Span | None = None  # frames are taken only from here, and keep their times

    @classmethod
    def at_rate(cls, count: int, rate: float, start: float = 0) -> "Timeline":
        return cls((start + np.arange(count) / rate).tolist(), start + count / rate, steady=True)

    @classmethod
    def of(cls, times: Sequence[float], duration: float, rate: float) -> "Timeline":
        """Containers round times to milliseconds; if they follow `rate` that closely, the rate is the truth."""
        exact = cls.at_rate(len(times), rate, times[0])
        if np.abs(np.subtract(exact.times, times)).max() < 0.002 and abs(exact.duration - duration) < NEAR:
            return exact
        if duration - times[-1] > NEAR:
            times = [*times, duration - 0.1]
        return cls(times, duration, steady=False)

    def time_of(self, index: int) -> float:
        """A frame that was on screen before the span began is seen at the span's start."""
        return max(self.times[index], self.span[0]) if self.span else self.times[index]

    def within(self, span: Span) -> "Timeline":
        return replace(self, span=(span[0], min(span[1], self.duration)))

    @property
    def seconds(self) -> float:
        """The length of the span, or else of the whole."""
        start, end = self.span or (0, self.duration)
        return end - start

    @property
    def taken(self) -> range:
        """The frames of the span. One that was on screen before it counts only if it stays for a while."""
        start, end = self.span or (0, math.inf)
        first = max(bisect_right(self.times, start + 1e-6) - 1, 0)
        stop = max(bisect_left(self.times, end - 1e-6), first + 1)
        is_leaving = first + 1 < stop and self.times[first] < start - 1e-6 and self.times[first + 1] - start < NEAR
        return range(first + is_leaving, stop)

    def allowance(self, detail: Detail) -> int:
        """How many frames may be taken, before any token budget, if the clip has so many."""
        if detail.video_frames and detail.video_fps:
            raise RequestError("video_frames and video_fps both set the number of frames: give only one.")
        wanted = detail.video_frames or max(math.floor(self.seconds * (detail.video_fps or FPS)), MIN_FRAMES)
        return min(wanted, detail.video_max_frames or MAX_FRAMES)

    def count(self, detail: Detail) -> int:
        """How many frames to take, before any token budget."""
        return min(self.allowance(detail), len(self.taken))

    def spread(self, count: int) -> list[int]:
        """Indices of frames evenly spaced in time, from the first to the last. A frame that lingers comes once."""
        first = self.taken[0]
        last = self.taken[-1]
        if count >= len(self.taken):
            return list(self.taken)
        if self.steady:
            return [round(index) for index in np.linspace(first, last, count)]
        times = np.linspace(self.time_of(first), self.times[last], count)
        return sorted({bisect_right(self.times, time) - 1 for time in times})

    def paired(self, count: int, places: int) -> list[int]:
        """Indices of up to `count` frames in so many places, for a model that gives each two places one time.

        A frame with no other near it is paired with itself, so that it keeps its own time. If that makes too many
        pairs, the nearest frames share one.
        """
        indices = self.spread(count)
        gaps = np.diff([self.time_of(index) for index in indices]).round(3)
        for reach in np.unique([NEAR, *gaps[gaps > NEAR]]):
            pairs: list[int] = []
            for index, gap in zip(indices, [0, *gaps], strict=True):
                if len(pairs) % 2 and gap > reach:
                    pairs.append(pairs[-1])
                pairs.append(index)
            if len(pairs) <= places + places % 2:
                break
        return [*pairs, pairs[-1]] if len(pairs) % 2 else pairs


def time_label(seconds: float) -> str:
    """As Qwen3.5 was trained to read it, before a frame."""
    return f"<{seconds:.1f} seconds>"
