"""The memory that decoding may take. All of a process's threads share it, so large files are decoded in turn."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class PixelBudget:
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
