"""Check an answer: whether the model was shown what it cites, and whether its quotations and figures stand there.

A citation is a file's name with a page or a time, as in [lease.pdf, page 3], so it means the same outside Mull.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Literal, NamedTuple

from core.reply.marks import seconds_of
from core.reply.matching import FIGURE, Wording
from core.request.sources import Check, Source

BEFORE_SECONDS, AFTER_SECONDS = 5, 20  # around a cited time
_CITED, _HIDDEN = "\x01", "\x02"  # stand in for what has been dealt with
_TIME = r"\d{1,3}(?::\d\d){1,2}"
_RANGE = r"\d{1,5}(?: ?[-–] ?\d{1,5})?"
_PAGES = (
    rf"(?:pages?|pp?\.?|slides?|sheets?|parts?) ?{_RANGE}(?:(?:, | and ){_RANGE}(?=[,\])]| and ))*(?: of \d{{1,5}}\b)?"
)
_IN_ANY_LANGUAGE = rf"[^\W\d]{{1,8}}\.? ?{_RANGE}(?=\])"
_PLACE = rf"(?:{_PAGES}|(?:at )?(?:\[{_TIME}\]|{_TIME}(?: ?[-–] ?{_TIME})?))"
_SUFFIX = (
    r"\.(?:pdf|docx?|xlsx?|pptx?|od[tsp]|rtf|epub|html?|txt|md|csv|eml|msg"
    r"|jpe?g|png|tiff?|heic|webp|gif|mp[34]|m4a|wav|ogg|flac|webm|mov|mkv)"
)
_LEAD = r"(?:sources?:?|see|from|in) "
# Within square brackets, all of it is the name, so that [old lease.pdf] is not taken for lease.pdf.
_ANY_FILE = rf"(?<=\[)(?!{_LEAD})[^\[\]\n,;*`]{{1,200}}?{_SUFFIX}|[\w/-][\w./-]{{0,200}}{_SUFFIX}"
_CODE = re.compile(r"^ {0,3}(`{3,}|~{3,}).*?(?:^ {0,3}\1|\Z)|`[^`\n]+`|https?://\S+", re.MULTILINE | re.DOTALL)
_QUOTED = re.compile(
    r"(?<!\d)\"[^\"\n]{2,2000}\"|“[^“”\n]{2,2000}”|„[^„“”\n]{2,2000}[“”]|«[^«»\n]{2,2000}»|「[^「」\n]{2,2000}」"
    r"|(?<![^\s(])['‘](?:[^'‘’\n]|\b['’]\b){2,500}['’](?!\w)"
    r"|(?<=^> )[\"“][^\"“”\x01]{2,2000}[\"”]"
    r"|(?<=^> )[^\s\"“„«\x01\x02](?:[^\n\x01]|\n(?=>))*[^\s\x01>]",  # a block, as far as its citation
    re.MULTILINE,
)
_NUMBERING = re.compile(
    rf"^[ >#*]*\d{{1,3}}[.)](?=\s)|\[\^?\d{{1,3}}\]|\[{_TIME}\]|\b{_PAGES}", re.MULTILINE | re.IGNORECASE
)
_AFTER_A_STOP = f'[*_"”)]*(?:[ ,;]*{_CITED})*'
_SENTENCE_END = re.compile(f"[.!?]{_AFTER_A_STOP}(?=\\s|$)|[。！？]{_AFTER_A_STOP}|\n")
_PAIRS = {"[": "]", "(": ")", "`": "`"}


class _Citation(NamedTuple):
    start: int
    end: int
    sources: list[Source]
    seconds: float | None
    has_place: bool


def checked(answer: str, shown: Sequence[Source], question: str = "") -> tuple[Check, ...]:
    """In the answer's order. Where nothing is cited, only a project's passages are looked in."""
    text = _CODE.sub(lambda code: code[0] if _is_a_name(code[0], shown) else _HIDDEN * len(code[0]), answer)
    citations = list(_citations(text, shown))
    checks = [
        Check(own.start, own.end, "citation", bool(own.sources), next(iter(own.sources), None), own.seconds)
        for own in citations
    ]
    of_project = [source for source in shown if source.project]
    if not citations and not of_project:
        return ()
    text = _covered(text, [own[:2] for own in citations], _CITED)
    quotations = [
        found.span() for found in _QUOTED.finditer(text) if re.search(r"\w", found[0]) and _CITED not in found[0]
    ]
    text = _covered(text, quotations, _HIDDEN)
    text = _covered(text, [(end - 1, end) for _, end in quotations if {*answer[end - 2 : end]} & {*".!?。"}], ".")
    text = _NUMBERING.sub(lambda found: _HIDDEN * len(found[0]), text)
    sentences = [0, *(found.end() for found in _SENTENCE_END.finditer(text)), len(text) + 1]
    lines = [0, *(found.end() for found in re.finditer("\n", text)), len(text) + 1]
    wording = cache(lambda words, is_timed: Wording(words, is_timed=is_timed))

    def check(kind: Literal["quotation", "figure"], start: int, end: int) -> Check:
        sources = _cited_for(start, citations, sentences, lines) if citations else of_project
        for source in sources:
            if getattr(wording(source.text, source.how == "heard"), kind)(answer[start:end]):
                return Check(start, end, kind, True, source)
        if re.fullmatch(_TIME, time := answer[start:end]) and (at := _at("", seconds_of(time), sources)):
            return Check(start, end, "citation", True, at[0], seconds_of(time))
        if kind == "quotation" and len(sources) > 1:  # it may run on from one passage into the next
            joined = "\n".join(source.text for source in sources)
            if span := wording(joined, any(source.how == "heard" for source in sources)).quotation(answer[start:end]):
                return Check(start, end, kind, True, _holding(span[0], sources))
        picture = next((source for source in sources if not source.text), None)
        return Check(start, end, kind, None if picture else False, picture or next(iter(sources), None))

    checks += [check("quotation", *span) for span in quotations if not _is_all_of(question, answer[slice(*span)])]
    checks += [check("figure", *found.span()) for found in FIGURE.finditer(text)]
    return tuple(sorted(checks, key=lambda own: own.start))


def _is_all_of(question: str, quoted: str) -> bool:
    """To repeat the question is to claim nothing."""
    return re.findall(r"\w+", question.casefold()) == re.findall(r"\w+", quoted.casefold())


def _is_a_name(code: str, shown: Sequence[Source]) -> bool:
    """A model may write a citation as code."""
    name = code.strip("`[]").partition(", ")[0].casefold()
    return "\n" not in code and any(name in _names_of(source) for source in shown)


def _names_of(source: Source) -> set[str]:
    return {source.name.casefold(), source.name.casefold().rpartition("/")[2]}


def _covered(text: str, spans: Sequence[tuple[int, int]], cover: str) -> str:
    characters = list(text)
    for start, end in spans:
        characters[start:end] = cover * (end - start)
    return "".join(characters)


def _holding(place: int, sources: Sequence[Source]) -> Source:
    for source in sources:
        if (place := place - len(source.text) - 1) < 0:
            return source
    return sources[-1]


def _citations(text: str, shown: Sequence[Source]) -> Iterator[_Citation]:
    whole_names = {source.name.casefold() for source in shown}
    by_name = defaultdict[str, list[Source]](list)
    for source in shown:
        for name in _names_of(source):
            if name == source.name.casefold() or name not in whole_names:
                by_name[name].append(source)
    known = {name for source in shown for name in (source.name, source.name.rpartition("/")[2]) if name}
    names = "|".join([*map(re.escape, sorted(known, key=len, reverse=True)), _ANY_FILE])
    pattern = (
        rf"(?:(?P<before>\b{_PAGES}) (?:of|in) (?P<mark>[*`\"“\[]*))?(?<![\w./-])(?P<name>{names})(?![\w/-]|\.\w)"
        rf"(?(mark)(?:(?<=[*`\"“\[])|[*`\"”\]]*))"
        rf"(?:[*`\]]*[,:;]? (?:on )?(?P<after>{_PLACE}|{_IN_ANY_LANGUAGE}|\({_PLACE}\)))?"
        rf"|(?<=[\[(])(?P<alone>{_PLACE})(?=[\])])"
    )
    latest = list(shown) if len({source.digest for source in shown}) == 1 else []
    done = 0
    for found in re.finditer(pattern, text, re.IGNORECASE):
        place = found["before"] or found["after"] or found["alone"] or ""
        start, end = _with_brackets(text, *found.span())
        named = by_name.get(found["name"].casefold(), []) if found["name"] else latest
        is_of_project = any(source.project for source in named)
        if found["alone"]:  # a bare time in an attachment is a button that plays it already
            is_citation = (bool(named) or bool(done)) and (is_of_project or ":" not in place)
        else:
            is_citation = bool(place) or text[start] == "[" or (is_of_project and "." in found["name"])
        latest = named if named or is_citation else latest
        if is_citation and start >= done:
            time = re.search(_TIME, place)
            seconds = seconds_of(time[0]) if time else None
            yield _Citation(start, done := end, _at(place, seconds, named), seconds, bool(place))


def _with_brackets(text: str, start: int, end: int) -> tuple[int, int]:
    """And with any address that the model has made a link of it."""
    inside = text[start:end]
    if re.match(r"[^\[`*]*[\]`*]", inside):  # its mark closes before the page, as in [a.pdf], page 3
        start = len(text[max(start - 3, 0) : start].rstrip("[`*")) + max(start - 3, 0)
    while opening := re.search(rf"(?i)([\[(`])(?:{_LEAD})?$", text[max(start - 10, 0) : start]):
        if text[end : end + 1] != _PAIRS[opening[1]]:
            break
        start, end = start - len(opening[0]), end + 1
        if opening[1] == "[" and (
            address := re.match(f"\\((?:[^\\s()]{{0,300}}\\)|{_HIDDEN}+)", text[end : end + 400])
        ):
            end += address.end()
    return start, end


def _at(place: str, seconds: float | None, sources: Sequence[Source]) -> list[Source]:
    if seconds is not None:
        spans = {
            source: (source.seconds, source.end or source.seconds) for source in sources if source.seconds is not None
        }
        gaps = {source: max(start - seconds - 1, seconds - end, 0) for source, (start, end) in spans.items()}
        if min(gaps.values(), default=BEFORE_SECONDS) >= BEFORE_SECONDS:
            return []
        near = [own for own, (start, end) in spans.items() if start - AFTER_SECONDS < seconds < end + BEFORE_SECONDS]
        return sorted(near, key=lambda source: (gaps[source], -spans[source][0]))
    if ranges := re.findall(r"(\d+)(?: ?[-–] ?(\d+))?", place.partition(" of ")[0]):
        return [own for own in sources if any(int(a) <= (own.page or 1) <= int(b or a) for a, b in ranges)]
    return list(sources)


def _cited_for(
    place: int, citations: Sequence[_Citation], sentences: Sequence[int], lines: Sequence[int]
) -> list[Source]:
    """What a claim's own sentence cites; or else the next that does in its paragraph, or the last; or else all."""

    def around(at: int, bounds: Sequence[int]) -> Sequence[_Citation]:
        edges = bounds[(number := bisect_right(bounds, at)) - 1 : number + 1]
        first, stop = (bisect_left(citations, edge, key=lambda own: own.start) for edge in edges)
        return citations[first:stop]

    near = around(place, sentences)
    if not near and (in_line := around(place, lines)):
        near = around(next((own for own in in_line if own.start > place), in_line[-1]).start, sentences)
    near = near or citations
    placed = {source.digest for own in near if own.has_place for source in own.sources}
    sources = (source for own in near for source in own.sources if own.has_place or source.digest not in placed)
    return list(dict.fromkeys(sources))
