"""Fit a LoRA adapter to a model: PEFT's, which has a safetensors checkpoint's names, or a GGUF's."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from core.models.family import Checkpoint, Family
from core.models.formats import own_name
from core.request.errors import LoadError
from core.weights.gguf_file import GgufFile, read_gguf
from core.weights.lora import Adapter, LowRank


def from_gguf(path: Path, family: Family, model: GgufFile, name: str, checkpoint: Checkpoint) -> Adapter:
    """The converter renames an adapter and reorders its rows as it does the model's, so the same reader undoes that."""
    file = read_gguf(path)
    ups = {key.removesuffix(".lora_b"): tensor for key, tensor in file.tensors.items() if key.endswith(".lora_b")}
    downs = [file.tensors[f"{key}.lora_a"] for key in ups if f"{key}.lora_a" in file.tensors]
    assert family.read_gguf
    renamed = family.read_gguf(replace(model, tensors=ups), None).tensors
    is_plain = 0 < len(ups) == len(downs) == len(renamed) == len(file.tensors) / 2
    if not is_plain or "embed_tokens.weight" in renamed or "adapter.alora.invocation_tokens" in file.metadata:
        raise LoadError(f"The adapter of {name} is more than plain LoRA on the layers' matrices: merge it first.")
    alpha = file.metadata.get("adapter.lora.alpha")
    changes = {
        key.removesuffix(".weight"): LowRank(down.floats(), up.floats() * np.float32(alpha / down.rows if alpha else 1))
        for (key, up), down in zip(renamed.items(), downs, strict=True)
    }
    return _checked(Adapter(f"of {name}", changes, str(path)), name, checkpoint)


def fitted(adapter: Adapter, name: str, checkpoint: Checkpoint) -> Adapter:
    """For one of PEFT's."""
    adapter = _checked(adapter, name, checkpoint)
    changes = {module: checkpoint.text.in_own_order(module, change) for module, change in adapter.changes.items()}
    return replace(adapter, changes=changes)


def _checked(adapter: Adapter, name: str, checkpoint: Checkpoint) -> Adapter:
    changes = {own_name(module): change for module, change in adapter.changes.items()}
    if any(".experts." in module for module in changes):
        raise LoadError(
            f"The adapter {adapter.name} changes routed experts, which Mull cannot do: merge it into {name}."
        )
    if not checkpoint.vision:
        changes = {module: change for module, change in changes.items() if not module.startswith("visual.")}
    adapter = replace(adapter, changes=changes)
    shapes = {key.removesuffix(".weight"): (x.rows, x.columns) for key, x in checkpoint.tensors.items()}
    adapter.check(name, {"lm_head": shapes["embed_tokens"]} | shapes)
    return adapter
