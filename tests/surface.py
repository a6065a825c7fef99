"""What programs may rely on, one line each. At a release: python -m tests.surface > tests/data/released.txt"""

import dataclasses
import inspect

import typer
from pydantic import BaseModel

import core
from core.engine.manager import ModelManager
from core.engine.wrappers import Metrics
from core.sharing.policy import Policy
from core.system.settings import ModelSettings, ServerSettings
from ui.api.routes import api_app
from ui.cli.commands import commands


def arguments(name, function):
    """An argument that can be given by position must keep its place."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = f" at {place}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        need = "" if parameter.default is parameter.empty else " optional"
        yield f"{name}({parameter.name}{where})"
        yield f"{name}({parameter.name}{where}){need}"


def python_names():
    for name in core.__all__:
        value = getattr(core, name)
        yield f"core.{name}"
        if inspect.isfunction(value) or dataclasses.is_dataclass(value):
            yield from arguments(f"core.{name}", value)
        if not inspect.isclass(value):
            continue
        if issubclass(value, BaseModel):
            yield from (f"core.{name}.{field}" for field in value.model_fields)
        for member, held in vars(value).items():
            if not member.startswith(("_", "model_")):
                yield f"core.{name}.{member}"
                if inspect.isfunction(held):
                    yield from arguments(f"core.{name}.{member}", held)
    yield from (f"core.load({setting})" for setting in ModelSettings.model_fields)


def flags(name, command):
    yield name
    for parameter in command.params:
        if parameter.param_type_name == "option":
            yield from (f"{name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", subcommand)


def fields(path, schema, definitions, within=()):
    if "$ref" in schema:
        if schema["$ref"] in within:  # a block may hold blocks
            return
        within = (*within, schema["$ref"])
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for name, inner in schema.get("properties", {}).items():
        yield f"{path}{name}"
        yield from fields(f"{path}{name}.", inner, definitions, within)
    for inner in (*schema.get("anyOf", ()), schema.get("items")):
        if isinstance(inner, dict):
            yield from fields(path, inner, definitions, within)


def routes():
    description = api_app(ModelManager(ModelSettings()), ServerSettings(), Policy(), Metrics()).openapi()
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            yield f"{method.upper()} {path}"
            for body in operation.get("requestBody", {}).get("content", {}).values():
                yield from fields(f"{method.upper()} {path} ", body["schema"], description["components"]["schemas"])


def surface():
    return {*python_names(), *flags("mull", typer.main.get_command(commands)), *routes()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
