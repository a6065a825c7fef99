"""Load a model through transformers: safetensors or GGUF only, and never code that comes with it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from core.errors import LoadError
from core.models.base import Adapters, LoadedModel
from core.models.others.eyes import OtherEyes
from core.models.others.model import TransformersModel
from core.models.placement import CPU, gpu_dtype, place
from core.prompt.builder import PromptBuilder
from core.prompt.files import read_template
from core.prompt.template import Template
from core.prompt.tokenizer import Tokenizer
from core.request import Detail
from core.sampling.defaults import OTHER, hints
from core.settings import ModelSettings
from core.weights.folder import Folder
from core.weights.locate import ModelFiles
from core.weights.lora import Adapter

CPU_DETAIL = Detail(video_max_frames=6)  # each frame costs these models as much as a whole picture


def load_other(files: ModelFiles, settings: ModelSettings, adapters: Sequence[Adapter]) -> LoadedModel:
    weights = files.weights
    folder = isinstance(weights, Folder)
    count = sum(
        tensor.size for tensor in (weights.tensors() if isinstance(weights, Folder) else weights.tensors).values()
    )

    def dtype_on(device: torch.device) -> torch.dtype:
        """Few processors have 16-bit arithmetic, so PyTorch is fastest there in float32."""
        if settings.dtype == "auto":
            return torch.float32 if device == CPU else gpu_dtype(device, None)
        return gpu_dtype(device, settings.dtype)

    placement = place(files.name, settings.device, lambda device: count * dtype_on(device).itemsize)
    source = {
        "pretrained_model_name_or_path": weights.path if folder else weights.path.parent,
        "trust_remote_code": False,
    }
    source |= {} if folder else {"gguf_file": weights.path.name}
    sees = folder and weights.architecture in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    try:
        processor, module = _read(source, dtype_on(placement.device), sees=sees)
        own = processor.tokenizer if sees else processor
        tokenizer = Tokenizer(own.backend_tokenizer)
        eyes = OtherEyes(processor, tokenizer) if sees else None
    except (ValueError, OSError, KeyError, AttributeError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).strip().split("\n")[0].split(". ")[0][:200]
        raise LoadError(
            f"{files.name} has the architecture {weights.architecture}, and transformers cannot load it for chat "
            f"({reason}): choose another model."
        ) from error

    linears = {name: x.weight.shape for name, x in module.named_modules() if isinstance(x, torch.nn.Linear)}
    for adapter in adapters:
        adapter.check(files.name, linears)
    model = TransformersModel(module.to(placement.device), tokenizer.size)
    template = processor.chat_template or own.chat_template
    if not template and not settings.template:
        raise LoadError(f"{files.name} has no chat template: choose its Instruct version, or give one as --template.")
    ends = [*np.ravel(module.generation_config.eos_token_id or []), own.eos_token_id]
    return LoadedModel(
        name=files.name,
        model=model,
        adapters=Adapters(adapters, model.adapted) if adapters else None,
        prompts=PromptBuilder(
            tokenizer,
            read_template(settings.template, own.special_tokens_map)
            if settings.template
            else Template(template["default"] if isinstance(template, dict) else template, own.special_tokens_map),
            eyes,
        ),
        end_ids=frozenset(int(end) for end in ends if end is not None),
        sampling=OTHER.under(hints(module.generation_config.to_diff_dict())),
        detail=(CPU_DETAIL if placement.device == CPU else Detail()).over(placement.detail),
        context=getattr(module.config.get_text_config(), "max_position_embeddings", settings.context),
        device=placement.device.type,
        notes=(
            *placement.notes,
            *(["--pack has no effect on a model that runs through transformers."] if settings.pack else []),
        ),
    )


def _read(source: dict[str, Any], dtype: torch.dtype, *, sees: bool) -> tuple[Any, Any]:
    """The processor, or the tokenizer of a text model; and the model."""
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    module = read_module(kind, source, dtype)
    return (transformers.AutoProcessor if sees else transformers.AutoTokenizer).from_pretrained(**source), module


def read_module(kind: Any, source: dict[str, Any], dtype: torch.dtype) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    safe = {} if "gguf_file" in source else {"use_safetensors": True}
    module, found = kind.from_pretrained(**source, **safe, dtype=dtype, output_loading_info=True)
    if missing := [key for key in found["missing_keys"] if not key.startswith("pooler.")]:  # which nothing here reads
        raise ValueError(f"its files lack {min(missing)}")  # transformers would fill them with noise
    return module.requires_grad_(False)
