"""A reply's calls and results, as HTML. Whatever a model or a server wrote is only ever text here."""

import contextlib
import json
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

OUTCOMES = {"ok": "The tool answered", "error": "The tool failed", "refused": "The call was refused"}


def call_title(call: Call) -> str:
    return f"Call to {literal(call.name[:80])}"


def arguments_html(call: Call) -> str:
    return _verbatim(visible(json.dumps(call.arguments, ensure_ascii=False, indent=1)))


def result_html(result: Result) -> str:
    return _verbatim("\n".join([result.text, *(file.name for file in result.files)]).strip())


def asking_html(asking: Asking) -> str:
    choices = [("once", "Allow once", "primary"), ("always", "Always", "plain"), ("deny", "Deny", "plain")]
    buttons = [button(decision, label, {"call": asking.call.id}, look=look) for decision, label, look in choices]
    question = f"Run <b>{literal(asking.tool.name)}</b>, of the MCP server <b>{literal(asking.tool.server)}</b>?"
    return (
        f'<div class="leave" role="alert"><div>{question}</div>{arguments_html(asking.call)}'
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


def _verbatim(text: str) -> str:
    return f'<div class="verbatim">{literal(text)}</div>'
