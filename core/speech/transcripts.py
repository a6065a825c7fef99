"""Give a message's clips and recordings their speech: from subtitles, from the cache, or by listening."""

import contextlib
import hashlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cachetools import LRUCache, cached
from pydantic import TypeAdapter, ValidationError

from core.media.documents import contents_of
from core.media.subtitles import belong_together, embedded_subtitles, is_speech, is_subtitles, read_subtitles
from core.request.attachment import Attachment
from core.request.errors import MediaError, SettingError
from core.request.progress import Report, silent
from core.request.speech import Hints, Speech
from core.speech.listener import Hearing, Listener
from core.system.paths import home, replacing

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
