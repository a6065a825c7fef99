"""Ollama's store of models. Each file is a blob named by its hash, and a manifest names a model and its blobs."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")


class _Layer(BaseModel):
    media_type: str = Field(alias="mediaType")
    digest: str


class _Manifest(BaseModel):
    layers: list[_Layer]


@dataclass(frozen=True)
class OllamaModel:
    name: str  # as `ollama list` shows it
    weights: Path
    projector: Path | None


def ollama_models(store: Path) -> Iterator[OllamaModel]:
    """`store` holds the folders `manifests` and `blobs`. A model that runs in Ollama's cloud has no weights there."""
    for path in sorted(store.glob("manifests/*/*/*/*")):
        with contextlib.suppress(OSError, ValidationError):
            manifest = _Manifest.model_validate_json(path.read_bytes())
            if weights := _blob(store, manifest, "model"):
                namespace, model, tag = path.parts[-3:]
                name = f"{model}:{tag}" if namespace == "library" else f"{namespace}/{model}:{tag}"
                yield OllamaModel(name, weights, _blob(store, manifest, "projector"))


def ollama_model_of(blob: Path) -> OllamaModel | None:
    store = blob.absolute().parent.parent
    return next((model for model in ollama_models(store) if model.weights.name == blob.name), None)


def _blob(store: Path, manifest: _Manifest, role: str) -> Path | None:
    for layer in manifest.layers:
        digest = _DIGEST.fullmatch(layer.digest)
        if digest and layer.media_type == f"application/vnd.ollama.image.{role}":
            path = store / "blobs" / f"sha256-{digest[1]}"
            return path if path.is_file() else None
    return None
