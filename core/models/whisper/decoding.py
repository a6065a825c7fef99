"""Write down one window of speech. Whisper writes each line between two tokens that are times."""

import zlib
from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer

from core.models.whisper.model import RATE, LayerState, Whisper
from core.request.errors import SettingError
from core.request.speech import Hints, Line
from core.weights.folder import Folder

TIME_STEP = 0.02  # seconds between one time token and the next
LATEST_FIRST_TIME = 50  # in those steps
MOST_TOKENS = 224  # in a window; a prompt gets fewer, and both together fit the decoder's 448 positions
MOST_PROMPT_TOKENS = 200
LOOPING_RATIO = 2.4  # text that compresses better than this goes in circles
RETRY_TEMPERATURES = (0.4, 0.8)


@dataclass(frozen=True)
class Window:
    lines: list[Line]
    language: str


class WindowDecoder:
    def __init__(self, model: Whisper, folder: Folder) -> None:
        self._model = model
        self._tokenizer = Tokenizer.from_file(str(folder.path / "tokenizer.json"))
        settings = folder.settings("generation_config.json")
        self._start = settings["decoder_start_token_id"]
        self._end = settings["eos_token_id"]
        self._earlier_text = settings["prev_sot_token_id"]
        self._transcribe = settings.get("task_to_id", {}).get("transcribe")  # a model for English alone has no tasks
        self._first_time = settings["no_timestamps_token_id"] + 1
        self._suppressed = settings.get("suppress_tokens") or []  # symbols, by which Whisper would describe noises
        self._languages = {name.strip("<|>"): token for name, token in settings.get("lang_to_id", {}).items()}

    def check(self, hints: Hints) -> None:
        known = self._languages or ["en"]
        if hints.language and hints.language not in known:
            cure = "use a code such as en or de" if self._languages else "it knows only en"
            raise SettingError("language", f"the speech model has no language {hints.language!r}: {cure}.")

    def decode(self, samples: np.ndarray, hints: Hints) -> Window:
        """Lines that go in circles at each temperature are left out."""
        states = self._model.encode(samples)
        language = hints.language or self._detect_language(states)
        opening = self._opening(language, hints.prompt)
        seconds = len(samples) / RATE
        for temperature in (hints.temperature, *RETRY_TEMPERATURES):
            lines = self._lines(self._write(opening, states, seconds, temperature), seconds)
            if not _loops(" ".join(line.text for line in lines)):
                return Window(lines, language)
        return Window([line for line in lines if not _loops(line.text)], language)

    def _detect_language(self, states: list[LayerState]) -> str:
        if not self._languages:
            return "en"
        logits = self._model.step(self._start, states)
        return max(self._languages, key=lambda language: logits[self._languages[language]])

    def _opening(self, language: str, prompt: str) -> list[int]:
        tokens = []
        if prompt.strip():
            encoded = self._tokenizer.encode(f" {prompt.strip()}", add_special_tokens=False).ids
            words = [token for token in encoded if token < self._end]  # a typed control token has no effect
            tokens += [self._earlier_text, *words[-MOST_PROMPT_TOKENS:]]
        tokens.append(self._start)
        if self._languages:
            tokens += [self._languages[language], self._transcribe]
        return tokens

    def _write(self, opening: list[int], states: list[LayerState], seconds: float, temperature: float) -> list[int]:
        for state in states:
            state.written.rewind(state.written.length)
        for token in opening:
            logits = self._model.step(token, states)
        random = np.random.default_rng(0)  # so that one sound always gives one text
        written: list[int] = []
        while len(written) < MOST_TOKENS:
            self._ban(logits, written, seconds)
            if temperature:
                logits = logits / temperature + random.gumbel(size=len(logits))
            if (token := int(logits.argmax())) == self._end:
                break
            written.append(token)
            logits = self._model.step(token, states)
        return written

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
        if np.logaddexp.reduce(times) > logits[: self._first_time].max():  # neighbouring times split their vote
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
        was_cut_off = len(written) == MOST_TOKENS and lines  # then the caller hears the rest again
        if words and not was_cut_off:
            lines.append(Line(start, seconds, self._tokenizer.decode(words).strip()))
        return [line for line in lines if any(map(str.isalnum, line.text))]


def _loops(text: str) -> bool:
    data = text.encode()
    # Scripts with two or three bytes to a letter compress better, though they repeat nothing.
    return len(text) > LOOPING_RATIO * len(zlib.compress(data))
