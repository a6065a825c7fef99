"""Notice a thought that goes round in circles.

A thought is cut into sentences and quotations, and is circling once the stale ones outweigh the new by enough. A new
one with a number in it is progress, and clears the count. Code, tables and numbers honestly repeat, so they may go on
ten times as long as prose.
"""

import re

from core.reply.tally import Tally

STALE_AFTER = 4  # sayings: a model may well draft, check and restate a passage
PATIENCE = 400  # characters of stale prose
DATA_WEIGHT = 0.1

_SENTENCE = re.compile(r'.{0,60}?(?:\n|[.!?]["”]? | ["“]|[。！？])|.{60}\S{0,40}\s|.{101}', re.DOTALL)
_DATA = re.compile(r"^(\s\s|\t|\s*\|)|[;{}()\[\]|]\s*$")


class LoopWatch:
    def __init__(self) -> None:
        self._said = Tally[str]()
        self._pending = ""
        self._stale = 0.0
        self._fenced = False
        self.circling = False

    def feed(self, text: str) -> None:
        text = self._pending + text
        done = 0
        while sentence := _SENTENCE.match(text, done):
            self._hear(sentence[0])
            done = sentence.end()
        self._pending = text[done:]

    def _hear(self, sentence: str) -> None:
        self._fenced ^= sentence.count("```") % 2 == 1
        words = re.sub(r'[\s"“”]', "", sentence.casefold())
        self._said[words] += 1
        if self._said[words] > STALE_AFTER:
            prose = not self._fenced and not _DATA.search(sentence) and 2 * sum(map(str.isalpha, words)) > len(words)
            self._stale += len(sentence) * (1 if prose else DATA_WEIGHT)
        elif self._said[words] == 1:
            counts = any(map(str.isdigit, words))
            self._stale = 0 if counts else max(self._stale - len(sentence), 0)
        self.circling |= self._stale >= PATIENCE
