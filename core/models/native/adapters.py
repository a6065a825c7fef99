"""Fit a LoRA adapter, which is always in a safetensors checkpoint's names and order, to a model of either format."""

from dataclasses import replace
from typing import Any

from core.models.native.checkpoint import Checkpoint
from core.models.native.from_folder import own_name
from core.request.errors import LoadError
from core.weights.lora import Adapter


def fitted(adapter: Adapter, name: str, checkpoint: Checkpoint[Any, Any]) -> Adapter:
    changes = {own_name(module): change for module, change in adapter.changes.items()}
    if any(".experts." in module for module in changes):
        raise LoadError(
            f"The adapter {adapter.name} changes routed experts, which Mull cannot do: merge it into {name}."
        )
    if not checkpoint.vision:
        changes = {module: change for module, change in changes.items() if not module.startswith("visual.")}
    adapter = replace(adapter, changes=changes)
    adapter.check(name, {key.removesuffix(".weight"): shape for key, shape in checkpoint.shapes(tied=False).items()})
    return adapter
