"""Put a model of a known family together from its files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from core.kernels.backend import Backend
from core.kernels.twins import TorchBackend
from core.media.sizing import CPU_DETAIL
from core.models.base import Adapters, LoadedModel, Model
from core.models.families import Family
from core.models.layers.config import TextConfig
from core.models.layers.weights import Weights
from core.models.locate import ModelFiles
from core.models.native.adapters import fitted, from_gguf
from core.models.native.backends import checked_plan
from core.models.native.chat_files import ChatFiles, read_chat_files
from core.models.native.checkpoint import Checkpoint
from core.models.native.packing import kept_on_disk, packed
from core.models.placement import fits_now
from core.prompt.builder import PromptBuilder
from core.prompt.files import chosen_template
from core.request.errors import LoadError, NotNativeError
from core.request.progress import Progress, Report, silent
from core.system.settings import ModelSettings
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile
from core.weights.lora import Adapter, LowRank, mixed
from core.weights.stored import Stored

PACK_NOTE = (
    "Plain PyTorch widens packed weights again, so --pack saves no memory here: add --device cpu, or leave it out."
)


def load_native(
    family: Family,
    files: ModelFiles,
    settings: ModelSettings,
    adapters: Sequence[Adapter],
    report: Report,
    make_room: Callable[[], None] | None,
) -> LoadedModel:
    name = files.name
    checkpoint, stored = _checked(family, files)
    chat = read_chat_files(files.weights, family.reply_format)
    if chat.tokenizer.size > checkpoint.text.vocab_size:
        raise NotNativeError("its tokenizer is larger than its embedding")
    prompts = _prompt_builder(family, name, checkpoint, chat, settings)
    adapters = [fitted(adapter, name, checkpoint) for adapter in adapters]
    built_in = []
    if files.ollama and isinstance(files.weights, GgufFile):
        built_in = [from_gguf(path, family, files.weights, name, checkpoint) for path in files.ollama.adapters]
    tensors = packed(stored, settings.pack)
    stored_dtype = files.weights.dtype if isinstance(files.weights, Folder) else None
    plan = checked_plan(name, tensors, settings, stored_dtype, report, checkpoint.text, replacing=make_room is not None)
    placement = plan.placement
    if changed := {key: tensor for key, tensor in tensors.items() if tensor is not stored[key]}:
        tensors |= kept_on_disk(changed, files.identity, f"Packing {name} to {settings.pack} bits, once", report)
    if make_room and (plan.spilled or not fits_now(placement.device, plan.needed_bytes)):
        make_room()
    weights = replace(weights_of(name, tensors, plan.backend, report), spilled=plan.spilled)
    notes = list(plan.notes)
    if settings.pack and isinstance(plan.backend, TorchBackend):
        notes.append(PACK_NOTE)

    # A file's hints were written for the mode that its template takes unasked.
    hinted_modes = [prompts.thinks_unasked] if prompts.template.switches_thinking else [True, False]

    def build(changes: Mapping[str, LowRank]) -> Model:
        return family.build(checkpoint, weights.adapted(changes), chat.tokenizer)

    return LoadedModel(
        name=name,
        model=build(mixed(built_in, [1] * len(built_in))),
        adapters=Adapters(adapters, build, built_in) if adapters else None,
        prompts=prompts,
        end_ids=chat.end_ids(family.reply_format),
        sampling=family.sampling(checkpoint.text).hinted(chat.hints, hinted_modes),
        detail=CPU_DETAIL if plan.layers_on_cpu else placement.detail,
        context=plan.lowered_context or checkpoint.text.max_position_embeddings,
        state_bytes=plan.state_bytes,
        device=placement.device.type,
        runtime=plan.backend.name,
        notes=tuple(notes),
        layers_on_cpu=plan.layers_on_cpu,
        bytes_per_token=0 if plan.layers_on_cpu else _bytes_per_token(checkpoint.text, tensors, plan.backend),
    )


def _bytes_per_token(config: TextConfig, tensors: Mapping[str, Stored], backend: Backend) -> int:
    unread = ("visual.", "mtp.", *(["embed_tokens"] if "lm_head.weight" in tensors else []))
    sizes = {key: backend.bytes_for(tensor) for key, tensor in tensors.items() if not key.startswith(unread)}
    share_of_experts = config.num_experts_per_tok / max(config.num_experts, 1)
    return int(sum(size * (share_of_experts if ".experts." in key else 1) for key, size in sizes.items()))


def _checked(family: Family, files: ModelFiles) -> tuple[Checkpoint[Any, Any], dict[str, Stored]]:
    """The checkpoint, and the tensors that it needs."""
    checkpoint = read_checkpoint(family, files)
    try:
        return checkpoint, checkpoint.needed(files.name)
    except LoadError as error:
        if isinstance(files.weights, Folder) and files.weights.is_mlx:
            raise LoadError(
                f"{files.name} is an MLX conversion, whose tensors are laid out otherwise: use a GGUF or the original."
            ) from error
        raise


def read_checkpoint(family: Family, files: ModelFiles) -> Checkpoint[Any, Any]:
    try:
        if isinstance(files.weights, Folder):
            return family.readers.read_folder(files.weights)
        return family.readers.read_gguf(files.weights, files.mmproj)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join([*map(str, problem["loc"][:1]), problem["msg"].removeprefix("Value error, ")])
        if isinstance(files.weights, Folder):
            raise NotNativeError(cause) from error
        raise LoadError(
            f"{files.name} has a setting that Mull cannot use ({cause}): use the files as they were published."
        ) from error
    except (TypeError, KeyError, AttributeError, ZeroDivisionError) as error:  # met while deriving one from others
        raise LoadError(
            f"{files.name} has a setting that is missing or of the wrong kind ({error}): "
            "use the files as they were published."
        ) from error


def _prompt_builder(
    family: Family, name: str, checkpoint: Checkpoint[Any, Any], chat: ChatFiles, settings: ModelSettings
) -> PromptBuilder:
    given = settings.template or (None if chat.template else family.spare_template)
    template = chosen_template(name, given, chat.template, chat.special_tokens)
    processor = None
    if family.vision and checkpoint.vision:
        processor = family.vision.processor(chat.tokenizer, checkpoint.vision)
    return PromptBuilder(
        tokenizer=chat.tokenizer,
        template=template,
        processor=processor,
        reply_format=family.reply_format.as_taught_by(template.source),
        template_defaults=family.template_defaults,
    )


def weights_of(name: str, tensors: Mapping[str, Stored], backend: Backend, report: Report = silent) -> Weights:
    total = sum(tensor.size for tensor in tensors.values())
    done = 0

    def loaded(count: int) -> None:
        nonlocal done
        done += count
        report(Progress(f"Loading {name}", done / total))

    return Weights(tensors, backend, loaded)
