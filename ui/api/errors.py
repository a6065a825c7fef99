"""Failures in the shape that OpenAI's and llama.cpp's clients read."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from core.errors import ContextError, MullError, RequestError, UnavailableError

_TYPES = {401: "authentication_error", 404: "not_found_error", 500: "server_error", 503: "unavailable_error"}


def _body(status: int, message: str, kind: str | None = None) -> dict[str, Any]:
    text = message.encode(errors="replace").decode()  # it may quote a request's lone surrogate
    return {"error": {"code": status, "message": text, "type": kind or _TYPES.get(status, "invalid_request_error")}}


def error_body(error: Exception) -> dict[str, Any]:
    match error:
        case ContextError():
            return _body(400, str(error), "exceed_context_size_error")
        case RequestError():
            return _body(400, str(error))
        case UnavailableError():
            return _body(503, str(error))
        case HTTPException():
            return _body(error.status_code, error.detail)
        case RequestValidationError():
            return _body(400, _first_problem(error))
        case MullError():
            return _body(500, str(error))
        case _:
            return _body(500, f"Mull failed ({type(error).__name__}): its log has the details.")


def _first_problem(error: RequestValidationError) -> str:
    problem = max(
        error.errors(), key=lambda found: len(found["loc"])
    )  # of a union's branches, the one that got furthest
    if problem["type"] == "json_invalid":
        return f"The body is not valid JSON: {problem['ctx']['error']}."
    field = ".".join(str(step) for step in problem["loc"][1:] if "[" not in str(step))
    if not field:
        return "The body must be a JSON object, sent with Content-Type: application/json."
    return f"{field}: {problem['msg'].removeprefix('Value error, ')}."


def handle_errors(api: FastAPI) -> None:
    async def respond(_: Request, error: Exception) -> JSONResponse:
        body = error_body(error)
        return JSONResponse(body, body["error"]["code"])

    for kind in (MullError, HTTPException, RequestValidationError, Exception):
        api.add_exception_handler(kind, respond)
