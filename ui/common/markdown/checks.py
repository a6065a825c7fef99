"""A citation becomes a button that opens its source, and a quotation or a figure gets a mark: found, or not found.

Before the text is parsed, each gets a private character, for which the HTML is put in afterwards.
"""

import html
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from markdown_it import MarkdownIt

from core.media.notation import label_of_source
from core.projects.showing import surroundings
from core.reply.marks import visible
from core.request.sources import Check, Source
from ui.common.widgets import button

_FIRST = 0x100000
_PRIVATE = re.compile("[\U00100000-\U0010fffd]")
MAX_MARKS = 10_000
_UNIT = re.compile(r"(?:[%°]|[A-Za-z]{1,3}\b)?")
_WHERE = {"text": "in {}", "heard": "in the transcript of {}", "seen": "in what a model saw in {}"}


class Marked(NamedTuple):
    html: str
    plain: str  # for where there can be no button, as in a formula


def with_marks(text: str, checks: Sequence[Check], where: Mapping[str, object]) -> tuple[str, tuple[Marked, ...]]:
    """`where` tells the page which text this is. An imported chat's checks may be anything."""
    pieces: list[str] = []
    marks: list[Marked] = []
    text, done = _PRIVATE.sub("\ufffd", text), 0
    for number, check in enumerate(checks[:MAX_MARKS]):
        if not done <= check.start < check.end <= len(text):
            continue
        words, data = text[check.start : check.end], {**where, "check": number}
        if check.kind == "citation":
            pieces.append(text[done : check.start])
            marks.append(Marked(_citation(words, check, data), html.escape(words)))
            done = check.end
        else:
            unit = _UNIT.match(text, check.end) if check.kind == "figure" else None
            pieces.append(text[done : (done := unit.end() if unit else check.end)])
            marks.append(Marked(_mark(words, check, data), ""))
        pieces.append(chr(_FIRST + len(marks) - 1))
    return "".join([*pieces, text[done:]]), tuple(marks)


def _citation(words: str, check: Check, data: Mapping[str, object]) -> str:
    if not check.source:
        name = html.escape(visible(re.sub(r"\]\(.*", "", words).strip("[]()`*")))
        return f'<span class="unshown" title="The model was not shown this">{name} <small>not shown</small></span>'
    return _chip(check.source, check.seconds, data)


def uncited(sources: Sequence[Source]) -> str:
    """For an answer that cites none of what it was given."""
    places = {label_of_source(source): source for source in reversed(sources)}
    chips = [_chip(source, None, {"source": vars(source)}) for source in reversed(places.values())]
    return f'<div class="uncited">It cites nothing, and was shown {" ".join(chips)}</div>' if chips else ""


def _chip(source: Source, seconds: float | None, data: Mapping[str, object]) -> str:
    label = visible(label_of_source(source, seconds))
    return button("open-source", html.escape(label.rpartition("/")[2]), data, title=f"Open {label}", look="citation")


def _mark(words: str, check: Check, data: Mapping[str, object]) -> str:
    if not (source := check.source):
        return '<span class="finding missing" title="The model was not shown what it cites">not found</span>'
    where = _WHERE[source.how].format(visible(label_of_source(source)))
    look, label, title = {
        True: ("found", "✓", f"Found {where} {visible(surroundings(check, words))}".strip()),
        False: ("missing", "not found", "Not found in the passage that is cited"),
        None: ("unchecked", "not checked", f"{visible(source.name)} has no text to look in"),
    }[check.found]
    return button("open-source", label, data, title=title, look=f"finding {look}")


def checks_plugin(parser: MarkdownIt) -> None:
    written = parser.renderer.rules["text"]  # type: ignore[attr-defined]

    def text(_: Any, tokens: Any, index: int, options: Any, env: Any) -> str:
        is_in_a_link = index and tokens[index - 1].type == "link_open"
        return put_in(written(tokens, index, options, env), env["marks"], "plain" if is_in_a_link else "html")

    parser.add_render_rule("text", text)


def put_in(rendered: str, marks: Sequence[Marked], form: str) -> str:
    return _PRIVATE.sub(lambda found: getattr(marks[ord(found[0]) - _FIRST], form), rendered) if marks else rendered
