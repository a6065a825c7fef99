"""Read a safetensors Qwen3.5."""

import numpy as np

from core.media.sizing import Sizing
from core.models.native.checkpoint import Checkpoint
from core.models.native.from_folder import Implemented, Settings, processor_settings, read_tensors, text_settings
from core.models.qwen35.config import Qwen35Config, VisionConfig, layer_types
from core.weights.folder import Folder
from core.weights.stored import Stored

_IMPLEMENTED: Implemented = {
    "rope_type": ["default"],
    "mrope_interleaved": [True],
    "attention_bias": [False],
    "attn_output_gate": [True],
    "output_gate_type": ["swish", "silu"],
}
_PATCHES = "visual.patch_embed.proj.weight"


def read_folder(folder: Folder) -> Checkpoint[Qwen35Config, VisionConfig]:
    text = _text_config(text_settings(folder.config, _IMPLEMENTED))
    tensors = dict(_settled(name, tensor) for name, tensor in read_tensors(folder, text.num_experts).items())
    if "vision_config" not in folder.config or _PATCHES not in tensors:
        return Checkpoint(text, None, {name: t for name, t in tensors.items() if not name.startswith("visual.")})
    vision = _vision_config(folder)
    tensors[_PATCHES] = tensors[_PATCHES].reshaped(vision.patch_numbers)
    return Checkpoint(text, vision, tensors)


def _text_config(settings: Settings) -> Qwen35Config:
    interval = settings.get("full_attention_interval", 4)
    kinds = settings.get("layer_types") or layer_types(settings.get("num_hidden_layers", 0), interval)
    rotary_dim = int(settings.get("head_dim", 0) * settings.get("partial_rotary_factor", 0.25))
    derived = {"layer_types": kinds, "num_hidden_layers": len(kinds), "rotary_dim": rotary_dim}
    return Qwen35Config.model_validate({**settings, **derived})


def _vision_config(folder: Folder) -> VisionConfig:
    settings = folder.config["vision_config"]
    pictures, clips = processor_settings(folder)
    return VisionConfig.model_validate(
        settings
        | (settings.get("rope_parameters") or {})
        | {key: pictures[key] for key in ("image_mean", "image_std") if key in pictures}
        | {"picture_area": _areas(pictures, Sizing.picture_area), "clip_area": _areas(clips, Sizing.clip_area)}
    )


def _settled(name: str, tensor: Stored) -> tuple[str, Stored]:
    """The checkpoint's norms scale by 1 + weight, except the delta rule's and the vision tower's."""
    if name.endswith("A_log"):
        return name.replace("A_log", "decay_rate"), Stored.of(-np.exp(tensor.floats()))
    if "norm" in name and not name.startswith("visual.") and not name.endswith("linear_attn.norm.weight"):
        return name, Stored.of(1 + tensor.floats())
    return name, tensor


def _areas(processor: Settings, default: tuple[int, int]) -> tuple[int, int]:
    size = processor.get("size") or {}  # despite their names, these are areas
    least, most = size.get("shortest_edge") or default[0], size.get("longest_edge") or default[1]
    return processor.get("min_pixels") or least, processor.get("max_pixels") or most
