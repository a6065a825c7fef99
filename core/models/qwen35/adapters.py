"""Fit a LoRA adapter, which is always in a safetensors checkpoint's names and order, to a Qwen3.5 of either format."""

from dataclasses import replace

import numpy as np

from core.errors import LoadError
from core.models.qwen35.checkpoint import Checkpoint
from core.models.qwen35.config import TextConfig
from core.models.qwen35.from_folder import PREFIX
from core.weights.lora import Adapter, LowRank


def fitted(adapter: Adapter, name: str, checkpoint: Checkpoint) -> Adapter:
    config = checkpoint.text
    shapes = config.shapes(tied=False) | (checkpoint.vision.shapes() if checkpoint.vision else {})
    changes = {PREFIX.sub("", module): change for module, change in adapter.changes.items()}
    if any(".experts." in module for module in changes):
        raise LoadError(
            f"The adapter {adapter.name} changes routed experts, which Mull cannot do: merge it into {name}."
        )
    if not checkpoint.vision:
        changes = {module: change for module, change in changes.items() if not module.startswith("visual.")}
    replace(adapter, changes=changes).check(name, {key.removesuffix(".weight"): shape for key, shape in shapes.items()})
    if config.tiled_value_heads:
        changes = {module: _tiled(module, change, config) for module, change in changes.items()}
    return replace(adapter, changes=changes)


def _tiled(module: str, change: LowRank, config: TextConfig) -> LowRank:
    """A GGUF lists value heads by their place in a key head's group first, and by key head second."""
    keys, values, (down, up) = config.linear_num_key_heads, config.linear_num_value_heads, change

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
