"""Gradio's routes know of no owners. Only those that the page uses are let through, each held to one owner."""

import json
import re
from typing import Any
from urllib.parse import urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request

from core.system.paths import tag_of
from ui.common.gradio_insides import (
    EVENT_PATH,
    FILE_PREFIX,
    PAGE_PATHS,
    SESSION_FIELD,
    STATIC_PATHS,
    UPDATES_PATH,
    UPLOAD_PATH,
    files_named_in,
    is_known_event,
)
from ui.common.uploads import is_upload_of

_MULLS_STATIC_PATHS = re.compile(r"/(examples|modules|vendor)/.+|/manifest\.json|/icon-\d+\.png")
_MULLS_OWNED_PATHS = re.compile(r"/(page|media|export)/.+")
_OWN_UPLOADS = re.compile(r"/page/(bench/trays|projects)/\w+/files")


def is_static(path: str) -> bool:
    """Whether what lies there is the same for everyone."""
    return bool(STATIC_PATHS.fullmatch(path) or _MULLS_STATIC_PATHS.fullmatch(path))


def takes_uploads(path: str) -> bool:
    return path == UPLOAD_PATH or bool(_OWN_UPLOADS.fullmatch(path))


def allow_address(request: Request, owner: str) -> None:
    """A browser chooses its session's name. With the owner's tag in front, it can name none of another's."""
    path = request.scope["path"]
    if path == UPDATES_PATH:
        session = tag_of(owner) + request.query_params.get(SESSION_FIELD, "")
        request.scope["query_string"] = urlencode({SESSION_FIELD: session}).encode()
        return
    is_used = path in (EVENT_PATH, UPLOAD_PATH) or PAGE_PATHS.fullmatch(path) or _MULLS_OWNED_PATHS.fullmatch(path)
    if not is_used and not is_upload_of(owner, path.removeprefix(FILE_PREFIX)):
        raise HTTPException(404, "There is nothing at this address.")


def allow_event(request: Request, owner: str, body: bytes, app: Any) -> bytes:
    """Returns the body with the owner's session in it. An event may name only the owner's uploads."""
    if request.scope["path"] != EVENT_PATH:
        return body
    try:
        event = json.loads(body)
        if not is_known_event(app, event):
            raise ValueError("there is no such event")
        if not all(is_upload_of(owner, path) for path in files_named_in(event)):
            raise HTTPException(403, "An attached file is not one of your uploads: remove it, and attach it again.")
        return json.dumps(event | {SESSION_FIELD: tag_of(owner) + event[SESSION_FIELD]}).encode()
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise HTTPException(400, "This is not an event of the page: reload it.") from error
