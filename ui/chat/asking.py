"""From a branch of a chat to the request for its next reply."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from core.attachment import Attachment
from core.chats.records import SavedReply
from core.engine.base import Engine, ModelInfo
from core.engine.fitting import turns_to_leave_out
from core.errors import MediaError
from core.media.documents import contents_of, question
from core.request import Message, Request
from ui.chat.replies import Asked

Settings = Callable[[ModelInfo, Sequence[Message]], Request]


@dataclass(frozen=True)
class Exchange:
    question: str
    files: Sequence[Attachment]
    reply: SavedReply = field(default_factory=SavedReply)

    def messages(self, *, answered: bool = True) -> list[Message]:
        answer = [Message("assistant", self.reply.answer, self.reply.reasoning)] * answered
        return [question(self.question, self.files), *answer]


def _is_there(file: Attachment) -> bool:
    return isinstance(file.source, bytes) or file.source.is_file()


def asked(settings: Settings, history: Sequence[Exchange], last: Exchange, engine: Engine) -> Asked:
    """If `last` has the beginning of a reply, that is continued."""
    model = engine.info
    lost = [file.name for exchange in history for file in exchange.files if not _is_there(file)]
    history = [replace(exchange, files=list(filter(_is_there, exchange.files))) for exchange in history]

    def without(turns: int) -> Request:
        """A question that the engine refused is left out too, or it would spoil every later one."""
        earlier = [message for own in history[turns:] if own.reply.state != "refused" for message in own.messages()]
        earlier = earlier if model.sees else [replace(message, content=message.text) for message in earlier]
        return settings(model, earlier + last.messages(answered=bool(last.reply.answer or last.reply.reasoning)))

    latest = next((own.reply for own in (last, *reversed(history)) if own.reply.context), SavedReply())
    left_out = turns_to_leave_out(engine, without, latest.left_out * (latest.context == model.context), len(history))
    request, seen_at = without(left_out), ""
    with contextlib.suppress(MediaError):  # it is reported when the request is made
        files = (file for own in (last, *reversed(history[left_out:])) for file in reversed(own.files))
        if picture := next((file for file in files if contents_of(file).kind == "picture"), None):
            seen_at = engine.sight(picture, request.detail).shots[0].size
    blind = not model.sees and any(own.messages()[0].attachments for own in history[left_out:] if own.reply.context)
    notes = [f"{name} is missing from Mull's folder, so the model was not shown it." for name in lost]
    if blind:
        notes.append(f"{model.name} reads only text, so it was not shown this chat's earlier pictures and clips.")
    facts = {
        "model": model.name,
        "context": model.context,
        "left_out": left_out,
        "seen_at": seen_at,
        "box_scale": model.reply_format.box_scale,
        "notes": tuple(notes),
    }
    return Asked(request, facts)
