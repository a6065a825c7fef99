"""Read a GGUF Qwen3.5 and its mmproj, undoing what llama.cpp's converter renamed."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from core.media.sizing import Sizing
from core.models.qwen35.checkpoint import Checkpoint, split_experts
from core.models.qwen35.config import TextConfig, VisionConfig, layer_types
from core.prompt.tokenizer import Tokenizer
from core.sampling.defaults import hints
from core.weights.gguf_file import GgufFile
from core.weights.stored import Stored

_PROJECTIONS = ("gate", "up", "down")
_MODULES = {
    "token_embd": "embed_tokens",
    "output": "lm_head",
    "output_norm": "norm",
    "blk.attn_norm": "input_layernorm",
    "blk.post_attention_norm": "post_attention_layernorm",
    **{f"blk.attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"blk.attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "blk.attn_output": "self_attn.o_proj",
    "blk.attn_qkv": "linear_attn.in_proj_qkv",
    "blk.attn_gate": "linear_attn.in_proj_z",
    "blk.ssm_alpha": "linear_attn.in_proj_a",
    "blk.ssm_beta": "linear_attn.in_proj_b",
    "blk.ssm_conv1d": "linear_attn.conv1d",
    "blk.ssm_norm": "linear_attn.norm",
    "blk.ssm_out": "linear_attn.out_proj",
    **{f"blk.ffn_{x}": f"mlp.{x}_proj" for x in _PROJECTIONS},
    **{f"blk.ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in _PROJECTIONS},
    "blk.ffn_gate_inp": "mlp.gate",
    "blk.ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "blk.nextn.eh_proj": "fc",
    "blk.nextn.enorm": "pre_fc_norm_embedding",
    "blk.nextn.hnorm": "pre_fc_norm_hidden",
    "blk.nextn.shared_head_norm": "norm",
    "v.patch_embd": "visual.patch_embed.proj",
    "v.position_embd": "visual.pos_embed",
    "v.blk.ln1": "norm1",
    "v.blk.attn_qkv": "attn.qkv",
    "v.blk.attn_out": "attn.proj",
    "v.blk.ln2": "norm2",
    "v.blk.ffn_up": "mlp.linear_fc1",
    "v.blk.ffn_down": "mlp.linear_fc2",
    "v.post_ln": "visual.merger.norm",
    "mm.0": "visual.merger.linear_fc1",
    "mm.2": "visual.merger.linear_fc2",
}
_NAMES = {
    **{f"{theirs}.{end}": f"{ours}.{end}" for theirs, ours in _MODULES.items() for end in ("weight", "bias")},
    **{f"blk.ffn_{x}_exps.weight": f"mlp.experts.{x}_proj" for x in (*_PROJECTIONS, "gate_up")},
    "blk.ssm_a": "linear_attn.decay_rate",
    "blk.ssm_dt.bias": "linear_attn.dt_bias",
}
_SETTINGS = {
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rotary_dim": "rope.dimension_count",
    "rope_theta": "rope.freq_base",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
}
_EXPERT_SETTINGS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}


def read_gguf_model(file: GgufFile, mmproj: GgufFile | None) -> Checkpoint:
    vocabulary = [file.need(f"tokenizer.ggml.{key}") for key in ("tokens", "merges", "token_type")]
    text = _text_config(file, len(vocabulary[0]))
    tensors = split_experts(dict(_renamed(file.tensors, len(text.layer_types))), text.num_experts)
    vision, sizing = None, Sizing()
    if mmproj:
        vision = _vision_config(mmproj)
        sizing = Sizing(vision.unit)
        tensors |= _renamed(_with_whole_patches(mmproj.tensors, vision), vision.depth)
    template, end = (file.metadata.get(key) for key in ("tokenizer.chat_template", "tokenizer.ggml.eos_token_id"))
    ends, suggested = [] if end is None else [end], hints(_under(file, "general.sampling."))
    return Checkpoint(text, vision, tensors, Tokenizer.from_gguf(*vocabulary), template, ends, suggested, sizing)


def _under(file: GgufFile, prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}


def _text_config(file: GgufFile, vocab_size: int) -> TextConfig:
    def need(key: str) -> Any:
        value = file.need(f"{file.architecture}.{key}")
        return max(value) if isinstance(value, list) else value  # some files give a number for each layer

    own = _under(file, f"{file.architecture}.")
    layers = need("block_count") - own.get("nextn_predict_layers", 0)
    kinds = layer_types(layers, own.get("full_attention_interval", 4))
    if recurrent := own.get("attention.recurrent_layers"):
        kinds = ["linear_attention" if flag else "full_attention" for flag in recurrent[:layers]]
    keys = _SETTINGS | (_EXPERT_SETTINGS if own.get("expert_count") else {"intermediate_size": "feed_forward_length"})
    return TextConfig.model_validate(
        {name: need(key) for name, key in keys.items()}
        | {
            "vocab_size": vocab_size,
            "layer_types": kinds,
            "mrope_section": file.need(f"{file.architecture}.rope.dimension_sections")[:3],
            "linear_value_head_dim": need("ssm.inner_size") // max(need("ssm.time_step_rank"), 1),
            "tiled_value_heads": True,
        }
    )


def _vision_config(mmproj: GgufFile) -> VisionConfig:
    def need(key: str) -> Any:
        return mmproj.need(f"clip.vision.{key}")

    deepstack = mmproj.metadata.get("clip.vision.is_deepstack_layers", [])
    return VisionConfig.model_validate(
        {
            "depth": need("block_count"),
            "hidden_size": need("embedding_length"),
            "intermediate_size": need("feed_forward_length"),
            "num_heads": need("attention.head_count"),
            "out_hidden_size": need("projection_dim"),
            "num_position_embeddings": (need("image_size") // need("patch_size")) ** 2,
            "deepstack_visual_indexes": [number for number, flag in enumerate(deepstack) if flag],
        }
        | {key: need(key) for key in ("patch_size", "spatial_merge_size", "image_mean", "image_std")}
    )


def _renamed(tensors: Mapping[str, Stored], layers: int) -> Iterator[tuple[str, Stored]]:
    """The block after the last layer is the draft head."""
    for name, tensor in tensors.items():
        prefix = ""
        if block := re.match(r"(v\.)?blk\.(\d+)\.", name):
            prefix = f"{'visual.blocks' if block[1] else 'layers'}.{block[2]}."
            if int(block[2]) == layers:
                prefix = "mtp." if ".nextn." in name else "mtp.layers.0."
            name = name.replace(f".{block[2]}.", ".", 1)
        if name in _NAMES:
            yield prefix + _NAMES[name], tensor


def _with_whole_patches(tensors: Mapping[str, Stored], vision: VisionConfig) -> Mapping[str, Stored]:
    """Join the patch embedding, which the converter cuts into a half for each frame."""
    halves = [tensors[name] for name in ("v.patch_embd.weight", "v.patch_embd.weight.1") if name in tensors]
    if len(halves) < 2:
        return tensors  # the check of shapes will say so
    whole = np.stack([half.floats().reshape(-1, 3, vision.patch_size**2) for half in halves], 2)
    return {**tensors, "v.patch_embd.weight": Stored.of(whole.reshape(len(whole), -1)).converted(halves[0].kind)}
