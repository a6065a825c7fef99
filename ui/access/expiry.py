"""Clears away what has been left for too long, such as a public server's visits and abandoned drafts."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from core.system.logs import log


@contextmanager
def expiring(seconds: float, erasers: Iterable[Callable[[float], object]]) -> Iterator[None]:
    """Each eraser is told, again and again, the time before which a thing is too old."""
    ended = threading.Event()

    def work() -> None:
        while True:
            for erase in erasers:
                try:
                    erase(time.time() - seconds)
                except Exception as error:
                    log.warning("What has expired could not be erased", exc_info=error)
            if ended.wait(min(seconds / 10, 30)):
                return

    (thread := threading.Thread(target=work, name="expiry", daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
