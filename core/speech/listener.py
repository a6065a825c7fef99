"""Listen to sounds in the background. Callers who want one sound share the work, which pauses when the last leaves."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from cachetools import LRUCache

from core.media.sound import open_sound
from core.request.attachment import Attachment
from core.request.errors import LoadError, MediaError, MemoryRanOutError, MullError, UnavailableError
from core.request.progress import Progress, Report
from core.request.speech import Hints, Line, Speech
from core.system.logs import log
from core.system.settings import ModelSettings

if TYPE_CHECKING:
    from core.speech.transcriber import Transcriber

MAX_HEARINGS = 256  # that are remembered
RETRY_SECONDS = 60  # a failure stands for so long, so that not every turn of a chat waits for a hub that is down


class _Unwanted(BaseException):
    """Ends work that nobody waits for. It is no `Exception`, so that nothing on its way takes it for a failure."""


class Hearing:
    """One sound, as far as it has been written down."""

    def __init__(self) -> None:
        self.progress = Progress("Listening")
        self.ended = threading.Event()
        self.speech: Speech | None = None  # once it has ended well
        self.error: MullError | None = None
        self.failed_at = 0.0
        self.lines: list[Line] = []
        self.words: list[Line] = []
        self.languages: list[str] = []  # of each window
        self.position = 0.0
        self.followers = 0
        self.has_worker = False

    @property
    def may_be_retried(self) -> bool:
        return self.error is not None and time.monotonic() - self.failed_at > RETRY_SECONDS


class Listener:
    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self._hearings = LRUCache[object, Hearing](MAX_HEARINGS)
        self._transcriber: Transcriber | None = None
        self._lock = threading.Lock()

    def ended(self, attachment: Attachment, owner: str, hints: Hints) -> Hearing | None:
        with self._lock:
            hearing = self._hearings.get(_key(attachment, owner, hints))
        return hearing if hearing and hearing.ended.is_set() and not hearing.may_be_retried else None

    @contextmanager
    def following(self, attachment: Attachment, owner: str, hints: Hints) -> Iterator[Hearing]:
        """Starts listening to the attachment's stretch, or goes on from where that paused. Owners share nothing."""
        key = _key(attachment, owner, hints)
        with self._lock:
            hearing = self._hearings.get(key)
            if hearing is None or hearing.may_be_retried:
                hearing = self._hearings[key] = Hearing()
            hearing.followers += 1
            if not hearing.has_worker and not hearing.ended.is_set():
                hearing.has_worker = True
                # On a thread of its own, the work's OpenMP threads end with it, and do not slow replies afterwards.
                worker = threading.Thread(target=self._work, args=(hearing, attachment, hints), name="listener")
                worker.start()
        try:
            yield hearing
        finally:
            with self._lock:
                hearing.followers -= 1

    def interrupt(self, reason: str) -> None:
        """Fails whoever waits. The work then ends by itself, since nobody follows it."""
        with self._lock:
            for key, hearing in list(self._hearings.items()):
                if not hearing.ended.is_set():
                    hearing.error = UnavailableError(reason)
                    hearing.ended.set()
                    del self._hearings[key]

    def _work(self, hearing: Hearing, attachment: Attachment, hints: Hints) -> None:
        def report(progress: Progress) -> None:
            hearing.progress = progress
            with self._lock:
                if not hearing.followers or not threading.main_thread().is_alive():
                    hearing.has_worker = False
                    raise _Unwanted

        try:
            self._write_down(hearing, attachment, hints, report)
        except _Unwanted:
            return
        except Exception as error:
            hearing.error = _explained(error, attachment.name)
            hearing.failed_at = time.monotonic()
        hearing.ended.set()

    def _write_down(self, hearing: Hearing, attachment: Attachment, hints: Hints, report: Report) -> None:
        from core.speech.transcriber import Transcriber  # it imports PyTorch

        with self._lock:
            self._transcriber = self._transcriber or Transcriber(self.settings)
        sound = open_sound(attachment)
        if sound is None:
            raise MediaError(f"The sound of {attachment.name} cannot be decoded: convert it to MP3 or AAC.")
        start, end = attachment.span or (0, sound.duration)
        end = min(end, sound.duration)
        for advance in self._transcriber.advances(sound, max(start, hearing.position), end, hints, report):
            hearing.lines += advance.lines
            hearing.words += advance.words
            hearing.languages += [advance.language] if advance.lines else []
            hearing.position = advance.position
            report(Progress(f"Listening to {attachment.name}", (advance.position - start) / max(end - start, 1e-3)))
        language = max(hearing.languages, key=hearing.languages.count, default=hints.language or "")
        lines, words = (tuple(sorted(said, key=lambda line: line.start)) for said in (hearing.lines, hearing.words))
        hearing.speech = Speech(lines, language, words=words)


def _key(attachment: Attachment, owner: str, hints: Hints) -> object:
    return attachment.digest, attachment.span, owner, hints


def _explained(error: Exception, name: str) -> MullError:
    if isinstance(error, LoadError):  # its message may name the server's paths
        log.warning(f"The speech model cannot be loaded. {error.with_advice}")
        advice = f"{error.with_advice} To use a folder, name it with --speech-model."
        return UnavailableError("The speech model could not be fetched or loaded: Mull's log says why.", advice=advice)
    if isinstance(error, MemoryError):
        return MemoryRanOutError()
    if isinstance(error, MullError):
        return error
    log.error("Listening failed", exc_info=error)
    return MullError(f"Listening to {name} failed ({type(error).__name__}): Mull's log has the details.")
