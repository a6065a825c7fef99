"""What all families read in the same way from safetensors and from a GGUF, whose converter renames everything."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from core.models import rope_scaling
from core.request.errors import LoadError, NotNativeError
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile
from core.weights.stored import Stored

Settings = Mapping[str, Any]
Implemented = Mapping[str, Collection[object]]
"""Keys of a config that change the arithmetic, each with the values that the forward pass computes."""

_IN_EVERY_FAMILY: Implemented = {
    "hidden_act": ["silu", "swish"],
    "rope_type": rope_scaling.KINDS,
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
_TEXT_PREFIX = re.compile(r"^(model\.|language_model\.|text_model\.)*")


def own_name(name: str) -> str:
    """A checkpoint's or an adapter's name for a tensor, as `Checkpoint` has it."""
    name = _TEXT_PREFIX.sub("", name)
    return re.sub(r"^((vision_tower\.|vision_model\.)+|(?=connector\.|multi_modal_projector\.))", "visual.", name)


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


def folder_settings(config: Settings, implemented: Implemented) -> dict[str, Any]:
    """The language model's settings that have a value, with the rotary ones among them wherever they stood."""
    text = config.get("text_config") or config
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    settings = {key: value for key, value in {**text, **rope}.items() if value is not None}
    settings["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    check_implemented(settings, {**_IN_EVERY_FAMILY, **implemented})
    return settings


def folder_tensors(folder: Folder, experts: int = 0, *, tied_by_default: bool = False) -> dict[str, Stored]:
    tensors = split_experts({own_name(name): tensor for name, tensor in folder.tensors().items()}, experts)
    text = folder.config.get("text_config") or {}
    tied = folder.config.get("tie_word_embeddings", text.get("tie_word_embeddings", tied_by_default))
    head, embedding = tensors.get("lm_head.weight"), tensors.get("embed_tokens.weight")
    if embedding and not head and not tied:
        raise LoadError(f"{folder.path} lacks the tensor lm_head.weight: download all of the model's files again.")
    if tied and head and embedding and _is_copy(head, embedding):  # one that differs counts, as in transformers
        del tensors["lm_head.weight"]
    return tensors


def is_without_tower(folder: Folder, tensors: Mapping[str, Stored]) -> bool:
    """mlx-lm converts only the language model."""
    return folder.is_mlx and not any(name.startswith("visual.") for name in tensors)


def _is_copy(one: Stored, other: Stored) -> bool:
    return one.rows == other.rows and all(np.array_equal(one.read(*span), other.read(*span)) for span in one.spans())


def processor_settings(folder: Folder, implemented: Implemented | None = None) -> tuple[Settings, Settings]:
    """Those for pictures, and those for video."""
    processor = folder.settings("processor_config.json")
    pictures = processor.get("image_processor") or folder.settings("preprocessor_config.json")
    clips = processor.get("video_processor") or folder.settings("video_preprocessor_config.json")
    for settings in (pictures, clips):
        check_implemented(settings, {**_IN_EVERY_PROCESSOR, **(implemented or {})})
    return pictures, clips


def split_experts(tensors: Mapping[str, Stored], count: int) -> dict[str, Stored]:
    """Give each expert its own names, where a file stacks them."""
    split = {}
    for name, tensor in tensors.items():
        layer, _, stack = name.partition(".mlp.experts.")
        if not count or stack not in ("gate_up_proj", "gate_proj", "up_proj", "down_proj"):
            split[name] = tensor
            continue
        kinds = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
        for index in range(count * len(kinds)):
            expert, kind = divmod(index, len(kinds))
            split[f"{layer}.mlp.experts.{expert}.{kinds[kind]}.weight"] = tensor.part(index, count * len(kinds))
    return split


Names = Mapping[str, str]
"""From a GGUF's name to ours. A `{}` stands for the number of a block."""

_PROJECTIONS = ("gate", "up", "down")
_GGUF_SETTINGS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_attention_heads": "attention.head_count",
}
_OPTIONAL_GGUF_SETTINGS = {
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
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
}
_OLLAMA_KEYS = {"attention.head_dim": "attention.key_length", "norm_top_k_prob": "expert_weights_norm"}
_GGUF_IMPLEMENTED: Implemented = {
    "attention.causal": [True],
    "attention.sliding_window": [0],
    "rope.scaling.yarn_ext_factor": [1],
    "rope.scaling.attn_factor": [1],
    "expert_group_count": [0, 1],
    "expert_group_used_count": [0, 1],
    "expert_gating_func": [1],  # softmax
    "expert_weights_scale": [0, 1],
}
_WITHOUT_EFFECT = ("vocab_size", "attention.value_length", "rope.scaling.finetuned")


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
    """A tensor that has no name of ours keeps its own, so that the check of the tensors can refuse it."""
    found = {}
    for name, tensor in tensors.items():
        block = re.fullmatch(r"(.*blk\.)(\d+)(\..*)", name)
        pattern, number = (f"{block[1]}{{}}{block[3]}", block[2]) if block else (name, "")
        found[names[pattern].format(number) if pattern in names else name] = tensor
    return found


def unpermuted(tensors: Mapping[str, Stored], head_dim: int) -> dict[str, Stored]:
    """Some GGUFs have each rotary pair in neighbouring rows. We have all first halves and then all second halves."""
    return with_heads_in_order(tensors, np.arange(head_dim).reshape(-1, 2).T.ravel())


def with_heads_in_order(tensors: Mapping[str, Stored], order: np.ndarray) -> dict[str, Stored]:
    """With the dimensions of each query and key head reordered."""
    found = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")) and tensor.rows % len(order) == 0:
            found[name] = tensor.reordered(order)
        elif re.search(r"[qk]_(proj\.bias|norm\.weight)$", name) and tensor.columns % len(order) == 0:
            found[name] = Stored.of(tensor.floats().reshape(-1, len(order))[:, order].reshape(1, -1))
    return found


def gguf_settings(file: GgufFile, family_keys: Collection[str] = ()) -> dict[str, Any]:
    """Under the names of `TextConfig`. A setting that is neither here nor among the `family_keys` refuses the file."""
    metadata = {_OLLAMA_KEYS.get(key, key): value for key, value in file.under(f"{file.architecture}.").items()}
    if metadata.get("rope.scaling.type", "none") not in ("none", "linear", "yarn"):
        raise unimplemented(file, f"{file.architecture}.rope.scaling.type")
    known = {*_GGUF_SETTINGS.values(), *_OPTIONAL_GGUF_SETTINGS.values(), *_WITHOUT_EFFECT, *family_keys}
    for key, value in metadata.items():
        if key not in known and value not in _GGUF_IMPLEMENTED.get(key, ()):
            raise unimplemented(file, f"{file.architecture}.{key}")
    settings = {name: file.need(f"{file.architecture}.{key}") for name, key in _GGUF_SETTINGS.items()}
    settings |= {
        name: metadata[key] for name, key in _OPTIONAL_GGUF_SETTINGS.items() if metadata.get(key) not in (None, [])
    }
    # Some files give a number for each layer.
    settings = {name: max(value) if isinstance(value, list) else value for name, value in settings.items()}
    is_stretched = settings.get("rope_type") != "none" and settings.get("factor")
    settings |= {"rope_type": settings.get("rope_type", "linear") if is_stretched else "default", "mscale": 1}
    embedding = file.tensors.get("token_embd.weight")
    return settings | {"vocab_size": embedding.rows if embedding else 1}  # whose lack is reported with the tensors


def unimplemented(file: GgufFile, key: str) -> LoadError:
    """transformers would ignore such a key in a GGUF, so the file cannot go that way either."""
    return LoadError(
        f"{file.path.name} sets {key} to {str(file.metadata[key])[:60]}, which Mull does not implement: "
        "use a GGUF without it, or the safetensors model."
    )


def gguf_vision_settings(mmproj: GgufFile, keys: Names) -> dict[str, Any]:
    """`keys` has the mmproj's key for each field of a tower's config."""
    if mmproj.metadata.get("clip.use_silu"):
        raise unimplemented(mmproj, "clip.use_silu")
    return {name: mmproj.need(f"clip.vision.{key}") for name, key in keys.items()}
