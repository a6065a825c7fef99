"""JSON as it is sent."""

import json
from typing import Annotated, Any, TypeVar

from fastapi import Response
from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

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
