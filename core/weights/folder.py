"""Read a checkpoint folder: JSON settings beside safetensors files."""

import json
import math
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Kind
from safetensors import SafetensorError, safe_open

from core.errors import LoadError
from core.weights.stored import Stored

INDEX = "model.safetensors.index.json"
QWEN_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")


@dataclass(frozen=True)
class Folder:
    path: Path

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file's object; empty if there is no such file."""
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError) as error:
            raise LoadError(f"{self.path / name} is not a valid JSON object ({error}): download it again.") from error

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.settings("config.json")

    @property
    def architecture(self) -> str:
        return str(self.config.get("model_type", "unknown"))

    @property
    def files(self) -> list[Path]:
        return sorted(path for pattern in ("*.safetensors", "*.json") for path in self.path.glob(pattern))

    def refuse_quantised(self) -> None:
        if quantised := self.config.get("quantization_config"):
            method = str(quantised.get("quant_method", "a quantisation")).upper()
            raise LoadError(
                f"This checkpoint is stored in {method}, which Mull cannot read: use a GGUF or the 16-bit one."
            )

    def shard_names(self) -> list[str]:
        """The weight files that the index lists; none if there is no index."""
        return sorted(set(self.settings(INDEX).get("weight_map", {}).values()))

    def tensors(self) -> dict[str, Stored]:
        """Every float tensor, seen as a matrix whose columns are its last axis."""
        files = [self.path / name for name in self.shard_names()] or sorted(self.path.glob("*.safetensors"))
        if not files:
            raise LoadError(f"{self.path} holds no .safetensors file: download the model's weights into it.")
        return {name: tensor for file in files for name, tensor in read_safetensors(file).items()}


def read_safetensors(path: Path) -> dict[str, Stored]:
    if not path.is_file():
        raise LoadError(f"{path.name} is missing from {path.parent}: download it there.")
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
            found = {name: (tensor.get_shape() or [1], tensor.get_dtype()) for name, tensor in slices.items()}
    except SafetensorError as error:
        raise LoadError(f"{path.name} is cut off or damaged: download it again.") from error
    return {
        name: Stored(math.prod(shape[:-1]), shape[-1], Kind[kind], partial(_read_rows, path, name))
        for name, (shape, kind) in found.items()
        if kind in ("F32", "F16", "BF16")
    }


def _read_rows(path: Path, name: str, start: int, stop: int) -> np.ndarray:
    """The file is mapped anew for each slice, so that the pages already packed do not stay in this process."""
    import torch  # NumPy has no bfloat16

    with safe_open(path, "pt") as file:
        tensor = file.get_tensor(name)
    return np.array(tensor.reshape(-1, tensor.shape[-1])[start:stop].view(torch.uint8).numpy())
