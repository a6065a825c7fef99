"""A source as its reader sees it: the whole page or passage, and which stretches of it to mark."""

import re
from collections.abc import Sequence

from core.media.notation import read_time
from core.reply.matching import STAMP, Span, Wording
from core.request.sources import Check, Source

AROUND = 5  # words
MIN_LINE = 4  # characters of a line or a cell that is looked for by itself


def passage_spans(passage: str, text: str) -> list[Span]:
    """A table's passage has its headings in front, and a PDF's own order may differ. Then each line is looked for."""
    wording = Wording(text)
    if whole := wording.words(passage):
        return [whole]
    spans: list[Span | None] = []
    for line in passage.splitlines():
        cells = [line] if wording.words(line) else line.split("|")
        spans += [wording.words(cell) for cell in cells if len(cell.strip()) >= MIN_LINE]
    return sorted(filter(None, set(spans)))


def claim_span(kind: str, words: str, text: str, within: Sequence[Span], *, is_timed: bool = False) -> Span | None:
    """Of a quotation or a figure. It is looked for first in the passage, since the page may have it elsewhere too."""
    stretches = [(within[0][0], max(end for _, end in within))] if within else []
    for start, end in (*stretches, (0, len(text))) if kind in ("quotation", "figure") else ():
        if span := getattr(Wording(text[start:end], is_timed=is_timed), kind)(words):
            return start + span[0], start + span[1]
    return None


def surroundings(check: Check, words: str) -> str:
    """Of a figure that was found, so that a reader can tell whether it is the same thing."""
    text = check.source.text if check.source and check.found and check.kind == "figure" else ""
    if not (span := claim_span("figure", words, text, (), is_timed=bool(STAMP.match(text)))):
        return ""
    before, after = re.split(r"\s+", text[: span[0]])[-AROUND:], re.split(r"\s+", text[span[1] :])[:AROUND]
    return f"… {' '.join(before)[-60:]}{text[slice(*span)]}{' '.join(after)[:60]} …"


def seconds_at(source: Source, place: int) -> float | None:
    """Those of the transcript's line that has this place."""
    stamps = [stamp for stamp in STAMP.finditer(source.text) if stamp.start() <= place]
    return read_time(stamps[-1][1]) if stamps else source.seconds


def runs(text: str, passage: Sequence[Span], claim: Span | None) -> list[tuple[str, str]]:
    """The text in pieces, each marked as `claim`, `passage` or nothing."""
    marks = bytearray(b" " * len(text))
    for letter, spans in ((b"p", passage), (b"c", [claim] if claim else [])):
        for start, end in spans:
            marks[start:end] = letter * (end - start)
    names = {b" ": "", b"p": "passage", b"c": "claim"}
    return [(text[run.start() : run.end()], names[run[0][:1]]) for run in re.finditer(b" +|p+|c+", bytes(marks))]
