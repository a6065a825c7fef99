"""Load whatever the settings name: a known family on Mull's own backends, and any other model through transformers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

from core.kernels.backend import Backend
from core.kernels.cpu.precompile import start_compiling
from core.kernels.layout import LANES
from core.media.sizing import CPU_DETAIL
from core.models.adapters import fitted, from_gguf
from core.models.base import Adapters, LoadedModel, MakeRoom, Model, ran_out_of_memory
from core.models.chat_files import ChatFiles, check_chats
from core.models.checking import inspected_model
from core.models.family import Checkpoint, Family, TextConfig
from core.models.locate import Expected, ModelFiles, locate
from core.models.native import NativeModel
from core.models.placement import CPU, MLX, WIDE, device_for, fits_now, likely_on_cpu, type_of
from core.models.planning import Needs, Plan, checked_plan, screen_bytes, shortage
from core.models.quantizing import quantized
from core.models.verdict import verdict_on
from core.models.weight_cache import PAGE, WeightCache
from core.models.weights import Weights, stays_on_disk
from core.prompt.builder import PromptBuilder
from core.prompt.chat import Extras, Template
from core.prompt.files import chosen_template, read_tasks, read_template
from core.reply.formats import format_of
from core.request.errors import LoadError, NotNativeError
from core.request.events import Progress, Report, gigabytes, silent
from core.request.groups import Detail, Sampling
from core.sampling.defaults import hints
from core.system.logs import log
from core.system.paths import CACHE_RESERVE, home
from core.system.settings import ModelSettings
from core.weights.gguf_file import GgufFile
from core.weights.lora import Adapter, LowRank, mixed, read_adapters
from core.weights.ollama import OllamaModel
from core.weights.stored import Stored

PACK_NOTE = "Plain PyTorch widens quantized weights, so --pack saves no memory here: add --device cpu, or leave it out."
DRAFT_CONTEXT = 4096
MIN_CACHED_BYTES = 100_000_000
# The toy behind `demo` gives its known answers only so.
DEMO_SAMPLING = Sampling(temperature=0, presence_penalty=0)
DEMO_DETAIL = Detail(picture_tokens=100)


def load_model(
    name: str,
    settings: ModelSettings,
    report: Report = silent,
    make_room: MakeRoom | None = None,
    offline: bool = False,
) -> LoadedModel:

    def judge(expected: Expected) -> None:
        runs, remark = verdict_on(expected)
        if reason := remark if runs == "no" else shortage(replace(expected, native=runs == "kernels"), settings):
            raise LoadError(f"{reason} It was not downloaded.")
        if remark:
            log.warning(remark)

    if likely_on_cpu(settings.device) and settings.dtype != "float32":
        start_compiling()
    try:
        tasks = read_tasks(settings.tasks) if settings.tasks else {}  # small files first: a slip shows before the wait
        extras = read_template(settings.template).extras if settings.template else Extras()
        adapters = read_adapters(settings.lora)
        files = locate(
            name, settings.mmproj, report, judge, vet=None if settings.template else check_chats, offline=offline
        )
        report(Progress(f"Loading {files.name}"))
        try:
            loaded = _load_native(files, settings, adapters, report, make_room)
        except NotNativeError as error:
            from core.models.others.loading import load_other  # transformers takes seconds to import

            loaded = load_other(files, settings, adapters, make_room, because=str(error))
    except OSError as error:
        raise LoadError(f"{error.filename or name} cannot be read ({error.strerror}): check the file.") from error
    except (MemoryError, RuntimeError) as error:
        if not ran_out_of_memory(error):
            raise
        raise LoadError(
            f"Memory ran out while loading {name}: close other programs, or choose a smaller model."
        ) from error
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
        draft=_draft_for(loaded, settings, report),
        prompts=replace(loaded.prompts, tasks=tasks),
        context=min(context, loaded.context),
        sampling=loaded.sampling.under(settings.sampling),
        detail=settings.detail.over(loaded.detail),
        notes=notes,
        files=files.identity,
        identity=repr((files.identity, loaded.device, loaded.identity, settings.dtype, settings.pack)),
    )


def _draft_for(large: LoadedModel, settings: ModelSettings, report: Report) -> LoadedModel | None:
    """Its weights are quantized if they are not yet, since its guesses decide nothing."""
    if not settings.draft_model:
        return None
    if not large.model.rewinds:
        raise LoadError(f"{large.name} runs through transformers, and cannot speculate: leave out --draft-model.")
    own = ModelSettings.model_construct(
        device=settings.device, gpu_kernels=settings.gpu_kernels, pack=8, template="qwen3_5", context=DRAFT_CONTEXT
    )
    try:
        small = load_model(settings.draft_model, own, report)
    except LoadError as error:
        raise LoadError(f"--draft-model: {error}") from error
    if not isinstance(small.model, NativeModel):
        raise LoadError(f"--draft-model: {small.name} runs only through transformers: choose one of Mull's families.")
    return small


def _as_in_ollama(loaded: LoadedModel, listed: OllamaModel) -> LoadedModel:
    """With its Modelfile's system prompt, example turns, sampling and stop strings."""
    parameters = listed.parameters()
    template = loaded.prompts.template
    if isinstance(template, Template) and isinstance(stops := parameters.get("stop"), list):
        template.extras = replace(template.extras, stops=[stop for stop in stops if stop and isinstance(stop, str)])
    prompts = replace(loaded.prompts, opening=listed.opening())
    return replace(loaded, prompts=prompts, sampling=loaded.sampling.hinted(hints(parameters)))


def _load_native(
    files: ModelFiles,
    settings: ModelSettings,
    adapters: Sequence[Adapter],
    report: Report,
    make_room: MakeRoom | None,
) -> LoadedModel:
    name = files.name
    family, checkpoint, chat, stored, steps = inspected_model(files)
    prompts = _prompt_builder(family, name, checkpoint, chat, settings)
    adapters = [fitted(adapter, name, checkpoint) for adapter in adapters]
    built_in = []
    if files.ollama and isinstance(files.weights, GgufFile):
        built_in = [from_gguf(path, family, files.weights, name, checkpoint) for path in files.ollama.adapters]
    tensors = quantized(stored, settings.pack)
    stored_dtype = getattr(files.weights, "dtype", None)
    if family.overflows_float16 and not (stored_dtype == "bfloat16" and device_for(settings.device) == MLX):
        stored_dtype = WIDE
    needs = Needs(steps, checkpoint.text.max_position_embeddings)
    plan = checked_plan(name, tensors, settings, stored_dtype, report, needs, replacing=make_room is not None)
    placement = plan.placement
    if make_room:
        make_room(lambda reserved: not plan.offloaded and fits_now(placement.device, plan.needed_bytes + reserved))
    quantizes = any(tensor is not stored[key] for key, tensor in tensors.items())
    cache = _weight_cache(files, tensors, plan, settings, quantizes=quantizes)
    if cache:
        tensors |= cache.keeping({key: tensor for key, tensor in tensors.items() if not key.startswith("visual.")})
    weights = Weights(name, tensors, plan.backend, plan.offloaded)
    notes = list(plan.notes)
    if settings.pack and plan.backend.key == "pytorch":
        notes.append(PACK_NOTE)

    # A file's hints were written for the mode that its template takes unasked.
    hinted_modes = [prompts.thinks_unasked] if prompts.switches_thinking else [True, False]

    def build(changes: Mapping[str, LowRank], loaded: Callable[[int], None] = lambda _: None) -> Model:
        return NativeModel(family, checkpoint, replace(weights, changes=changes, loaded=loaded), chat.tokenizer)

    with cache.opened(report, needed=quantizes or plan.paged) if cache else nullcontext():
        if plan.paged and not (cache and cache.is_mapped):
            raise LoadError(
                f"{name} is larger than the free memory, so it must run from a prepared copy on disk: "
                f"make {gigabytes(plan.needed_bytes + CACHE_RESERVE)} free for {home()}."
            )
        stage = f"Loading {name}"
        if cache and cache.is_writing:
            stage = f"Quantizing {name} to {settings.pack} bits, once" if quantizes else f"Preparing {name}, once"
        model = build(mixed(built_in, [1] * len(built_in)), _progress(stage, tensors, report))
    if placement.device != CPU:  # whose memory the plan has just counted on
        model.finish_loading()

    return LoadedModel(
        name=name,
        model=model,
        adapters=Adapters(adapters, build, built_in) if adapters else None,
        prompts=prompts,
        end_ids=chat.end_ids(family.end_tokens),
        sampling=family.sampling(checkpoint.text).hinted(chat.hints, hinted_modes),
        detail=CPU_DETAIL if plan.layers_on_cpu else placement.detail,
        context=plan.lowered_context or checkpoint.text.max_position_embeddings,
        state_bytes=plan.state_bytes,
        device=type_of(placement.device),
        backend=plan.backend.key,
        runtime=plan.backend.name,
        notes=tuple(notes),
        layers_on_cpu=plan.layers_on_cpu,
        has_experts=checkpoint.text.num_experts > 0,
        identity=repr(([backend.key for backend in plan.backends], plan.layers_on_cpu)),
        bytes_per_token=0 if plan.layers_on_cpu else _bytes_per_token(checkpoint.text, tensors, plan.backend),
    )


def _weight_cache(
    files: ModelFiles, tensors: Mapping[str, Stored], plan: Plan, settings: ModelSettings, *, quantizes: bool
) -> WeightCache | None:
    """None where laying the weights out anew costs little."""
    on_cpu = any(backend.key == "cpu" for backend in plan.backends)
    size = screen_bytes(tensors) + sum(
        max(backend.bytes_for(replace(tensor, rows=tensor.rows + -tensor.rows % LANES)) for backend in plan.backends)
        + PAGE
        for key, tensor in tensors.items()
        if not stays_on_disk(key)
    )
    if plan.backend.key in ("pytorch", MLX) or not (quantizes or plan.paged or (on_cpu and size >= MIN_CACHED_BYTES)):
        return None
    variant = [backend.key for backend in plan.backends], plan.layers_on_cpu, settings.dtype, settings.pack
    return WeightCache(files.identity, variant, size, resident=not plan.paged)


def _bytes_per_token(config: TextConfig, tensors: Mapping[str, Stored], backend: Backend) -> int:
    unread = ("visual.", "mtp.", *(["embed_tokens"] if "lm_head.weight" in tensors else []))
    sizes = {
        key: backend.bytes_for(tensor)
        for key, tensor in tensors.items()
        if not (key.startswith(unread) or stays_on_disk(key))
    }
    share_of_experts = config.num_experts_per_tok / max(config.num_experts, 1)
    return int(sum(size * (share_of_experts if ".experts." in key else 1) for key, size in sizes.items()))


def _prompt_builder(
    family: Family, name: str, checkpoint: Checkpoint, chat: ChatFiles, settings: ModelSettings
) -> PromptBuilder:
    given = settings.template or (None if chat.template else family.spare_template)
    template = chosen_template(name, given, chat.template, chat.special_tokens)
    processor = None
    if family.vision and checkpoint.vision:
        processor = family.vision.processor(checkpoint.vision, chat.tokenizer)
    return PromptBuilder(
        tokenizer=chat.tokenizer,
        template=template,
        processor=processor,
        reply_format=format_of(template.source, family.reply_format),
        template_defaults=family.template_defaults,
    )


def _progress(stage: str, tensors: Mapping[str, Stored], report: Report) -> Callable[[int], None]:
    total = sum(tensor.size for key, tensor in tensors.items() if not stays_on_disk(key) and "visual." not in key)
    done = 0

    def loaded(count: int) -> None:
        nonlocal done
        done += count
        report(Progress(stage, done / total))

    return loaded
