"""What a model is shown of a clip: which frames, and the words that are said after each."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

from core.media.loader import Clip
from core.media.notation import clock_time
from core.media.scenes import Scenes, scenes_of
from core.media.video import Video
from core.request.attachment import Attachment
from core.request.groups import Detail
from core.request.speech import Line

LONG_SECONDS = 120  # a longer video is shown by its scenes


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
        return self.scenes.most_distinct(count) if self.scenes else self.clip.timeline.spread(count)

    def notes(self, shown: int) -> tuple[str, ...]:
        if not self.scenes or shown == len(self.scenes):
            return self.clip.notes
        return (
            *self.clip.notes,
            f"The model sees the {shown} most distinct of {len(self.scenes):,} scenes in {self.clip.attachment.name}. "
            "For more, raise Detail or choose a stretch.",
        )

    def words_after(self, times: Sequence[float]) -> list[str]:
        """For each frame's time, returns the lines that begin before the next frame. They are not shielded."""
        said: list[list[Line]] = [[] for _ in times]
        for line in lines_of(self.clip.attachment):
            said[max(bisect_right(times, line.start) - 1, 0)].append(line)
        return [f"\nSpeech:\n{transcript(lines)}\n" if lines else "" for lines in said]


def is_long(clip: Clip) -> TypeGuard[Video]:
    return isinstance(clip, Video) and clip.timeline.seconds > LONG_SECONDS


def lines_of(attachment: Attachment) -> list[Line]:
    """Returns what is said within the attachment's stretch."""
    lines = attachment.speech.lines if attachment.speech else ()
    start, end = attachment.span or (0, float("inf"))
    return [line for line in lines if line.start < end and (line.end > start or line.start >= start)]


def transcript(lines: Sequence[Line]) -> str:
    return "\n".join(f"[{clock_time(line.start)}] {line.text}" for line in lines)
