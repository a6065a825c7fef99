"""Load whatever the settings name."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from core.errors import LoadError
from core.models.base import LoadedModel
from core.progress import Progress, Report, silent
from core.prompt.chat import Extras
from core.prompt.files import read_tasks, read_template
from core.request import Detail, Sampling
from core.settings import ModelSettings
from core.weights.folder import QWEN_TYPES
from core.weights.locate import QWEN_ARCHITECTURES, ModelFiles, locate
from core.weights.lora import Adapter, read_adapters

# The toy behind `demo` gives its known answers only so.
DEMO_SAMPLING, DEMO_DETAIL = Sampling(temperature=0, presence_penalty=0), Detail(picture_tokens=100)


def load_model(
    name: str, settings: ModelSettings, report: Report = silent, make_room: Callable[[], None] | None = None
) -> LoadedModel:
    """`make_room` is called once the files are at hand."""
    try:
        tasks = read_tasks(settings.tasks) if settings.tasks else {}  # small files first: a slip shows before the wait
        extras = read_template(settings.template).extras if settings.template else Extras()
        adapters = read_adapters(settings.lora)
        files = locate(name, settings.mmproj, report)
        if make_room:
            make_room()
        report(Progress(f"Loading {files.name}"))
        loaded = _load(files, settings, adapters, report)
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
        identity=repr((files.identity, loaded.device, settings.dtype, settings.pack)),
    )


def _load(files: ModelFiles, settings: ModelSettings, adapters: Sequence[Adapter], report: Report) -> LoadedModel:
    """Each branch imports its own libraries: transformers alone costs seconds."""
    if files.weights.architecture in (*QWEN_TYPES, *QWEN_ARCHITECTURES):
        from core.models.qwen35.loading import load_qwen

        return load_qwen(files, settings, adapters, report)
    from core.models.others.loading import load_other

    return load_other(files, settings, adapters)
