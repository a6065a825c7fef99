"""JSON and errors, as they are sent."""

import errno
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator
from starlette.exceptions import HTTPException

from core.reply.tools import MAX_DEPTH
from core.request.errors import (
    ContextError,
    MemoryRanOutError,
    MullError,
    NoVisionError,
    QuotaError,
    RequestError,
    SettingError,
    TimeLimitError,
    UnavailableError,
    UnsupportedError,
)

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # or each wrong item would be reported
Json = dict[str, Any]


def _none_if_wrong(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        return None


Lenient = WrapValidator(_none_if_wrong)
"""Clients put all sorts of things into some fields, and such requests have always been taken."""


def encoded(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")  # it may quote a request's lone surrogate


def respond(value: Any, status: int = 200) -> Response:
    return Response(encoded(value), status, media_type="application/json")


RTP_PATH = "/generate"
OLLAMA_PATH = "/api"
MESSAGES_PATH = "/v1/messages"
RESPONSES_PATH = "/v1/responses"
TOO_DEEP = f"The body is nested more than {MAX_DEPTH} deep: flatten it."


class WrongTypeError(SettingError):
    """RTP-LLM tells this apart from a value that is out of range."""


# The first kind that fits gives the status, OpenAI's type, and RTP-LLM's code.
_KINDS: list[tuple[type[Exception], int, str, str]] = [
    (ContextError, 400, "exceed_context_size_error", "511_LONG_PROMPT_ERROR"),
    (UnsupportedError, 501, "not_supported_error", "515_UNSUPPORTED_OPERATION"),
    (WrongTypeError, 400, "invalid_request_error", "604_ERROR_GENERATE_CONFIG_FORMAT"),
    (RequestError, 400, "invalid_request_error", "507_ERROR_INPUT_FORMAT_ERROR"),
    (TimeLimitError, 408, "timeout_error", "603_GENERATE_TIMEOUT"),
    (QuotaError, 429, "rate_limit_error", "409_CONCURRENCY_LIMIT_ERROR"),
    (MemoryRanOutError, 503, "unavailable_error", "602_MALLOC_ERROR"),
    (UnavailableError, 503, "unavailable_error", "409_CONCURRENCY_LIMIT_ERROR"),
    (HTTPException, 400, "invalid_request_error", "507_ERROR_INPUT_FORMAT_ERROR"),
    (Exception, 500, "server_error", "514_UNKNOWN_ERROR"),
]
_HTTP_TYPES = {401: "authentication_error", 404: "not_found_error", 403: "permission_error", 429: "rate_limit_error"}


_ANTHROPIC_TYPES = _HTTP_TYPES | {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}


def is_advised(connection: Request) -> bool:
    """Whether the caller is whoever started Mull, and so can follow advice about its flags and files."""
    return connection.app.state.own_machine


def failure(error: Exception, path: str, *, advised: bool = False) -> tuple[Json, int]:
    """The body and the status."""
    if isinstance(error, RequestValidationError):
        error = body_error([{**problem, "loc": problem["loc"][1:]} for problem in error.errors()])
    if isinstance(error, HTTPException) and isinstance(error.__cause__, RecursionError):  # as FastAPI parsed it
        error = RequestError(TOO_DEEP)
    cause = error.__cause__ if isinstance(error, HTTPException) else error  # as FastAPI spooled a form's file
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        error = UnavailableError(f"The server's disk is full ({cause.strerror}): send this again once there is room.")
    if isinstance(error, MemoryError):
        error = MemoryRanOutError()
    status, kind, code = next(row[1:] for row in _KINDS if isinstance(error, row[0]))
    message = f"Mull failed ({type(error).__name__}): its log has the details."
    if isinstance(error, MullError):
        message = error.with_advice if advised else str(error)
    if isinstance(error, HTTPException):
        status = error.status_code
        kind = _HTTP_TYPES.get(error.status_code, kind)
        message = error.detail
    if path.startswith(f"{OLLAMA_PATH}/"):
        return {"error": message}, status
    if path.endswith(RTP_PATH):
        return {"error_code": int(code.partition("_")[0]), "error_code_str": code, "message": message}, status
    if MESSAGES_PATH in path:
        return _for_anthropic(error, message, status)
    if "/responses" in path:
        return _for_responses(error, message, kind), status
    details: Json = {"param": error.name} if isinstance(error, SettingError) else {}
    if isinstance(error, ContextError):
        details = {"n_prompt_tokens": error.tokens, "n_ctx": error.context}
    return {"error": {"code": status, "message": message, "type": kind, **details}}, status


def _for_anthropic(error: Exception, message: str, status: int) -> tuple[Json, int]:
    if isinstance(error, ContextError):  # by these words, a client knows to compact
        context = error.context or 0
        message = f"prompt is too long: {max(error.tokens or 0, context + 1)} tokens > {context} maximum"
    if isinstance(error, NoVisionError):  # as llama-server answers
        message, status = f"Image input is not supported. {message}", 500
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}, status


def _for_responses(error: Exception, message: str, kind: str) -> Json:
    param = error.name if isinstance(error, SettingError) else None
    code = "previous_response_not_found" if param == "previous_response_id" and "no response" in message else None
    if isinstance(error, ContextError):  # by this code and these words, a client knows to compact
        kind, param, code = "invalid_request_error", "input", "context_length_exceeded"
        message = f"Your input exceeds the context window of this model. {message}"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def is_wrong_type(problem: Mapping[str, Any]) -> bool:
    return str(problem["type"]).endswith(("_type", "_parsing", "_from_float"))


def body_error(problems: Sequence[Mapping[str, Any]], sent_as: Mapping[str, str] | None = None) -> RequestError:
    """Of pydantic's problems with a union's branches, the one that got furthest; under the caller's own name."""
    problem = max(problems, key=lambda found: (len(found["loc"]), not is_wrong_type(found)))
    if problem["type"] == "json_invalid":
        return RequestError(f"The body is not valid JSON: {problem['ctx']['error']}.")
    steps = [str(step) for step in problem["loc"] if not _is_branch(str(step))]
    if not steps:
        return RequestError("The body must be a JSON object, sent with Content-Type: application/json.")
    if steps[0] == "per_sequence" and len(steps) > 2 and steps[2] in (sent_as or {}):
        steps = [steps[2], steps[1], *steps[3:]]
    name = ".".join([(sent_as or {}).get(steps[0], steps[0]), *steps[1:]])
    kind = WrongTypeError if is_wrong_type(problem) else SettingError
    return kind(name, f"{problem['msg'].removeprefix('Value error, ')}.")


def _is_branch(step: str) -> bool:
    """Pydantic names a union's branch among the keys."""
    return "[" in step or step[:1].isupper() or step.startswith("constrained-") or step in ("str", "int", "bool")


def refusal(error: Exception, path: str) -> Response:
    return respond(*failure(error, path))


def handle_errors(api: FastAPI, *, own_machine: bool) -> None:
    api.state.own_machine = own_machine

    async def handle(connection: Request, error: Exception) -> Response:
        response = respond(*failure(error, connection.url.path, advised=is_advised(connection)))
        if isinstance(error, RequestError):  # the SDKs would send it again after any status from 500 up
            response.headers["X-Should-Retry"] = "false"
        return response

    for kind in (MullError, HTTPException, RequestValidationError, MemoryError, Exception):
        api.add_exception_handler(kind, handle)
