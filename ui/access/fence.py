"""Gradio's routes know of no owners. Only those that the page uses are let through, each held to one owner."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request

from core.paths import tag_of
from ui.common.uploads import is_upload_of

_API = "/gradio_api/"
OPEN = re.compile(
    r"/(assets|static|examples|modules)/.+|/(theme\.css|favicon\.ico|manifest\.json|icon-\d+\.png|gradio_api/startup-events)"
)
"""What is the same for everyone."""
UPLOAD = re.compile(r"/gradio_api/upload|/page/bench/trays/\w+/files")
_OWNED = re.compile(r"/(config/?)?|/(page|media|export)/.+|/gradio_api/(info/?|app_id/?|upload|queue/join)")


def fence_address(request: Request, owner: str) -> None:
    """A browser chooses its session's name. With the owner's tag in front, it can name none of another's."""
    scope, path = request.scope, request.scope["path"]
    if path == f"{_API}queue/data":
        session = tag_of(owner) + request.query_params.get("session_hash", "")
        scope["query_string"] = urlencode({"session_hash": session}).encode()
    elif found := re.fullmatch(rf"({_API}heartbeat/)(\w+)", path):
        scope["path"] = found[1] + tag_of(owner) + found[2]
    elif not (_OWNED.fullmatch(path) or is_upload_of(owner, path.removeprefix(f"{_API}file="))):
        raise HTTPException(404, "There is nothing at this address.")


def fence_event(request: Request, owner: str, body: bytes) -> bytes:
    """Gradio would read, or download, whatever an event names as a file."""
    if request.scope["path"] != f"{_API}queue/join":
        return body
    try:
        event = json.loads(body)
        if event["fn_index"] not in request.app.get_blocks().fns:
            raise KeyError("fn_index")
        if not all(is_upload_of(owner, path) for path in _paths(event)):
            raise HTTPException(403, "An attached file is not one of your uploads: remove it, and attach it again.")
        return json.dumps(event | {"session_hash": tag_of(owner) + event["session_hash"]}).encode()
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise HTTPException(400, "This is not an event of the page: reload it.") from error


def _paths(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and "path" in value:
        yield str(value["path"])
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _paths(inner)
