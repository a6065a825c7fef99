"""Find speech with Silero's voice detector. Given silence, music or noise, Whisper would invent words."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch

from core.media.sound import RATE

BUFFER_SECONDS = 60  # of sound, looked at in one go
LONGEST_SECONDS = 28  # of one utterance, which must fit in Whisper's window
PAUSE_MILLISECONDS = 500  # so much silence ends an utterance
MARGIN_MILLISECONDS = 250  # kept on both sides of one
ALIKE = 0.5  # a correlation between two channels
LOUDNESS_SAMPLES = RATE // 10


@dataclass(frozen=True)
class Utterance:
    start: float  # on the player's clock
    samples: np.ndarray

    @property
    def seconds(self) -> float:
        return len(self.samples) / RATE

    @property
    def end(self) -> float:
        return self.start + self.seconds

    def cut(self, place: int) -> "tuple[Utterance, Utterance]":
        return Utterance(self.start, self.samples[:place]), Utterance(self.start + place / RATE, self.samples[place:])


class VoiceDetector:
    """It has a state, so each sound needs its own."""

    def __init__(self) -> None:
        threads = torch.get_num_threads()
        import silero_vad  # which sets PyTorch to one thread, for the whole process

        torch.set_num_threads(threads)
        with warnings.catch_warnings(action="ignore"):  # about TorchScript's future
            self._model = silero_vad.load_silero_vad()
        self._speech_in = silero_vad.get_speech_timestamps

    def utterances(self, pieces: Iterable[np.ndarray], start: float) -> Iterator[tuple[list[Utterance], float]]:
        """For each minute or so of stereo sound, yields its utterances and the time up to which they are complete."""
        buffer: list[np.ndarray] = []
        buffered = 0
        done = [0, 0]  # the samples of each voice in the buffer that have been dealt with
        for piece in chain(pieces, [None]):
            if piece is not None:
                buffer.append(piece)
                buffered += len(piece)
            if not buffered or (piece is not None and buffered < BUFFER_SECONDS * RATE):
                continue
            samples = np.concatenate(buffer)
            voices = voices_of(samples)
            done = done if len(voices) == 2 else [min(done)]
            found = []
            for number, voice in enumerate(voices):
                own = self._find(voice[done[number] :], start + done[number] / RATE)
                done[number] = len(samples) - (0 if piece is None else RATE)
                # What touches the buffer's end may go on, so it is looked at again with what follows.
                if piece is not None and own and own[-1].end - start > done[number] / RATE:
                    done[number] = max(round((own.pop().start - start) * RATE), RATE)
                found += own
            buffer = [samples[(cut := min(done)) :]]
            buffered = len(buffer[0])
            done = [done[0] - cut, done[-1] - cut]
            start += cut / RATE
            yield sorted(found, key=lambda utterance: utterance.start), start

    def _find(self, samples: np.ndarray, start: float) -> list[Utterance]:
        peak = float(np.abs(samples).max(initial=0))
        louder = samples * min(0.5 / max(peak, 1e-6), 30) if peak < 0.5 else samples  # it would miss a faint voice
        spans = self._speech_in(
            torch.from_numpy(louder),
            self._model,
            max_speech_duration_s=LONGEST_SECONDS,
            min_silence_duration_ms=PAUSE_MILLISECONDS,
            speech_pad_ms=MARGIN_MILLISECONDS,
        )
        return [Utterance(start + span["start"] / RATE, louder[span["start"] : span["end"]]) for span in spans]


def voices_of(stereo: np.ndarray) -> list[np.ndarray]:
    """Returns what is to be listened to: the mix, one channel, or each channel if they have nothing in common.

    A mix cancels a voice whose channels are in opposite phase, and buries one under the other channel's noise.
    """
    left, right = stereo.T
    if _correlation(left, right) > ALIKE:
        return [(left + right) / 2]
    frames = stereo[: len(stereo) // LOUDNESS_SAMPLES * LOUDNESS_SAMPLES].reshape(-1, LOUDNESS_SAMPLES, 2)
    power = np.square(frames).mean(1)
    loudness = np.log(power + 1e-5 * power.max(initial=0) + 1e-12)
    if not len(power) or _correlation(*(loudness - loudness.mean(0)).T) > ALIKE:
        return [np.ascontiguousarray(stereo[:, power.sum(0).argmax()])]
    return [np.ascontiguousarray(left), np.ascontiguousarray(right)]


def _correlation(these: np.ndarray, those: np.ndarray) -> float:
    scale = np.sqrt(np.square(these).sum() * np.square(those).sum())
    return float((these * those).sum() / scale) if scale else 0


def player_time(utterances: Sequence[Utterance], seconds: float, *, margin: float) -> float:
    """Returns the time on the player's clock of a time in the utterances, when they are joined without their gaps.

    A time near a joint could lie on either side. A positive margin takes the later side, and a negative the earlier.
    """
    for utterance in utterances:
        if seconds + margin <= utterance.seconds:
            return utterance.start + min(max(seconds, 0), utterance.seconds)
        seconds -= utterance.seconds
    return utterances[-1].end
