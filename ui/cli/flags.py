"""Make flags out of settings classes, so that each setting is declared once."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, get_args, get_origin

import typer
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import SettingsError

from core.request.errors import MullError
from core.system.settings import Settings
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
