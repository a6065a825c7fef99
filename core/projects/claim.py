"""Tell other Mulls which embedder this one uses. Otherwise two would replace each other's vectors without end."""

from contextlib import suppress

from filelock import BaseFileLock, FileLock, Timeout

from core.system.paths import home, tag_of

WAIT_SECONDS = 0.02  # for another that only looks whether the lock is held


class EmbedderClaim:
    def __init__(self) -> None:
        self._held: dict[str, BaseFileLock] = {}

    def take(self, name: str) -> None:
        if name not in self._held:
            self.release()
            with suppress(Timeout):  # it is held by another that uses the same
                self._held = {name: _locked(name, 0)}

    def release(self) -> None:
        held, self._held = self._held, {}
        for lock in held.values():
            lock.release()

    def is_anothers(self, name: str) -> bool:
        try:
            if name not in self._held:
                _locked(name, WAIT_SECONDS).release()
        except Timeout:
            return True
        return False


def _locked(name: str, seconds: float) -> BaseFileLock:
    lock = FileLock(home() / "locks" / f"embedder-{tag_of(name)}", thread_local=False)
    lock.acquire(seconds)
    return lock
