"""Pair a GGUF model with the mmproj file that holds its vision tower."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gguf import LlamaFileType

from core.request.errors import LoadError
from core.weights.gguf_file import GgufFile, is_gguf, read_gguf
from core.weights.ollama import ollama_model_of

_PREFERRED = (LlamaFileType.MOSTLY_F16, LlamaFileType.MOSTLY_BF16, LlamaFileType.ALL_F32)


class Projector(NamedTuple):
    """The kind of mmproj that a model takes."""

    types: tuple[str, ...]
    family: str  # for messages
    expected: bool  # whether this size has one


def ggufs_in(folder: Path) -> Iterator[GgufFile]:
    """A glance at each GGUF in a folder, whatever its name. Files that cannot be read are somebody else's."""
    for path in sorted(folder.iterdir()):
        with contextlib.suppress(LoadError, OSError):
            if path.is_file() and is_gguf(path):
                yield read_gguf(path, glance=True)


def projector_type(mmproj: GgufFile) -> str | None:
    """One that also has a tower for sound names the two apart."""
    return mmproj.metadata.get("clip.projector_type") or mmproj.metadata.get("clip.vision.projector_type")


def mismatch(model: GgufFile, mmproj: GgufFile, projector: Projector) -> str | None:
    """Why the two do not belong together, if they do not."""
    if mmproj.architecture != "clip" or projector_type(mmproj) not in projector.types:
        return f"{mmproj.path.name} is not a {projector.family} mmproj"
    gives = mmproj.need("clip.vision.projection_dim")
    takes = model.need(f"{model.architecture}.embedding_length")
    if gives != takes:
        return f"{mmproj.path.name} has an output width of {gives}, but {model.path.name} has a width of {takes}"
    return None


def checked_mmproj(model: GgufFile, path: Path, projector: Projector) -> GgufFile:
    """The mmproj that the user named."""
    if not path.is_file():
        raise LoadError(f"There is no file {path}: check the path given as --mmproj.")
    mmproj = read_gguf(path)
    if reason := mismatch(model, mmproj, projector):
        raise LoadError(f"{reason}: use the mmproj that was published with this model.")
    return mmproj


def find_mmproj(model: GgufFile, projector: Projector) -> GgufFile | None:
    """The mmproj beside the model, or above it if the model sits in a folder named after its quantization.

    All of Ollama's models lie in one folder, so there only the manifest tells which belongs to which.
    """
    if model.blob_name and (listed := ollama_model_of(model.path)):
        return checked_mmproj(model, listed.projector, projector) if listed.projector else None
    folder = model.path.absolute().parent
    folders = [folder, folder.parent] if folder.name and folder.name.lower() in model.path.name.lower() else [folder]
    for place in folders:
        if fitting := [file for file in ggufs_in(place) if not mismatch(model, file, projector)]:
            return read_gguf(_best(model, fitting).path)
        for path in place.glob("*mmproj*.gguf"):
            read_gguf(path)  # a damaged one is reported, rather than leaving the model blind without a word
    return None


def doubts(model: GgufFile, found: GgufFile | None) -> tuple[str, ...]:
    """What a user should know about the outcome of `find_mmproj`."""
    if found is None:
        return (f"No mmproj file was found for {model.path.name}, so it reads only text. Name one with --mmproj.",)
    if _identity(found) and _identity(model) not in ("", _identity(found)):
        return (f"{found.path.name} was made for a model of another name. If pictures are misread, use --mmproj.",)
    return ()


def _best(model: GgufFile, fitting: list[GgufFile]) -> GgufFile:
    """Two sizes can share a width, so the name in the metadata decides between them; then 16 bits are preferred."""
    fitting = [file for file in fitting if _identity(file) == _identity(model)] or fitting
    if len({_identity(file) for file in fitting}) > 1:
        names = ", ".join(file.path.name for file in fitting)
        raise LoadError(f"Several mmproj files fit {model.path.name} ({names}): choose one with --mmproj.")
    kinds = [file.metadata.get("general.file_type") for file in fitting]
    return next((fitting[kinds.index(kind)] for kind in _PREFERRED if kind in kinds), fitting[0])


def _identity(file: GgufFile) -> str:
    return re.sub(r"\W|_", "", str(file.metadata.get("general.name", "")).lower())
