"""An MCP server's result as text and pictures."""

import base64
import json
from collections.abc import Sequence
from typing import Any

from core.media.loader import find_media
from core.media.picture import Picture
from core.media.pixels import at_most
from core.request.attachment import Attachment
from core.request.errors import MediaError
from core.tools.base import Outcome, ToolError

MAX_PICTURES = 4
MAX_PICTURE_BYTES = 20_000_000


def outcome_of(result: Any, tool: str, remark: str = "") -> Outcome:
    """Whatever the model cannot take is named in its place."""
    texts = []
    written = []  # the server's own
    pictures: list[Attachment] = []
    for block in result.content:
        block = block.resource if block.type == "resource" else block
        mime_type = getattr(block, "mime_type", None) or ""
        encoded = getattr(block, "data", None) or getattr(block, "blob", None)
        if (text := getattr(block, "text", None)) is not None:
            texts.append(text)
            written.append(text)
        elif not encoded:
            texts.append(_link(block))
        elif not mime_type.startswith("image/"):
            texts.append(f"({mime_type or 'a file'}, which is left out)")
        elif len(pictures) == MAX_PICTURES:
            texts.append(f"(a picture, which is left out: a result may have {MAX_PICTURES})")
        elif picture := _picture(encoded, f"picture {len(pictures) + 1} from {tool}"):
            pictures.append(picture)
        else:
            texts.append("(a picture that is damaged or too large)")
    if (data := result.structured_content) is not None and not _repeats(data, written, result.content):
        texts.append(json.dumps(data, ensure_ascii=False))
    if remark:
        texts.insert(0, remark)  # the end of a long result is cut off
    if result.is_error:
        raise ToolError("\n".join(texts) or "The tool failed, and did not say why.")
    return Outcome("\n".join(texts), pictures)


def _link(block: Any) -> str:
    about = (getattr(block, field, None) for field in ("title", "name", "description", "mime_type"))
    return f"(a link to {'; '.join(map(str, dict.fromkeys(filter(None, [getattr(block, 'uri', 'nothing'), *about]))))})"


def _repeats(data: Any, texts: Sequence[str], blocks: Sequence[Any]) -> bool:
    """Whether structured content says only what the blocks say. A server may have wrapped it in one key."""
    values = [_json_or_text(text) for text in texts]
    as_sent = [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in blocks]
    said = [*values, *texts, values, texts, as_sent] if blocks else []
    return data in said or (isinstance(data, dict) and len(data) == 1 and next(iter(data.values())) in said)


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _picture(encoded: str, name: str) -> Attachment | None:
    if len(encoded) > MAX_PICTURE_BYTES * 4 // 3:
        return None
    try:
        picture = Attachment(base64.b64decode(encoded), name)
        media = find_media(picture)
        if not isinstance(media, Picture):
            return None
        media.pixels(at_most(media.size, 16))  # damage shows only now
    except (ValueError, MediaError):
        return None
    return picture
