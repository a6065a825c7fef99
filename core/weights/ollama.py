"""Ollama's store of models. Each file is a blob named by its hash, and a manifest names a model and its blobs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from core.request.errors import LoadError
from core.request.request import Message

T = TypeVar("T")

_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")


class _Layer(BaseModel):
    media_type: str = Field(alias="mediaType")
    digest: str


class _Manifest(BaseModel):
    layers: list[_Layer]


class _ExampleTurn(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str


@dataclass(frozen=True)
class OllamaModel:
    """A fine-tune shares its base's weights, and has layers of its own beside them."""

    name: str  # as `ollama list` shows it
    manifest: Path
    layers: Mapping[str, Sequence[Path]]  # by their role

    @property
    def weights(self) -> Path:
        return self.layers["model"][0]

    @property
    def projector(self) -> Path | None:
        return next(filter(Path.is_file, self.layers.get("projector", ())), None)

    @property
    def adapters(self) -> Sequence[Path]:
        return self.layers.get("adapter", ())

    @property
    def is_tuned(self) -> bool:
        return bool(self.layers.keys() & {"adapter", "system", "messages"})

    def parameters(self) -> dict[str, Any]:
        return self._read("params", TypeAdapter(dict[str, Any]), {})

    def opening(self) -> list[Message]:
        """Its system prompt, and the example turns that each chat begins with."""
        system = [Message("system", path.read_text("utf-8", "replace")) for path in self.layers.get("system", ())]
        return system + [Message(turn.role, turn.content) for turn in self._read("messages", _TURNS, [])]

    def _read(self, role: str, kind: TypeAdapter[T], otherwise: T) -> T:
        try:
            return kind.validate_json(self.layers[role][0].read_bytes()) if role in self.layers else otherwise
        except ValidationError as error:
            raise LoadError(f"The {role} of {self.name} are damaged: pull or create it again in Ollama.") from error


_TURNS = TypeAdapter(list[_ExampleTurn])


def read_manifest(path: Path) -> OllamaModel | None:
    """None if it is no manifest, or has no weights here, as with a model that runs in Ollama's cloud."""
    path = path.absolute()
    if len(path.parts) < 6 or path.parts[-5] != "manifests":
        return None
    try:
        manifest = _Manifest.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None
    layers: dict[str, list[Path]] = {}
    for layer in manifest.layers:
        if digest := _DIGEST.fullmatch(layer.digest):
            role = layer.media_type.removeprefix("application/vnd.ollama.image.")
            layers.setdefault(role, []).append(path.parents[4] / "blobs" / f"sha256-{digest[1]}")
    namespace, name, tag = path.parts[-3:]
    model = OllamaModel(f"{name}:{tag}" if namespace == "library" else f"{namespace}/{name}:{tag}", path, layers)
    return model if "model" in layers and model.weights.is_file() else None


def ollama_models(store: Path) -> Iterator[OllamaModel]:
    """`store` holds the folders `manifests` and `blobs`."""
    return filter(None, map(read_manifest, sorted(store.glob("manifests/*/*/*/*"))))


def ollama_model_of(blob: Path) -> OllamaModel | None:
    """Of several models on one blob, it is the plainest."""
    models = (model for model in ollama_models(blob.absolute().parent.parent) if model.weights.name == blob.name)
    return min(models, key=lambda model: (bool(model.adapters), model.is_tuned, len(model.layers)), default=None)
