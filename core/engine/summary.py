"""Sum up speech that does not fit the context, a passage at a time. Each point keeps a time from its passage."""

import contextlib
import hashlib
import re
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cachetools import LRUCache

from core.engine.base import Engine, Stream
from core.engine.fitting import line_tokens, room_in
from core.request.errors import ContextError, UnavailableError
from core.request.events import Progress, Report
from core.request.groups import Sampling, Stopping, Thinking
from core.request.request import Message, Request
from core.request.speech import Line
from core.system.paths import replacing

POINT_TOKENS = 80  # at most, for one passage
TIME_TOKENS = 10
MIN_PASSAGE = 6 * POINT_TOKENS
AT_ONCE = 4  # passages, which are then decoded together
REPORT_SECONDS = 0.05
_ASK = (
    "Here is a passage from the transcript of a recording.\n\n{}\n\n"
    "State its main point in one sentence of at most 40 words, in its own language. "
    "Keep its names and numbers, add nothing of your own, and do not speak of the passage."
)
_points = LRUCache[str, str](20_000)
_lock = threading.Lock()


@dataclass(frozen=True)
class Summariser:
    """Points do not depend on the question, so each is written once, and follow-ups find their prompt cached."""

    engine: Engine
    asker: Request  # has the owner and the chat
    name: str  # of the recording
    folder: Path | None  # keeps the points on disk
    report: Report

    def summary(self, lines: Sequence[Line], tokens: int) -> list[Line]:
        """Returns points that take at most `tokens`. If those of one stage are too many, they are summed up too."""
        largest = room_in(self.engine.info.context) - 2 * POINT_TOKENS
        max_points = tokens // (POINT_TOKENS + TIME_TOKENS)
        if not max_points or largest < 3 * POINT_TOKENS:
            raise ContextError(f"The context is too small even for a summary of {self.name}: trim it.")
        points = list(lines)
        sizes = line_tokens(self.engine, points)
        while sum(sizes) > tokens:
            size = min(max(sum(sizes) // max_points + 1, MIN_PASSAGE), largest // 2)
            points = self._stage(_passages(points, sizes, size), is_first=len(points) == len(lines))
            before, sizes = sizes, line_tokens(self.engine, points)
            if sum(sizes) >= sum(before):
                raise ContextError(f"The model could not sum up {self.name} briefly enough: trim it.")
        return points

    def _stage(self, passages: Sequence[Sequence[Line]], *, is_first: bool) -> list[Line]:
        prompts = [_ASK.format(" ".join(line.text for line in passage)) for passage in passages]
        texts = [self._known(prompt) for prompt in prompts]
        missing = [number for number, text in enumerate(texts) if text is None]
        stage = f"Summarising {self.name}" if is_first else f"Shortening the summary of {self.name}"
        for first in range(0, len(missing), AT_ONCE):
            numbers = missing[first : first + AT_ONCE]
            progress = Progress(stage, (len(texts) - len(missing) + first) / len(texts))
            for number, text in zip(numbers, self._write([prompts[n] for n in numbers], progress), strict=True):
                self._keep(prompts[number], text)
                texts[number] = text
        return [_timed(text or passage[0].text, passage) for text, passage in zip(texts, passages, strict=True)]

    def _write(self, prompts: Sequence[str], progress: Progress) -> list[str]:
        self.report(progress)
        with contextlib.ExitStack() as running:
            streams = [running.enter_context(self.engine.stream(self._request(prompt))) for prompt in prompts]
            for stream in streams:
                while not stream.done:
                    time.sleep(REPORT_SECONDS)
                    self.report(progress)
            return [self._sentences(stream) for stream in streams]

    def _request(self, prompt: str) -> Request:
        return Request(
            [Message("user", prompt)],
            sampling=Sampling(temperature=0),
            thinking=Thinking(enable_thinking=False),
            stopping=Stopping(max_tokens=POINT_TOKENS),
            owner=self.asker.owner,
            chat=self.asker.chat,
            temporary=True,
        )

    def _sentences(self, stream: Stream) -> str:
        """Without one that the limit has cut off."""
        reply = stream.result()
        if reply.finished.reason == "cancelled":
            raise UnavailableError(f"The summary of {self.name} was cut off: ask again, and it goes on from there.")
        text = " ".join(reply.answer.split())
        whole = re.match(r".{40,}(?:[.!?](?= )|[。！？])", text) if reply.finished.reason == "length" else None
        return whole[0] if whole else text

    def _key(self, prompt: str) -> str:
        return hashlib.sha256(ascii((self.asker.owner, self.engine.info.name, prompt)).encode()).hexdigest()[:32]

    def _known(self, prompt: str) -> str | None:
        if self.folder is None:
            with _lock:
                return _points.get(self._key(prompt))
        with contextlib.suppress(OSError):
            return (self.folder / f"point-{self._key(prompt)}.txt").read_text("utf-8")
        return None

    def _keep(self, prompt: str, text: str) -> None:
        if self.folder is None:
            with _lock:
                _points[self._key(prompt)] = text
            return
        with contextlib.suppress(OSError), replacing(self.folder / f"point-{self._key(prompt)}.txt") as partial:
            partial.write_text(text, "utf-8")


def _passages(lines: Sequence[Line], sizes: Sequence[int], size: int) -> list[list[Line]]:
    passages: list[list[Line]] = []
    tokens = size
    for line, own in zip(lines, sizes, strict=True):
        if tokens >= size:
            passages.append([])
            tokens = 0
        passages[-1].append(line)
        tokens += own
    return passages


def _timed(point: str, passage: Sequence[Line]) -> Line:
    """A model would make times up. A point gets that of the first line that has much of its rarer wording."""

    def runs(text: str) -> set[str]:
        return {text[start : start + 4].casefold() for start in range(len(text) - 3)}

    wording = runs(point)
    shared = [runs(line.text) & wording for line in passage]
    uses = Counter(run for found in shared for run in found)
    scores = [sum(1 / uses[run] for run in found) for found in shared]
    first = next(line for line, score in zip(passage, scores, strict=True) if score >= max(scores) / 2)
    return replace(first, end=passage[-1].end, text=point)
