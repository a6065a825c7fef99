"""Read a GGUF Qwen3.5 and its mmproj."""

from collections.abc import Mapping

import numpy as np

from core.models.native import from_gguf
from core.models.native.checkpoint import Checkpoint, split_experts
from core.models.qwen35 import ollama
from core.models.qwen35.config import Qwen35Config, VisionConfig, layer_types
from core.weights.gguf_file import GgufFile
from core.weights.stored import Stored

_DELTA = "layers.{}.linear_attn"
_TEXT_NAMES = {
    **from_gguf.TEXT_NAMES,
    **from_gguf.modules(
        {
            "blk.{}.post_attention_norm": "layers.{}.post_attention_layernorm",
            "blk.{}.attn_qkv": f"{_DELTA}.in_proj_qkv",
            "blk.{}.attn_gate": f"{_DELTA}.in_proj_z",
            "blk.{}.ssm_alpha": f"{_DELTA}.in_proj_a",
            "blk.{}.ssm_beta": f"{_DELTA}.in_proj_b",
            "blk.{}.ssm_conv1d": f"{_DELTA}.conv1d",
            "blk.{}.ssm_norm": f"{_DELTA}.norm",
            "blk.{}.ssm_out": f"{_DELTA}.out_proj",
            "blk.{}.nextn.eh_proj": "mtp.fc",
            "blk.{}.nextn.enorm": "mtp.pre_fc_norm_embedding",
            "blk.{}.nextn.hnorm": "mtp.pre_fc_norm_hidden",
            "blk.{}.nextn.shared_head_norm": "mtp.norm",
        }
    ),
    "blk.{}.ssm_a": f"{_DELTA}.decay_rate",
    "blk.{}.ssm_dt.bias": f"{_DELTA}.dt_bias",
    "blk.{}.ssm_dt": f"{_DELTA}.dt_bias",  # as Ollama calls it
}
_VISION_NAMES = from_gguf.modules(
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
_DELTA_SETTINGS = {
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
}
_OTHER_KEYS = (
    "ssm.inner_size",
    "ssm.v_head_reordered",
    "rope.dimension_sections",
    "nextn_predict_layers",
    "full_attention_interval",
    "attention.recurrent_layers",
)
_VISION_SETTINGS = {
    "depth": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_heads": "attention.head_count",
    "out_hidden_size": "projection_dim",
    **{key: key for key in ("image_size", "patch_size", "spatial_merge_size", "image_mean", "image_std")},
}


def read_gguf(file: GgufFile, mmproj: GgufFile | None) -> Checkpoint[Qwen35Config, VisionConfig]:
    language = ollama.language_part(file)
    text = _text_config(language)
    tensors = _with_draft_head(from_gguf.renamed(language.tensors, _TEXT_NAMES), text.num_hidden_layers)
    vision = None
    if mmproj:
        vision = _vision_config(mmproj)
        tensors |= from_gguf.renamed(_with_whole_patches(mmproj.tensors, vision), _VISION_NAMES)
    elif file.has_vision_tower:
        vision, tower = ollama.vision_part(file)
        tensors |= tower
    return Checkpoint(text, vision, split_experts(tensors, text.num_experts))


def _text_config(file: GgufFile) -> Qwen35Config:
    architecture = file.architecture
    metadata = file.under(f"{file.architecture}.")
    settings = from_gguf.text_settings(file, [*_DELTA_SETTINGS.values(), *_OTHER_KEYS])
    settings |= {name: file.need(f"{architecture}.{key}") for name, key in _DELTA_SETTINGS.items()}
    layers = settings["num_hidden_layers"] - metadata.get("nextn_predict_layers", 0)
    kinds = layer_types(layers, metadata.get("full_attention_interval", 4))
    if recurrent := metadata.get("attention.recurrent_layers"):
        kinds = ["linear_attention" if flag else "full_attention" for flag in recurrent[:layers]]
    values = file.need(f"{architecture}.ssm.inner_size")
    derived = {
        "layer_types": kinds,
        "num_hidden_layers": len(kinds),
        "mrope_section": file.need(f"{architecture}.rope.dimension_sections")[:3],
        "linear_value_head_dim": values // max(settings["linear_num_value_heads"], 1),
        "tiled_value_heads": metadata.get("ssm.v_head_reordered", True),
    }
    return Qwen35Config.model_validate(settings | derived)


def _vision_config(mmproj: GgufFile) -> VisionConfig:
    settings = from_gguf.vision_settings(mmproj, _VISION_SETTINGS)
    deepstack = mmproj.metadata.get("clip.vision.is_deepstack_layers", [])
    derived = {
        "num_position_embeddings": (settings["image_size"] // max(settings["patch_size"], 1)) ** 2,
        "deepstack_visual_indexes": [number for number, flag in enumerate(deepstack) if flag],
        "layer_norm_eps": mmproj.metadata.get("clip.vision.attention.layer_norm_epsilon", 1e-6),
    }
    return VisionConfig.model_validate(settings | derived)


def _with_draft_head(tensors: Mapping[str, Stored], layers: int) -> dict[str, Stored]:
    """The block after the last layer is the draft head's. Its other tensors, if any, are copies of the model's."""
    return {
        name.replace(f"layers.{layers}.", "mtp.layers.0.", 1): tensor
        for name, tensor in tensors.items()
        if not name.startswith(f"blk.{layers}.nextn.")
    }


def _with_whole_patches(tensors: Mapping[str, Stored], vision: VisionConfig) -> Mapping[str, Stored]:
    """Join the patch embedding, which the converter cuts into a half for each frame."""
    others = dict(tensors)
    halves = [others.pop(name) for name in ("v.patch_embd.weight", "v.patch_embd.weight.1") if name in tensors]
    if [2 * half.size for half in halves] != [vision.hidden_size * vision.patch_numbers] * 2:
        return tensors  # the check of shapes will say so
    whole = np.stack([half.floats().reshape(-1, 3, vision.patch_size**2) for half in halves], 2)
    return others | {"v.patch_embd.weight": Stored.of(whole.reshape(len(whole), -1)).converted(halves[0].kind)}
