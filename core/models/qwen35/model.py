"""Put a Qwen3.5 together from its layers."""

from dataclasses import replace

import numpy as np

from core.kernels.backend import Mixer
from core.models.layers.attention import attention_block
from core.models.layers.text import TextModel
from core.models.layers.weights import Weights
from core.models.native.checkpoint import Checkpoint
from core.models.native.model import NativeModel
from core.models.qwen35.config import Qwen35Config, VisionConfig
from core.models.qwen35.delta_net import delta_block
from core.models.qwen35.drafting import DraftHead
from core.models.qwen35.vision import VisionTower
from core.prompt.tokenizer import Tokenizer
from core.weights.lora import LowRank


def build(checkpoint: Checkpoint[Qwen35Config, VisionConfig], weights: Weights, tokenizer: Tokenizer) -> NativeModel:
    config = checkpoint.text
    if config.tiled_value_heads:
        changes = {module: _tiled(module, change, config) for module, change in weights.changes.items()}
        weights = replace(weights, changes=changes)
    mixers = [_mixer(config, weights / "layers" / number, kind) for number, kind in enumerate(config.layer_types)]
    text = TextModel(config, weights, mixers)
    visual = VisionTower(checkpoint.vision, weights / "visual") if checkpoint.vision else None
    mtp = DraftHead(config, weights / "mtp", text, tokenizer.size) if "mtp.fc.weight" in weights else None
    return NativeModel(text, tokenizer.size, visual, mtp)


def _mixer(config: Qwen35Config, layer: Weights, kind: str) -> Mixer:
    return delta_block(config, layer) if kind == "linear_attention" else attention_block(config, layer)


def _tiled(module: str, change: LowRank, config: Qwen35Config) -> LowRank:
    """An adapter in a GGUF's order, which lists value heads by their place in a key head's group first."""
    keys = config.linear_num_key_heads
    values = config.linear_num_value_heads
    (down, up) = change

    def reordered(rows: np.ndarray) -> np.ndarray:
        return rows.reshape(keys, values // keys, -1, rows.shape[1]).swapaxes(0, 1).reshape(rows.shape)

    match module.partition(".linear_attn.")[2]:
        case "in_proj_qkv":
            first = 2 * keys * config.linear_key_head_dim
            return LowRank(down, np.vstack([up[:first], reordered(up[first:])]))
        case "in_proj_z" | "in_proj_a" | "in_proj_b":
            return LowRank(down, reordered(up))
        case "out_proj":
            return LowRank(reordered(down.T).T, up)
    return change
