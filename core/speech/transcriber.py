"""Write down a whole sound, a window at a time. Importing this imports PyTorch."""

import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch

from core.kernels.reference import TorchBackend
from core.kernels.threads import dismiss_threads, turn_at_kernels, use_threads
from core.media.sound import RATE, Sound
from core.models.families.whisper import WEIGHT_KINDS, WINDOW_SECONDS, Whisper
from core.models.locate import locate
from core.models.placement import CPU
from core.models.planning import backend_for, fault_note
from core.request.errors import LoadError
from core.request.events import Progress, Report
from core.request.speech import Hints, Line
from core.speech.decoding import Window, WindowDecoder
from core.system.logs import log
from core.system.settings import ModelSettings
from core.weights.folder import Folder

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
    """Find speech with Silero's voice detector. Given silence, music or noise, Whisper would invent words.

    It has a state, so each sound needs its own.
    """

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


JOINT_SECONDS = 0.5  # by so much Whisper's times may be off, around the joint of two utterances
SLOW_BYTES = 9  # of text in a second of slow speech, in any script
SKIPPED_SECONDS = 4
ORPHAN_WORDS = 3
TELLING_SECONDS = 4  # of speech tell its language well
MIN_TOLD_SECONDS = 2.5
SURE_OF_A_LANGUAGE = 0.7
UNSURE = "?"  # stands for a language, so that such speech gets a window and a judgement of its own
UNWRITTEN_SECONDS = 1.5  # if more than this follows a window's last line, Whisper has stopped early


@dataclass(frozen=True)
class Advance:
    lines: Sequence[Line]
    words: Sequence[Line]
    language: str
    position: float  # all that is said before this time has been written down


class Transcriber:
    """It runs on the CPU. The model is loaded when there is first a voice, so a silent clip downloads nothing."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._decoder: WindowDecoder | None = None
        self._lock = threading.Lock()  # so that many sounds take no more memory or cores than one

    def advances(self, sound: Sound, start: float, end: float, hints: Hints, report: Report) -> Iterator[Advance]:
        """A window holds one language, since Whisper would garble or translate a second."""
        use_threads(self._settings.threads)
        waiting: list[Utterance] = []
        waiting_language = None  # by a quick guess
        last_language = None  # by Whisper's full judgement

        def written() -> Advance:
            nonlocal last_language
            is_leftover = sum(utterance.seconds for utterance in waiting) < TELLING_SECONDS and not waiting_language
            language = hints.language or (last_language if is_leftover else None)
            advance = self._write_down(waiting, replace(hints, language=language), report)
            last_language = advance.language if advance.lines else last_language
            return advance

        for found, position in VoiceDetector().utterances(sound.samples(start, end), start):
            for utterance, language in (pair for whole in found for pair in self._by_language(whole, hints, report)):
                is_full = sum(other.seconds for other in waiting) + utterance.seconds > WINDOW_SECONDS
                if is_full or (language and waiting_language and language != waiting_language):
                    yield written()
                    waiting, waiting_language = [], None
                waiting.append(utterance)
                waiting_language = language or waiting_language
            yield Advance([], [], "", waiting[0].start if waiting else position)
        if waiting:
            yield written()

    def _by_language(self, utterance: Utterance, hints: Hints, report: Report) -> list[tuple[Utterance, str | None]]:
        """Returns it with its language if that is plain, or its parts if it ends in another than it begins in."""

        def guess(samples: np.ndarray) -> str | None:
            with self._decoding(report) as decoder:
                language, probability = decoder.language_of(samples)
            return language if probability > SURE_OF_A_LANGUAGE else None

        if hints.language or utterance.seconds < MIN_TOLD_SECONDS:
            return [(utterance, None)]
        unsure = UNSURE if utterance.seconds >= TELLING_SECONDS else None
        if utterance.seconds < 1.5 * TELLING_SECONDS:
            return [(utterance, guess(utterance.samples) or unsure)]
        sample = TELLING_SECONDS * RATE
        first, last = guess(utterance.samples[:sample]), guess(utterance.samples[-sample:])
        if not first or not last or first == last:
            return [(utterance, first or last or unsure)]
        halves = utterance.cut(_quietest(utterance.samples))
        return [pair for half in halves for pair in self._by_language(half, hints, report)]

    def _write_down(self, utterances: Sequence[Utterance], hints: Hints, report: Report) -> Advance:
        def on_the_clock(line: Line, margin: float) -> Line:
            start = player_time(utterances, line.start, margin=margin)
            end = player_time(utterances, line.end, margin=-margin)
            return Line(round(start, 2), round(max(start, end), 2), line.text)

        window = self._all_lines(np.concatenate([utterance.samples for utterance in utterances]), hints, report)
        lines = _without_orphans([on_the_clock(line, JOINT_SECONDS) for line in window.lines])
        words = [on_the_clock(word, (word.end - word.start) / 2) for word in window.words]
        return Advance(lines, words, window.language, utterances[-1].end)

    def _all_lines(self, samples: np.ndarray, hints: Hints, report: Report) -> Window:
        """Whisper sometimes skips sentences, or stops early. These samples are all speech, so either can be told."""
        with self._decoding(report) as decoder:
            decoder.check(hints)
            window = decoder.decode(samples, hints)
        hints = replace(hints, language=window.language)
        seconds = len(samples) / RATE
        if seconds > 2 * SKIPPED_SECONDS and not window.is_silent and _has_skipped(window.lines):
            cut = _quietest(samples)
            window = self._all_lines(samples[:cut], hints, report)
        elif window.lines and seconds - window.lines[-1].end > UNWRITTEN_SECONDS:
            cut = round(max(window.lines[-1].end, 1) * RATE)
        else:
            return window

        def later(lines: Sequence[Line]) -> list[Line]:
            return [Line(line.start + cut / RATE, line.end + cut / RATE, line.text) for line in lines]

        rest = self._all_lines(samples[cut:], hints, report)
        return Window([*window.lines, *later(rest.lines)], window.language, [*window.words, *later(rest.words)])

    @contextmanager
    def _decoding(self, report: Report) -> Iterator[WindowDecoder]:
        with self._lock:
            self._decoder = self._decoder or _load(self._settings.speech_model, report)
            with turn_at_kernels():
                yield self._decoder
            dismiss_threads()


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
        backend = TorchBackend()
    with turn_at_kernels():
        try:
            return WindowDecoder(Whisper(folder, backend), folder)
        except Exception as error:  # a tensor, a setting or the tokenizer is missing
            raise LoadError("The speech model's files are incomplete.", advice=f"Download {name} again.") from error
