"""Choose how much of a kept chat the model is shown with its next question."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from core.conversation.exchange import UNSEEN, Exchange
from core.conversation.options import TurnOptions
from core.engine.base import Engine, ModelInfo
from core.engine.fitting import turns_to_leave_out
from core.media.documents import contents_of
from core.request.attachment import Attachment
from core.request.errors import MediaError
from core.request.messages import Message
from core.request.request import Request


@dataclass(frozen=True)
class History:
    messages: list[Message]
    left_out: int = 0  # how many of the oldest turns did not fit in the context
    picture_size: str = ""  # the size to which the latest picture is scaled for the model, as text
    notes: tuple[str, ...] = ()  # for the user, about files that the model was not shown


def whole_history(model: ModelInfo, earlier: Sequence[Exchange]) -> History:
    """Keeps every turn. The bench uses this, since it must not shorten a case that is too long."""
    messages = []
    for exchange in earlier:
        messages += exchange.for_model(model).messages()
    return History(messages)


def fit_history(engine: Engine, options: TurnOptions, earlier: Sequence[Exchange], last: Exchange) -> History:
    model = engine.info
    lost = "is missing from Mull's folder, or cannot be read, so the model was not shown it."
    notes = [f"{name} {lost}" for name in _lost_files(earlier)]
    earlier = [_without_lost_files(exchange) for exchange in earlier]

    def request_without(oldest_turns: int) -> Request:
        return options.request(model, _messages(earlier[oldest_turns:], model), last)

    # The search starts with as many turns left out as last time, so that the cached prefix usually still matches.
    # After Continue or a tool call, the latest prompt was that of `last` itself, so it is looked at too.
    left_out_last_time = _left_out_last_time([*earlier, last], model)
    left_out = turns_to_leave_out(engine, request_without, left_out_last_time, most=len(earlier))
    shown = earlier[left_out:]

    if not model.sees and any(map(_has_media_without_text, shown)):
        notes.append(f"{model.name} reads only text, so it was not shown this chat's earlier pictures and clips.")

    # The reply is saved with the size at which the model saw the picture, to show beside any boxes drawn on it.
    picture_size = ""
    with contextlib.suppress(MediaError):  # a picture that cannot be read is refused when the turn starts
        if picture := _latest_picture([*shown, last]):
            view = engine.sight(picture, options.detail(model))
            picture_size = view.shots[0].size
    return History(_messages(shown, model), left_out, picture_size, tuple(notes))


def _messages(exchanges: Sequence[Exchange], model: ModelInfo) -> list[Message]:
    messages = []
    for exchange in exchanges:
        # A refused question is skipped, since sending it again could make every later request fail too.
        if exchange.reply.state != "refused":
            messages += exchange.for_model(model).messages()
    return messages if model.sees else _without_media(messages)


def _without_media(messages: Sequence[Message]) -> list[Message]:
    """The chat may have begun with a model that could see."""
    return [
        replace(message, content="".join(part if isinstance(part, str) else UNSEEN for part in message.parts))
        for message in messages
    ]


def _left_out_last_time(exchanges: Sequence[Exchange], model: ModelInfo) -> int:
    """Returns how many turns the latest prompt left out, or 0 if the context's size has changed since."""
    for exchange in reversed(exchanges):
        if _reached_a_model(exchange):
            return exchange.reply.left_out if exchange.reply.context == model.context else 0
    return 0


def _reached_a_model(exchange: Exchange) -> bool:
    """Whether an engine accepted this turn. Until then, `reply.context` is 0."""
    return exchange.reply.context > 0


def _has_media_without_text(exchange: Exchange) -> bool:
    if not _reached_a_model(exchange):  # no model ever saw these files, so there is no loss to warn about
        return False
    # `in_words` turns documents and speech into text. A model that cannot see loses whatever attachments are left.
    return any(message.attachments for message in exchange.in_words().messages())


def _latest_picture(exchanges: Sequence[Exchange]) -> Attachment | None:
    for exchange in reversed(exchanges):
        for file in reversed(exchange.files):
            if contents_of(file).is_one_picture:
                return file
    return None


def _lost_files(exchanges: Sequence[Exchange]) -> list[str]:
    names = []
    for exchange in exchanges:
        files = [*exchange.files, *exchange.result_files.values()]
        names += [file.name for file in files if not exists(file)]
    return names


def _without_lost_files(exchange: Exchange) -> Exchange:
    return replace(
        exchange,
        files=[file for file in exchange.files if exists(file)],
        result_files={digest: file for digest, file in exchange.result_files.items() if exists(file)},
    )


def exists(file: Attachment) -> bool:
    """An earlier version may have taken a file that this one refuses."""
    try:
        contents_of(file)
    except MediaError:
        return False
    return isinstance(file.source, bytes) or file.source.is_file()
