"""A chat as rows of a Gradio Chatbot."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from core.chats.records import Call, Result, SavedReply, Seen, StoredChat, Text, Thought, Turn
from core.conversation.loop import Asking
from core.conversation.replies import LiveReply
from core.media.documents import contents_of
from core.media.notation import clock_time
from core.media.paging import Contents
from core.media.pdf.file import is_pdf
from core.media.thumbnails import thumbnail
from core.reply.marks import clips_named, literal, marked_picture, marks_to_draw, picture_meant, visible
from core.request.errors import MediaError
from core.request.events import Progress, PromptProgress
from core.request.request import Attachment
from ui.chat.previews import plays, preview
from ui.common.markdown.checks import uncited, with_marks
from ui.common.markdown.rendering import rendered
from ui.common.markdown.times import Clip, Clips
from ui.common.widgets import button

# A reply's calls and results, as HTML. Whatever a model or a server wrote is only ever text here.

MAX_IN_TITLE = 60  # characters of a call's arguments
_CALL_ENDINGS = {"error": "failed", "refused": "not run"}


def call_title(call: Call, result: Result | None) -> str:
    """One line: the tool's name as words, what it was given, and how it ended unless that was well."""
    name = re.sub(r"[_-]+|(?<=[a-z])(?=[A-Z])", " ", call.name[:80]).strip().lower().removesuffix(" tool")
    given = " ".join(", ".join(_as_text(value) for value in call.arguments.values())[:200].split())
    if len(given) > MAX_IN_TITLE:
        given = given[: MAX_IN_TITLE - 1] + "…"
    ending = _CALL_ENDINGS.get(result.outcome, "") if result else ""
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


Row = dict[str, Any]
_ENDINGS = {
    "cancelled": "Stopped.",
    "length": "The reply reached its limit of tokens, and was cut off.",
    "writing": "Mull was closed before this reply was finished.",
}
_GAP = "The context was full, so the model no longer sees the messages above. They stay in this chat."


@dataclass(frozen=True)
class Shown:
    """An attachment on the page."""

    name: str
    contents: Contents | None  # None if the file is lost
    address: str = ""  # of a picture's or a clip's preview
    plays: bool = False
    span: tuple[float, float] | None = None
    digest: str = ""
    choice: Mapping[str, object] = field(default_factory=dict)  # of a document's pages

    @property
    def is_picture(self) -> bool:
        return bool(self.contents and self.contents.is_one_picture)


@dataclass(frozen=True)
class Placed:
    chat: str
    turn: Turn
    siblings: Sequence[int]  # with the turn itself
    files: Sequence[Shown]
    pictures: Sequence[Shown]  # of the branch so far; a box in the reply refers to one of them
    clips: Clips  # of the branch so far; a time in the reply refers to one of them
    left_out: bool  # of the branch's latest prompt
    attachments: Callable[[Turn], Sequence[Attachment]]  # finds the files of a turn's question


def placed(chat: StoredChat, attachments: Callable[[Turn], Sequence[Attachment]], left_out: int) -> list[Placed]:
    children = defaultdict(list)
    found: list[Placed] = []
    pictures: list[Shown] = []
    clips = Clips()
    for turn in chat.turns:
        children[turn.parent].append(turn.id)
    for turn in chat.branch:
        files = [_shown(attachment) for attachment in attachments(turn)]
        pictures = pictures + [file for file in files if file.is_picture]
        clips = _clips_after(clips, turn.question, files)
        is_left_out = len(found) < left_out
        found.append(Placed(chat.id, turn, children[turn.parent], files, pictures, clips, is_left_out, attachments))
    return found


def _clips_after(before: Clips, question: str, files: Sequence[Shown]) -> Clips:
    """A question is about the clip that it names, or else the last that it brings, or else the same as before."""
    new = [Clip(file.name, file.digest, file.contents.duration) for file in files if file.plays and file.contents]
    clips = (*before.all, *new)
    if named := clips_named(question, [clip.name for clip in clips]):
        return Clips(clips, named[-1][1])
    return Clips(clips, len(clips) - 1 if new else before.asked_about)


def _shown(attachment: Attachment) -> Shown:
    with contextlib.suppress(MediaError, OSError):
        contents = contents_of(attachment)
        if contents.unit:  # a document
            address = f"media/{attachment.digest}/original{'.pdf' * is_pdf(attachment)}"
            return Shown(attachment.name, contents, address, choice={"pages": attachment.pages})
        file = preview(attachment)
        digest = file.parent.name
        return Shown(attachment.name, contents, f"media/{digest}/{file.name}", plays(file), attachment.span, digest)
    return Shown(attachment.name, None)


def history_rows(turns: Sequence[Placed]) -> list[Row]:
    """Returns the rows of all but the latest reply, which has a Chatbot of its own."""
    rows = []
    after_left_out = False
    for place in turns:
        if after_left_out and not place.left_out:
            rows.append(_assistant_row(_block("gap", _GAP)))
        after_left_out = place.left_out
        rows.append(_question_row(place))
        if place is not turns[-1]:
            rows += reply_rows(place)
    return rows


def _question_row(place: Placed) -> Row:
    turn = place.turn
    inside = ""
    if place.files:
        sent = ({"chat": place.chat, "turn": turn.id, "file": number} for number in range(len(place.files)))
        inside += _block("media", "".join(map(_file, place.files, sent)))
    if turn.question:
        inside += _block("typed", literal(turn.question))
    inside += _block("actions", _arrows(place) + button("edit", "Edit", {"turn": turn.id}))
    return {"role": "user", "content": _block("question left-out" if place.left_out else "question", inside)}


def reply_rows(place: Placed, live: LiveReply | None = None, *, last: bool = False) -> list[Row]:
    turn = live.turn if live else place.turn
    parts = turn.reply.parts
    busy = live is not None and turn.reply.state == "writing"
    thinking = live is not None and busy and live.thinking
    results = {part.id: part for part in parts if isinstance(part, Result)}
    rows = _seen_rows(turn.reply.seen)
    for number, part in enumerate(parts):
        is_growing = busy and part is parts[-1]
        if isinstance(part, Text) and part.checks and not is_growing:
            text, marks = with_marks(part.text, part.checks, {"chat": place.chat, "turn": turn.id, "part": number})
            rows.append(_assistant_row(rendered(text, place.clips, marks=marks)))
        elif isinstance(part, Thought | Text):
            rows.append(_part_row(part, place.clips, growing=is_growing, thinking=is_growing and thinking))
        elif isinstance(part, Call):
            result = results.get(part.id)
            rows.append(_pane(call_title(part, result), call_html(part, result)))
            if result and (looks := looks_html(place.attachments(turn.model_copy(update={"files": result.files})))):
                rows.append(_assistant_row(looks))
    if not busy:
        rows.append(_assistant_row(_footer(turn, place, live.save_error if live else "", last=last)))
    elif live and (asking := live.asking):
        rows.append(_assistant_row(asking_html(asking)))
    elif live and not (live.stream and parts and isinstance(parts[-1], Thought | Text)):
        rows.append(_assistant_row(_waiting(live)))
    return rows


def _seen_rows(seen: Sequence[Seen]) -> list[Row]:
    """For each picture: what another model was asked about it, and what it saw."""
    rows = []
    for (model, label), looks in groupby(seen, lambda own: (own.model, own.label)):
        inside = "".join(_verbatim(own.question) + _verbatim(own.text, "result") for own in looks)
        rows.append(_pane(literal(visible(f"{model} looked at {label}")), inside))
    return rows


def _part_row(part: Thought | Text, clips: Clips, *, growing: bool, thinking: bool) -> Row:
    if isinstance(part, Text):
        return _assistant_row(rendered(part.text, clips, growing=growing))
    if thinking:
        return _pane(f"Thinking… {int(part.seconds)} s", rendered(part.text, clips, growing=True), "pending")
    return _pane(f"Thought for {max(part.seconds, 0.1):.1f} s", rendered(part.text, clips))


def _assistant_row(content: str) -> Row:
    return {"role": "assistant", "content": content}


def _pane(title: str, content: str, status: str = "done") -> Row:
    """A row that can be collapsed. It is open while its status is `pending`."""
    return _assistant_row(content) | {"metadata": {"title": title, "status": status}}


def _block(kind: str, inside: str) -> str:
    return f'<div class="{kind}">{inside}</div>'


def _arrows(place: Placed) -> str:
    siblings = place.siblings
    if len(siblings) == 1:
        return ""
    at = siblings.index(place.turn.id)
    inside = f"<span>{at + 1} / {len(siblings)}</span>"
    if at > 0:
        inside = button("branch", "Previous branch", {"turn": siblings[at - 1]}, look="back") + inside
    if at + 1 < len(siblings):
        inside += button("branch", "Next branch", {"turn": siblings[at + 1]})
    return _block("branches", inside)


def _file(file: Shown, sent: Mapping[str, object]) -> str:
    name = literal(file.name)
    if file.contents is None:
        return _block("failure", f"{name} is missing from Mull's folder, or damaged.")
    card = {"name": file.name, "url": file.address, "sent": sent}
    if unit := file.contents.unit:
        label = f"<b>{name}</b><span>{file.contents.summary}</span>"
        return button("open-pages", label, card | {"unit": unit, "choice": file.choice}, title="Open", look="document")
    if not file.plays:
        region = ""
        if file.contents.kind == "picture":
            region = _block(
                "actions", button("region", "Ask about a region", {"digest": file.digest, "name": file.name})
            )
        return f'<figure><img src="{file.address}" title="{name}" alt="{name}">{_caption(file)}{region}</figure>'
    player = "audio" if file.contents.kind == "sound" else "video"
    source = file.address + ("#t={},{}".format(*file.span) if file.span else "")
    element = f'<{player} src="{source}" title="{name}" controls preload="metadata"></{player}>'
    opener = _block("actions", button("open-transcript", "Transcript", card)) if file.contents.has_sound else ""
    return f"<figure>{element}{_caption(file)}{opener}</figure>"


def _caption(file: Shown) -> str:
    words = [literal(file.name)] if file.contents and file.contents.kind == "sound" else []
    if file.span:
        start, end = file.span
        stretch = f"{start:.1f}–{end:.1f} s" if end < 60 else f"{clock_time(start)}–{clock_time(end)}"
        words.append(f"Trimmed to {stretch}")
    return f"<figcaption>{' · '.join(words)}</figcaption>" if words else ""


def _waiting(live: LiveReply) -> str:
    progress = live.waiting_for
    if live.running and (calling := live.running.calling):
        progress = calling
    elif live.stream and live.stream.events and not isinstance(live.stream.events[-1], Progress):
        progress = Progress("Calling tools")
    elif live.stream:
        progress = next((e for e in reversed(live.stream.events) if isinstance(e, Progress)), Progress("Starting"))
    share = f" {progress.fraction:.0%}" if progress.fraction else ""
    if isinstance(progress, PromptProgress) and progress.time_left:
        share += f", {progress.time_left}"
    return _block("waiting", literal(f"{progress.stage}…{share}"))


def _footer(turn: Turn, place: Placed, unsaved: str, *, last: bool) -> str:
    reply = turn.reply
    silent = "The model ended without an answer." if reply.state == "stop" and not reply.answer.strip() else None
    lines = [_block("note", literal(note)) for note in (*reply.notes, _ENDINGS.get(reply.state), silent) if note]
    lines += [_block("failure", literal(problem)) for problem in (reply.error, unsaved) if problem]
    if reply.answer and not any(check.kind == "citation" and check.found for _, check in reply.checks):
        found = (part.sources for part in reply.parts if isinstance(part, Result))
        lines.insert(0, uncited([source for sources in found for source in sources if source.project]))
    lines.insert(0, _boxes(turn, place))
    items = []
    if reply.answer:
        items.append(
            f'<button class="copy-reply">Copy</button><span class="source" hidden>{literal(reply.answer)}</span>'
        )
    items.append(button("retry", "Retry", {"turn": turn.id}))
    items.append(button("retry-with", "Other model", {"turn": turn.id}, title="Ask another model the same"))
    if last and reply.state != "stop" and reply.parts:
        items.append(button("continue", "Continue", {"turn": turn.id}))
    if reply.answer:
        items.append(button("case", "Save as case", {"turn": turn.id}))
    if reply.tokens:
        items.append(f'<span class="figures">{_figures(reply)}</span>')
    return _block("reply-end", "".join(lines) + _block("actions", "".join(items)))


def _boxes(turn: Turn, place: Placed) -> str:
    """The picture with the reply's boxes on it, and buttons that move them to another."""
    reply = turn.reply
    pictures = place.pictures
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
        button("draw", literal(f"{index + 1}. {other.name}"), {"turn": turn.id, "picture": index})
        for index, other in enumerate(pictures)
        if index != chosen
    ]
    return figure + (_block("actions", "<span>Draw on</span>" + "".join(others)) if others else "")


def _figures(reply: SavedReply) -> str:
    speeds = f"{reply.first_token_seconds:.2f} s to first token · {reply.tokens_per_second:,.1f} tokens/s"
    figures = f"{reply.tokens:,} tokens · {speeds}"
    return f"{figures} · {literal(reply.model)}" if reply.model else figures
