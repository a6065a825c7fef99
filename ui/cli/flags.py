"""Make flags out of settings classes, so that each setting is declared once."""

import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from pydantic import BaseModel, Field, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import SettingsError

from core.bench.variant import NAMES, Variant
from core.media.text import decoded
from core.model_store.disk import resolved
from core.request.errors import MullError, RequestError
from core.system.settings import Settings, ToolSettings
from ui.cli.terminal import fail


def _is_group(kind: Any, base: type = BaseModel) -> bool:
    return inspect.isclass(kind) and issubclass(kind, base)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    """Values stay text, for pydantic to read and check as it does those from the environment."""
    kind: Any = (get_args(field.annotation) or [field.annotation])[0]
    shown = (
        f" [default: {field.default}]"
        if isinstance(field.default, str | int) and field.default != "" and kind is not bool
        else ""
    )
    metavar = "JSON" if _is_group(kind) else {int: "N", bool: None}.get(kind, "TEXT")
    option = typer.Option(_flag(name), help=f"{field.description}{shown}", show_default=False, metavar=metavar)
    given: Any = bool if kind is bool else list[str] if get_origin(field.annotation) is list else str
    annotation = Annotated[given | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _settings(kind: type[Settings], given: Mapping[str, Any]) -> Settings:
    values = {name: given[name] for name in kind.model_fields if name in given}
    try:
        return kind(
            **{k: json.loads(v) if _is_group(kind.model_fields[k].annotation) else v for k, v in values.items()}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        name, *inner = map(str, problem["loc"])
        source = _flag(name) if name in values else f"MULL_{name.upper()}"
        reason = problem["msg"].removeprefix("Value error, ")
        raise MullError(f"{' '.join([source, *inner])} cannot be {problem['input']}: {reason}.") from error
    except (json.JSONDecodeError, SettingsError) as error:
        raise MullError("--sampling is not valid JSON: write it as '{\"temperature\": 0.6}'.") from error


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each field of each `Settings` that it takes, and print its errors as one line.

    Flags given before a subcommand count for it too.
    """
    parameters = inspect.signature(command).parameters
    groups = {name: p.annotation for name, p in parameters.items() if _is_group(p.annotation, Settings)}
    fields = {name: field for kind in groups.values() for name, field in kind.model_fields.items()}

    @functools.wraps(command)
    def run(call: typer.Context, **arguments: Any) -> None:
        given = call.ensure_object(dict)
        given |= {name: value for name in fields if (value := arguments.pop(name)) is not None}
        if call.invoked_subcommand is None:
            try:
                command(**arguments, **{name: _settings(kind, given) for name, kind in groups.items()})
            except MullError as error:
                fail(error.with_advice)

    call = inspect.Parameter("call", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context)
    plain = [parameter for name, parameter in parameters.items() if name not in groups]
    every = [call, *plain, *(_parameter(name, field) for name, field in fields.items())]
    run.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in every}
    return run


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
