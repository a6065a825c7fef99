"""A chat as rows of a Gradio Chatbot. Gradio keeps only an element's classes, so a button names its turn in one."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from core.attachment import Attachment
from core.chats.records import Chat, SavedReply, Turn
from core.errors import MediaError
from core.media.documents import Contents, contents_of
from core.progress import Progress
from core.reply.marks import marks_to_draw, picture_meant
from core.reply.markup import literal, marked_picture
from ui.chat.previews import plays, preview
from ui.chat.replies import LiveReply
from ui.common.markdown.rendering import Clip, rendered

Row = dict[str, Any]
_ENDINGS = {
    "cancelled": "Stopped.",
    "length": "The reply reached its limit of tokens, and was cut off.",
    "writing": "Mull was closed before this reply was finished.",
}


@dataclass(frozen=True)
class Shown:
    """An attachment on the page."""

    name: str
    contents: Contents | None  # None if the file is lost
    address: str = ""  # of a picture's or a clip's preview
    plays: bool = False
    span: tuple[float, float] | None = None

    @property
    def is_picture(self) -> bool:
        return bool(self.contents and self.contents.kind == "picture")


@dataclass(frozen=True)
class Placed:
    turn: Turn
    siblings: Sequence[int]  # with the turn itself
    files: Sequence[Shown]
    pictures: Sequence[Shown]  # of the branch so far; a box in the reply refers to one of them
    clip: Shown | None  # the latest, which a time refers to
    left_out: bool  # of the branch's latest prompt


def placed(chat: Chat, attachments: Callable[[Turn], Sequence[Attachment]], left_out: int) -> list[Placed]:
    children = defaultdict(list)
    found: list[Placed] = []
    pictures: list[Shown] = []
    clip = None
    for turn in chat.turns:
        children[turn.parent].append(turn.id)
    for turn in chat.branch:
        files = [_shown(attachment) for attachment in attachments(turn)]
        pictures = pictures + [file for file in files if file.is_picture]
        for file in files:
            clip = file if file.plays else clip
        found.append(Placed(turn, children[turn.parent], files, pictures, clip, len(found) < left_out))
    return found


def _shown(attachment: Attachment) -> Shown:
    with contextlib.suppress(MediaError, OSError):
        if (contents := contents_of(attachment)).kind in ("text", "pdf"):
            return Shown(attachment.name, contents)
        file = preview(attachment)
        return Shown(attachment.name, contents, f"media/{file.parent.name}/{file.name}", plays(file), attachment.span)
    return Shown(attachment.name, None)


def question_rows(own: Placed, *, after_gap: bool) -> list[Row]:
    """`after_gap` if it is the first that the model still sees."""
    turn, media = own.turn, "".join(map(_file, own.files))
    actions = _block("actions", _arrows(own) + _button("edit", turn.id, "Edit"))
    parts = [_block("media", media) * bool(media), _block("typed", literal(turn.question)) * bool(turn.question)]
    gap = _block("gap", "The context was full, so the model no longer sees the messages above. They stay in this chat.")
    return [{"role": "assistant", "content": gap}] * after_gap + [
        {"role": "user", "content": _block("question" + " left-out" * own.left_out, "".join(parts) + actions)}
    ]


def reply_rows(own: Placed, live: LiveReply | None = None, *, last: bool = False) -> list[Row]:
    turn = live.turn if live else own.turn
    reply = turn.reply
    busy = bool(live) and reply.state == "writing"
    thinking = bool(busy and live and live.stream and live.stream.thinking)
    clip = Clip(own.clip.address.split("/")[1], own.clip.contents.duration) if own.clip and own.clip.contents else None
    rows = []
    if reply.reasoning:
        thought = rendered(reply.reasoning, clip, growing=thinking)
        rows.append(_thought(thought, reply.thought_seconds, thinking=thinking))
    contents = [rendered(reply.answer, clip, growing=busy)] if reply.answer else []
    if not busy:
        contents.append(_footer(turn, own, live.unsaved if live else "", last=last))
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


def _file(file: Shown) -> str:
    name = literal(file.name)
    if file.contents is None:
        return _block("failure", f"{name} is missing from Mull's folder, or damaged.")
    if not file.address:
        return _block("document", f"<b>{name}</b><span>{file.contents.summary}</span>")
    seen = "<figcaption>Trimmed to {:.1f}–{:.1f} s</figcaption>".format(*file.span) if file.span else ""
    if not file.plays:
        return f'<figure><img src="{file.address}" title="{name}" alt="{name}">{seen}</figure>'
    source = file.address + ("#t={},{}".format(*file.span) if file.span else "")
    return f'<figure><video src="{source}" title="{name}" controls preload="metadata"></video>{seen}</figure>'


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


def _footer(turn: Turn, place: Placed, unsaved: str, *, last: bool) -> str:
    reply = turn.reply
    silent = "The model ended without an answer." if reply.state == "stop" and not reply.answer.strip() else None
    lines = [_block("note", literal(note)) for note in (*reply.notes, _ENDINGS.get(reply.state), silent) if note]
    lines += [_block("failure", literal(problem)) for problem in (reply.error, unsaved) if problem]
    lines.insert(0, _boxes(turn, place))
    items = []
    if reply.answer:
        items.append(
            f'<button class="copy-reply">Copy</button><span class="source" hidden>{literal(reply.answer)}</span>'
        )
    items.append(_button("retry", turn.id, "Retry"))
    if last and reply.state != "stop" and (reply.answer or reply.reasoning):
        items.append(_button("continue", turn.id, "Continue"))
    if reply.answer:
        items.append(_button("case", turn.id, "Save as case"))
    if reply.tokens:
        items.append(f'<span class="figures">{_figures(reply)}</span>')
    return _block("reply-end", "".join(lines) + _block("actions", "".join(items)))


def _boxes(turn: Turn, place: Placed) -> str:
    """The picture with the reply's boxes on it, and buttons that move them to another."""
    reply, pictures = turn.reply, place.pictures
    if not pictures or not (marks := marks_to_draw(turn.question, reply.answer, reply.box_scale)):
        return ""
    chosen = reply.boxes_on
    if chosen is None or chosen >= len(pictures):
        just_sent = sum(file.is_picture for file in place.files)
        chosen = picture_meant(turn.question, reply.answer, [picture.name for picture in pictures], just_sent)
    picture = pictures[chosen]
    assert picture.contents and picture.contents.size
    seen_at = reply.seen_at if chosen == len(pictures) - 1 else ""
    figure = marked_picture(picture.address, picture.name, picture.contents.size, marks, seen_at)
    others = [
        _button("draw", turn.id, literal(f"{index + 1}. {other.name}"), f"picture-{index}")
        for index, other in enumerate(pictures)
        if index != chosen
    ]
    return figure + (_block("actions", "<span>Draw on</span>" + "".join(others)) if others else "")


def _figures(reply: SavedReply) -> str:
    speeds = f"{reply.first_token_seconds:.2f} s to first token · {reply.tokens_per_second:,.1f} tokens/s"
    return f"{reply.tokens:,} tokens · {speeds}" + f" · {literal(reply.model)}" * bool(reply.model)
