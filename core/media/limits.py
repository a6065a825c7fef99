"""The most that one file may hold. A process has one set, which a public server tightens while it runs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class MediaLimits:
    picture_pixels: int = 260_000_000  # above a phone's 200 megapixels
    animation_pixels: int = 10_000_000_000  # over all frames, each of which must be decoded to reach the next
    frame_pixels: int = 70_000_000  # above 11K
    frames: int = 1_000_000  # over nine hours at 30 a second
    pages: int = 1000  # or slides
    sound_seconds: int = 12 * 3600
    unpacked_bytes: int = 300_000_000  # of a document
    markup_bytes: int = 20_000_000  # of a document. Slides and sheets may have twice as much.
    cells: int = 500_000
    optional_pictures: int = 10_000  # of one message's documents, beside their text


PUBLIC = MediaLimits(
    picture_pixels=70_000_000,
    animation_pixels=500_000_000,
    frame_pixels=9_000_000,
    frames=40_000,
    pages=50,
    sound_seconds=600,
    unpacked_bytes=100_000_000,
    markup_bytes=3_000_000,
    cells=50_000,
    optional_pictures=8,
)
_in_force = [MediaLimits()]


def limits() -> MediaLimits:
    return _in_force[-1]


@contextmanager
def limited_to(tighter: MediaLimits) -> Iterator[None]:
    _in_force.append(tighter)
    try:
        yield
    finally:
        _in_force.remove(tighter)


class PixelBudget:
    """The memory that decoding may take. All of a process's threads share it, so large files are decoded in turn."""

    def __init__(self, pixels: int) -> None:
        self._free = pixels
        self._largest_share = pixels * 3 // 4  # so that an ordinary photograph need not wait for a huge one
        self._changed = threading.Condition()

    @contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        """Wait until there is room for so many pixels. A thread must not ask for more while it holds some."""
        share = min(pixels, self._largest_share)
        with self._changed:
            self._changed.wait_for(lambda: self._free >= share)
            self._free -= share
        try:
            yield
        finally:
            with self._changed:
                self._free += share
                self._changed.notify_all()


DECODING = PixelBudget(160_000_000)
