"""The flags that say how the bench asks."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from core.bench.variant import NAMES, Variant
from core.media.text import decoded
from core.model_store.disk import resolved
from core.request.errors import RequestError
from core.system.settings import ToolSettings

_NEXT = re.compile(r"[,;]\s*(?=[a-z_-]+=)|\s+(?=(?:" + "|".join(NAMES) + ")=)")


class AskingSettings(ToolSettings):
    """The flags that say how the bench asks, and the variants that they make."""

    system: str = Field(default="", description="A system prompt.")
    no_think: bool = Field(default=False, description="Answer without thinking.")
    thinking_budget: int | None = Field(
        default=None, ge=-1, description="The most tokens of thought: 2048; -1 is no limit."
    )
    detail: str = Field(default="normal", description="low, normal or high.")
    seed: int = Field(default=1, description="One seed gives one text; -1 draws a seed.")
    max_tokens: int | None = Field(
        default=None, ge=1, description="The most tokens to write: 2048 past the thinking budget."
    )
    json_schema: str | None = Field(default=None, description="A JSON schema for the answer, or a file that holds one.")

    def variants(self, differences: Sequence[str] = ()) -> list[Variant]:
        given = self.model_dump(exclude={"no_think", "json_schema", *ToolSettings.model_fields}, exclude_none=True)
        given |= {"look_again": self.look_again, "tools": self.mcp is not None}
        shared = Variant().changed(
            given | {"think": "Off" if self.no_think else "Auto", "json_schema": _schema(self.json_schema)}
        )
        return [shared.changed(_read(text)) for text in differences] or [shared]


def _read(text: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for part in filter(None, _NEXT.split(text.strip())):
        name, equals, value = part.partition("=")
        if not equals:
            raise RequestError(f"--variant {text} sets nothing: write it as think=off or model=demo,seed=2.")
        name = name.strip().lower().replace("-", "_")
        settings[name] = (
            _schema(value) if name == "json_schema" else resolved(value) if name == "model" else value.strip()
        )
    return settings


def _schema(given: str | None) -> Any:
    try:
        return given and json.loads(
            given if given.lstrip().startswith("{") else decoded(Path(given).read_bytes()) or ""
        )
    except OSError as error:
        raise RequestError(
            f"The schema {given} cannot be read ({error.strerror}): name a file, or give JSON."
        ) from error
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The schema is not valid JSON ({error}): mend it.") from error
