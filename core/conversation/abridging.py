"""Make room in a small context, for a model that can look again at what it is not shown."""

from dataclasses import replace

from core.chats.parts import Result
from core.conversation.exchange import Exchange
from core.engine.base import Engine
from core.engine.cost import first_lines, first_sections
from core.media.documents import contents_of
from core.media.notation import clock_time
from core.media.sections import named
from core.media.storyboard import lines_of
from core.request.attachment import Attachment
from core.request.groups import Detail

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
    return replace(exchange, files=files, remarks=tuple(remarks))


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
