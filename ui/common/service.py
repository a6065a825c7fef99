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

    @app.exception_handler(MullError)
    async def explain(_: Request, error: MullError) -> JSONResponse:
        return JSONResponse({"problem": str(error).encode(errors="replace").decode()}, 400)

    @app.exception_handler(HTTPException)
    async def explain_refusal(_: Request, error: HTTPException) -> JSONResponse:
        return JSONResponse({"problem": error.detail}, error.status_code)

    @app.exception_handler(MemoryError)
    async def explain_memory(connection: Request, _: MemoryError) -> JSONResponse:
        return await explain(connection, MemoryRanOutError())

    @app.exception_handler(OSError)
    async def explain_disk(connection: Request, error: OSError) -> JSONResponse:
        return await explain(
            connection, MullError(f"A file cannot be read or saved ({error.strerror}): check the disk.")
        )

    @app.exception_handler(RequestValidationError)
    async def explain_body(connection: Request, error: RequestValidationError) -> JSONResponse:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
        field = [step for step in problem["loc"] if isinstance(step, str)][-1]  # a number is a place in a list
        return await explain(connection, MullError(f"{field.capitalize()}: {reason}."))

    return app
