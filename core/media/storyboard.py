"""What a model is shown of a clip: which frames, and the words that are said after each."""

import threading
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

import numpy as np
from cachetools import LRUCache, cached

from core.media.loader import Clip
from core.media.notation import clock_time
from core.media.pixels import Size
from core.media.video import Video
from core.request.groups import Detail
from core.request.request import Attachment
from core.request.speech import Line

LONGEST_UNSEEN = 10.0  # seconds. Whatever is shown for this long is found.
UNSEEN_SHARE = 1 / 60  # of a shorter video's length
MAX_SAMPLES = 1800
SAMPLE_SIZE = Size(64, 36)
CHANGED_CELL = 10  # of 255, in any colour. Less is noise.
CHANGED_PICTURE = 0.002  # of the cells: a few words on a slide, but not a pointer
RESTLESS = 50  # a cell that changes between all samples, as a speaker's corner does, counts this much less
TIME_WEIGHT = 0.15  # of the distance between two scenes, when they lie at the two ends of the video


@dataclass(frozen=True)
class Scenes:
    """Find where a long video's picture changes, so that its few frames in a prompt are spent there."""

    indices: Sequence[int]  # of each scene's first frame
    times: np.ndarray
    samples: np.ndarray  # [scenes, 3, cells]
    weights: np.ndarray  # [cells], adding up to 1

    def __len__(self) -> int:
        return len(self.indices)

    def max_distinct(self, count: int) -> list[int]:
        """Returns the frames of so many scenes. Each next one is the scene least like all that have been chosen."""
        if count >= len(self):
            return list(self.indices)
        chosen = [0]
        nearest = np.full(len(self), np.inf)
        while len(chosen) < count:
            nearest = np.minimum(nearest, self._distances(chosen[-1]))
            chosen.append(int(nearest.argmax()))
        return sorted(self.indices[scene] for scene in chosen)

    def _distances(self, scene: int) -> np.ndarray:
        differences = _differences(self.samples, self.samples[scene])
        how_widely = np.einsum("sc,c->s", differences > CHANGED_CELL, self.weights)
        how_much = np.einsum("sc,c->s", differences, self.weights) / 255
        apart = np.abs(self.times - self.times[scene]) / (self.times[-1] - self.times[0])
        return np.sqrt(how_widely) / 2 + how_much + TIME_WEIGHT * apart


def _differences(these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """Returns each cell's largest difference in any colour."""
    return (np.maximum(these, those) - np.minimum(these, those)).max(-2)


@cached(
    LRUCache(100_000_000, lambda scenes: scenes.samples.nbytes),
    key=lambda video: video.attachment.identity,
    condition=threading.Condition(),  # so a second caller waits for the scan that is under way
)
def scenes_of(video: Video) -> Scenes:
    seconds = video.timeline.seconds
    unseen = min(LONGEST_UNSEEN, seconds * UNSEEN_SHARE)
    step = min(max(seconds / MAX_SAMPLES, 0.5), LONGEST_UNSEEN / 2)
    skimmed = dict(video.skim(step, unseen, SAMPLE_SIZE))
    indices = sorted(skimmed)
    samples = np.array([skimmed[index].reshape(-1, 3).T for index in indices])

    changes = (_differences(samples[1:], samples[:-1]) > CHANGED_CELL).sum(0)
    weights = (1 / (1 + RESTLESS * changes / len(samples))).astype(np.float32)
    weights /= weights.sum()
    starts = [0]
    for number, sample in enumerate(samples):
        if weights[_differences(sample, samples[starts[-1]]) > CHANGED_CELL].sum() > CHANGED_PICTURE:
            starts.append(number)
    firsts = [indices[number] for number in starts]
    return Scenes(firsts, np.array([video.timeline.time_of(index) for index in firsts]), samples[starts], weights)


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
