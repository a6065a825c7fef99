"""Load a model through transformers: safetensors or GGUF only, and never code that comes with it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from core.models.base import Adapters, LoadedModel, MakeRoom
from core.models.formats import unimplemented
from core.models.locate import ModelFiles
from core.models.others.model import TransformersModel
from core.models.others.processor import TransformersProcessor
from core.models.placement import CPU, fits_now, place, torch_device, transformers_dtype, type_of
from core.models.planning import transformers_bytes
from core.prompt.builder import PromptBuilder
from core.prompt.files import chosen_template
from core.prompt.tokenizer import Tokenizer
from core.reply.formats import format_of
from core.request.errors import LoadError
from core.request.groups import Detail
from core.sampling.defaults import OTHER, hints
from core.system.settings import ModelSettings
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile
from core.weights.lora import Adapter

CPU_DETAIL = Detail(video_max_frames=6)  # each frame costs these models as much as a whole picture


def load_other(
    files: ModelFiles,
    settings: ModelSettings,
    adapters: Sequence[Adapter],
    make_room: MakeRoom | None = None,
    *,
    because: str = "",
) -> LoadedModel:
    """`because` says why a model of a known family cannot run on our own code."""
    if files.ollama and files.ollama.adapters:
        raise LoadError(f"{files.name} has an adapter, which Mull cannot apply to this kind of model: merge it first.")
    weights = files.weights
    folder = isinstance(weights, Folder)
    check_readable(weights)
    tensors = weights.tensors() if isinstance(weights, Folder) else weights.tensors
    bytes_on = partial(transformers_bytes, tensors.values(), settings=settings)
    placement = place(files.name, settings.device, bytes_on, replacing=make_room is not None)
    source = {
        "pretrained_model_name_or_path": weights.path if folder else weights.path.parent,
        "trust_remote_code": False,
    }
    source |= {} if folder else {"gguf_file": weights.path.name}
    sees = folder and weights.architecture in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    cause = (
        f"has a setting that Mull cannot use ({because})" if because else f"has the architecture {weights.architecture}"
    )
    transformers.logging.set_verbosity_error()
    with _explained(f"{files.name} {cause}"):
        transformers.AutoConfig.from_pretrained(**source)
        processor = (transformers.AutoProcessor if sees else transformers.AutoTokenizer).from_pretrained(**source)
        hub_tokenizer = processor.tokenizer if sees else processor
        tokenizer = Tokenizer(hub_tokenizer.backend_tokenizer)
        media_processor = TransformersProcessor(processor, tokenizer) if sees else None
    sources = processor.chat_template or hub_tokenizer.chat_template
    own_template = sources.get("default") if isinstance(sources, dict) else sources
    template = chosen_template(files.name, settings.template, own_template, hub_tokenizer.special_tokens_map)
    if make_room:
        make_room(lambda reserved: fits_now(placement.device, bytes_on(placement.device) + reserved))
    with _explained(f"{files.name} {cause}"):
        kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        module = read_module(kind, source, getattr(torch, transformers_dtype(placement.device, settings.dtype)))

    linears = {name: x.weight.shape for name, x in module.named_modules() if isinstance(x, torch.nn.Linear)}
    for adapter in adapters:
        adapter.check(files.name, linears)
    model = TransformersModel(module.to(torch_device(placement.device)), tokenizer.size)
    ends = [*np.ravel(module.generation_config.eos_token_id or []), hub_tokenizer.eos_token_id]
    notes = list(placement.notes)
    if because:
        notes.append(
            f"{files.name} runs through transformers, which is slower, as Mull's own code cannot run it ({because})."
        )
    if settings.pack:
        notes.append("--pack has no effect on a model that runs through transformers.")
    return LoadedModel(
        name=files.name,
        model=model,
        adapters=Adapters(adapters, model.adapted) if adapters else None,
        prompts=PromptBuilder(tokenizer, template, media_processor, format_of(template.source)),
        end_ids=frozenset(int(end) for end in ends if end is not None),
        sampling=OTHER.under(hints(module.generation_config.to_diff_dict())),
        detail=(CPU_DETAIL if placement.device == CPU else Detail()).over(placement.detail),
        context=getattr(module.config.get_text_config(), "max_position_embeddings", settings.context),
        device=type_of(placement.device),
        backend="transformers",
        runtime="transformers",
        notes=tuple(notes),
    )


def knows(weights: Folder | GgufFile) -> bool:
    """Whether transformers has this architecture in this format."""
    if isinstance(weights, Folder):
        return weights.architecture in {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    return re.sub("[-_]", "", weights.architecture) in {name.replace("_", "") for name in GGUF_CONFIG_MAPPING}


def check_readable(weights: Folder | GgufFile) -> None:
    if isinstance(weights, Folder):
        weights.refuse_quantized(readable=())
    else:
        _check_gguf(weights)


def _check_gguf(file: GgufFile) -> None:
    """transformers reads only the tensors and keys that it knows, and would compute without these."""
    scaling = f"{file.architecture}.rope.scaling.type"
    if file.architecture != "gpt-oss" and file.metadata.get(scaling, "none") != "none":
        raise unimplemented(file, scaling)
    for name in file.tensors:
        if name.startswith("rope_") or name.endswith(".scale"):
            raise LoadError(
                f"{file.path.name} holds the tensor {name}, which transformers would leave out: "
                "use the safetensors model."
            )


@contextmanager
def _explained(cause: str) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        OSError,
        LookupError,
        AttributeError,
        ImportError,
        RuntimeError,
        TypeError,
        ArithmeticError,
    ) as error:
        reason = str(error).strip().split("\n")[0].split(". ")[0][:200]
        raise LoadError(
            f"{cause}, and transformers cannot load it for chat ({reason}): choose another model."
        ) from error


def read_module(kind: Any, source: dict[str, Any], dtype: torch.dtype) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    safe = {} if "gguf_file" in source else {"use_safetensors": True}
    module, found = kind.from_pretrained(**source, **safe, dtype=dtype, output_loading_info=True)
    if missing := [key for key in found["missing_keys"] if not key.startswith("pooler.")]:  # which nothing here reads
        raise ValueError(f"its files lack {min(missing)}")  # transformers would fill them with noise
    return module.requires_grad_(False)
