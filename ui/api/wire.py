"""JSON as it is sent."""

import json
from typing import Any

from fastapi import Response

Json = dict[str, Any]


def encoded(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")  # it may quote a request's lone surrogate


def respond(value: Any, status: int = 200) -> Response:
    return Response(encoded(value), status, media_type="application/json")
