"""Find the models on this machine: in the hub's cache, in LM Studio's and Ollama's folders, and in the user's."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import huggingface_hub as hub

from core.request.errors import LoadError, RequestError
from core.request.events import silent
from core.system.paths import DEMO
from core.system.preferences import changing_preferences, read_preferences
from core.system.settings import ModelSettings
from core.weights.download import unfinished_downloads
from core.weights.folder import Folder
from core.weights.gguf_file import BLOB_PREFIX, SPLIT_SUFFIX, read_gguf, role_of
from core.weights.hub import QUANTIZATION, Repository, without_link
from core.weights.mmproj import ggufs_in
from core.weights.ollama import ollama_model_of, ollama_models

LM_STUDIO_POINTER = "~/.lmstudio-home-pointer"  # it holds the path of a home that lies elsewhere
LM_STUDIO_HOMES = ["~/.lmstudio", "~/.cache/lm-studio"]
OLLAMA_STORES = ["~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama/models"]


def lm_studio_folders() -> list[Path]:
    """Where LM Studio and Ollama keep the models that they have downloaded. Mull only reads there."""
    homes = list(LM_STUDIO_HOMES)
    with contextlib.suppress(OSError, ValueError):
        homes.append(Path(LM_STUDIO_POINTER).expanduser().read_text("utf-8-sig").strip())
    folders = []
    for home in _existing(homes):
        folders.append(str(home / "models"))
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            folders.append(str(json.loads((home / "settings.json").read_bytes())["downloadsFolder"]))
    return _existing(folders)


def ollama_stores() -> list[Path]:
    return _existing([os.environ.get("OLLAMA_MODELS", ""), *OLLAMA_STORES])


def _existing(folders: Iterable[str]) -> list[Path]:
    """Returns each once. One that this user may not enter, such as a system service's, counts as missing."""
    paths = (Path(folder).expanduser() for folder in folders if folder)
    return list(dict.fromkeys(path.resolve() for path in paths if os.path.isdir(path)))  # noqa: PTH112 (Path raises)


DEPTH = 4
MAX_FOLDERS = 5000


@dataclass(frozen=True)
class InstalledModel:
    source: str  # as `--model` takes it
    name: str
    place: str
    size: int | None  # in bytes, if it is known
    path: Path | None = None  # of its GGUF or its folder, if it is on this machine
    repository: str = ""  # if it lies in the hub's cache
    is_encoder: bool = False  # it embeds or ranks, where the others chat

    def is_same(self, source: str, name: str) -> bool:
        """A repository may have been named without its tag."""
        same_repository = self.source.partition(":")[0] == source.partition(":")[0]
        return self.source == source or (same_repository and self.name == name and not Path(source).is_absolute())


def on_disk() -> list[InstalledModel]:
    """The chat models."""
    return [model for model in all_on_disk() if not model.is_encoder]


def all_on_disk() -> list[InstalledModel]:
    in_folders = (found for folder in read_preferences().folders for found in in_folder(Path(folder)))
    found: dict[str, InstalledModel] = {}
    for model in (*_in_hub_cache(), *_in_lm_studio(), *_in_ollama(), *in_folders):
        found.setdefault(model.source, model)
    demo = InstalledModel(
        "demo", "demo", "Comes with Mull: a toy", sum(file.stat().st_size for file in DEMO.iterdir()), DEMO
    )
    return [*sorted(found.values(), key=lambda model: model.name.lower()), demo]


def listed_as(source: str) -> InstalledModel:
    """Returns the model on disk that has this source."""
    for model in on_disk():
        if model.source == source:
            return model
    raise RequestError(f"{source} is not among the models on this machine: check the list.")


def elsewhere(source: str, name: str) -> InstalledModel:
    """A row for a model that was named and that no list has, such as one on a server."""
    if source.lower().startswith(("http://", "https://")):
        return InstalledModel(source, name, f"On the server at {source}", None)
    path = Path(source)
    if not path.is_absolute():  # a name on the hub
        return InstalledModel(source, name, source, None)
    row = InstalledModel(source, name, source, path.stat().st_size if path.is_file() else None, path)
    with contextlib.suppress(LoadError, OSError):  # what is wrong with it shows when it is loaded
        return replace(row, is_encoder=(Folder(path) if path.is_dir() else read_gguf(path, glance=True)).is_encoder)
    return row


def add_folder(typed: str) -> None:
    path = typed_path(typed)
    if not typed.strip() or not os.path.isdir(path):  # noqa: PTH112 (Path raises on long text)
        raise RequestError(f"There is no folder {typed.strip()!r}: give the whole path of a folder that holds models.")
    if all(model.is_encoder for model in in_folder(path)):
        raise RequestError(f"{path} holds no GGUF or safetensors chat model in its first {DEPTH} levels: name another.")
    with changing_preferences() as preferences:
        preferences.folders = list(dict.fromkeys([*preferences.folders, str(path)]))


def remove_folder(typed: str) -> None:
    """From the list. Its files stay."""
    with changing_preferences() as preferences:
        if (folder := str(typed_path(typed))) not in preferences.folders:
            raise RequestError(f"{folder} is not among the folders that were added: check the list.")
        preferences.folders.remove(folder)


def resolved(typed: str) -> str:
    """A model as someone typed or pasted it, in the form that means the same from any working folder."""
    if not (text := typed.strip()):
        raise RequestError("No model was named: give a path, owner/name or owner/name:Q4_K_M.")
    if (name := without_link(text)) != text:
        return name
    return str(path) if text != "demo" and os.path.exists(path := typed_path(text)) else text  # noqa: PTH110


def as_started(source: str, settings: ModelSettings) -> str:
    """The model of `--model` is loaded under the name that it was given, so that it gets its flags again."""
    return settings.model if settings.model and resolved(settings.model) == source else source


def typed_path(typed: str) -> Path:
    """File managers put quotes around a path that is copied.

    A link to a file is not followed, since a model's name and its mmproj are where the link is.
    """
    try:
        path = Path(typed.strip().strip("\"'")).expanduser()
        return path.parent.resolve() / path.name if os.path.isfile(path) else path.resolve()  # noqa: PTH113
    except (ValueError, RuntimeError, OSError) as error:
        raise RequestError(f"{typed} is not a path: check it.") from error


def in_folder(root: Path) -> Iterator[InstalledModel]:
    for folder in islice(_folders(root), MAX_FOLDERS):
        with contextlib.suppress(LoadError, OSError):
            yield from _models_in(folder)


def _folders(root: Path) -> Iterator[Path]:
    """Those that hold something with a model's suffix."""
    for count, (name, below, files) in enumerate(os.walk(root, followlinks=True)):
        deepest = len(Path(name).relative_to(root).parts) >= DEPTH or count > MAX_FOLDERS
        below[:] = [] if deepest else sorted(child for child in below if not child.startswith("."))
        if any(file.lower().endswith((".gguf", ".safetensors")) or file.startswith(BLOB_PREFIX) for file in files):
            yield Path(name)


def _models_in(folder: Path) -> Iterator[InstalledModel]:
    """Its GGUFs, and then its safetensors model. If that one is for another task, this ends in a `LoadError`."""
    from core.models.chat_files import check_chats  # it imports the kernels

    for file in ggufs_in(folder):
        if role_of(file) == "model":
            whole = SPLIT_SUFFIX.sub("", file.path.name)
            size = sum(part.stat().st_size for part in gguf_parts(file.path))
            name = file.blob_name or whole.removesuffix(".gguf")
            yield InstalledModel(str(file.path), name, str(folder), size, file.path, is_encoder=file.is_encoder)
    model = Folder(folder)
    shards = [folder / name for name in model.shard_names()] or list(folder.glob("*.safetensors"))
    if shards and model.config:
        if not model.is_encoder:
            check_chats(folder.name, model)
        size = sum(shard.stat().st_size for shard in shards)
        yield InstalledModel(str(folder), folder.name, str(folder.parent), size, folder, is_encoder=model.is_encoder)


def gguf_parts(path: Path) -> list[Path]:
    """Returns the file, with its other parts if the model is split."""
    whole = SPLIT_SUFFIX.sub("", path.name)
    return [part for part in path.parent.iterdir() if SPLIT_SUFFIX.sub("", part.name) == whole]


def _in_lm_studio() -> Iterator[InstalledModel]:
    for root in lm_studio_folders():
        for found in in_folder(root):
            yield replace(found, place=f"LM Studio: {found.place}")


def _in_ollama() -> Iterator[InstalledModel]:
    """Under the names in their manifests."""
    for store in ollama_stores():
        for model in ollama_models(store):
            with contextlib.suppress(LoadError, OSError):
                size, is_encoder = model.weights.stat().st_size, read_gguf(model.weights, glance=True).is_encoder
                is_plainest = not model.is_tuned and ollama_model_of(model.weights) == model
                source = str(model.weights if is_plainest else model.manifest)
                yield InstalledModel(source, model.name, f"Ollama: {store}", size, model.weights, is_encoder=is_encoder)


def _in_hub_cache() -> Iterator[InstalledModel]:
    unfinished = {download.source for _, download in unfinished_downloads()}
    for cache in sorted(Path(hub.constants.HF_HUB_CACHE).glob("models--*")):
        name = cache.name.removeprefix("models--").replace("--", "/", 1)
        for repository in Repository.on_disk(name, silent):
            yield from (found for found in _in_snapshot(repository) if found.source not in unfinished)


def _in_snapshot(repository: Repository) -> Iterator[InstalledModel]:
    """Under their names on the hub, where those lead to the same files."""
    name = repository.name
    place = f"The hub's cache: {repository.name}"
    for found in in_folder(repository.snapshot):
        path = Path(found.source)
        if path == repository.snapshot:
            yield replace(found, source=name, name=name.partition("/")[2], place=place, repository=name)
        elif path.is_file():
            source = found.source
            with contextlib.suppress(LoadError):
                tag = QUANTIZATION.search(path.name)
                if tag and repository.snapshot / repository.gguf_parts(tag[0])[0] == path:
                    source = f"{name}:{tag[0]}"
            yield replace(found, source=source, place=place, repository=name)
