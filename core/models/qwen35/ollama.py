"""Ollama's own Qwen3.5 blobs: one GGUF with the vision tower inside, and other names and keys than llama.cpp's."""

import re
from dataclasses import replace

from core.models.native import from_gguf
from core.models.qwen35.config import VisionConfig
from core.request.errors import LoadError
from core.weights.gguf_file import GgufFile
from core.weights.stored import Stored

# Other names for what the file says elsewhere too.
_REPEATS = ("image_token_id", "vision_start_token_id", "vision_end_token_id", "mrope_sections", "rope.mrope_section")
_NAMES = from_gguf.modules(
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
_SETTINGS = {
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
        raise from_gguf.unimplemented(file, f"{prefix}rope.mrope_interleaved")
    if f"{prefix}norm_top_k_prob" in metadata:
        metadata[f"{prefix}expert_weights_norm"] = metadata.pop(f"{prefix}norm_top_k_prob")
    key_heads = metadata.get(f"{prefix}attention.head_count_kv")
    if isinstance(key_heads, list) and 0 in key_heads:
        metadata[f"{prefix}attention.recurrent_layers"] = [heads == 0 for heads in key_heads]
    tensors = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(("v.", "mtp."))}
    return replace(file, metadata=metadata, tensors=tensors)


def vision_part(file: GgufFile) -> tuple[VisionConfig, dict[str, Stored]]:
    """The tower's config, and its tensors under our names."""
    tensors = from_gguf.renamed(_with_fused_attention(file), _NAMES)

    def need(name: str) -> Stored:
        if name not in tensors:
            raise LoadError(f"{file.path.name} lacks the tensor {name}: pull the model again.")
        return tensors[name]

    metadata = file.under(f"{file.architecture}.vision.")
    settings = {name: metadata[key] for name, key in _SETTINGS.items() if key in metadata}
    if "shortest_edge" in metadata and "longest_edge" in metadata:
        settings["picture_area"] = metadata["shortest_edge"], metadata["longest_edge"]
    sizes = {
        "intermediate_size": need("visual.blocks.0.mlp.linear_fc1.weight").rows,
        "num_position_embeddings": need("visual.pos_embed.weight").rows,
        "out_hidden_size": file.need(f"{file.architecture}.embedding_length"),
    }
    config = VisionConfig.model_validate(settings | sizes)
    tensors["visual.patch_embed.proj.weight"] = need("visual.patch_embed.proj.weight").reshaped(config.patch_numbers)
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
