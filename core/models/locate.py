"""From what the user gave as `--model` to files on this machine."""

import contextlib
import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import httpx2

from core.models.families import family_of
from core.prompt.gguf_tokenizer import is_known
from core.request.errors import HubError, LoadError
from core.request.events import Report, silent
from core.system.paths import DEMO
from core.weights.download import RemoteFile
from core.weights.folder import Folder, parse_header, tensors_in
from core.weights.gguf_file import (
    BLOB_PREFIX,
    SPLIT_SUFFIX,
    GgufFile,
    is_gguf,
    read_gguf,
    read_header,
    read_model,
    role_of,
)
from core.weights.hub import HUB_NAME, Repository, without_link
from core.weights.mmproj import Projector, checked_mmproj, doubts, find_mmproj, ggufs_in, mismatch
from core.weights.ollama import OllamaModel, ollama_model_of, read_manifest
from core.weights.stored import Stored

WORTH_A_LOOK = 500_000_000  # bytes of a download, from which its memory is worked out ahead
GGUF_HEADER_BYTES, SAFETENSORS_HEADER_BYTES = 24_000_000, 1_000_000  # a GGUF's holds the vocabulary
_UNREADABLE = (httpx2.HTTPError, LoadError, ValueError, OverflowError, KeyError, TypeError, AttributeError)


@dataclass(frozen=True)
class Expected:
    """A model that is about to be downloaded. Its tensors have their shapes and types, and cannot be read yet."""

    name: str
    tensors: Mapping[str, Stored]
    native: bool
    weights: Folder | GgufFile | None = None  # its settings, if those and all of its tensors are known


BeforeDownload = Callable[[Expected], None]
Vet = Callable[[str, Folder | GgufFile], None]
"""Is shown a hub model's name and settings before its weights are fetched, and may raise to stop that."""


@dataclass(frozen=True)
class ModelFiles:
    name: str
    weights: Folder | GgufFile
    mmproj: GgufFile | None = None
    notes: tuple[str, ...] = ()
    ollama: OllamaModel | None = None

    @property
    def identity(self) -> list[tuple[str, int, int]]:
        """Changes if a file does. Hashing gigabytes at each start would be surer, and too slow."""
        paths = [path for source in (self.weights, self.mmproj) if source for path in source.files]
        paths += self.ollama.adapters if self.ollama else ()
        return [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]


def locate(
    model: str,
    mmproj: Path | None = None,
    report: Report = silent,
    before_download: BeforeDownload | None = None,
    vet: Vet | None = None,
    *,
    offline: bool = False,
) -> ModelFiles:
    """Find a folder, a file, `demo`, or a repository on the hub, which is downloaded unless `offline`."""
    if model == "demo":
        files = _from_path(DEMO, mmproj)
        return ModelFiles("demo", files.weights, files.mmproj)
    path = Path(model).expanduser()
    if path.exists():
        return _from_path(path, mmproj)
    named = HUB_NAME.fullmatch(without_link(model))
    if not named or named["repository"].lower().endswith((".gguf", ".safetensors")):
        raise LoadError(f"There is no file or folder {model}: give a path, owner/name, owner/name:Q4_K_M or demo.")
    try:
        if offline:
            raise HubError(f"{model} is not on this machine: download it first.")
        return _from_hub(Repository.on_hub(named["repository"], report), named["tag"], mmproj, before_download, vet)
    except HubError:
        for earlier in Repository.on_disk(named["repository"], report):
            with contextlib.suppress(LoadError):
                return _from_hub(earlier, named["tag"], mmproj, None, vet)
        raise


def _from_path(path: Path, mmproj: Path | None) -> ModelFiles:
    if listed := ollama_model_of(path) if path.name.startswith(BLOB_PREFIX) else read_manifest(path):
        model = _as_model(listed.weights)
        files = _from_gguf(model, mmproj or (listed.projector if _projector(model) else None))
        return replace(files, name=listed.name, ollama=listed)
    if path.is_file() and (path.suffix.lower() == ".gguf" or is_gguf(path)):
        return _from_gguf(_as_model(path), mmproj)
    folder = path if path.is_dir() else path.parent
    if (folder / "config.json").is_file() and (any(folder.glob("*.safetensors")) or not any(ggufs_in(folder))):
        return _from_folder(folder.resolve().name, Folder(folder), mmproj)
    if path.is_file():
        raise LoadError(f"{path.name} is not a model: name a .gguf file, or a folder with config.json and safetensors.")
    models = [file.path for file in ggufs_in(folder) if role_of(file) == "model"]
    if len(models) > 1:
        raise LoadError(f"{path} holds several models ({', '.join(file.name for file in models)}): name one file.")
    if not models:
        for damaged in folder.glob("*.gguf"):
            read_gguf(damaged)
        raise LoadError(f"{path} holds no model: name a .gguf file, or a folder with config.json and safetensors.")
    return _from_gguf(_as_model(models[0]), mmproj)


def _as_model(path: Path) -> GgufFile:
    file = read_model(path)
    if (role := role_of(file)) != "model":
        raise LoadError(f"{path.name} is not a model ({role} file): name the model's own .gguf file.")
    return file


def _from_folder(name: str, folder: Folder, mmproj: Path | None) -> ModelFiles:
    if mmproj:
        raise LoadError(f"{name} is a safetensors model, which takes no mmproj: leave out --mmproj.")
    folder.refuse_quantized()
    return ModelFiles(name, folder)


def _projector(model: GgufFile) -> Projector | None:
    family = family_of(model)
    if not family or not family.vision:
        return None
    return Projector(family.vision.projectors, family.name, family.vision.comes_with(model))


def _from_gguf(model: GgufFile, mmproj: Path | None) -> ModelFiles:
    name = re.sub(r"(?i)\.gguf$", "", SPLIT_SUFFIX.sub("", model.path.name))
    name = model.blob_name or name
    projector = _projector(model)
    if mmproj:
        if not projector:
            raise LoadError(f"Mull reads no mmproj for {name} ({model.architecture}): use the safetensors model.")
        return ModelFiles(name, model, checked_mmproj(model, mmproj, projector))
    if not projector or model.has_vision_tower:
        return ModelFiles(name, model)
    found = find_mmproj(model, projector)
    return ModelFiles(name, model, found, doubts(model, found) if found or projector.expected else ())


def _from_hub(
    repository: Repository,
    tag: str | None,
    mmproj: Path | None,
    before_download: BeforeDownload | None,
    vet: Vet | None,
) -> ModelFiles:
    name = repository.name.split("/")[1]
    repository.source = f"{repository.name}:{tag}" if tag else repository.name

    def preview_shards(missing: Sequence[RemoteFile]) -> None:
        if (
            before_download
            and _worth_a_look(missing)
            and (expected := expected_folder(name, folder, missing, whole=len(missing) >= len(folder.shard_names())))
        ):
            before_download(expected)

    def preview_parts(missing: Sequence[RemoteFile]) -> None:
        headers = headers_of(missing) if vet or before_download else []
        # Only a split's first part has the settings, and that may be here already.
        if vet and headers and role_of(headers[0]) == "model":
            vet(name, headers[0])
        if before_download and headers and _worth_a_look(missing):
            before_download(expected_gguf(name, headers, whole=len(missing) == len(parts)))

    if tag is None and repository.has_safetensors():
        folder = repository.fetch_settings()
        if vet:
            vet(name, folder)
        repository.fetch_weights(folder, preview_shards)
        files = _from_folder(name, folder, mmproj)
    else:
        parts = repository.gguf_parts(tag)
        model = _as_model(repository.fetch(parts, preview_parts)[0])
        if mmproj is None and (projector := _projector(model)):
            fetched = (read_gguf(repository.fetch([name])[0]) for name in repository.mmproj_names())
            mmproj = next((file.path for file in fetched if not mismatch(model, file, projector)), None)
        files = _from_gguf(model, mmproj)
    repository.remember()
    return files


def _worth_a_look(missing: Sequence[RemoteFile]) -> bool:
    return sum(file.size for file in missing) >= WORTH_A_LOOK


def expected_folder(name: str, folder: Folder, shards: Sequence[RemoteFile], *, whole: bool) -> Expected | None:
    """None if a header cannot be read ahead. What is wrong with it then shows after the download."""
    tensors: dict[str, Stored] = {}
    try:
        for shard in shards:
            tensors |= tensors_in(shard.blob, *parse_header(io.BytesIO(shard.start(SAFETENSORS_HEADER_BYTES))))
    except _UNREADABLE:
        return None
    return Expected(name, tensors, native=family_of(folder) is not None, weights=folder if whole else None)


def headers_of(parts: Sequence[RemoteFile]) -> list[GgufFile]:
    """None of them if one cannot be read ahead."""
    try:
        return [read_header(Path(part.name), part.start(GGUF_HEADER_BYTES), part.size) for part in parts]
    except _UNREADABLE:
        return []


def expected_gguf(name: str, headers: Sequence[GgufFile], *, whole: bool) -> Expected:
    tensors = {key: tensor for header in headers for key, tensor in header.tensors.items()}
    first = headers[0]
    native = not first.architecture or (family_of(first) is not None and is_known(first))
    return Expected(name, tensors, native, first if whole else None)
