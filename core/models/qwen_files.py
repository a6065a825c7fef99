"""What the files of Qwen3-VL and its successors have in common: the vision tower's tensors, and Ollama's layout."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from core.media.sizing import Sizing
from core.models import formats
from core.models.family import (
    Checkpoint,
    TextConfig,
)
from core.models.qwen_vision import VisionConfig
from core.request.errors import LoadError
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile
from core.weights.stored import Stored

# Safetensors

_PATCHES = "visual.patch_embed.proj.weight"


def from_folder(folder: Folder, text: TextConfig, tensors: dict[str, Stored]) -> Checkpoint:
    """With the tower, if the checkpoint has one."""
    if "vision_config" not in folder.config or _PATCHES not in tensors:
        return Checkpoint(text, None, {name: t for name, t in tensors.items() if not name.startswith("visual.")})
    vision = _folder_vision_config(folder)
    return Checkpoint(text, vision, tensors | {_PATCHES: tensors[_PATCHES].reshaped(vision.patch_numbers)})


def _folder_vision_config(folder: Folder) -> VisionConfig:
    settings = folder.config["vision_config"]
    pictures, clips = formats.processor_settings(folder)
    return VisionConfig.model_validate(
        settings
        | (settings.get("rope_parameters") or {})
        | {key: pictures[key] for key in ("image_mean", "image_std") if key in pictures}
        | {"picture_area": _areas(pictures, Sizing.picture_area), "clip_area": _areas(clips, Sizing.clip_area)}
    )


def _areas(processor: formats.Settings, default: tuple[int, int]) -> tuple[int, int]:
    size = processor.get("size") or {}  # despite their names, these are areas
    least, most = size.get("shortest_edge") or default[0], size.get("longest_edge") or default[1]
    return processor.get("min_pixels") or least, processor.get("max_pixels") or most


# GGUF

_VISION_NAMES = formats.modules(
    {
        "v.patch_embd": "visual.patch_embed.proj",
        "v.position_embd": "visual.pos_embed",
        "v.blk.{}.ln1": "visual.blocks.{}.norm1",
        "v.blk.{}.attn_qkv": "visual.blocks.{}.attn.qkv",
        "v.blk.{}.attn_out": "visual.blocks.{}.attn.proj",
        "v.blk.{}.ln2": "visual.blocks.{}.norm2",
        "v.blk.{}.ffn_up": "visual.blocks.{}.mlp.linear_fc1",
        "v.blk.{}.ffn_down": "visual.blocks.{}.mlp.linear_fc2",
        "v.post_ln": "visual.merger.norm",
        "mm.0": "visual.merger.linear_fc1",
        "mm.2": "visual.merger.linear_fc2",
    }
)
_VISION_SETTINGS = {
    "depth": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_heads": "attention.head_count",
    "out_hidden_size": "projection_dim",
    **{key: key for key in ("image_size", "patch_size", "spatial_merge_size", "image_mean", "image_std")},
}


def from_gguf(file: GgufFile, mmproj: GgufFile | None, text: TextConfig, tensors: dict[str, Stored]) -> Checkpoint:
    """With the tower of the mmproj or of the file itself, if there is one."""
    vision = None
    tower: dict[str, Stored] = {}
    if mmproj:
        vision = _gguf_vision_config(mmproj)
        mergers = {
            f"v.deepstack.{block}.{theirs}": f"visual.deepstack_merger_list.{number}.{ours}"
            for number, block in enumerate(vision.deepstack_visual_indexes)
            for theirs, ours in (("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2"))
        }
        tower = formats.renamed(_with_whole_patches(mmproj.tensors, vision), _VISION_NAMES | formats.modules(mergers))
    elif file.has_vision_tower:
        vision, tower = _vision_part(file)
    return Checkpoint(text, vision, formats.split_experts(tensors | tower, text.num_experts))


def _gguf_vision_config(mmproj: GgufFile) -> VisionConfig:
    settings = formats.gguf_vision_settings(mmproj, _VISION_SETTINGS)
    deepstack = mmproj.metadata.get("clip.vision.is_deepstack_layers", [])
    derived = {
        "num_position_embeddings": (settings["image_size"] // max(settings["patch_size"], 1)) ** 2,
        "deepstack_visual_indexes": [number for number, flag in enumerate(deepstack) if flag],
        "layer_norm_eps": mmproj.metadata.get("clip.vision.attention.layer_norm_epsilon", 1e-6),
    }
    return VisionConfig.model_validate(settings | derived)


def _with_whole_patches(tensors: Mapping[str, Stored], vision: VisionConfig) -> Mapping[str, Stored]:
    """Join the patch embedding, which the converter cuts into a half for each frame."""
    others = dict(tensors)
    halves = [others.pop(name) for name in ("v.patch_embd.weight", "v.patch_embd.weight.1") if name in tensors]
    if [2 * half.size for half in halves] != [vision.hidden_size * vision.patch_numbers] * 2:
        return tensors  # the check of shapes will say so
    whole = np.stack([half.floats().reshape(-1, 3, vision.patch_size**2) for half in halves], 2)
    return others | {"v.patch_embd.weight": Stored.of(whole.reshape(len(whole), -1)).converted(halves[0].kind)}


# Ollama's own blobs: one GGUF with the vision tower inside, and other names and keys than llama.cpp's

# Other names for what the file says elsewhere too.
_REPEATS = ("image_token_id", "vision_start_token_id", "vision_end_token_id", "mrope_sections", "rope.mrope_section")
_OLLAMA_NAMES = formats.modules(
    {
        "v.patch_embed": "visual.patch_embed.proj",
        "v.pos_embed": "visual.pos_embed",
        "v.blk.{}.attn_qkv": "visual.blocks.{}.attn.qkv",
        "v.blk.{}.attn_out": "visual.blocks.{}.attn.proj",
        **{
            f"v.blk.{{}}.{x}": f"visual.blocks.{{}}.{x}" for x in ("norm1", "norm2", "mlp.linear_fc1", "mlp.linear_fc2")
        },
        **{f"v.merger.{x}": f"visual.merger.{x}" for x in ("norm", "linear_fc1", "linear_fc2")},
    }
)
_OLLAMA_SETTINGS = {
    "depth": "block_count",
    "hidden_size": "embedding_length",
    "num_heads": "attention.head_count",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "rope_theta": "rope.freq_base",
    **{key: key for key in ("patch_size", "spatial_merge_size", "temporal_patch_size", "deepstack_visual_indexes")},
    **{key: key for key in ("image_mean", "image_std")},
}


def language_part(file: GgufFile) -> GgufFile:
    """The language model, as llama.cpp would describe it. A file of llama.cpp's comes back as it is.

    Ollama's older `mtp.*` tensors stay out: whether their norms have had 1 added differs from blob to blob.
    """
    prefix = f"{file.architecture}."
    metadata = {key: value for key, value in file.metadata.items() if not key.startswith(f"{prefix}vision.")}
    for key in _REPEATS:
        metadata.pop(prefix + key, None)
    if not metadata.pop(f"{prefix}rope.mrope_interleaved", True):
        raise formats.unimplemented(file, f"{prefix}rope.mrope_interleaved")
    key_heads = metadata.get(f"{prefix}attention.head_count_kv")
    if isinstance(key_heads, list) and 0 in key_heads:
        metadata[f"{prefix}attention.recurrent_layers"] = [heads == 0 for heads in key_heads]
    tensors = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(("v.", "mtp."))}
    return replace(file, metadata=metadata, tensors=tensors)


def _vision_part(file: GgufFile) -> tuple[VisionConfig, dict[str, Stored]]:
    """The tower's config, and its tensors under our names."""
    tensors = formats.renamed(_with_fused_attention(file), _OLLAMA_NAMES)

    def need(name: str) -> Stored:
        if name not in tensors:
            raise LoadError(f"{file.path.name} lacks the tensor {name}: pull the model again.")
        return tensors[name]

    metadata = file.under(f"{file.architecture}.vision.")
    settings = {name: metadata[key] for name, key in _OLLAMA_SETTINGS.items() if key in metadata}
    if "shortest_edge" in metadata and "longest_edge" in metadata:
        settings["picture_area"] = metadata["shortest_edge"], metadata["longest_edge"]
    sizes = {
        "intermediate_size": need("visual.blocks.0.mlp.linear_fc1.weight").rows,
        "num_position_embeddings": need("visual.pos_embed.weight").rows,
        "out_hidden_size": file.need(f"{file.architecture}.embedding_length"),
    }
    config = VisionConfig.model_validate(settings | sizes)
    tensors[_PATCHES] = need(_PATCHES).reshaped(config.patch_numbers)
    return config, tensors


def _with_fused_attention(file: GgufFile) -> dict[str, Stored]:
    """The tower's tensors, with each block's query, key and value projections joined as the checkpoint has them."""
    tensors = {name: tensor for name, tensor in file.tensors.items() if name.startswith("v.")}
    for query in [name for name in tensors if re.fullmatch(r".*\.attn_q\.(weight|bias)", name)]:
        names = [query.replace("attn_q", f"attn_{x}") for x in "qkv"]
        if len({tensors[name].columns if name in tensors else None for name in names}) == 1:
            fused = Stored.stacked([tensors.pop(name) for name in names])
            tensors[query.replace("attn_q", "attn_qkv")] = fused.reshaped(fused.size) if "bias" in query else fused
    return tensors
