"""The tools by which a model looks again at the chat's own files. They read nothing else, and so need no approval."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field

from core.engine.base import Engine
from core.engine.fitting import first_sections
from core.media.documents import contents_of, in_words
from core.media.formats import document_of
from core.media.loader import open_media
from core.media.notation import clock_time, label_of_source, read_pages, read_time
from core.media.picture import Picture
from core.media.sections import named
from core.media.storyboard import lines_of, transcript
from core.request.groups import Detail
from core.request.request import Attachment
from core.request.sources import Source
from core.tools.base import CallContext, Outcome, Tool, ToolError, typed_tool

BOX_SCALE = 1000
MIN_SIDE = 32  # pixels of a zoomed region
MAX_HITS = 12
SNIPPET_CHARACTERS = 240
_Text = Annotated[
    str, BeforeValidator(lambda value: ",".join(map(str, value)) if isinstance(value, list) else str(value))
]
_FILE = Field(default="", description="The file's name. It may be left out if there is only one.")


class Zoom(BaseModel):
    bbox_2d: list[Annotated[float, Field(allow_inf_nan=False)]] = Field(
        min_length=4, max_length=4, description="The region as [x1, y1, x2, y2], each from 0 to 1000."
    )
    label: str = Field(default="", description="What is in the region.")
    img_idx: int = Field(default=0, description="Which image of the conversation, counting from 0.")


class Watch(BaseModel):
    start: _Text = Field(description="In seconds, or as 1:02:30.")
    end: _Text
    file: str = _FILE


class Read(BaseModel):
    pages: _Text = Field(description="Their numbers, such as 4 or 7-9.")
    file: str = _FILE


class Search(BaseModel):
    words: _Text


@dataclass(frozen=True)
class Looks:
    """A look stays within the stretch, the pages or the region that the user chose."""

    files: Sequence[Attachment]  # those of the chat's questions, with their speech
    engine: Engine
    detail: Detail

    def tools(self) -> list[Tool]:
        """Returns those that the chat's files give something to do."""
        has_pictures = any(contents_of(file).kind in ("picture", "pages", "prose", "slides") for file in self.files)
        tools = []
        if has_pictures and self.engine.info.sees:
            about = "Zoom in on a region of an image, to see what is too small to make out."
            tools.append(typed_tool("image_zoom_in_tool", about, Zoom, self._zoom, needs_all=True))  # as Qwen calls it
        if self._clips:
            about = "Watch a short stretch of a video or a recording closely, with what is said in it."
            tools.append(typed_tool("watch_clip", about, Watch, self._watch))
        if self._documents:
            about = "Read some pages, slides, sheets or parts of an attached document."
            tools.append(typed_tool("read_pages", about, Read, self._read))
        if self._documents or any(map(lines_of, self._clips)):
            about = "Find words in the attached documents and transcripts. Returns their pages or times."
            tools.append(typed_tool("search_files", about, Search, self._search))
        return tools

    @property
    def _clips(self) -> list[Attachment]:
        return [file for file in self.files if contents_of(file).kind in ("clip", "sound")]

    @property
    def _documents(self) -> list[Attachment]:
        return [file for file in self.files if contents_of(file).sections]

    def _zoom(self, zoom: Zoom, call: CallContext) -> Outcome:
        pictures = [media for media in map(open_media, call.shown) if isinstance(media, Picture)]
        if not 0 <= zoom.img_idx < len(pictures):
            raise ToolError(f"There is no image {zoom.img_idx}: there are {len(pictures)}, and the first is 0.")
        picture = pictures[zoom.img_idx]
        x1, y1, x2, y2 = zoom.bbox_2d
        if not all(0 <= edge <= BOX_SCALE for edge in zoom.bbox_2d) or x1 >= x2 or y1 >= y2:
            raise ToolError(f"bbox_2d must be [x1, y1, x2, y2] from 0 to {BOX_SCALE}, with x1 < x2 and y1 < y2.")
        file = picture.attachment
        outer = file.region or (0, 0, *picture.whole)
        left, right = _pixels(x1, x2, outer[0], outer[2])
        top, bottom = _pixels(y1, y2, outer[1], outer[3])
        crop = file.but(region=(left, top, right, bottom))
        if file.page:
            crop = crop.but(page=None, pages=(file.page,), form="pictures")
        return Outcome(f"That region of image {zoom.img_idx} has {right - left} by {bottom - top} pixels.", [crop])

    def _watch(self, watch: Watch, _: CallContext) -> Outcome:
        clip = file_named(watch.file, self._clips)
        contents = contents_of(clip)
        first, last = clip.span or (0, contents.duration)
        start = max(read_time(watch.start), first)
        end = min(read_time(watch.end), last, contents.duration)
        if start >= end:
            raise ToolError(f"Choose a stretch between {clock_time(first)} and {clock_time(last)}.")
        stretch = clip.but(span=(start, end))
        text = f"{clip.name} from {clock_time(start)} to {clock_time(end)}\n{transcript(lines_of(stretch))}"
        is_seen = contents.kind == "clip" and self.engine.info.sees
        said = Source(clip.name, clip.digest, transcript(lines_of(stretch)), "heard", seconds=start, end=end)
        return Outcome(text.strip(), [stretch] if is_seen else [], [said])

    def _read(self, read: Read, call: CallContext) -> Outcome:
        document = file_named(read.file, self._documents)
        contents = contents_of(document)
        wanted = [number for number in read_pages(read.pages) if number in contents.sections]
        if not wanted:
            raise ToolError(f"Choose among {named(list(contents.sections), contents.unit)} of {document.name}.")
        pages = document.but(pages=tuple(wanted))
        pages = pages if self.engine.info.sees else in_words(pages)
        taken = first_sections(self.engine, pages, self.detail, call.tokens) or wanted[:1]
        rest = wanted[len(taken) :]
        text = f"There was no room for {named(rest, contents.unit)}: ask again." if rest else ""
        return Outcome(text, [pages.but(pages=tuple(taken))])

    def _search(self, search: Search, _: CallContext) -> Outcome:
        """The passages with the rarest of the words come first."""
        words = set(search.words.casefold().replace('"', " ").replace(",", " ").split()[:20])
        passages = [(own, {word for word in words if word in own.text.casefold()}) for own in self._passages()]
        uses = Counter(word for _, found in passages for word in found)
        hits = sorted(
            (passage for passage in passages if passage[1]),
            key=lambda hit: -sum(math.log(1 + len(passages) / uses[word]) for word in hit[1]),
        )
        shown = [
            replace(own, text=_around(min(found, key=uses.__getitem__), own.text)) for own, found in hits[:MAX_HITS]
        ]
        lines = [f"{label_of_source(source)}: {source.text}" for source in shown]
        if len(hits) > MAX_HITS:
            lines.append(f"{len(hits) - MAX_HITS:,} more places match less well.")
        nothing = "Nothing has these words. Pictures and scanned pages are not searched."
        return Outcome("\n".join(lines) or nothing, sources=shown)

    def _passages(self) -> Iterator[Source]:
        for file in self._documents:
            contents = contents_of(file)
            sections = document_of(file).sections
            for number in contents.sections:
                yield Source(file.name, file.digest, sections[number - 1].text, "text", number, contents.unit)
        for file in self._clips:
            for line in lines_of(file):
                yield Source(file.name, file.digest, line.text, "heard", seconds=line.start, end=line.end)


def _pixels(low: float, high: float, start: int, stop: int) -> tuple[int, int]:
    """Returns the pixels of a box's two edges along one side, moved apart if there is too little between them."""
    length = stop - start
    first = math.floor(low * length / BOX_SCALE)
    last = math.ceil(high * length / BOX_SCALE)
    size = min(max(last - first, MIN_SIDE, length // 100), length)
    first = min(max((first + last - size) // 2, 0), length - size)
    return start + first, start + first + size


def file_named(name: str, files: Sequence[Attachment]) -> Attachment:
    """Of several with one name, the latest."""
    names = list(dict.fromkeys(file.name for file in files))
    fitting = [file for file in files if len(names) == 1 or file.name.casefold() == name.casefold()]
    if not fitting:
        raise ToolError(f"file must be one of: {', '.join(names)}.")
    return fitting[-1]


def _around(word: str, text: str) -> str:
    found = re.search(re.escape(word), text, re.IGNORECASE)
    start = max((found.start() if found else 0) - SNIPPET_CHARACTERS // 2, 0)
    return " ".join(text[start : start + SNIPPET_CHARACTERS].split())
