"""Search a project: by words and by meaning, and then a cross-encoder ranks the best of both."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from core.chats.database import UNSPACED
from core.engine.encoders import Encoders, Ranker
from core.media.notation import read_time
from core.projects.index import Found, Index, IndexedFile
from core.prompt.tokenizer import cleaned
from core.reply.matching import STAMP
from core.request.errors import RequestError, UnavailableError
from core.request.events import Report
from core.request.sources import Source

MAX_QUERY = 2000  # characters
MAX_WORDS = 32
MAX_HITS = 50
CANDIDATES = 100  # from each of the two searches
RANKED = 24
RANKER_WEIGHT = 0.2  # of its logit, beside the fused score; by itself it does worse on a paraphrase
_WORD = re.compile(rf'({UNSPACED.pattern}+)|((?:(?!{UNSPACED.pattern})[^\s"])+)')


@dataclass(frozen=True)
class Hit:
    source: Source
    file: IndexedFile
    seconds: float | None  # in speech, those of the passage's best line

    def as_json(self, *, with_path: bool = True) -> dict[str, Any]:
        """Without `with_path`, the path is only that within the project."""
        source = self.source
        path = str(self.file.path).encode(errors="replace").decode() if with_path else source.name
        place = {"page": source.page if source.unit else None, "seconds": self.seconds and round(self.seconds, 2)}
        return {"path": path, "text": source.text} | {key: own for key, own in place.items() if own is not None}


def words_in(query: str) -> list[str]:
    """Of a script without spaces, each pair of characters. Nothing typed is an operator."""
    words: list[str] = []
    for run, word in _WORD.findall(cleaned(query).replace("\0", " ")):
        words += [run[at : at + 2] for at in range(len(run) - 1)] or [run or word]
    return list(dict.fromkeys(word.casefold() for word in words if re.search(r"[^\W_]", word)))[-MAX_WORDS:]


def fused(by_words: Mapping[int, float], by_meaning: Mapping[int, float]) -> dict[int, float]:
    """Best first. The words' score is squared, so that a passage with a few of them by chance gains little."""
    scores = {own: by_words.get(own, 0) ** 2 + by_meaning.get(own, 0) for own in {**by_words, **by_meaning}}
    return dict(sorted(scores.items(), key=lambda item: -item[1]))


def distinct(found: Sequence[Found]) -> list[Found]:
    """The first passage of each page or moment."""
    firsts: dict[object, Found] = {}
    for own in found:
        firsts.setdefault((own.source.digest, own.source.page, own.source.seconds), own)
    return list(firsts.values())


@dataclass
class Search:
    index: Index
    encoders: Encoders
    owner: str
    report: Report
    note: Callable[[str], object]  # is told what the search had to do without

    def by_words(self, query: str) -> dict[int, float]:
        return self.index.by_words(words_in(query), CANDIDATES)

    def by_meaning(self, query: str) -> dict[int, float]:
        if self.index.embedder != self.encoders.embedder_name:  # it has no vectors yet, or another's
            return {}
        try:
            ((vectors, _),) = self.encoders.embedder(self.owner, self.report).embed([[query]], None, cut=True)
        except UnavailableError as error:
            self.note(f"{error} So only the words were looked for.")
            return {}
        return self.index.by_meaning(vectors[0], CANDIDATES)

    def hits(self, query: str, most: int, within: Sequence[Path] | None = None, *, each_page_once: bool) -> list[Hit]:
        if not query.strip() or len(query) > MAX_QUERY:
            raise RequestError(f"A search needs some words, and takes up to {MAX_QUERY:,} characters.")
        self.index.narrow(within)
        scores = fused(self.by_words(query), self.by_meaning(query))
        found = self.index.passages(scores)
        try:
            ranker = self.encoders.ranker(self.owner, self.report) if found else None
        except UnavailableError as error:
            self.note(f"{error} So the order is rough.")
            ranker = None
        order = list(found)
        if ranker:
            sources = [found[passage].source for passage in order[:RANKED]]
            ranked = ranker.rank(query, [f"{own.name}\n{STAMP.sub('', own.text)}" for own in sources], cut=True)
            for passage, (score, _) in zip(order[:RANKED], ranked, strict=True):
                scores[passage] += RANKER_WEIGHT * score
            order[:RANKED] = sorted(order[:RANKED], key=lambda passage: -scores[passage])
        best = [found[passage] for passage in order]
        best = distinct(best) if each_page_once else best
        return [Hit(*own, _moment(own.source, ranker, query)) for own in best[:most]]


def _moment(source: Source, ranker: Ranker | None, query: str) -> float | None:
    _, *lines = STAMP.split(source.text)
    if source.how != "heard" or not ranker or len(lines) < 4:
        return source.seconds
    scores = [score for score, _ in ranker.rank(query, lines[1::2], cut=True)]
    return read_time(lines[2 * scores.index(max(scores))])
