"""Which model to load when none is named, what stands in for it, and which of the flags each model gets."""

import contextlib

from core.models.placement import gpu, likely_on_cpu, room
from core.request.errors import MullError
from core.system.preferences import changing_preferences, read_preferences
from core.system.settings import ModelSettings

CPU_MODEL = "unsloth/Qwen3.5-2B-GGUF:Q4_K_M"
GPU_MODEL = "Qwen/Qwen3.5-4B"
GPU_MODEL_BYTES = 10_000_000_000
STAND_IN = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
SMALLER_STAND_IN = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"  # which may be on disk when the hub cannot be reached
FALLBACKS = (STAND_IN, SMALLER_STAND_IN, "demo")
THINKER = "HuggingFaceTB/SmolLM3-3B"  # the page offers it, since the stand-in does not think
THINKER_DOWNLOAD_BYTES = 6_170_000_000
QUANTIZED_BITS = {STAND_IN: 8, SMALLER_STAND_IN: 8, THINKER: 4}  # on a CPU, unless --model names them
_FOR_ONE_MODEL: dict[str, object] = {
    "mmproj": None,
    "draft_model": None,
    "template": None,
    "lora": [],
    "remote_key": None,
}


def default_model(settings: ModelSettings) -> str:
    device = None if settings.device == "cpu" else gpu()
    if device and room(device) >= GPU_MODEL_BYTES:
        return GPU_MODEL
    return CPU_MODEL


def candidates(settings: ModelSettings) -> list[str]:
    """Returns the models to try at the start, in order. One that `--model` names has no stand-in."""
    if settings.model:
        return [settings.model]
    defaults = [default_model(settings), *FALLBACKS]
    chosen_last = read_preferences().model
    return [chosen_last, *defaults] if chosen_last else defaults


def remember_choice(name: str) -> None:
    """Has Mull start with this model from now on, if that can be saved."""
    with contextlib.suppress(MullError), changing_preferences() as preferences:
        preferences.model = name


def remember_context(tokens: int | None) -> None:
    with changing_preferences() as preferences:
        preferences.context = tokens


def with_context(settings: ModelSettings, tokens: int | None) -> ModelSettings:
    """Without a number of tokens, it is as if --context had not been given."""
    given = {name: getattr(settings, name) for name in settings.model_fields_set - {"context"}}
    if tokens is not None:
        given["context"] = tokens
    return type(settings).model_construct(**given)


def settings_for(name: str, settings: ModelSettings, *, is_first: bool = True) -> ModelSettings:
    """Some flags were meant for the model that Mull was started with, and no other.

    Without `--model`, `--pack` is for the first model that loads.
    """
    if settings.pack and not (name == settings.model if settings.model else is_first):
        settings = settings.model_copy(update={"pack": None})
    if name == (settings.model or default_model(settings)):
        return settings
    precision_is_open = not settings.pack and settings.dtype == "auto"
    if name in QUANTIZED_BITS and precision_is_open and likely_on_cpu(settings.device):
        settings = settings.model_copy(update={"pack": QUANTIZED_BITS[name]})
    return settings.model_copy(update=_FOR_ONE_MODEL)
