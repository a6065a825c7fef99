"""Find where a long video's picture changes, so that its few frames in a prompt are spent there."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from cachetools import LRUCache, cached

from core.media.pixels import Size
from core.media.video import Video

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
