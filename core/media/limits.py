"""The most that one file may hold. A process has one set, which a public server tightens while it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class MediaLimits:
    picture_pixels: int = 260_000_000  # above a phone's 200 megapixels
    animation_pixels: int = 10_000_000_000  # over all frames, each of which must be decoded to reach the next
    frame_pixels: int = 70_000_000  # above 11K
    frames: int = 1_000_000  # over nine hours at 30 a second
    pages: int = 1000


PUBLIC = MediaLimits(70_000_000, 500_000_000, 9_000_000, 40_000, 50)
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
