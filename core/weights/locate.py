"""From what the user gave as `--model` to files on this machine."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

from core.errors import HubError, LoadError
from core.paths import ASSETS
from core.progress import Report, silent
from core.weights.folder import Folder
from core.weights.gguf_file import SPLIT_SUFFIX, GgufFile, is_gguf, read_gguf, read_model
from core.weights.hub import Repository
from core.weights.mmproj import checked_mmproj, doubts, find_mmproj, ggufs_in, mismatch

QWEN_ARCHITECTURES = ("qwen35", "qwen35moe")
HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(:(?P<tag>[\w./-]+))?")


@dataclass(frozen=True)
class ModelFiles:
    name: str
    weights: Folder | GgufFile
    mmproj: GgufFile | None = None
    notes: tuple[str, ...] = ()

    @property
    def identity(self) -> list[tuple[str, int, int]]:
        """Changes if a file does. Hashing gigabytes at each start would be surer, and too slow."""
        paths = [path for source in (self.weights, self.mmproj) if source for path in source.files]
        return [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]


def locate(model: str, mmproj: Path | None = None, report: Report = silent) -> ModelFiles:
    """Find a folder, a file, a repository on the hub (which is downloaded) or `demo`."""
    if model == "demo":
        files = _from_path(ASSETS / "demo", mmproj)
        return ModelFiles("demo", files.weights, files.mmproj)
    path = Path(model).expanduser()
    if path.exists():
        return _from_path(path, mmproj)
    named = HUB_NAME.fullmatch(model)
    if not named or named["repository"].lower().endswith((".gguf", ".safetensors")):
        raise LoadError(f"There is no file or folder {model}: give a path, owner/name, owner/name:Q4_K_M or demo.")
    try:
        return _from_hub(Repository.on_hub(named["repository"], report), named["tag"], mmproj)
    except HubError:
        with contextlib.suppress(LoadError):
            return _from_hub(Repository.on_disk(named["repository"], report), named["tag"], mmproj)
        raise


def _from_path(path: Path, mmproj: Path | None) -> ModelFiles:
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


def role_of(file: GgufFile) -> str:
    """`model`, `mmproj`, `imatrix` or `adapter`; or `part` for the later files of a split."""
    if file.architecture == "clip":
        return "mmproj"
    return str(file.metadata.get("general.type", "model" if file.architecture else "part"))


def _as_model(path: Path) -> GgufFile:
    file = read_model(path)
    if (role := role_of(file)) != "model":
        raise LoadError(f"{path.name} is not a model ({role} file): name the model's own .gguf file.")
    return file


def _from_folder(name: str, folder: Folder, mmproj: Path | None) -> ModelFiles:
    if mmproj:
        raise LoadError(f"{name} is a safetensors model, which takes no mmproj: leave out --mmproj.")
    folder.refuse_quantised()
    return ModelFiles(name, folder)


def _from_gguf(model: GgufFile, mmproj: Path | None) -> ModelFiles:
    name = re.sub(r"(?i)\.gguf$", "", SPLIT_SUFFIX.sub("", model.path.name))
    if model.architecture in QWEN_ARCHITECTURES:
        if mmproj:
            return ModelFiles(name, model, checked_mmproj(model, mmproj))
        found = find_mmproj(model)
        return ModelFiles(name, model, found, doubts(model, found))
    if mmproj:
        raise LoadError(f"Mull reads an mmproj only for Qwen3.5, not {model.architecture}: use the safetensors model.")
    return ModelFiles(name, model)


def _from_hub(repository: Repository, tag: str | None, mmproj: Path | None) -> ModelFiles:
    if tag is None and repository.has_safetensors():
        files = _from_folder(repository.name.split("/")[1], repository.fetch_folder(), mmproj)
    else:
        model = _as_model(repository.fetch(repository.gguf_parts(tag))[0])
        if model.architecture in QWEN_ARCHITECTURES and mmproj is None:
            fetched = (read_gguf(repository.fetch([name])[0]) for name in repository.mmproj_names())
            mmproj = next((file.path for file in fetched if not mismatch(model, file)), None)
        files = _from_gguf(model, mmproj)
    repository.remember()
    return files
