"""Read a safetensors Qwen3.5."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tokenizers

from core.errors import LoadError
from core.media.sizing import Sizing
from core.models.qwen35.checkpoint import Checkpoint, split_experts
from core.models.qwen35.config import TextConfig, VisionConfig, layer_types
from core.prompt.tokenizer import Tokenizer
from core.sampling.defaults import hints
from core.weights.folder import Folder
from core.weights.stored import Stored

PREFIX = re.compile(r"^(model\.)?(language_model\.)*")


def read_folder(folder: Folder) -> Checkpoint:
    settings = folder.config.get("text_config", folder.config)
    text = _text_config(settings)
    tensors = split_experts(dict(_settled(name, tensor) for name, tensor in folder.tensors().items()), text.num_experts)
    if folder.config.get("tie_word_embeddings", settings.get("tie_word_embeddings")):
        tensors.pop("lm_head.weight", None)
    elif "lm_head.weight" not in tensors:
        raise LoadError(f"{folder.path} lacks the tensor lm_head.weight: download all of the model's files again.")

    processor = folder.settings("processor_config.json")
    pictures = processor.get("image_processor") or folder.settings("preprocessor_config.json")
    clips = processor.get("video_processor") or folder.settings("video_preprocessor_config.json")
    vision, sizing = None, Sizing()
    if "vision_config" in folder.config and any(name.startswith("visual.") for name in tensors):
        colours = {key: pictures[key] for key in ("image_mean", "image_std") if key in pictures}
        vision = VisionConfig(**folder.config["vision_config"] | colours)
        sizing = Sizing(vision.unit, _areas(pictures, sizing.picture_area), _areas(clips, sizing.clip_area))

    generation = folder.settings("generation_config.json")
    ends = [int(end) for source in (settings, generation) for end in np.ravel(source.get("eos_token_id") or [])]
    dtype = settings.get("dtype") or folder.config.get("dtype")
    return Checkpoint(
        text, vision, tensors, _tokenizer(folder), _template(folder), ends, hints(generation), sizing, dtype
    )


def _text_config(settings: Mapping[str, Any]) -> TextConfig:
    rope = {**settings, **(settings.get("rope_parameters") or {})}
    if rope.get("rope_type", "default") != "default":
        raise LoadError(
            f"Mull does not stretch positions by {rope['rope_type']}: set rope_type to default in config.json."
        )
    derived = {
        "layer_types": settings.get("layer_types")
        or layer_types(settings.get("num_hidden_layers", 0), settings.get("full_attention_interval", 4)),
        "rotary_dim": int(settings.get("head_dim", 0) * rope.get("partial_rotary_factor", 0.25)),
    }
    return TextConfig.model_validate(
        {"mrope_section": (11, 11, 10)} | {k: v for k, v in rope.items() if v is not None} | derived
    )


def _settled(name: str, tensor: Stored) -> tuple[str, Stored]:
    name = PREFIX.sub("", name)
    if name.endswith("A_log"):
        return name.replace("A_log", "decay_rate"), Stored.of(-np.exp(tensor.floats()))
    if "norm" in name and not name.startswith("visual.") and not name.endswith("linear_attn.norm.weight"):
        return name, Stored.of(1 + tensor.floats())
    if name == "visual.patch_embed.proj.weight":
        return name, Stored.of(tensor.floats().reshape(-1, 6 * tensor.columns**2)).converted(tensor.kind)
    return name, tensor


def _areas(processor: Mapping[str, Any], default: tuple[int, int]) -> tuple[int, int]:
    size = processor.get("size") or {}  # despite their names, these are areas
    least, most = size.get("shortest_edge") or default[0], size.get("longest_edge") or default[1]
    return processor.get("min_pixels") or least, processor.get("max_pixels") or most


def _tokenizer(folder: Folder) -> Tokenizer:
    path = folder.path / "tokenizer.json"
    try:
        return Tokenizer(tokenizers.Tokenizer.from_file(str(path)))
    except Exception as error:  # the library raises nothing more exact
        raise LoadError(f"{path} is missing or damaged: download it again.") from error


def _template(folder: Folder) -> str | None:
    path = folder.path / "chat_template.jinja"
    if path.is_file():
        return path.read_text(encoding="utf-8-sig")
    template = folder.settings("tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: str(entry["template"]) for entry in template}.get("default")
    return str(template) if template else None
