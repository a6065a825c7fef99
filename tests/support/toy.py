"""The toy models and their known answers."""

import json
from pathlib import Path

from core import Attachment, Detail, Message, Request, Sampling, Thinking
from core.system.paths import ASSETS

TOY = Path(__file__).parents[1] / "data"
RELEASED_HOME = TOY / "home-1bd2380"  # as that release wrote it
MEDIA = TOY / "media"
MMPROJ, Q8_0 = ASSETS / "demo" / "mmproj-toy-F16.gguf", ASSETS / "demo" / "toy-Q8_0.gguf"
ANSWERS = json.loads((TOY / "answers.json").read_bytes())
GREEDY = Sampling(temperature=0, presence_penalty=0)


def user(*parts):
    """Paths become attachments."""
    return Message("user", [Attachment.from_path(part) if isinstance(part, Path) else part for part in parts])


def asking(*parts, sampling=GREEDY, **settings):
    return Request([user(*parts)], sampling, **settings)


def request_for(row, *, thinking=True):
    files = [MEDIA / row[kind] for kind in ("image", "video") if kind in row]
    history = [Message(**message) for message in row.get("history", [])]
    detail = Detail(picture_tokens=row.get("picture_tokens"))
    return Request([*history, user(*files, row["question"])], GREEDY, Thinking(enable_thinking=thinking), detail=detail)


DOCUMENTS = MEDIA.parent / "documents"
MEETING = MEDIA / "meeting.ogg"
