"""Read a SmolVLM2 from safetensors, or from a GGUF and its mmproj."""

from core.models.layers.config import TextConfig
from core.models.llama.files import LLAMA
from core.models.native import from_folder, from_gguf
from core.models.native.checkpoint import Checkpoint
from core.models.smolvlm.config import SiglipConfig
from core.request.errors import NotNativeError
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile
from core.weights.stored import Stored

_PATCHES = "visual.embeddings.patch_embedding.weight"
_BLOCK = "visual.encoder.layers.{}"
_MODULES = {
    "v.patch_embd": "visual.embeddings.patch_embedding",
    "v.position_embd": "visual.embeddings.position_embedding",
    "v.blk.{}.ln1": f"{_BLOCK}.layer_norm1",
    **{f"v.blk.{{}}.attn_{x}": f"{_BLOCK}.self_attn.{x}_proj" for x in ("q", "k", "v", "out")},
    "v.blk.{}.ln2": f"{_BLOCK}.layer_norm2",
    "v.post_ln": "visual.post_layernorm",
    "mm.model.fc": "visual.connector.modality_projection.proj",
}
_SETTINGS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "scale_factor": "projector.scale_factor",
    "out_hidden_size": "projection_dim",
    **{key: key for key in ("image_size", "patch_size", "image_mean", "image_std")},
}


def read_folder(folder: Folder) -> Checkpoint[TextConfig, SiglipConfig]:
    text_config = folder.config.get("text_config") or {}
    from_folder.check_implemented(text_config, {"model_type": ["llama"]})
    text = LLAMA.folder_config(folder)
    pictures, _ = from_folder.processor_settings(folder)
    vision = SiglipConfig.model_validate(
        (folder.config.get("vision_config") or {})
        | {key: pictures[key] for key in ("image_mean", "image_std") if key in pictures}
        | {"scale_factor": folder.config.get("scale_factor", 2), "out_hidden_size": text.hidden_size}
    )
    if pictures.get("max_image_size", {}).get("longest_edge", vision.image_size) != vision.image_size:
        raise NotNativeError("its processor cuts tiles of another size than image_size")
    longest = pictures.get("size", {}).get("longest_edge") if pictures.get("do_image_splitting", True) else 1
    return _checkpoint(text, vision, longest, from_folder.read_tensors(folder, experts=0))


def read_gguf(file: GgufFile, mmproj: GgufFile | None) -> Checkpoint[TextConfig, SiglipConfig]:
    language = LLAMA.read_gguf(file)
    if not mmproj:
        return language
    settings = from_gguf.vision_settings(mmproj, _SETTINGS)
    # Older converters gave the two matrices of the MLP each other's names.
    up, down = "v.blk.{}.ffn_up", "v.blk.{}.ffn_down"
    first = mmproj.tensors.get("v.blk.0.ffn_up.weight")
    if first and first.columns != settings["hidden_size"]:
        up, down = down, up
    names = from_gguf.modules(_MODULES | {up: f"{_BLOCK}.mlp.fc1", down: f"{_BLOCK}.mlp.fc2"})
    inner = max(first.rows, first.columns) if first else 1  # whose lack is reported with the other tensors
    vision = SiglipConfig.model_validate(settings | {"intermediate_size": inner})
    tensors = {**language.tensors, **from_gguf.renamed(mmproj.tensors, names)}
    return _checkpoint(language.text, vision, mmproj.metadata.get("clip.vision.preproc_image_size"), tensors)


def _checkpoint(
    text: TextConfig, vision: SiglipConfig, longest_edge: int | None, tensors: dict[str, Stored]
) -> Checkpoint[TextConfig, SiglipConfig]:
    if longest_edge:
        vision = vision.model_copy(update={"tiles_across": max(longest_edge // vision.image_size, 1)})
    if _PATCHES in tensors:
        tensors[_PATCHES] = tensors[_PATCHES].reshaped(3 * vision.patch_size**2)
    return Checkpoint(text, vision, tensors)
