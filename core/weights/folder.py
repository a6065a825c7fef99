"""Read a checkpoint folder: JSON settings beside safetensors files."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from gguf import GGMLQuantizationType as Kind
from safetensors import SafetensorError, safe_open

from core.request.errors import LoadError
from core.weights import scaled
from core.weights.stored import Stored

INDEX = "model.safetensors.index.json"
_KINDS = {"F32": Kind.F32, "F16": Kind.F16, "BF16": Kind.BF16, "F8_E4M3": scaled.BYTES, "U32": scaled.WORDS}
_PATCHES = ("patch_embed.proj.weight", "patch_embedding.weight", "patch_conv.weight")


@dataclass(frozen=True)
class Folder:
    path: Path
    announced: Mapping[str, Stored] | None = None
    """Before the weights are downloaded: the tensors that their headers list."""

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
    def is_encoder(self) -> bool:
        """Whether it is made to embed or to rank. `modules.json` is written by sentence-transformers."""
        scores = "ForSequenceClassification" in str(self.config.get("architectures"))
        return "bert" in self.architecture or scores or (self.path / "modules.json").is_file()

    @property
    def files(self) -> list[Path]:
        return sorted(path for pattern in ("*.safetensors", "*.json") for path in self.path.glob(pattern))

    @property
    def dtype(self) -> str | None:
        """The number type that the checkpoint was saved in, if it says."""
        sources = (self.config.get("text_config") or {}, self.config)
        named = (source.get(key) for source in sources for key in ("dtype", "torch_dtype"))
        return next((name for name in named if name in ("float32", "float16", "bfloat16")), None)

    @property
    def is_mlx(self) -> bool:
        if self.announced:
            return "quantization" in self.config
        header, _ = _header(self._shards()[0])
        return header.get("__metadata__", {}).get("format") == "mlx"

    @property
    def quantization(self) -> dict[str, Any]:
        return self.config.get("quantization_config") or self.config.get("quantization") or {}

    def refuse_quantized(self, readable: Collection[str] = scaled.METHODS) -> None:
        """MLX names no method, but a mode."""
        method = str(self.quantization.get("quant_method") or f"mlx {self.quantization.get('mode', 'affine')}")
        if self.quantization and method not in readable:
            raise LoadError(
                f"This checkpoint is stored in {method.upper()}, which Mull cannot read for this model: "
                "use a GGUF or the 16-bit one."
            )

    def shard_names(self) -> list[str]:
        """The weight files that the index lists; none if there is no index."""
        return sorted(set(self.settings(INDEX).get("weight_map", {}).values()))

    def tensors(self) -> dict[str, Stored]:
        """Every float tensor, seen as a matrix whose columns are its last axis."""
        found = self.announced or {name: x for file in self._shards() for name, x in read_safetensors(file).items()}
        found = scaled.from_mlx(found, self.config.get("quantization") or self.quantization)
        return scaled.joined(found, self.quantization.get("weight_block_size"))

    def _shards(self) -> list[Path]:
        files = [self.path / name for name in self.shard_names()] or sorted(self.path.glob("model.safetensors"))
        files = files or sorted(self.path.glob("*.safetensors"))  # Mistral puts its own layout beside the usual one
        if not files:
            raise LoadError(f"{self.path} holds no .safetensors file: download the model's weights into it.")
        return files


def read_safetensors(path: Path) -> dict[str, Stored]:
    return tensors_in(path, *_header(path))


def tensors_in(path: Path, header: dict[str, Any], start: int) -> dict[str, Stored]:
    """The tensors of floats, codes or scales that a file's header lists."""
    tensors = {}
    for name, entry in header.items():
        is_mxfp4 = entry.get("dtype") == "U8" and name.endswith(("_blocks", "_scales", ".scales"))
        if (kind := scaled.BYTES if is_mxfp4 else _KINDS.get(entry.get("dtype"))) is not None:
            *others, columns = entry["shape"] or [1]
            offset = start + entry["data_offsets"][0]
            tensors[name] = Stored.in_file(path, offset, math.prod(others), columns, kind)
            if name.endswith(_PATCHES) and len(others) > 2 and columns == 3 != others[1]:  # MLX has the colours last
                tensors[name] = tensors[name].transposed(others[0])
    return tensors


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """The library checks a file, but does not give its tensors' offsets."""
    if not path.is_file():
        raise LoadError(f"{path.name} is missing from {path.parent}: download it there.")
    try:
        with safe_open(path, "np"), path.open("rb") as file:
            return parse_header(file)
    except SafetensorError as error:
        raise LoadError(f"{path.name} is cut off or damaged: download it again.") from error


def parse_header(file: BinaryIO) -> tuple[dict[str, Any], int]:
    """The JSON at a safetensors file's start, and where its data begins."""
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return {name: entry or {} for name, entry in header.items()}, file.tell()
