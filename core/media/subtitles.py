"""Subtitles, from a clip's own track or from a file beside it. If they are speech, they take the place of listening."""

import contextlib
import html
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath

import av
import pysubs2
from av.stream import Disposition
from av.subtitles.subtitle import AssSubtitle

from core.media.containers import open_container, packets_of, start_of
from core.media.text import read_text
from core.request.errors import MediaError
from core.request.request import Attachment
from core.request.speech import Line, Speech

SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")
MAX_LINES = 100_000
_TEXT_CODECS = ("subrip", "srt", "ass", "ssa", "mov_text", "webvtt", "text")  # the others are pictures of text
# In a VTT. pysubs2 would take either for the end of the cue before it.
_NAME_OR_NOTE = re.compile(r"(?m)(?<=\n\n)(?:NOTE\b.*(?:\n.+)*|.+(?=\n.*-->))\n")
_VOICE = re.compile(r"<v(?:\.[\w.-]+)? ([^<>\n]{1,100})>")  # names the speaker
_DESCRIPTION = re.compile(r"\[[^\[\]\d]*\]|\([^()\d]*\)")  # such as [Music]


def is_subtitles(name: str) -> bool:
    return PurePath(name).suffix.lower() in SUFFIXES


def belong_together(subtitles: str, clip: str) -> bool:
    """Whether the names match, as `talk.srt` and `talk.en.vtt` do with `talk.mp4`."""
    return subtitles.casefold().startswith(f"{PurePath(clip).stem.casefold()}.")


def is_speech(subtitles: Speech) -> bool:
    """Cameras and drones write their readings as subtitles, which differ from each other only in their figures."""
    texts = [line.text for line in subtitles.lines[:1000]]
    words = "".join(_DESCRIPTION.sub("", text) for text in texts)
    letters, digits = (sum(map(kind, words)) for kind in (str.isalpha, str.isdigit))
    forms = {re.sub(r"[-+\d.,]+", "", text) for text in texts}
    is_one_form = len(forms) <= max(len(texts) // 10, 1) and digits > 0.15 * letters and digits >= 8 * len(texts)
    return letters > 0 and not is_one_form


def read_subtitles(attachment: Attachment) -> Speech:
    text, _ = read_text(attachment)
    lines = []
    with contextlib.suppress(pysubs2.Pysubs2Error, ValueError, IndexError, TypeError):
        kind = "vtt" if text.lstrip().startswith("WEBVTT") else "ass" if "[events]" in text.lower() else "srt"
        cues = pysubs2.SSAFile.from_string(_prepared(text, kind), kind)
        lines = [Line(cue.start / 1000, cue.end / 1000, _words_of(cue)) for cue in cues if cue.is_text]
    if not (speech := _as_speech(lines)).lines:
        raise MediaError(f"{attachment.name} has no subtitles with times: save it as SRT or VTT, or leave it out.")
    return speech


def _prepared(text: str, kind: str) -> str:
    """Rewrites what pysubs2 would drop. Entities are turned back in `_as_speech`."""
    if kind == "ass":
        return text
    if kind == "vtt":
        text = _VOICE.sub(r"\1: ", _NAME_OR_NOTE.sub("", text))
    text = re.sub(r"\{(?!\\|[a-zA-Z]:)", "&#123;", text)  # braces hold a style only if they begin like one
    # It takes a last line of digits for the next cue's number. An empty tag keeps a line that is right after words.
    return re.sub(r"(?m)(?<=[^\n]\n)(\d+) *$(?!\n.*-->)", r"\1<i></i>", text)


def _words_of(cue: pysubs2.SSAEvent) -> str:
    return f"{cue.name}: {cue.plaintext}" if cue.name.strip() and cue.plaintext.strip() else cue.plaintext


def embedded_subtitles(attachment: Attachment) -> Speech | None:
    """Of the main track that is text. A forced track has only the lines in another language, and is passed over."""
    lines = []
    with contextlib.suppress(av.FFmpegError, OSError), open_container(attachment) as container:
        tracks = [
            track
            for track in container.streams.subtitles
            if track.codec_context and track.name in _TEXT_CODECS and not track.disposition & Disposition.forced
        ]
        if not tracks:
            return None
        track = max(tracks, key=lambda track: bool(track.disposition & Disposition.default))
        unit = float(track.time_base or 0)
        for packet in packets_of(container, track):
            start = max((packet.pts or 0) * unit - start_of(container), 0)
            texts = [cue.dialogue.decode(errors="replace") for cue in packet.decode() if isinstance(cue, AssSubtitle)]
            lines.append(Line(start, start + (packet.duration or 0) * unit, "\n".join(texts)))
            if len(lines) > MAX_LINES:
                raise MediaError(f"{attachment.name} has over {MAX_LINES:,} subtitles: cut out the part that matters.")
    speech = _as_speech(lines)
    return speech if speech.lines else None


def _as_speech(cues: Iterable[Line]) -> Speech:
    """Captions that roll upwards repeat the last cue's bottom row, which is taken once."""
    lines: list[Line] = []
    shown: Sequence[str] = ()
    shown_until = 0.0
    for cue in sorted(cues, key=lambda cue: cue.start):
        rows = [" ".join(row.split()) for row in html.unescape(re.sub(r"<[\d:.]+>", "", cue.text)).splitlines()]
        rows = [row for row in rows if row]
        rolls = rows[:1] == shown[-1:] and cue.start <= shown_until and (len(rows) > 1 or len(shown) > 1)
        if text := " ".join(rows[1:] if rolls else rows):
            lines.append(Line(cue.start, cue.end, text))
        shown = rows
        shown_until = cue.end
    return Speech(tuple(lines), from_subtitles=True)


def write_subtitles(speech: Speech, kind: str) -> str:
    """`kind` is `srt` or `vtt`."""
    cues = pysubs2.SSAFile()
    for line in speech.lines:
        text = html.escape(line.text, quote=False) if kind == "vtt" else line.text
        cues.append(pysubs2.SSAEvent(round(line.start * 1000), round(line.end * 1000), text))
    return cues.to_string(kind)
