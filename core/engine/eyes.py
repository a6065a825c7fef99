"""A model that can see looks at pictures, scans and clips, for one that cannot."""

import contextlib
import threading
import time
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

from cachetools import LRUCache

from core.media.documents import contents_of, parts_of
from core.media.notation import clock_time
from core.model_store.disk import InstalledModel, as_started
from core.models.placement import device_for, room
from core.request.errors import LoadError, MullError, NoVisionError, UnavailableError
from core.request.events import Progress, Report
from core.request.groups import Sampling, Speed, Stopping, Thinking
from core.request.request import Attachment, Message, Request
from core.request.speech import Speech

if TYPE_CHECKING:
    from core.engine.manager import ModelManager

NONE = "none"  # as --vision-model
DESCRIBE = "Describe this picture in detail, and copy any text in it."
DESCRIBE_CLIP = "Describe what happens in this video, and copy any text in it."
READ = "Transcribe all the text on this page."
MAX_TOKENS, MAX_PAGE_TOKENS = 256, 1024
MAX_QUESTION_CHARACTERS = 1000
MAX_PICTURES = 8  # of one question
QUICK_BYTES = 5_000_000_000  # a larger model is taken only if there is no other
REPORT_SECONDS = 0.1
_STEADY = Sampling(temperature=0, presence_penalty=0, no_repeat_ngram_size=16)


@dataclass(frozen=True)
class Sight:
    model: str
    text: str


def pictures_in(file: Attachment) -> list[Attachment]:
    """What only a model that sees could get of it: a picture or its tiles, a clip, or scans and drawings."""
    if file.form == "text":
        return []
    bare = file.but(max_pictures=0) if contents_of(file).optional else file
    return [part for part in parts_of(bare) if isinstance(part, Attachment)]


def label_of(picture: Attachment) -> str:
    if picture.span:
        return f"{picture.name}, {clock_time(picture.span[0])} to {clock_time(picture.span[1])}"
    return f"{picture.name}, page {picture.page}" if picture.page else picture.name


def usual_question(picture: Attachment) -> str:
    if picture.page:
        return READ
    return DESCRIBE_CLIP if contents_of(picture).kind == "clip" else DESCRIBE


@lru_cache(256)
def _sees(model: InstalledModel) -> bool:
    """On Mull's own kernels."""
    from core.model_store.catalogue import sees_natively  # it imports the kernels

    with contextlib.suppress(MullError, OSError):
        return sees_natively(model)
    return False


class Eyes:
    def __init__(self, manager: "ModelManager") -> None:
        self._manager = manager
        self._seen = LRUCache[object, Sight](512)  # since a client of the API sends its pictures with every turn
        self._lock = threading.Lock()

    def source(self) -> str | None:
        """The model that looks: the named one, or one that is loaded, or else the largest quick one that fits."""
        manager = self._manager
        if named := manager.settings.vision_model:
            return None if named == NONE else manager.source_named(named) or named
        slots = manager.pool.slots
        if loaded := [slot.source for slot in slots if slot.engine.info.sees and slot.source != "demo"]:
            return loaded[0]
        if slots and manager.settings.max_models == 1:
            return None
        rows = [row for row in manager.others().values() if row.source != "demo" and _sees(row)]
        spare = room(device_for(manager.settings.device), replacing=False) if rows else 0
        sizes = {row.source: row.size or 0 for row in rows if (row.size or 0) <= spare}
        quick = [source for source, size in sizes.items() if size <= QUICK_BYTES]
        best = max(quick, key=sizes.__getitem__) if quick else min(sizes, key=sizes.__getitem__, default=None)
        return best and as_started(best, manager.settings)

    def look(
        self, picture: Attachment, question: str, asker: Request, report: Report, *, beside: str = "", source: str = ""
    ) -> Sight:
        """`asker` says whose it is. `beside` is the model that waits for the answer. To stop, `report` may raise."""
        if not (source := source or self.source() or ""):
            advice = "Download one that sees, or name it with --vision-model."
            raise NoVisionError(f"No model here can see {picture.name}.", advice=advice)
        key = source, picture.identity, question, asker.owner
        remembers = not asker.chat and not asker.temporary  # a chat keeps its own, and erases them
        with self._lock:
            if remembers and (known := self._seen.get(key)):
                return known
        try:
            lease = self._manager.lease(
                source, report, fetch=source == self._manager.settings.vision_model, beside=beside
            )
        except LoadError as error:
            raise UnavailableError("The model that looks could not be loaded.", advice=error.with_advice) from error
        shown = picture.but(speech=Speech(), detail=picture.detail or ("high" if picture.page else None))
        request = replace(
            Request(owner=asker.owner, chat=asker.chat, temporary=asker.temporary, party=asker.party),
            speed=Speed(cache_prompt=asker.speed.cache_prompt),
            messages=[Message("user", [shown, question[:MAX_QUESTION_CHARACTERS]])],
            sampling=_STEADY,
            thinking=Thinking(enable_thinking=False),
            stopping=Stopping(max_tokens=MAX_PAGE_TOKENS if picture.page else MAX_TOKENS),
        )
        with lease as engine, engine.stream(request) as stream:
            while not stream.done:
                report(Progress(f"{engine.info.name} is looking at {label_of(picture)}"))
                time.sleep(REPORT_SECONDS)
            stream.raise_if_interrupted()
            sight = Sight(engine.info.name, stream.result().answer.strip() or "(nothing)")
        with self._lock:
            self._seen.update({key: sight} if remembers else {})
        return sight


def questions_for(picture: Attachment, question: str) -> list[str]:
    """A small model does better when it is asked one thing at a time. The second look comes from its cache."""
    return [usual_question(picture), *filter(None, [question.strip()[-MAX_QUESTION_CHARACTERS:]])]


def told(label: str, question: str, model: str, text: str) -> str:
    """As the model that cannot see is given it."""
    return f"{model} has looked at {label}.\nIt was asked: {question}\nIt said: {text}\n"
