"""Times, page numbers and the other choices for a file, as people write them."""

import os
import re
from pathlib import Path
from typing import Any, get_args

from core.request.errors import MediaError
from core.request.request import Attachment, Form
from core.request.sources import Source

TIME = r"\d{1,6}(?::\d{1,2}){0,2}(?:\.\d+)?"
MAX_PAGE = 10_000
_CHOICES = re.compile(r"(.+)#((?:t|pages?|as|xywh)=[^#/\\]*)")


def clock_time(seconds: float) -> str:
    """As a player shows it: 2:05, or 1:02:30."""
    minutes, rest = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def label_of_source(source: Source, seconds: float | None = None) -> str:
    """As it is cited: `lease.pdf, page 3`, or `talk.mp3, 2:05`."""
    if (seconds := source.seconds if seconds is None else seconds) is not None:
        return f"{source.name}, {clock_time(seconds)}"
    return f"{source.name}, {source.unit} {source.page}" if source.unit else source.name


def length_of(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else clock_time(seconds)


def read_time(typed: str) -> float:
    """Takes seconds, minutes:seconds, or hours:minutes:seconds."""
    text = typed.strip().replace(",", ".")
    if not re.fullmatch(TIME, text, re.ASCII):
        raise MediaError(f"{typed!r} is not a time: write seconds, or a time such as 1:02:30.")
    seconds = 0.0
    for field in text.split(":"):
        seconds = 60 * seconds + float(field)
    return seconds


def read_pages(typed: str) -> tuple[int, ...]:
    """Takes numbers and ranges, such as `1-3, 7`."""
    numbers: set[int] = set()
    for item in re.split(r"[,;\s]+", re.sub(r"\s*[-–—]\s*", "-", typed).strip(",; \t\n")):
        found = re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", item, re.ASCII)
        if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]) <= MAX_PAGE:
            raise MediaError(f"{typed[:50]!r} is not a list of pages: write one such as 1-3, 7.")
        numbers.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return tuple(sorted(numbers))


def split_choices(name: str) -> tuple[str, dict[str, Any]]:
    """Splits a file's name from the choices at its end, such as `#t=1:00,2:30` or `#pages=1-3&as=text`."""
    found = _CHOICES.fullmatch(name)
    if not found:
        return name, {}
    choices: dict[str, Any] = {}
    for item in found[2].split("&"):
        key, _, value = item.partition("=")
        if key == "t" and value.count(",") == 1:
            choices["span"] = tuple(map(read_time, value.split(",")))
        elif key in ("pages", "page"):
            choices["pages"] = read_pages(value)
        elif key == "as" and value in get_args(Form):
            choices["form"] = value
        elif key == "xywh" and re.fullmatch(r"\d{1,6}(,\d{1,6}){3}", value, re.ASCII):
            left, top, width, height = map(int, value.split(","))
            choices["region"] = (left, top, left + width, top + height)
        else:
            forms = "t=FROM,TO, pages=1-3, xywh=LEFT,TOP,WIDTH,HEIGHT, or as=text, pictures, both or source"
            raise MediaError(f"#{item[:50]} cannot be read: write {forms}.")
    return found[1], choices


def named_file(written: str | os.PathLike[str], encoding: str | None = None) -> Attachment:
    """Takes a path with any choices at its end. A file that really has such a name goes first."""
    text = os.path.expanduser(written)  # noqa: PTH111 (Path raises for a user who does not exist)
    name, choices = (text, {}) if os.path.exists(text) else split_choices(text)  # noqa: PTH110 (or on long text)
    return Attachment(Path(name), Path(name).name, encoding=encoding, **choices)


def written_choices(attachment: Attachment) -> str:
    """Returns what `split_choices` would read as the attachment's own choices."""
    items = []
    if attachment.span:
        items.append("t={:.3f},{:.3f}".format(*attachment.span))
    if attachment.pages:
        items.append(f"pages={','.join(map(str, attachment.pages))}")
    if attachment.region:
        left, top, right, bottom = attachment.region
        items.append(f"xywh={left},{top},{right - left},{bottom - top}")
    if attachment.form:
        items.append(f"as={attachment.form}")
    return f"#{'&'.join(items)}" if items else ""
