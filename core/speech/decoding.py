"""Write down one window of speech. Whisper writes each line between two tokens that are times."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import regex
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer

from core.models.families.whisper import RATE, Heard, Whisper
from core.request.errors import SettingError
from core.request.speech import Hints, Line
from core.weights.folder import Folder

SMOOTHING = 7  # frames of a median filter
TIME_STEP = 0.02  # seconds between one time token and the next
LATEST_FIRST_TIME = 50  # in those steps
MAX_TOKENS = 224  # in a window; a prompt gets fewer, and both together fit the decoder's 448 positions
MAX_PROMPT_TOKENS = 200
# These four are the reference's.
LOOPING_RATIO = 2.4  # text that compresses better than this goes in circles
MIN_LOG_PROBABILITY = -1.0  # of a window's mean token
NO_SPEECH = 0.6  # a window that is so likely to have none, and whose text is unsure, is passed over
TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)  # at which an unsure or looping window is tried again
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Myanmar}]")
_AROUND_A_WORD = regex.compile(r"^[\s\p{Pi}\p{Ps}\"¿¡]+|[\s\p{Pe}\p{Pf}\".,;:!?。，、！？：]+$")


@dataclass(frozen=True)
class Window:
    lines: Sequence[Line]
    language: str
    words: Sequence[Line] = ()
    is_silent: bool = False


class _Attempt(NamedTuple):
    tokens: list[int]
    log_probability: float  # the mean
    no_speech: float


class WindowDecoder:
    def __init__(self, model: Whisper, folder: Folder) -> None:
        self._model = model
        self._tokenizer = Tokenizer.from_file(str(folder.path / "tokenizer.json"))
        settings = folder.settings("generation_config.json")
        self._start = settings["decoder_start_token_id"]
        self._end = settings["eos_token_id"]
        self._earlier_text = settings["prev_sot_token_id"]
        self._tasks = settings.get("task_to_id", {})  # a model for English alone has none
        self._no_speech = settings["no_timestamps_token_id"] - 1
        layers, heads = model.layers, model.heads
        upper_half = [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]
        self._alignment_heads = settings.get("alignment_heads") or upper_half
        self._first_time = settings["no_timestamps_token_id"] + 1
        self._suppressed = settings.get("suppress_tokens") or []  # symbols, by which Whisper would describe noises
        self._languages = {name.strip("<|>"): token for name, token in settings.get("lang_to_id", {}).items()}

    def check(self, hints: Hints) -> None:
        known = self._languages or ["en"]
        if hints.language and hints.language not in known:
            cure = "use a code such as en or de" if self._languages else "it knows only en"
            raise SettingError("language", f"the speech model has no language {hints.language!r}: {cure}.")

    def decode(self, samples: np.ndarray, hints: Hints) -> Window:
        """If it is unsure at each temperature, the likeliest text is taken, less any lines that go in circles."""
        heard = self._model.encode(samples)
        language = hints.language or self._likeliest_language(heard)[0]
        opening = self._opening(language, hints)
        seconds = len(samples) / RATE
        tried = []
        for temperature in (hints.temperature, *(higher for higher in TEMPERATURES if higher > hints.temperature)):
            attempt = self._write(opening, heard, seconds, temperature)
            is_sure = attempt.log_probability >= MIN_LOG_PROBABILITY
            if attempt.no_speech > NO_SPEECH and not is_sure:
                return Window([], language, is_silent=True)
            lines = self._lines(attempt.tokens, seconds)
            loops = _loops(" ".join(line.text for line in lines))
            lines = [line for line in lines if not _loops(line.text)]
            words = self._words(attempt.tokens, len(opening), heard, seconds) if hints.times_words and lines else []
            words = [word for word in words if word.start <= lines[-1].end + 1]  # the rest is heard again
            tried.append((not loops, attempt.log_probability, Window(lines, language, words)))
            if is_sure and not loops:
                break
        return max(tried, key=lambda outcome: outcome[:2])[2]

    def language_of(self, samples: np.ndarray) -> tuple[str, float]:
        """A quick guess, with its probability."""
        if not self._languages:
            return "en", 1
        return self._likeliest_language(self._model.encode(samples, len(samples) / RATE + 1))

    def _likeliest_language(self, heard: Heard) -> tuple[str, float]:
        if not self._languages:
            return "en", 1
        logits = self._model.step(self._start, heard)[list(self._languages.values())]
        return list(self._languages)[logits.argmax()], float(np.exp(logits.max() - _log_total(logits)))

    def _opening(self, language: str, hints: Hints) -> list[int]:
        tokens = []
        prompt = hints.prompt
        if prompt.strip():
            encoded = self._tokenizer.encode(f" {prompt.strip()}", add_special_tokens=False).ids
            words = [token for token in encoded if token < self._end]  # a typed control token has no effect
            tokens += [self._earlier_text, *words[-MAX_PROMPT_TOKENS:]]
        tokens.append(self._start)
        if self._languages:
            tokens += [self._languages[language], self._tasks["translate" if hints.translates else "transcribe"]]
        return tokens

    def _write(self, opening: list[int], heard: Heard, seconds: float, temperature: float) -> _Attempt:
        self._model.forget_the_written(heard)
        for token in opening:
            logits = self._model.step(token, heard)
            if token == self._start:
                no_speech = float(np.exp(logits[self._no_speech] - _log_total(logits)))
        random = np.random.default_rng(0)  # so that one sound always gives one text
        written: list[int] = []
        total = 0.0
        while len(written) < MAX_TOKENS:
            self._ban(logits, written, seconds)
            token = int((logits / temperature + random.gumbel(size=len(logits)) if temperature else logits).argmax())
            total += logits[token] - _log_total(logits)
            if token == self._end:
                break
            written.append(token)
            logits = self._model.step(token, heard)
        return _Attempt(written, total / (len(written) + 1), no_speech)

    def _words(self, written: list[int], opening: int, heard: Heard, seconds: float) -> list[Line]:
        places = [place for place, token in enumerate(written) if token < self._first_time]
        steps = [opening - 1 + place for place in (0, *places, places[-1] + 1)]
        frames = first_frames(heard, self._alignment_heads, steps, max(round(seconds / TIME_STEP), 1))
        times = [frame * TIME_STEP for frame in frames[1:]]
        tokens = [written[place] for place in places]
        starts = [0]
        for number in range(1, len(tokens)):
            so_far = self._tokenizer.decode(tokens[starts[-1] : number])
            begins = self._tokenizer.decode([tokens[number]]).startswith(" ") or _UNSPACED.search(so_far)
            starts += [number] if begins and not so_far.endswith("\ufffd") else []
        words = []
        for first, stop in pairwise([*starts, len(tokens)]):
            last = max(n for n in range(first, stop) if n == first or self._is_spoken(tokens[n]))
            if text := _AROUND_A_WORD.sub("", self._tokenizer.decode(tokens[first:stop])):
                words.append(Line(times[first], times[last + 1], text))
        return words

    def _is_spoken(self, token: int) -> bool:
        """A pause is put down to the punctuation before it."""
        return bool(_AROUND_A_WORD.sub("", self._tokenizer.decode([token])))

    def _ban(self, logits: np.ndarray, written: list[int], seconds: float) -> None:
        """Leaves only the tokens that may follow: a time, words, a later time, and then another line or the end."""
        words = logits[: self._end]
        end = logits[self._end : self._end + 1]
        times = logits[self._first_time :]
        logits[self._suppressed] = -np.inf
        logits[self._end + 1 : self._first_time] = -np.inf
        times[round(seconds / TIME_STEP) + LATEST_FIRST_TIME :] = -np.inf
        earlier_times = [token - self._first_time for token in written if token >= self._first_time]
        if len(earlier_times) % 2 == 0:  # between lines
            words[:] = -np.inf
            if earlier_times:
                times[: earlier_times[-1]] = -np.inf
            else:
                end[:] = times[LATEST_FIRST_TIME + 1 :] = -np.inf
        elif written[-1] >= self._first_time:  # a line has just been opened
            times[:] = -np.inf
        else:
            times[: earlier_times[-1] + 1] = -np.inf
        if _log_total(times) > logits[: self._first_time].max():  # neighbouring times split their vote
            logits[: self._first_time] = -np.inf

    def _lines(self, written: list[int], seconds: float) -> list[Line]:
        lines = []
        start = 0.0
        words: list[int] = []
        for token in written:
            if token < self._first_time:
                words.append(token)
                continue
            time = min((token - self._first_time) * TIME_STEP, seconds)
            if words:
                lines.append(Line(start, time, self._tokenizer.decode(words).strip()))
            start = time
            words = []
        was_cut_off = len(written) == MAX_TOKENS and lines  # then the caller hears the rest again
        if words and not was_cut_off:
            lines.append(Line(start, seconds, self._tokenizer.decode(words).strip()))
        return [line for line in lines if any(map(str.isalnum, line.text))]


def _log_total(logits: np.ndarray) -> float:
    largest = float(logits.max())
    return largest + float(np.log(np.exp(logits - largest).sum())) if largest > -np.inf else largest


def _loops(text: str) -> bool:
    data = text.encode()
    # Scripts with two or three bytes to a letter compress better, though they repeat nothing.
    return len(text) > LOOPING_RATIO * len(zlib.compress(data))


def first_frames(heard: Heard, heads: Sequence[Sequence[int]], steps: Sequence[int], frames: int) -> list[int]:
    """Returns the frame at which each of those steps of the decoder begins. A head is a layer's number and its own.

    Some of the decoder's heads attend to just the sound of the token that is being written.
    """
    maps = []
    for layer, head in heads:
        queries = torch.stack([torch.as_tensor(heard.queries[step][layer][0, head]) for step in steps])
        keys = torch.as_tensor(heard.sound_keys[layer][:frames, head])
        maps.append((queries @ keys.T / queries.shape[1] ** 0.5).softmax(1))
    weights = torch.stack(maps)
    weights = (weights - weights.mean(1, keepdim=True)) / (weights.std(1, keepdim=True, correction=0) + 1e-9)
    smooth = F.pad(weights, (SMOOTHING // 2,) * 2, mode="replicate").unfold(2, SMOOTHING, 1).median(3).values
    return warped(-smooth.mean(0).double().numpy())


def warped(costs: np.ndarray) -> list[int]:
    """Dynamic time warping. Returns the column at which the cheapest path from corner to corner enters each row."""
    totals = np.empty_like(costs)
    totals[0] = costs[0].cumsum()
    for row in range(1, len(costs)):
        entering = np.minimum(totals[row - 1], np.append(np.inf, totals[row - 1, :-1]))
        along = costs[row].cumsum()
        totals[row] = along + np.minimum.accumulate(entering - along + costs[row])
    starts = [0] * len(costs)
    row, column = len(costs) - 1, costs.shape[1] - 1
    while row:
        starts[row] = column
        steps = [(row - 1, column - 1), (row - 1, column), (row, column - 1)]
        row, column = min((step for step in steps if step[1] >= 0), key=totals.__getitem__)
    return starts
