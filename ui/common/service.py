"""The JSON routes behind a tab. They are the page's own, and no public API."""

import re
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException

from core.request.errors import MemoryRanOutError, MullError
from core.system.paths import scratch


async def _owner(connection: Request) -> str:
    return connection.state.owner


Owner = Annotated[str, Depends(_owner)]


def download(name: str, write: Callable[[Path], object]) -> Response:
    """A file that is written for one response."""
    folder = TemporaryDirectory(dir=scratch())
    try:
        write(target := Path(folder.name) / "download")
    except OSError as error:
        folder.cleanup()
        raise HTTPException(507, f"The export cannot be made ({error.strerror}): check the server's disk.") from error
    name = re.sub(r"[^\w.]+", " ", name).strip(" .")
    return FileResponse(target, filename=name, background=BackgroundTask(folder.cleanup))


def service() -> FastAPI:
    """A failure is answered as `{"problem": …}`, which `mull.call` in the page throws."""
    app = FastAPI(openapi_url=None)

    async def explain(_: Request, error: Exception) -> JSONResponse:
        problem = _problem(error).encode(errors="replace").decode()
        return JSONResponse({"problem": problem}, error.status_code if isinstance(error, HTTPException) else 400)

    for kind in (MullError, HTTPException, MemoryError, OSError, RequestValidationError):
        app.add_exception_handler(kind, explain)
    return app


def _problem(error: Exception) -> str:
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        field = [step for step in problem["loc"] if isinstance(step, str)][-1]  # a number is a place in a list
        return f"{field.capitalize()}: {problem['msg'].removeprefix('Value error, ').rstrip('.')}."
    if isinstance(error, OSError):
        return f"A file cannot be read or saved ({error.strerror}): check the disk."
    if isinstance(error, HTTPException):
        return error.detail
    return str(MemoryRanOutError() if isinstance(error, MemoryError) else error)
