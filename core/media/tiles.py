"""Cut a very tall or wide picture, such as a long screenshot, into tiles whose text can still be read."""

import math

from core.media.picture import is_strip
from core.media.pixels import Size
from core.request.attachment import Region

MIN_LENGTH = 800  # pixels along the picture, so that a narrow one does not become many small tiles
OVERLAP = 64  # so that a line of text that one tile cuts through is whole in the next
MAX_TILES = 24


def tiles_of(size: Size, within: Region | None = None) -> list[Region]:
    """Returns nearly square tiles in reading order, or none for a picture of a usual shape."""
    if not is_strip(size):
        return []
    length = max(size)
    count = min(math.ceil((length - OVERLAP) / (max(min(size), MIN_LENGTH) - OVERLAP)), MAX_TILES)
    cuts = [round(number * (length - OVERLAP) / count) for number in range(count + 1)]
    left, top, right, bottom = within or (0, 0, *size)
    if size.height > size.width:
        return [(left, top + cuts[n], right, top + cuts[n + 1] + OVERLAP) for n in range(count)]
    return [(left + cuts[n], top, left + cuts[n + 1] + OVERLAP, bottom) for n in range(count)]
