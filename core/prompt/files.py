"""Read the files that shape prompts: a template given as `--template`, and the prompts of `--tasks`."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from core.prompt.chat import ChatTemplate, Extras, Template
from core.prompt.conversation import Conversation, Fields
from core.prompt.tokenizer import cleaned
from core.request.errors import LoadError, RequestError
from core.system.paths import ASSETS

BUILT_IN = {path.stem: path for path in sorted((ASSETS / "templates").glob("*.json"))}
_ONE_DEVICE = "Mull runs a model on one device"
_WITHOUT_EFFECT = {
    "tensor_parallel_shards": _ONE_DEVICE,
    "pipeline_parallel_stages": _ONE_DEVICE,
    "sliding_window_size": "the model's own attention decides",
}


def read_template(name: str, variables: Mapping[str, Any] | None = None) -> ChatTemplate:
    """A built-in name, or a file of Jinja or JSON that is or holds a template. `variables` are for Jinja."""
    path = BUILT_IN.get(name) or Path(name).expanduser()
    if not path.is_file():
        raise LoadError(f"There is no template {name}: give a Jinja or JSON file, or one of {', '.join(BUILT_IN)}.")
    text = _text(path)
    if path.suffix.lower() == ".json" or re.match(r'\s*\{\s*"', text):
        config = _json(path, text)
        if not isinstance(config, dict) or not isinstance(config.get("chat_template"), str):
            return _conversation(path, config)
        text = config["chat_template"]
    if not re.search(r"\bmessages\b", text):
        raise LoadError(f"{path.name} never uses `messages`, so it is no chat template: give another file.")
    return Template(text, variables, f"The template {path.name}")


def chosen_template(
    model: str, given: str | None, models_template: str | None, variables: Mapping[str, Any]
) -> ChatTemplate:
    """The template that was `given` by name or path, or else the model's `own` source."""
    if given:
        return read_template(given, variables)
    if not models_template:
        raise LoadError(f"{model} has no chat template: choose its Instruct version, or give one as --template.")
    return Template(models_template, variables)


def read_tasks(path: Path) -> dict[str, str]:
    """An object of prompts by name, or RTP-LLM's list of objects with `task_id` and `prompt`."""
    tasks = _json(path, _text(path))
    if isinstance(tasks, list) and all(isinstance(task, dict) and "task_id" in task for task in tasks):
        tasks = {_task_name(task["task_id"]): task.get("prompt") for task in tasks}
    if not isinstance(tasks, dict) or not all(isinstance(prompt, str) for prompt in tasks.values()):
        raise LoadError(f'{path.name} holds no tasks: write {{"ID": "PROMPT"}} or [{{"task_id": 1, "prompt": "…"}}].')
    return {name: cleaned(prompt) for name, prompt in tasks.items()}


def _task_name(written: object) -> str:
    """Spreadsheets and pandas write 1 as 1.0."""
    return str(int(written) if isinstance(written, float) and written.is_integer() else written)


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise LoadError(f"{path.name} is not UTF-8 text: save it as UTF-8.") from error


def _json(path: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path.name} is not valid JSON ({error}): mend it.") from error


def _conversation(path: Path, config: Any) -> Conversation:
    if not isinstance(config, dict):
        raise LoadError(f"{path.name} is no conversation template: it must hold one JSON object.")
    conversation = config.get("conv_template", config)
    if isinstance(conversation, str):  # older configs only name theirs
        if conversation not in BUILT_IN:
            raise LoadError(
                f"{path.name} names the template {conversation}: write it out, or use one of {', '.join(BUILT_IN)}."
            )
        conversation = json.loads(BUILT_IN[conversation].read_bytes())
    try:
        return Conversation(
            Fields.model_validate(conversation), json.dumps(conversation, ensure_ascii=False), _extras(config)
        )
    except ValidationError as error:
        problem = max(error.errors(), key=lambda found: len(found["loc"]))
        field = ".".join(str(step) for step in problem["loc"] if "[" not in str(step)) or "conv_template"
        raise LoadError(f"In {path.name}, {field} is wrong ({problem['msg']}): mend it.") from error
    except RequestError as error:
        raise LoadError(f"{path.name} cannot be used. {error}") from error


def _extras(config: Mapping[str, Any]) -> Extras:
    """A number of the wrong type is ignored, as MLC LLM ignores it."""
    inner = config.get("model_config")
    both = [*(inner.items() if isinstance(inner, dict) else ()), *config.items()]
    numbers = {key: value for key, value in both if type(value) is int and value > 0}
    return Extras(
        context=numbers.get("context_window_size"),
        chunk=numbers.get("prefill_chunk_size"),
        batch=numbers.get("max_batch_size"),
        notes=[f"{key} has no effect: {why}." for key, why in _WITHOUT_EFFECT.items() if numbers.get(key, 1) > 1],
    )
