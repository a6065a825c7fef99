"""Read LoRA adapters from PEFT's folders."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from core.request.errors import LoadError
from core.weights.folder import Folder, read_safetensors

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_VARIANTS = ("use_dora", "alora_invocation_tokens", "layer_replication", "target_parameters", "use_qalora")


class LowRank(NamedTuple):
    """A change to a matrix: up times down."""

    down: np.ndarray  # [rank, columns]
    up: np.ndarray  # [rows, rank], with the adapter's scale in it


@dataclass(frozen=True)
class Adapter:
    name: str
    changes: Mapping[str, LowRank]  # by module
    identity: str  # changes if a file does

    def check(self, model: str, shapes: Mapping[str, Sequence[int]]) -> None:
        for module, (down, up) in self.changes.items():
            if tuple(shapes.get(module, ())) != (len(up), down.shape[1]):
                raise LoadError(
                    f"The adapter {self.name} changes {module}, and {model} has no such matrix of {len(up)} by "
                    f"{down.shape[1]}: use the model that it was trained on."
                )


def read_adapters(given: Sequence[str]) -> list[Adapter]:
    """Each is FOLDER or NAME=FOLDER."""
    adapters = []
    for text in given:
        name, _, folder = ("", "", text) if Path(text).exists() or "=" not in text else text.partition("=")
        path = Path(folder).expanduser()
        adapters.append(_read(name or path.resolve().name, path))
        if any(other.name == adapters[-1].name for other in adapters[:-1]):
            raise LoadError(f"Two adapters are called {adapters[-1].name}: name them, as --lora NAME=FOLDER.")
    return adapters


def mixed(adapters: Sequence[Adapter], scales: Sequence[float]) -> dict[str, LowRank]:
    """Several adapters as one, of their ranks together."""
    found = defaultdict(list)
    for adapter, scale in zip(adapters, scales, strict=True):
        for module, (down, up) in adapter.changes.items() if scale else ():
            found[module].append(LowRank(down, up * np.float32(scale)))
    return {
        module: LowRank(np.vstack([change.down for change in changes]), np.hstack([change.up for change in changes]))
        for module, changes in found.items()
    }


def _read(name: str, path: Path) -> Adapter:
    if not all((path / file).is_file() for file in (CONFIG, WEIGHTS)):
        raise LoadError(f"{path} is no PEFT adapter: name a folder that holds {CONFIG} and {WEIGHTS}.")
    config = Folder(path).settings(CONFIG)
    factors = defaultdict[str, dict[str, np.ndarray]](dict)
    unsupported = [key for key in _VARIANTS if config.get(key)] + [config.get("peft_type")] * (
        config.get("peft_type") != "LORA"
    )
    for key, tensor in read_safetensors(path / WEIGHTS).items():
        if factor := _FACTOR.fullmatch(key):
            factors[factor[1]][factor[2]] = tensor.floats()
        elif ".base_layer." not in key:  # PEFT saves a copy of an output head that it adapts
            unsupported.append(key)
    if unsupported:
        raise LoadError(
            f"The adapter {name} has {unsupported[0]}, which is more than plain LoRA: merge it into its model."
        )
    if not factors or any(len(pair) != 2 or len(pair["A"]) != pair["B"].shape[1] for pair in factors.values()):
        raise LoadError(f"{path / WEIGHTS} lacks matching A and B matrices: save the adapter again.")
    changes = {
        module: LowRank(pair["A"], pair["B"] * np.float32(_scale(config, module, len(pair["A"]))))
        for module, pair in factors.items()
    }
    status = (path / WEIGHTS).stat()
    return Adapter(name, changes, repr((str(path.resolve()), status.st_size, status.st_mtime_ns, config)))


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return float(next(matching, config.get("lora_alpha", 8))) / (math.sqrt(rank) if config.get("use_rslora") else rank)
