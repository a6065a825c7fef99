"""Choose how much of a kept chat the model is shown with its next question."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from core.chats.records import Result
from core.conversation.exchange import UNSEEN, Exchange, TurnOptions
from core.engine.base import Engine, ModelInfo
from core.engine.fitting import first_lines, first_sections, turns_to_leave_out
from core.media.documents import contents_of
from core.media.notation import clock_time
from core.media.sections import named
from core.media.storyboard import lines_of
from core.request.errors import MediaError
from core.request.groups import Detail
from core.request.request import Attachment, Message, Request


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


FILES_SHARE = 1 / 3  # of the context, for the files of one question; the rest is for the looks and the reply
BEGINNING_TOKENS = 1000  # that are shown of a file that takes more than its share
ELIDED = "(This result is left out, to make room. Call the tool again if you need it.)"


def abridged(exchange: Exchange, engine: Engine, detail: Detail) -> Exchange:
    """Returns the exchange with only the beginning of each long document or transcript, and a remark that says so."""
    share = int(engine.info.context * FILES_SHARE / max(len(exchange.files), 1))
    files = []
    remarks = []
    for file in exchange.files:
        shorten = _document if contents_of(file).sections else _speech
        beginning, remark = shorten(file, engine, detail, share)
        files.append(beginning)
        remarks += [remark] if remark else []
    return replace(exchange, files=files, remarks=(*exchange.remarks, *remarks))


def _document(file: Attachment, engine: Engine, detail: Detail, share: int) -> tuple[Attachment, str]:
    contents = contents_of(file)
    numbers = list(contents.sections)
    if len(numbers) == 1 or len(first_sections(engine, file, detail, share)) == len(numbers):
        return file, ""
    shown = first_sections(engine, file, detail, min(share, BEGINNING_TOKENS)) or numbers[:1]
    rest = named(numbers[len(shown) :], contents.unit)
    return file.but(pages=tuple(shown)), f"Of {file.name}, {rest} can be had only with search_files and read_pages."


def _speech(file: Attachment, engine: Engine, _: Detail, share: int) -> tuple[Attachment, str]:
    lines = lines_of(file)
    if file.speech is None or len(first_lines(engine, file, share)) == len(lines):
        return file, ""
    shown = first_lines(engine, file, min(share, BEGINNING_TOKENS)) or lines[:1]
    until = clock_time(shown[-1].end)
    remark = f"What is said in {file.name} after {until} can be had only with search_files and watch_clip."
    return file.but(speech=replace(file.speech, lines=tuple(shown)), corrections=None), remark


def without_oldest_results(exchange: Exchange, count: int) -> Exchange:
    parts = []
    for part in exchange.reply.parts:
        if isinstance(part, Result) and count:
            part = part.model_copy(update={"text": ELIDED, "files": ()})
            count -= 1
        parts.append(part)
    return replace(exchange, reply=exchange.reply.model_copy(update={"parts": tuple(parts)}))
