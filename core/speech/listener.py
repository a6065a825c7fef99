"""Listen to sounds in the background. Callers who want one sound share the work, which pauses when the last leaves."""

import contextlib
import hashlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from cachetools import LRUCache, cached
from pydantic import TypeAdapter, ValidationError

from core.media.documents import contents_of
from core.media.sound import open_sound
from core.media.subtitles import belong_together, embedded_subtitles, is_speech, is_subtitles, read_subtitles
from core.request.errors import LoadError, MediaError, MemoryRanOutError, MullError, SettingError, UnavailableError
from core.request.events import Progress, Report, silent
from core.request.request import Attachment
from core.request.speech import Hints, Line, Speech
from core.system.logs import log
from core.system.paths import home, replacing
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
        self.followers: list[Attachment] = []  # each one's copy of the file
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
            hearing.followers.append(attachment)
            if not hearing.has_worker and not hearing.ended.is_set():
                hearing.has_worker = True
                # On a thread of its own, the work's OpenMP threads end with it, and do not slow replies afterwards.
                worker = threading.Thread(target=self._work, args=(hearing, attachment, hints), name="listener")
                worker.start()
        try:
            yield hearing
        finally:
            with self._lock:
                hearing.followers.remove(attachment)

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

        while not hearing.ended.is_set():
            try:
                self._write_down(hearing, attachment, hints, report)
                hearing.ended.set()
            except _Unwanted:
                return
            except Exception as error:
                with self._lock:
                    has_gone = not _is_there(attachment)  # as a draft's file has, once it is sent
                    if has_gone and (other := next(filter(_is_there, hearing.followers), None)):
                        attachment = other
                    else:
                        hearing.error = _explained(error, attachment.name)
                        hearing.failed_at = -math.inf if has_gone else time.monotonic()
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


def _is_there(attachment: Attachment) -> bool:
    return isinstance(attachment.source, bytes) or os.path.exists(attachment.source)  # noqa: PTH110 (Path may raise)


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


REPORT_SECONDS = 0.2
_STORED = TypeAdapter(Speech)
_embedded = cached(LRUCache(32), key=lambda clip: clip.digest, lock=threading.Lock())(embedded_subtitles)


def in_home(attachment: Attachment) -> Path:
    """Where the commands keep a file's transcripts."""
    return home() / "transcripts" / attachment.digest


@dataclass(frozen=True)
class Transcripts:
    listener: Listener
    owner: str = ""
    hears_clips: bool = True
    """A recording is always listened to, since it has nothing else."""
    folder_for: Callable[[Attachment], Path | None] = lambda _: None
    """Says where a file's transcripts are kept on disk. Without a folder, they are only in memory."""
    hints: Hints = field(default_factory=Hints)

    def known(self, files: Sequence[Attachment]) -> list[Attachment]:
        """Returns the files with the speech that can be had at once. A clip's subtitles become its speech."""
        return [self.known_of(file, files) for file in files if not clip_for(file, files)]

    def known_of(self, file: Attachment, beside: Sequence[Attachment]) -> Attachment:
        """The same for one file, among the others of its message."""
        subtitles = _subtitles_for(file, beside) if _is_timed(file) else None
        cues = read_subtitles(subtitles) if subtitles else _embedded(file) if self.lacks_speech(file) else None
        if cues and is_speech(cues):
            return file.but(speech=cues)
        file = file.but(readings=cues.lines) if cues else file
        return file.but(speech=self._known(file)) if self.lacks_speech(file) else file

    def heard(self, files: Sequence[Attachment], report: Report = silent) -> list[Attachment]:
        """The same, and listens to the rest. To stop that, `report` may raise."""
        known = self.known(files)
        return [file.but(speech=self.listen(file, report)) if self.lacks_speech(file) else file for file in known]

    def lacks_speech(self, file: Attachment) -> bool:
        if file.speech is not None:
            return False
        contents = contents_of(file)
        return contents.kind == "sound" or (contents.kind == "clip" and self.hears_clips and file.form != "pictures")

    def listen(self, file: Attachment, report: Report = silent, *, or_note: bool = True) -> Speech:
        """Without `or_note`, a clip that cannot be heard raises too, as a recording does."""
        with self.following(file) as hearing:
            while not hearing.ended.wait(REPORT_SECONDS):
                report(hearing.progress)
        if hearing.error and not or_note:
            raise hearing.error
        return self._outcome(hearing, file)

    def following(self, file: Attachment) -> contextlib.AbstractContextManager[Hearing]:
        return self.listener.following(file, self.owner, self._hints)

    @property
    def _hints(self) -> Hints:
        return replace(self.hints, language=self.hints.language or self.listener.settings.speech_language)

    def _known(self, file: Attachment) -> Speech | None:
        if not contents_of(file).has_sound:
            return Speech()
        for stretch in (file.but(span=None), file):
            if (path := self._path(stretch)) is not None:
                with contextlib.suppress(OSError, ValidationError):
                    return _STORED.validate_json(path.read_bytes())
            hearing = self.listener.ended(stretch, self.owner, self._hints)
            if hearing and (hearing.speech or stretch.span == file.span):
                return self._outcome(hearing, stretch)
        return None

    def _outcome(self, hearing: Hearing, file: Attachment) -> Speech:
        """A clip that cannot be heard can still be seen, so that is only noted."""
        if hearing.error:
            if contents_of(file).kind == "sound" or isinstance(hearing.error, SettingError):
                raise hearing.error
            return Speech(problem=str(hearing.error))
        assert hearing.speech
        if path := self._path(file):
            with contextlib.suppress(OSError):  # it would only have saved time
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with replacing(path) as partial:
                    partial.write_bytes(_STORED.dump_json(hearing.speech))
        return hearing.speech

    def _path(self, file: Attachment) -> Path | None:
        folder = self.folder_for(file)
        made_by = repr((self.listener.settings.speech_model, file.span, self.owner, self._hints))
        made_by += " translated" * self.hints.translates + " with words" * self.hints.times_words
        return folder / f"speech-{hashlib.sha256(made_by.encode()).hexdigest()[:16]}.json" if folder else None


def clip_for(subtitles: Attachment, files: Sequence[Attachment]) -> Attachment | None:
    """Returns the clip or recording among the files that takes this one as its subtitles. Others stay text files."""
    if not is_subtitles(subtitles.name):
        return None
    return next((file for file in files if _is_timed(file) and _subtitles_for(file, files) == subtitles), None)


def _subtitles_for(clip: Attachment, files: Sequence[Attachment]) -> Attachment | None:
    """They are named like the clip, or else are the only ones beside the only clip."""
    subtitles = [file for file in files if is_subtitles(file.name)]
    if named_alike := [file for file in subtitles if belong_together(file.name, clip.name)]:
        return named_alike[0]
    if len(subtitles) == 1 and all(file.name == clip.name for file in files if _is_timed(file)):
        return subtitles[0]
    return None


def _is_timed(file: Attachment) -> bool:
    try:
        return not is_subtitles(file.name) and contents_of(file).kind in ("clip", "sound")
    except MediaError:  # which is told when the file is used
        return False
