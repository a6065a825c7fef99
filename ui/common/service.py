"""The JSON routes behind a tab. They are the page's own, and no public API."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from core.errors import MullError


def service() -> FastAPI:
    """A failure is answered as `{"problem": …}`, which `mull.call` in the page throws."""
    app = FastAPI(openapi_url=None)

    @app.exception_handler(MullError)
    async def explain(_: Request, error: MullError) -> JSONResponse:
        return JSONResponse({"problem": str(error).encode(errors="replace").decode()}, 400)

    @app.exception_handler(RequestValidationError)
    async def explain_body(connection: Request, error: RequestValidationError) -> JSONResponse:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
        return await explain(connection, MullError(f"{str(problem['loc'][-1]).capitalize()}: {reason}."))

    return app
