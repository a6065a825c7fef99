"""A chat as rows of a Gradio Chatbot. Gradio keeps only an element's classes, so a button names its turn in one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from core.attachment import Attachment
from core.chats.records import Chat, SavedReply, Turn
from core.errors import MediaError
from core.progress import Progress
from ui.chat.markdown import for_display, literal
from ui.chat.previews import is_clip, preview
from ui.chat.replies import LiveReply

Row = dict[str, Any]
_ENDINGS = {
    "cancelled": "Stopped.",
    "length": "The reply filled the context, and was cut off.",
    "writing": "Mull was closed before this reply was finished.",
}
_settled = lru_cache(2048)(for_display)


@dataclass(frozen=True)
class Placed:
    turn: Turn
    siblings: Sequence[int]  # with the turn itself


def placed(chat: Chat) -> list[Placed]:
    children = defaultdict(list)
    for turn in chat.turns:
        children[turn.parent].append(turn.id)
    return [Placed(turn, children[turn.parent]) for turn in chat.branch]


def question_rows(own: Placed, attachments: Sequence[Attachment]) -> list[Row]:
    turn = own.turn
    media = "".join(_media(attachment, file.digest) for attachment, file in zip(attachments, turn.files, strict=True))
    actions = _block("actions", _arrows(own) + _button("edit", turn.id, "Edit"))
    parts = [_block("media", media) * bool(media), _block("typed", literal(turn.question)) * bool(turn.question)]
    return [{"role": "user", "content": _block("question", "".join(parts) + actions)}]


def reply_rows(turn: Turn, live: LiveReply | None = None, *, last: bool = False) -> list[Row]:
    reply = turn.reply
    busy, shown = bool(live) and reply.state == "writing", for_display if live else _settled
    thinking = bool(busy and live and live.stream and live.stream.thinking)
    rows = [_thought(shown(reply.reasoning), reply.thought_seconds, thinking=thinking)] if reply.reasoning else []
    contents = [shown(reply.answer)] if reply.answer else []
    if not busy:
        contents.append(_footer(turn, last=last))
    elif live and not (live.stream and (live.stream.thinking or reply.answer or reply.reasoning)):
        contents.append(_waiting(live))
    return rows + [{"role": "assistant", "content": content} for content in contents]


def _block(kind: str, inside: str) -> str:
    return f'<div class="{kind}">{inside}</div>'


def _button(action: str, turn: int, text: str, classes: str = "") -> str:
    return f'<button class="{action} turn-{turn} {classes}">{text}</button>'


def _arrows(own: Placed) -> str:
    siblings, at = own.siblings, own.siblings.index(own.turn.id)
    back = _button("branch", siblings[at - 1], "Previous branch", "back") if at else ""
    on = _button("branch", siblings[at + 1], "Next branch") if at + 1 < len(siblings) else ""
    return _block("branches", f"{back}<span>{at + 1} / {len(siblings)}</span>{on}") if back or on else ""


def _media(attachment: Attachment, digest: str) -> str:
    name = literal(attachment.name)
    try:
        shown = preview(attachment)
    except (MediaError, OSError):
        return _block("failure", f"{name} is missing from Mull's folder, or damaged.")
    source = f'src="media/{digest}/{shown.name}" title="{name}"'
    return f'<video {source} controls preload="metadata"></video>' if is_clip(shown) else f'<img {source} alt="{name}">'


def _thought(content: str, seconds: float, *, thinking: bool) -> Row:
    title = f"Thinking… {int(seconds)} s" if thinking else f"Thought for {max(seconds, 0.1):.1f} s"
    return {
        "role": "assistant",
        "content": content,
        "metadata": {"title": title, "status": "pending" if thinking else "done"},
    }


def _waiting(live: LiveReply) -> str:
    progress = Progress("Waiting for the model to load")
    if live.stream:
        progress = next((e for e in reversed(live.stream.events) if isinstance(e, Progress)), Progress("Starting"))
    share = f" {progress.fraction:.0%}" if progress.fraction else ""
    return _block("waiting", literal(f"{progress.stage}…{share}"))


def _footer(turn: Turn, *, last: bool) -> str:
    reply = turn.reply
    silent = "The model ended without an answer." if reply.state == "stop" and not reply.answer.strip() else None
    lines = [_block("note", literal(note)) for note in (*reply.notes, _ENDINGS.get(reply.state), silent) if note]
    lines += [_block("failure", literal(reply.error))] if reply.error else []
    items = []
    if reply.answer:
        items.append(
            f'<button class="copy-reply">Copy</button><span class="source" hidden>{literal(reply.answer)}</span>'
        )
    items.append(_button("retry", turn.id, "Retry"))
    if last and reply.state != "stop" and (reply.answer or reply.reasoning):
        items.append(_button("continue", turn.id, "Continue"))
    if reply.tokens:
        items.append(f'<span class="figures">{_figures(reply)}</span>')
    return _block("reply-end", "".join(lines) + _block("actions", "".join(items)))


def _figures(reply: SavedReply) -> str:
    speeds = f"{reply.first_token_seconds:.2f} s to first token · {reply.tokens_per_second:,.1f} tokens/s"
    return f"{reply.tokens:,} tokens · {speeds}"
