"""A reply's calls and results, as HTML. Whatever a model or a server wrote is only ever text here."""

import contextlib
import json
import re
from collections.abc import Sequence

from core.chats.parts import Call, Result
from core.conversation.loop import Asking
from core.media.documents import contents_of
from core.media.notation import clock_time
from core.media.thumbnails import thumbnail
from core.reply.markup import literal, visible
from core.request.attachment import Attachment
from core.request.errors import MediaError
from ui.common.buttons import button

MAX_IN_TITLE = 60  # characters of a call's arguments
_ENDINGS = {"error": "failed", "refused": "not run"}


def call_title(call: Call, result: Result | None) -> str:
    """One line: the tool's name as words, what it was given, and how it ended unless that was well."""
    name = re.sub(r"[_-]+|(?<=[a-z])(?=[A-Z])", " ", call.name[:80]).strip().lower().removesuffix(" tool")
    given = " ".join(", ".join(_as_text(value) for value in call.arguments.values())[:200].split())
    if len(given) > MAX_IN_TITLE:
        given = given[: MAX_IN_TITLE - 1] + "…"
    ending = _ENDINGS.get(result.outcome, "") if result else ""
    return literal(visible(" · ".join(filter(None, [name.capitalize(), given, ending]))))


def call_html(call: Call, result: Result | None) -> str:
    """The call as the model wrote it, and its result."""
    lines = [call.name, *(f"  {name}: {_as_text(value)}" for name, value in call.arguments.items())]
    inside = _verbatim(visible("\n".join(lines)))
    if result:
        inside += _verbatim("\n".join([result.text, *(file.name for file in result.files)]).strip(), "result")
    return inside


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def asking_html(asking: Asking) -> str:
    choices = [("once", "Allow once", "primary"), ("always", "Always", "plain"), ("deny", "Deny", "plain")]
    buttons = [button(decision, label, {"call": asking.call.id}, look=look) for decision, label, look in choices]
    question = f"Run <b>{literal(asking.tool.name)}</b>, of the MCP server <b>{literal(asking.tool.server)}</b>?"
    arguments = _verbatim(visible(json.dumps(asking.call.arguments, ensure_ascii=False, indent=1)))
    return (
        f'<div class="approval" role="alert"><div>{question}</div>{arguments}'
        f'<div class="choices">{"".join(buttons)}</div></div>'
    )


def looks_html(files: Sequence[Attachment]) -> str:
    """A thumbnail of each picture, page or stretch that a result showed the model."""
    figures = []
    for file in files:
        with contextlib.suppress(MediaError):  # the file is lost
            if picture := thumbnail(file):
                caption = "–".join(map(clock_time, file.span)) if file.span else contents_of(file).summary
                image = f'<img src="{picture}" alt="{literal(file.name)}">'
                figures.append(f"<figure>{image}<figcaption>{literal(caption)}</figcaption></figure>")
    return f'<div class="looks">{"".join(figures)}</div>' if figures else ""


def _verbatim(text: str, kind: str = "call") -> str:
    return f'<div class="verbatim {kind}">{literal(text)}</div>'
