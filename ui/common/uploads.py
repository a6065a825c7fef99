"""The files that pages have uploaded. Gradio would keep everyone's together, so this takes over its route."""

import shutil
import uuid
from contextlib import suppress
from pathlib import Path

import anyio
from python_multipart.exceptions import FormParserError
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from core.system.paths import erase_idle, tag_of
from ui.common.gradio_insides import UPLOAD_PATH, save_uploads, upload_folder


def _folder() -> Path:
    return upload_folder() / "owners"


def new_upload_folder(owner: str) -> Path:
    """Each upload has a folder of its own, so one file attached twice is two. In it lies `DIGEST/NAME`."""
    return _folder() / tag_of(owner) / uuid.uuid4().hex


def is_upload_of(owner: str, path: str) -> bool:
    return "\0" not in path and ".." not in Path(path).parts and Path(path).is_relative_to(_folder() / tag_of(owner))


def discard_upload(path: Path) -> None:
    """So that no copy outlives its use. A page names the file, so nothing but an upload is ever deleted."""
    if path.resolve().is_relative_to(_folder()):
        with suppress(PermissionError):  # on Windows, while it is being listened to; a restart erases it
            path.unlink(missing_ok=True)


def expire_uploads(before: float) -> None:
    erase_idle(_folder(), "*/*", before)


async def receive(connection: Request, target: Path) -> None:
    """Writes a body that is one file."""
    try:
        async with await anyio.open_file(target, "wb") as file:
            async for piece in connection.stream():
                await file.write(piece)
    except ClientDisconnect as error:
        raise ConnectionError(0, "it did not arrive whole") from error


async def _upload(request: Request) -> Response:
    """A failure leaves nothing."""
    folder = new_upload_folder(request.state.owner)
    try:
        return JSONResponse(await save_uploads(request, folder))
    except HTTPException as error:
        reason = error.detail
        status = error.status_code
    except (MultiPartException, FormParserError, ClientDisconnect, TypeError):
        reason = "The upload did not arrive whole: attach the file again."
        status = 400
    except OSError as error:
        reason = f"The file cannot be saved ({error.strerror}): check its name, and the disk."
        status = 507
    shutil.rmtree(folder, ignore_errors=True)
    return PlainTextResponse(reason, status)


UPLOAD_ROUTE = Route(UPLOAD_PATH, _upload, methods=["POST"])
