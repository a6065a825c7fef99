"""What all families read in the same way from a GGUF, undoing what llama.cpp's converter renamed."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from core.models.native.from_folder import Implemented
from core.request.errors import LoadError
from core.weights.gguf_file import GgufFile
from core.weights.stored import Stored

Names = Mapping[str, str]
"""From a GGUF's name to ours. A `{}` stands for the number of a block."""

_PROJECTIONS = ("gate", "up", "down")
_SETTINGS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_attention_heads": "attention.head_count",
}
_OPTIONAL_SETTINGS = {
    "intermediate_size": "feed_forward_length",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rotary_dim": "rope.dimension_count",
    "rope_theta": "rope.freq_base",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "norm_topk_prob": "expert_weights_norm",
}
_IMPLEMENTED: Implemented = {
    "attention.causal": [True],
    "attention.sliding_window": [0],
    "rope.scaling.type": ["none"],
    "rope.scaling.factor": [0, 1],
    "expert_gating_func": [1],  # softmax
    "expert_weights_scale": [0, 1],
}
# The tensors' shapes say the same as the first two, and the others matter only to settings that are refused.
_WITHOUT_EFFECT = (
    "vocab_size",
    "attention.value_length",
    "rope.scaling.original_context_length",
    "rope.scaling.finetuned",
)


def modules(names: Names) -> dict[str, str]:
    """The names of these modules' weights and biases."""
    return {f"{theirs}.{end}": f"{ours}.{end}" for theirs, ours in names.items() for end in ("weight", "bias")}


TEXT_NAMES = modules(
    {
        "token_embd": "embed_tokens",
        "output": "lm_head",
        "output_norm": "norm",
        "blk.{}.attn_norm": "layers.{}.input_layernorm",
        **{f"blk.{{}}.attn_{x}": f"layers.{{}}.self_attn.{x}_proj" for x in "qkv"},
        **{f"blk.{{}}.attn_{x}_norm": f"layers.{{}}.self_attn.{x}_norm" for x in "qk"},
        "blk.{}.attn_output": "layers.{}.self_attn.o_proj",
        "blk.{}.ffn_norm": "layers.{}.post_attention_layernorm",
        **{f"blk.{{}}.ffn_{x}": f"layers.{{}}.mlp.{x}_proj" for x in _PROJECTIONS},
        **{f"blk.{{}}.ffn_{x}_shexp": f"layers.{{}}.mlp.shared_expert.{x}_proj" for x in _PROJECTIONS},
        "blk.{}.ffn_gate_inp": "layers.{}.mlp.gate",
        "blk.{}.ffn_gate_inp_shexp": "layers.{}.mlp.shared_expert_gate",
    }
) | {f"blk.{{}}.ffn_{x}_exps.weight": f"layers.{{}}.mlp.experts.{x}_proj" for x in (*_PROJECTIONS, "gate_up")}


def renamed(tensors: Mapping[str, Stored], names: Names) -> dict[str, Stored]:
    """A tensor that has no name of ours keeps its own, so that the check of the checkpoint can refuse it."""
    found = {}
    for name, tensor in tensors.items():
        block = re.fullmatch(r"(.*blk\.)(\d+)(\..*)", name)
        pattern, number = (f"{block[1]}{{}}{block[3]}", block[2]) if block else (name, "")
        found[names[pattern].format(number) if pattern in names else name] = tensor
    return found


def text_settings(file: GgufFile, family_keys: Collection[str] = ()) -> dict[str, Any]:
    """Under the names of `TextConfig`. A setting that is neither here nor among the `family_keys` refuses the file."""
    metadata = file.under(f"{file.architecture}.")
    known = {*_SETTINGS.values(), *_OPTIONAL_SETTINGS.values(), *_WITHOUT_EFFECT, *family_keys}
    for key, value in metadata.items():
        if key not in known and value not in _IMPLEMENTED.get(key, ()):
            raise unimplemented(file, f"{file.architecture}.{key}")
    settings = {name: file.need(f"{file.architecture}.{key}") for name, key in _SETTINGS.items()}
    settings |= {name: metadata[key] for name, key in _OPTIONAL_SETTINGS.items() if metadata.get(key) not in (None, [])}
    # Some files give a number for each layer.
    settings = {name: max(value) if isinstance(value, list) else value for name, value in settings.items()}
    embedding = file.tensors.get("token_embd.weight")
    return settings | {"vocab_size": embedding.rows if embedding else 1}  # whose lack is reported with the tensors


def unimplemented(file: GgufFile, key: str) -> LoadError:
    """transformers would ignore such a key in a GGUF, so the file cannot go that way either."""
    return LoadError(
        f"{file.path.name} sets {key} to {str(file.metadata[key])[:60]}, which Mull does not implement: "
        "use a GGUF without it, or the safetensors model."
    )


def vision_settings(mmproj: GgufFile, keys: Names) -> dict[str, Any]:
    """`keys` has the mmproj's key for each field of a tower's config."""
    if mmproj.metadata.get("clip.use_silu"):
        raise unimplemented(mmproj, "clip.use_silu")
    return {name: mmproj.need(f"clip.vision.{key}") for name, key in keys.items()}
