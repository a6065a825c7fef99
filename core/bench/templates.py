"""The templates in `assets/report`, with their filters."""

import time
from functools import partial

import jinja2

from core.bench.extraction.values import as_text
from core.bench.wording import counted, percent
from core.media.thumbnails import data_url
from core.prompt.segments import Preview
from core.system.paths import ASSETS

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(ASSETS / "report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
TEMPLATES.filters |= {
    "count": "{:,}".format,
    "percent": percent,
    "counted": counted,
    "as_text": as_text,
    "seconds": lambda seconds: f"{seconds:.2f} s" if seconds >= 0.1 else f"{seconds * 1000:.0f} ms",
    "day": lambda seconds: time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)),
    "exactly": partial(data_url, exact=True),
}


def preview_html(preview: Preview, model: str) -> str:
    return TEMPLATES.get_template("preview.html").render(preview=preview, model=model)
