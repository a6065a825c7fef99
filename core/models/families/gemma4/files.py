"""Read Gemma 4 from safetensors and GGUF."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from core.models import formats, rope_scaling
from core.models.families.gemma4.decoder import FULL, SLIDING, Gemma4Config
from core.models.families.gemma4.vision import PROJECTION, VisionConfig
from core.models.family import Checkpoint
from core.request.errors import NotNativeError
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile
from core.weights.mmproj import projector_type
from core.weights.stored import Stored


def _in_our_order(vision: VisionConfig, tower: Mapping[str, Stored]) -> dict[str, Stored]:
    """A head of the tower has its rotary pairs by axis. We have the first halves of both axes first."""
    return formats.with_heads_in_order(tower, np.arange(vision.head_dim).reshape(4, -1)[[0, 2, 1, 3]].ravel())


def _in_use(text: Gemma4Config, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Files also have keys and values for the layers that make none."""
    unused = tuple(
        f"layers.{number}.self_attn.{x}_" for number in range(text.first_shared, text.num_hidden_layers) for x in "kv"
    )
    return formats.split_experts(
        {name: x for name, x in tensors.items() if not name.startswith(unused)}, text.num_experts
    )


# Safetensors

_IMPLEMENTED: formats.Implemented = {
    "hidden_activation": ["gelu_pytorch_tanh"],
    "attention_bias": [False],
    "use_bidirectional_attention": ["vision"],
}
_RENAMED = {
    r"\.router\.proj\.": ".mlp.gate.",
    r"\.router\.scale": ".mlp.gate_norm.weight",
    r"\.router\.per_expert_scale": ".experts.scale",
    r"\.experts\.": ".mlp.experts.",
    r"\.linear\.weight": ".weight",
    r"^(embed_vision|vision_embedder)\.(multimodal_embedder\.)?": "visual.",
    r"patch_embedder\.position_embedding_table|pos_embedding": "places",
}
_SOUND = ("audio_tower.", "embed_audio.")  # Whisper does the hearing
_NEVER_TURNS = 1e30  # as a frequency's factor


def read_folder(folder: Folder) -> Checkpoint:
    settings = formats.folder_settings(folder.config, _IMPLEMENTED)
    tensors = {}
    for name, tensor in formats.folder_tensors(folder, tied_by_default=True).items():
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    text = _folder_config(settings, is_unified="unified" in folder.architecture)
    own = _in_use(text, {name: x for name, x in tensors.items() if not name.startswith(("visual.", *_SOUND))})
    if not (given := folder.config.get("vision_config")) or formats.is_without_tower(folder, tensors):
        return Checkpoint(text, None, own)
    formats.processor_settings(folder, {"do_normalize": [True, False], "image_mean": [[0] * 3], "image_std": [[1] * 3]})
    seeing = {name: tensor for name, tensor in tensors.items() if name.startswith("visual.")}
    given = given | (given.get("rope_parameters") or {}) | {"out_hidden_size": text.hidden_size}
    if "unified" in folder.architecture:
        given |= {"num_hidden_layers": 0, "hidden_size": given["mm_embed_dim"]}
        given["position_embedding_size"] = given["mm_posemb_size"]
        seeing["visual.places"] = (places := seeing["visual.places"]).reordered(
            np.arange(places.rows).reshape(-1, 2).T.ravel()
        )
    vision = VisionConfig(**given, mutual="use_bidirectional_attention" in settings)
    return Checkpoint(text, vision, own | _in_our_order(vision, seeing))


def _folder_config(settings: dict[str, Any], *, is_unified: bool) -> Gemma4Config:
    """The full layers' heads stand under keys of their own, or in newer configs under each such layer's number."""
    local, full = settings[SLIDING], settings[FULL]
    formats.check_implemented(local, {"rope_type": ["default"], "partial_rotary_factor": [1]})
    formats.check_implemented(full, {"rope_type": ["proportional", *rope_scaling.KINDS]})
    heads = {"head_dim": settings.get("global_head_dim", 512), "num_key_value_heads": settings["num_key_value_heads"]}
    if settings.get("attention_k_eq_v") and "num_global_key_value_heads" in settings:
        heads["num_key_value_heads"] = settings["num_global_key_value_heads"]
    if overrides := list(settings.get("per_layer_config", {}).values()):
        if any(own != overrides[0] or own.keys() - heads.keys() for own in overrides):
            raise NotNativeError("per_layer_config changes more than the heads of the full layers")
        heads |= overrides[0]
    derived = heads | full | {"rotary_dim": (size := heads["head_dim"])}
    if full["rope_type"] == "proportional":
        turning = int(full.get("partial_rotary_factor", 1) * size // 2)
        factors = [full.get("factor", 1) if pair < turning else _NEVER_TURNS for pair in range(min(size // 2, 4096))]
        derived |= {"rope_type": "default", "rope_factors": factors}
    derived |= {
        "local_head_dim": settings["head_dim"],
        "local_key_value_heads": settings["num_key_value_heads"],
        "local_rope_theta": local["rope_theta"],
        "num_experts": settings["num_experts"] if settings.get("enable_moe_block") else 0,
        "num_experts_per_tok": settings.get("top_k_experts", 0),
        "moe_intermediate_size": settings.get("moe_intermediate_size")
        or settings.get("expert_intermediate_size")
        or 16,
        "hidden_size_per_layer_input": 0 if is_unified else settings.get("hidden_size_per_layer_input", 256),
    }
    return Gemma4Config.model_validate(settings | derived)


# GGUF

_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "post_norm": "post_per_layer_input_norm",
}
_TEXT_NAMES = {
    **formats.TEXT_NAMES,
    **formats.modules(
        {
            **{f"blk.{{}}.{theirs}": f"layers.{{}}.{ours}" for theirs, ours in _NORMS.items()},
            "blk.{}.inp_gate": "layers.{}.per_layer_input_gate",
            "blk.{}.proj": "layers.{}.per_layer_projection",
            "per_layer_token_embd": "embed_tokens_per_layer",
            "per_layer_model_proj": "per_layer_model_projection",
            "per_layer_proj_norm": "per_layer_projection_norm",
        }
    ),
    "blk.{}.layer_output_scale.weight": "layers.{}.layer_scalar",
    "blk.{}.ffn_gate_inp.scale": "layers.{}.mlp.gate_norm.weight",
    "blk.{}.ffn_down_exps.scale": "layers.{}.mlp.experts.scale",
}
_OWN_SETTINGS = {
    "sliding_window": "attention.sliding_window",
    "local_head_dim": "attention.key_length_swa",
    "local_rope_theta": "rope.freq_base_swa",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
}
_OTHER_KEYS = ("attention.sliding_window_pattern", "attention.value_length_swa", "rope.dimension_count_swa")
_VISION_MODULES = {
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    **{f"attn_{x}": f"self_attn.{x[0]}_proj" for x in ("q", "k", "v", "out")},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}
_VISION_NAMES = {
    **{
        f"v.blk.{{}}.{theirs}.{end}": f"visual.encoder.layers.{{}}.{ours}.{end}"
        for theirs, ours in _VISION_MODULES.items()
        for end in ("weight", "input_min", "input_max", "output_min", "output_max")
    },
    **formats.modules(
        {f"v.patch_norm.{n}": f"visual.{x}" for n, x in enumerate(["patch_ln1", "patch_ln2", "pos_norm"], 1)}
    ),
    "v.position_embd.weight": "visual.places",
    "v.std_bias": "visual.std_bias",
    "v.std_scale": "visual.std_scale",
    "mm.input_projection.weight": f"visual.{PROJECTION}.weight",
}


def read_gguf(file: GgufFile, mmproj: GgufFile | None) -> Checkpoint:
    tensors = formats.renamed(file.tensors, _TEXT_NAMES)
    text = _gguf_config(file, tensors, tensors.pop("rope_freqs.weight", None))
    if not mmproj:
        return Checkpoint(text, None, _in_use(text, tensors))
    vision, seeing = _read_mmproj(mmproj, text)
    return Checkpoint(text, vision, _in_use(text, tensors) | _in_our_order(vision, seeing))


def _gguf_config(file: GgufFile, tensors: Mapping[str, Stored], factors: Stored | None) -> Gemma4Config:
    own = file.under("gemma4.")
    settings = formats.gguf_settings(file, [*_OWN_SETTINGS.values(), *_OTHER_KEYS])
    settings |= {name: own[key] for name, key in _OWN_SETTINGS.items() if key in own}
    if own.get("rope.dimension_count_swa", settings["local_head_dim"]) != settings["local_head_dim"]:
        raise formats.unimplemented(file, "gemma4.rope.dimension_count_swa")
    slides = list(map(bool, file.need("gemma4.attention.sliding_window_pattern")))
    heads, inner = (
        np.broadcast_to(own[key], len(slides)) for key in ("attention.head_count_kv", "feed_forward_length")
    )
    per_layer = tensors.get("embed_tokens_per_layer.weight")
    derived = {
        "layer_types": [SLIDING if flag else FULL for flag in slides],
        "num_key_value_heads": int(heads[slides.index(False)]),
        "local_key_value_heads": int(heads[slides.index(True)]),
        "intermediate_size": int(inner[0]),
        "use_double_wide_mlp": bool(inner[-1] > inner[0]),
        "attention_k_eq_v": f"layers.{slides.index(False)}.self_attn.v_proj.weight" not in tensors,
        "vocab_size_per_layer_input": per_layer.rows if per_layer else 0,
        "rope_factors": factors.floats().ravel().tolist() if factors else (),
    }
    return Gemma4Config.model_validate(settings | derived)


def _read_mmproj(mmproj: GgufFile, text: Gemma4Config) -> tuple[VisionConfig, dict[str, Stored]]:
    """No key says whether an image's tokens see each other, which they do in the sizes without per-layer embeddings."""
    given = {name: tensor for name, tensor in mmproj.tensors.items() if not name.startswith(("a.", "mm.a."))}
    is_unified = projector_type(mmproj) == "gemma4uv"
    keys = {"hidden_size": "embedding_length", "patch_size": "patch_size", "out_hidden_size": "projection_dim"}
    if not is_unified:
        keys |= {"intermediate_size": "feed_forward_length", "num_attention_heads": "attention.head_count"}
    settings = formats.gguf_vision_settings(mmproj, keys | {"num_hidden_layers": "block_count"})
    if not is_unified:
        settings["head_dim"] = given["v.blk.0.attn_q_norm.weight"].columns
    vision = VisionConfig(
        **settings,
        pooling_kernel_size=mmproj.metadata.get("clip.vision.projector.scale_factor", 3),
        position_embedding_size=given["v.position_embd.weight"].rows // 2,
        use_clipped_linears="v.blk.0.attn_q.input_min" in given,
        standardize="v.std_bias" in given,
        mutual=not text.hidden_size_per_layer_input,
    )
    area = (vision.unit if is_unified else vision.patch_size) ** 2
    for name in {"v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias"} & given.keys():
        by_channel = given[name].floats().reshape(-1, 3, area)  # as the converter orders a patch
        given[name] = Stored.of(by_channel.swapaxes(1, 2).reshape(-1, 3 * area)).converted(given[name].kind)
    patches = {"v.patch_embd": "visual.patch_dense" if is_unified else "visual.patch_embedder.input_proj"}
    return vision, formats.renamed(given, _VISION_NAMES | formats.modules(patches))
