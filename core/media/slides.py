"""A video that is sent as its frames, each a picture of its own."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from core.media.picture import Picture, open_picture
from core.media.pixels import Size
from core.media.timeline import Timeline
from core.request.attachment import Attachment
from core.request.errors import MediaError


@dataclass(frozen=True, kw_only=True)
class FrameList(Attachment):
    """It has no bytes of its own."""

    pictures: tuple[Attachment, ...]
    rate: float  # frames a second

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr((self.rate, [picture.digest for picture in self.pictures])).encode()).hexdigest()


@dataclass(frozen=True)
class Slides:
    attachment: FrameList
    size: Size  # of the first frame, to which the others are scaled
    timeline: Timeline
    notes: tuple[str, ...] = ()

    def frames(self, indices: Sequence[int], size: Size) -> Iterator[tuple[float, np.ndarray]]:
        for index in indices:
            yield self.timeline.time_of(index), _still(self.attachment.pictures[index]).pixels(size)


def open_slides(attachment: FrameList) -> Slides:
    timeline = Timeline.at_rate(len(attachment.pictures), attachment.rate)
    return Slides(attachment, _still(attachment.pictures[0]).size, timeline)


def _still(frame: Attachment) -> Picture:
    if not isinstance(picture := open_picture(frame), Picture):
        raise MediaError(f"{frame.name} is not a still picture: send each frame as a JPEG, PNG or WebP.")
    return picture
