"""Qwen3-VL, dense or with experts: Qwen3's layers, the first of which also get what the tower saw midway."""

from typing import Any

import numpy as np
from pydantic import NonNegativeInt

from core.kernels import ops
from core.kernels.graph import Value
from core.models import formats, qwen_files, qwen_vision
from core.models.family import CHATML_ENDS, Checkpoint, Family, SideInput
from core.models.layers import feed_forward
from core.models.weights import Weights
from core.reply.format import JSON_CALLS
from core.request.errors import LoadError
from core.sampling.defaults import Defaults, card_row
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile


class Qwen3VlConfig(qwen_vision.MropeConfig, frozen=True):
    mrope_section: tuple[int, int, int] = (24, 20, 20)
    deepstack_layers: NonNegativeInt = 0


def forward(config: Qwen3VlConfig, weights: Weights, x: Value, deepstack: Value | None = None) -> Value:
    for number in range(config.num_hidden_layers):
        layer = weights / "layers" / number
        x = x + attention(config, layer / "self_attn", layer.rms_norm("input_layernorm", x))
        x = x + feed_forward(config, layer / "mlp", layer.rms_norm("post_attention_layernorm", x))
        if deepstack and number < config.deepstack_layers:
            x = x + deepstack[number * x.width : (number + 1) * x.width]
    return weights.rms_norm("norm", x)


def attention(config: Qwen3VlConfig, weights: Weights, x: Value) -> Value:
    q, k, v = (y.heads(config.head_dim) for y in weights.linears(x, config.qkv_rows))
    q, k = (ops.rope(weights.rms_norm(norm, y), config.rotary) for norm, y in (("q_norm", q), ("k_norm", k)))
    return weights.linear("o_proj", ops.attention(q, k, v, ops.KvCache.of(weights.prefix, k)).flatten(), x.width)


def side_input(config: Qwen3VlConfig, weights: Weights) -> SideInput | None:
    """Text adds nothing."""
    width = config.deepstack_layers * config.hidden_size
    return SideInput(width, lambda tokens: np.zeros((len(tokens), width), np.float32)) if width else None


# Files

_IMPLEMENTED: formats.Implemented = {"mrope_interleaved": [True], "attention_bias": [False]}


def read_folder(folder: Folder) -> Checkpoint:
    settings = formats.folder_settings(folder.config, _IMPLEMENTED)
    early_blocks = (folder.config.get("vision_config") or {}).get("deepstack_visual_indexes", ())
    text = _config(settings | {"deepstack_layers": len(early_blocks)})
    tensors = formats.folder_tensors(folder)
    for name, stack in tensors.items():  # as published, an expert's matrix has its inputs along the rows
        takes = {"gate_up_proj": text.hidden_size, "down_proj": text.moe_intermediate_size}
        if (columns := takes.get(name.partition(".mlp.experts.")[2])) and stack.columns != columns:
            tensors[name] = stack.transposed(text.num_experts)
    return qwen_files.from_folder(folder, text, formats.split_experts(tensors, text.num_experts))


def read_gguf(file: GgufFile, mmproj: GgufFile | None) -> Checkpoint:
    language = qwen_files.language_part(file)
    own = language.under(f"{file.architecture}.")
    settings = formats.gguf_settings(language, ("rope.dimension_sections", "n_deepstack_layers"))
    if sections := own.get("rope.dimension_sections"):
        settings["mrope_section"] = sections[:3]
    text = _config(settings | {"deepstack_layers": own.get("n_deepstack_layers", 0)})
    found = qwen_files.from_gguf(file, mmproj, text, formats.renamed(language.tensors, formats.TEXT_NAMES))
    if found.vision and len(found.vision.deepstack_visual_indexes) != text.deepstack_layers:
        raise LoadError(f"The vision tower does not fit {file.path.name}: use the mmproj that was published with it.")
    return found


def _config(settings: dict[str, Any]) -> Qwen3VlConfig:
    size = settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]
    experts = settings.get("num_experts") or settings.get("num_local_experts", 0)
    derived = {"head_dim": size, "rotary_dim": size, "num_experts": experts, "norm_topk_prob": True}
    return Qwen3VlConfig.model_validate(settings | derived)


_SAMPLING = Defaults(
    thinking=card_row(1.0, 0.95, presence_penalty=1.5),
    plain=card_row(0.7, 0.8, presence_penalty=1.5),
    thinking_with_media=card_row(1.0, 0.95),
    thinking_with_tools=card_row(0.6, 0.95),
    plain_with_tools=card_row(0.7, 0.8),
)

FAMILY = Family(
    name="Qwen3-VL",
    model_types=("qwen3_vl", "qwen3_vl_moe"),
    architectures=("qwen3vl", "qwen3vlmoe"),
    read_folder=read_folder,
    read_gguf=read_gguf,
    forward=forward,
    end_tokens=CHATML_ENDS,
    reply_format=JSON_CALLS,
    sampling=lambda config: _SAMPLING,
    vision=qwen_vision.VISION,
    side_input=side_input,
)
