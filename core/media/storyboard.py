"""What a model is shown of a clip: which frames, and the words that are said after each."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

from core.media.loader import Clip
from core.media.notation import clock_time
from core.media.scenes import Scenes, scenes_of
from core.media.video import Video
from core.request.attachment import Attachment
from core.request.groups import Detail
from core.request.speech import Line

LONG_SECONDS = 120  # a longer video is shown by its scenes
MAX_READINGS = 12
READING_CHARACTERS = 400
SUMMARISED = (
    "The exact words did not fit, so each line above sums up a passage, and has its time. "
    "A summary must draw evenly on the beginning, the middle and the end. "
    "Begin each point with only the time at which its line starts, in the form [m:ss], copied exactly."
)


@dataclass(frozen=True)
class Storyboard:
    clip: Clip
    scenes: Scenes | None  # without them, frames are evenly spaced
    count: int  # of frames, before the token budget
    tokens: int  # that budget

    @classmethod
    def of(cls, clip: Clip, detail: Detail, usual_fps: float | None = None) -> "Storyboard":
        """A request that names a number of frames or a rate gets just that, however long the video is."""
        assert detail.video_tokens
        is_named = detail.video_frames or detail.video_fps
        count = clip.timeline.count(detail if is_named else detail.over(Detail(video_fps=usual_fps)))
        if is_named or not is_long(clip):
            return cls(clip, None, count, detail.video_tokens)
        scenes = scenes_of(clip)
        as_pictures = len(scenes) * max(detail.picture_tokens or detail.video_tokens, 256)
        return cls(clip, scenes, min(count, len(scenes)), min(detail.video_tokens, as_pictures))

    def indices(self, count: int) -> list[int]:
        return self.scenes.max_distinct(count) if self.scenes else self.clip.timeline.spread(count)

    def notes(self, shown: int) -> tuple[str, ...]:
        if not self.scenes or shown == len(self.scenes):
            return self.clip.notes
        return (
            *self.clip.notes,
            f"The model sees the {shown} most distinct of {len(self.scenes):,} scenes in {self.clip.attachment.name}. "
            "For more, raise Detail or choose a stretch.",
        )

    def words_after(self, times: Sequence[float]) -> list[str]:
        """For each frame's time, returns the lines that begin before the next frame. They are not escaped.

        After the last comes word of what is left out.
        """
        attachment = self.clip.attachment
        said: list[list[Line]] = [[] for _ in times]
        for line in lines_of(attachment):
            said[max(bisect_right(times, line.start) - 1, 0)].append(line)
        words = [f"\nSpeech:\n{transcript(lines)}\n" if lines else "" for lines in said]
        notes = list(self.clip.notes)
        if self.scenes and len(times) < len(self.scenes):
            notes.append(f"Of its {len(self.scenes):,} scenes, only these {len(times)} are shown.")
        if closing := readings_of(attachment) + left_out_of(attachment, notes):
            words[-1] += f"\n{closing}"
        return words


def is_long(clip: Clip) -> TypeGuard[Video]:
    return isinstance(clip, Video) and clip.timeline.seconds > LONG_SECONDS


def lines_of(attachment: Attachment) -> list[Line]:
    """Returns what is said within the attachment's stretch, with the user's corrections."""
    lines = attachment.speech.corrected(attachment.corrections or ()).lines if attachment.speech else ()
    return _within(lines, attachment)


def readings_of(attachment: Attachment) -> str:
    """A drone writes one for each frame, so only a few are taken."""
    if not (readings := _within(attachment.readings, attachment)):
        return ""
    places = sorted({round(step * (len(readings) - 1) / (MAX_READINGS - 1)) for step in range(MAX_READINGS)})
    taken = [replace(readings[place], text=readings[place].text[:READING_CHARACTERS]) for place in places]
    return f"Subtitles that are not speech, {len(taken)} of {len(readings):,}:\n{transcript(taken)}\n"


def left_out_of(attachment: Attachment, notes: Sequence[str]) -> str:
    """Returns the notes on a clip or a recording, as the model is told them."""
    notes = [*notes, SUMMARISED] if attachment.speech and attachment.speech.is_summary else notes
    return f"({' '.join(notes)})\n" if notes else ""


def _within(lines: Sequence[Line], attachment: Attachment) -> list[Line]:
    start, end = attachment.span or (0, float("inf"))
    return [line for line in lines if line.start < end and (line.end > start or line.start >= start)]


def transcript(lines: Sequence[Line]) -> str:
    return "\n".join(f"[{clock_time(line.start)}] {line.text}" for line in lines)
