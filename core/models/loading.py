"""Load whatever the settings name."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from core.kernels.cpu.precompile import start_compiling
from core.models.base import LoadedModel
from core.models.chatting import check_chats
from core.models.families import family_of
from core.models.locate import Expected, ModelFiles, locate
from core.models.memory import shortage
from core.models.native.loading import load_native
from core.models.placement import likely_on_cpu
from core.prompt.chat import Extras
from core.prompt.files import read_tasks, read_template
from core.prompt.template import Template
from core.request.errors import LoadError, NotNativeError
from core.request.groups import Detail, Sampling
from core.request.progress import Progress, Report, silent
from core.sampling.defaults import hints
from core.system.settings import ModelSettings
from core.weights.lora import Adapter, read_adapters
from core.weights.ollama import OllamaModel

# The toy behind `demo` gives its known answers only so.
DEMO_SAMPLING = Sampling(temperature=0, presence_penalty=0)
DEMO_DETAIL = Detail(picture_tokens=100)


def load_model(
    name: str, settings: ModelSettings, report: Report = silent, make_room: Callable[[], None] | None = None
) -> LoadedModel:
    """`make_room` puts the model in use away. It is called after every check, and only if both do not fit."""

    def refuse_oversized(expected: Expected) -> None:
        if reason := shortage(expected, settings):
            raise LoadError(f"{reason} It was not downloaded.")

    if likely_on_cpu(settings.device) and settings.dtype != "float32":
        start_compiling()
    try:
        tasks = read_tasks(settings.tasks) if settings.tasks else {}  # small files first: a slip shows before the wait
        extras = read_template(settings.template).extras if settings.template else Extras()
        adapters = read_adapters(settings.lora)
        files = locate(name, settings.mmproj, report, refuse_oversized, vet=None if settings.template else check_chats)
        report(Progress(f"Loading {files.name}"))
        loaded = _load(files, settings, adapters, report, make_room)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise LoadError(
            f"Memory ran out while loading {name}: close other programs, or choose a smaller model."
        ) from error
    except OSError as error:
        raise LoadError(f"{error.filename or name} cannot be read ({error.strerror}): check the file.") from error
    if name == "demo":
        loaded = replace(loaded, sampling=loaded.sampling.under(DEMO_SAMPLING), detail=DEMO_DETAIL.over(loaded.detail))
    if max(extras.opening_ids, default=0) >= loaded.prompts.tokenizer.size:
        raise LoadError(f"The template's system_prefix_token_ids are not tokens of {loaded.name}: mend them.")
    if files.ollama:
        loaded = _as_in_ollama(loaded, files.ollama)
    notes = (*files.notes, *loaded.notes, *extras.notes)
    context = settings.context if "context" in settings.model_fields_set else extras.context or settings.context
    if "context" in settings.model_fields_set and settings.context > loaded.context:
        notes += (f"{loaded.name} holds at most {loaded.context:,} tokens, so that is its context.",)
    return replace(
        loaded,
        prompts=replace(loaded.prompts, tasks=tasks),
        context=min(context, loaded.context),
        sampling=loaded.sampling.under(settings.sampling),
        detail=settings.detail.over(loaded.detail),
        notes=notes,
        files=files.identity,
        identity=repr(
            (files.identity, loaded.device, loaded.runtime, loaded.layers_on_cpu, settings.dtype, settings.pack)
        ),
    )


def _as_in_ollama(loaded: LoadedModel, listed: OllamaModel) -> LoadedModel:
    """With its Modelfile's system prompt, example turns, sampling and stop strings."""
    parameters = listed.parameters()
    template = loaded.prompts.template
    if isinstance(template, Template) and isinstance(stops := parameters.get("stop"), list):
        template.extras = replace(template.extras, stops=[stop for stop in stops if stop and isinstance(stop, str)])
    prompts = replace(loaded.prompts, opening=listed.opening())
    return replace(loaded, prompts=prompts, sampling=loaded.sampling.hinted(hints(parameters)))


def _load(
    files: ModelFiles,
    settings: ModelSettings,
    adapters: Sequence[Adapter],
    report: Report,
    make_room: Callable[[], None] | None,
) -> LoadedModel:
    because = ""
    if family := family_of(files.weights):
        try:
            return load_native(family, files, settings, adapters, report, make_room)
        except NotNativeError as error:
            because = str(error)
    if files.ollama and files.ollama.adapters:
        raise LoadError(f"{files.name} has an adapter, which Mull cannot apply to this kind of model: merge it first.")
    from core.models.others.loading import load_other  # transformers takes seconds to import

    return load_other(files, settings, adapters, make_room, because=because)
