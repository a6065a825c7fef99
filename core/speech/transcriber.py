"""Write down a whole sound, a window at a time. Importing this imports PyTorch."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from core.kernels.threads import dismiss_threads, turn_at_kernels, use_threads
from core.kernels.twins import TorchBackend
from core.media.sound import RATE, Sound
from core.models.locate import locate
from core.models.native.backends import backend_for, fault_note
from core.models.placement import CPU
from core.models.whisper.decoding import Window, WindowDecoder
from core.models.whisper.model import WEIGHT_KINDS, WINDOW_SECONDS, Whisper
from core.request.errors import LoadError
from core.request.progress import Progress, Report
from core.request.speech import Hints, Line
from core.speech.voice import Utterance, VoiceDetector, player_time
from core.system.logs import log
from core.system.settings import ModelSettings
from core.weights.folder import Folder

JOINT_SECONDS = 0.5  # by so much Whisper's times may be off, around the joint of two utterances
SLOW_BYTES = 9  # of text in a second of slow speech, in any script
SKIPPED_SECONDS = 4
ORPHAN_WORDS = 3
UNWRITTEN_SECONDS = 1.5  # if more than this follows a window's last line, Whisper has stopped early


@dataclass(frozen=True)
class Advance:
    lines: Sequence[Line]
    language: str
    position: float  # all that is said before this time has been written down


class Transcriber:
    """It runs on the CPU. The model is loaded when there is first a voice, so a silent clip downloads nothing."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._decoder: WindowDecoder | None = None
        self._lock = threading.Lock()  # so that many sounds take no more memory or cores than one

    def advances(self, sound: Sound, start: float, end: float, hints: Hints, report: Report) -> Iterator[Advance]:
        use_threads(self._settings.threads)
        waiting: list[Utterance] = []
        for found, position in VoiceDetector().utterances(sound.samples(start, end), start):
            for utterance in found:
                if sum(other.seconds for other in waiting) + utterance.seconds > WINDOW_SECONDS:
                    yield self._write_down(waiting, hints, report)
                    waiting = []
                waiting.append(utterance)
            yield Advance([], "", waiting[0].start if waiting else position)
        if waiting:
            yield self._write_down(waiting, hints, report)

    def _write_down(self, utterances: Sequence[Utterance], hints: Hints, report: Report) -> Advance:
        window = self._all_lines(np.concatenate([utterance.samples for utterance in utterances]), hints, report)
        lines = []
        for line in window.lines:
            start = player_time(utterances, line.start, margin=JOINT_SECONDS)
            end = player_time(utterances, line.end, margin=-JOINT_SECONDS)
            lines.append(Line(round(start, 2), round(max(start, end), 2), line.text))
        return Advance(_without_orphans(lines), window.language, utterances[-1].end)

    def _all_lines(self, samples: np.ndarray, hints: Hints, report: Report) -> Window:
        """Whisper sometimes skips sentences, or stops early. These samples are all speech, so either can be told."""
        with self._lock:
            decoder = self._loaded(report)
            decoder.check(hints)
            with turn_at_kernels(), torch.inference_mode():
                window = decoder.decode(samples, hints)
            dismiss_threads()
        seconds = len(samples) / RATE
        if seconds > 2 * SKIPPED_SECONDS and _has_skipped(window.lines):
            cut = _quietest(samples)
            window = self._all_lines(samples[:cut], hints, report)
        elif window.lines and seconds - window.lines[-1].end > UNWRITTEN_SECONDS:
            cut = round(max(window.lines[-1].end, 1) * RATE)
        else:
            return window
        rest = self._all_lines(samples[cut:], hints, report).lines
        later = [Line(line.start + cut / RATE, line.end + cut / RATE, line.text) for line in rest]
        return Window([*window.lines, *later], window.language)

    def _loaded(self, report: Report) -> WindowDecoder:
        if self._decoder is None:
            self._decoder = _load(self._settings.speech_model, report)
        return self._decoder


def _without_orphans(lines: Sequence[Line]) -> list[Line]:
    """Whisper breaks lines as subtitles do, and often leaves a sentence's last word alone."""
    joined: list[Line] = []
    for line in lines:
        last = joined[-1] if joined else None
        if last and last.text[-1].isalnum() and line.text[0].islower() and len(line.text.split()) <= ORPHAN_WORDS:
            joined[-1] = Line(last.start, line.end, f"{last.text} {line.text}")
        else:
            joined.append(line)
    return joined


def _has_skipped(lines: Sequence[Line]) -> bool:
    """Whether there is far more time between two lines' starts than it takes to say the first."""
    if not lines:
        return True
    ends = [*(line.start for line in lines[1:]), lines[-1].end]
    spare = (end - line.start - len(line.text.encode()) / SLOW_BYTES for line, end in zip(lines, ends, strict=True))
    return max(spare) > SKIPPED_SECONDS


def _quietest(samples: np.ndarray) -> int:
    """Returns a place in the middle half at which to cut."""
    step = RATE // 5
    places = range(len(samples) // 4, 3 * len(samples) // 4, step // 2)
    return min(places, key=lambda place: np.square(samples[place : place + step]).sum()) + step // 2


def _load(name: str, report: Report) -> WindowDecoder:
    def report_fetching(progress: Progress) -> None:
        report(Progress(f"Fetching the speech model, which is needed once. {progress.stage}", progress.fraction))

    def check(_: str, files: object) -> None:
        if not isinstance(files, Folder) or files.architecture != "whisper":
            raise LoadError("The speech model is no Whisper.", advice=f"Name one in place of {name}.")

    folder = locate(name, report=report_fetching, vet=check).weights
    check(name, folder)
    assert isinstance(folder, Folder)
    report(Progress("Loading the speech model"))
    backend = backend_for(CPU, ModelSettings(dtype="auto"))
    if fault := fault_note(backend, WEIGHT_KINDS, report):  # which takes its own turns at the kernels
        log.warning(fault)
        backend = TorchBackend(CPU, torch.float32)
    with turn_at_kernels():
        try:
            return WindowDecoder(Whisper(folder, backend), folder)
        except Exception as error:  # a tensor, a setting or the tokenizer is missing
            raise LoadError("The speech model's files are incomplete.", advice=f"Download {name} again.") from error
