"""What all families read in the same way from a safetensors folder."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from core.models.native.checkpoint import split_experts
from core.request.errors import LoadError, NotNativeError
from core.weights.folder import Folder
from core.weights.stored import Stored

Settings = Mapping[str, Any]
Implemented = Mapping[str, Collection[object]]
"""Keys of a config that change the arithmetic, each with the values that our layers compute."""

_IN_EVERY_FAMILY: Implemented = {
    "hidden_act": ["silu", "swish"],
    "is_causal": [True],
    "mlp_only_layers": [[]],
    "decoder_sparse_step": [1],
}
_IN_EVERY_PROCESSOR: Implemented = {
    "do_resize": [True],
    "do_rescale": [True],
    "do_normalize": [True],
    "rescale_factor": [1 / 255],
}
_IGNORED_BY_TRANSFORMERS = ("rope_interleaved", "mrope_interleaved", "attn_output_gate", "output_gate_type")
_TEXT_PREFIX = re.compile(r"^(model\.)?(language_model\.|text_model\.)*")


def own_name(name: str) -> str:
    """A checkpoint's or an adapter's name for a tensor, as `Checkpoint` has it."""
    name = _TEXT_PREFIX.sub("", name)
    return re.sub(r"^(vision_model\.|(?=connector\.))", "visual.", name)


def check_implemented(settings: Settings, implemented: Implemented) -> None:
    for key, values in implemented.items():
        if settings.get(key) is None or settings[key] in values:
            continue
        if key in _IGNORED_BY_TRANSFORMERS:
            raise LoadError(
                f"The model's config.json sets {key} to {settings[key]!r}, which neither Mull nor transformers "
                "implements: choose another model."
            )
        raise NotNativeError(f"{key} is {settings[key]!r}")


def text_settings(config: Settings, implemented: Implemented) -> dict[str, Any]:
    """The language model's settings that have a value, with the rotary ones among them wherever they stood."""
    text = config.get("text_config") or config
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    settings = {key: value for key, value in {**text, **rope}.items() if value is not None}
    settings["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    check_implemented(settings, {**_IN_EVERY_FAMILY, **implemented})
    return settings


def read_tensors(folder: Folder, experts: int, *, tied_by_default: bool = False) -> dict[str, Stored]:
    tensors = split_experts({own_name(name): tensor for name, tensor in folder.tensors().items()}, experts)
    text = folder.config.get("text_config") or {}
    tied = folder.config.get("tie_word_embeddings", text.get("tie_word_embeddings", tied_by_default))
    head, embedding = tensors.get("lm_head.weight"), tensors.get("embed_tokens.weight")
    if embedding and not head and not tied:
        raise LoadError(f"{folder.path} lacks the tensor lm_head.weight: download all of the model's files again.")
    if tied and head and embedding and _is_copy(head, embedding):  # one that differs counts, as in transformers
        del tensors["lm_head.weight"]
    return tensors


def _is_copy(one: Stored, other: Stored) -> bool:
    return one.rows == other.rows and all(np.array_equal(one.read(*span), other.read(*span)) for span in one.spans())


def processor_settings(folder: Folder) -> tuple[Settings, Settings]:
    """Those for pictures, and those for video."""
    processor = folder.settings("processor_config.json")
    pictures = processor.get("image_processor") or folder.settings("preprocessor_config.json")
    clips = processor.get("video_processor") or folder.settings("video_preprocessor_config.json")
    for settings in (pictures, clips):
        check_implemented(settings, _IN_EVERY_PROCESSOR)
    return pictures, clips
