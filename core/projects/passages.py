"""Cut a file's words into passages, and find the pictures that a model must look at for more."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from core.media.documents import contents_of, parts_of
from core.media.formats import document_of
from core.media.loader import open_media
from core.media.picture import Picture
from core.media.sections import rough_tokens
from core.media.storyboard import scenes_of, transcript
from core.media.thumbnails import frame_at
from core.media.video import Video
from core.projects.index import Passage, Task
from core.prompt.tokenizer import cleaned
from core.request.errors import MediaError
from core.request.request import Attachment
from core.request.speech import Line

PASSAGE_TOKENS = 220
PASSAGE_SECONDS = 30
PAUSE_SECONDS = 1.5  # after which a passage of speech may end early
HEARING_SECONDS = 600  # of a recording, in one task
SECONDS_A_SCENE = 15
MIN_SCENES, MAX_SCENES = 8, 200
MIN_SIDE = 300  # pixels; a smaller picture within a text is taken for a logo
MAX_PICTURES = 24  # of one section
_BREAKS = (r"\n\s*\n|(?<=[.!?:])[ \t]*\n|(?<=[.!?]) (?=[A-Z])|(?<=[。！？])", r"\n", r"\s", r"(?s:.{50})")
_HEADINGS = re.compile(r"^(\|.*\|\n)(?:\|.*(?:\n|\Z))+", re.MULTILINE)


def _spans(text: str, start: int, end: int, level: int = 0) -> Iterator[tuple[int, int]]:
    """Sentences, or for one that is too long its lines, or their words."""
    stops = [found.end() for found in re.compile(_BREAKS[level]).finditer(text, start, end)]
    for stop in (*stops, end):
        if rough_tokens(text[start:stop]) > PASSAGE_TOKENS:
            yield from _spans(text, start, stop, level + 1)
        elif stop > start:
            yield start, stop
        start = stop


def cut(text: str) -> list[str]:
    """Into passages of about one size. One that begins within a table has the table's headings in front."""
    text = cleaned(text)
    tokens = rough_tokens(text)
    even = tokens / max(math.ceil(tokens / PASSAGE_TOKENS), 1)
    starts, taken = [0], 0.0
    for start, end in _spans(text, 0, len(text)):
        own = rough_tokens(text[start:end])
        if taken and taken + own / 2 > even:
            starts.append(start)
            taken = 0
        taken += own
    if taken < even / 4:  # a few words by themselves are near to everything in meaning
        starts = starts[: max(len(starts) - 1, 1)]
    tables = [table for table in _HEADINGS.finditer(text) if rough_tokens(table[1]) < PASSAGE_TOKENS / 2]
    passages = []
    for start, end in zip(starts, [*starts[1:], len(text)], strict=True):
        lead = "".join(table[1] for table in tables if table.end(1) <= start < table.end())
        passages.append(lead + text[start:end].strip())
    return [passage for passage in passages if re.search(r"\w", passage)]


def of_speech(lines: Sequence[Line]) -> list[Passage]:
    groups: list[list[Line]] = []
    for line in lines:
        length = groups[-1][-1].end - groups[-1][0].start if groups else math.inf
        has_paused = bool(groups) and line.start - groups[-1][-1].end >= PAUSE_SECONDS
        if length >= (PASSAGE_SECONDS / 3 if has_paused else PASSAGE_SECONDS):
            groups.append([])
        groups[-1].append(line)
    return [Passage(cleaned(transcript(own)), "heard", None, own[0].start, own[-1].end) for own in groups]


def read(file: Attachment) -> tuple[list[Passage], list[Task]]:
    """Returns the file's own words, and the tasks that get the rest."""
    contents = contents_of(file)
    if contents.kind == "picture":
        return [], [Task("look")]
    if contents.kind in ("sound", "clip"):
        starts = range(0, math.ceil(contents.duration), HEARING_SECONDS) if contents.has_sound else ()
        stretches = [(start, min(start + HEARING_SECONDS, contents.duration)) for start in starts]
        tasks = [Task("hear", None, start, end, end - start) for start, end in stretches]
        return [], tasks + [Task("scenes", amount=contents.duration)] * (contents.kind == "clip")
    passages, tasks, met = [], [], set[str]()
    for page, section in enumerate(document_of(file).sections, 1):
        passages += [Passage(text, page=page) for text in cut(section.text) if page == 1 or not text.isdecimal()]
        pictures = {own.digest for own in section.pieces if isinstance(own, Attachment) and _is_large(own)}
        if section.picture_is == "all":
            tasks.append(Task("look", page))
        elif pictures - met:
            tasks.append(Task("glance", page, amount=min(len(pictures), MAX_PICTURES)))
        met |= pictures
    return passages, tasks


def _is_large(picture: Attachment) -> bool:
    with suppress(MediaError):
        return min(open_media(picture).size) >= MIN_SIDE
    return False


def scenes_in(file: Attachment) -> list[Task]:
    """A look at each of a clip's most distinct scenes."""
    clip = open_media(file)
    assert not isinstance(clip, Picture)
    timeline = clip.timeline
    count = min(max(round(timeline.duration / SECONDS_A_SCENE), 1), MAX_SCENES)
    if isinstance(clip, Video) and timeline.duration > SECONDS_A_SCENE:
        indices = scenes_of(clip).max_distinct(max(count, MIN_SCENES))
    else:
        indices = timeline.spread(count)
    times = [timeline.time_of(index) for index in indices]
    return [Task("look", None, start, end) for start, end in zip(times, [*times[1:], timeline.duration], strict=True)]


def pictures_at(file: Attachment, kind: str, page: int | None, seconds: float | None) -> list[Attachment]:
    """A clip's frame, a document's page, the pictures within a section, or a picture or its tiles."""
    if seconds is not None:
        return [frame_at(file, seconds)]
    if kind == "pages":
        return [file.but(page=page)]
    if page:
        inside = (piece for piece in document_of(file).sections[page - 1].pieces if isinstance(piece, Attachment))
        return list(filter(_is_large, inside))[:MAX_PICTURES]
    return [part for part in parts_of(file) if isinstance(part, Attachment)]
