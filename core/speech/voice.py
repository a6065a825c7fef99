"""Find speech with Silero's voice detector. Given silence, music or noise, Whisper would invent words."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from core.media.sound import RATE

BUFFER_SECONDS = 60  # of sound, looked at in one go
LONGEST_SECONDS = 28  # of one utterance, which must fit in Whisper's window
PAUSE_MILLISECONDS = 500  # so much silence ends an utterance
MARGIN_MILLISECONDS = 250  # kept on both sides of one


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
        """For each minute or so of the sound, yields its utterances and the time up to which they are complete."""
        buffer: list[np.ndarray] = []
        buffered = 0
        for piece in pieces:
            buffer.append(piece)
            buffered += len(piece)
            if buffered < BUFFER_SECONDS * RATE:
                continue
            samples = np.concatenate(buffer)
            found = self._find(samples, start)
            # What touches the buffer's end may go on, so it is looked at again with what follows.
            done = len(samples) - RATE
            if found and found[-1].end - start > done / RATE:
                done = max(round((found.pop().start - start) * RATE), RATE)
            buffer = [samples[done:]]
            buffered = len(buffer[0])
            start += done / RATE
            yield found, start
        if buffered:
            yield self._find(np.concatenate(buffer), start), start + buffered / RATE

    def _find(self, samples: np.ndarray, start: float) -> list[Utterance]:
        peak = float(np.abs(samples).max())
        louder = samples * min(0.5 / max(peak, 1e-6), 30) if peak < 0.5 else samples  # it would miss a faint voice
        spans = self._speech_in(
            torch.from_numpy(louder),
            self._model,
            max_speech_duration_s=LONGEST_SECONDS,
            min_silence_duration_ms=PAUSE_MILLISECONDS,
            speech_pad_ms=MARGIN_MILLISECONDS,
        )
        return [Utterance(start + span["start"] / RATE, louder[span["start"] : span["end"]]) for span in spans]


def player_time(utterances: Sequence[Utterance], seconds: float, *, margin: float) -> float:
    """Returns the time on the player's clock of a time in the utterances, when they are joined without their gaps.

    A time near a joint could lie on either side. A positive margin takes the later side, and a negative the earlier.
    """
    for utterance in utterances:
        if seconds + margin <= utterance.seconds:
            return utterance.start + min(max(seconds, 0), utterance.seconds)
        seconds -= utterance.seconds
    return utterances[-1].end
