"""JSON from a model or a caller, held to what can be walked and sent on."""

import json
import re
from typing import Any

MAX_DEPTH = 64
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can spell a lone surrogate, but UTF-8 cannot


def read_json(text: str) -> Any:
    """Raises ValueError for whatever could not be sent on as JSON."""
    try:
        rewritten = json.dumps(json.loads(text, strict=False), allow_nan=False, ensure_ascii=False)
        value = json.loads(_HALF_A_CHARACTER.sub("\ufffd", rewritten))
    except RecursionError as error:
        raise ValueError("too deep") from error
    if too_deep(value):
        raise ValueError("too deep")
    return value


def too_deep(value: Any) -> bool:
    """Templates and grammars walk JSON by recursion."""
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    return bool(level)
