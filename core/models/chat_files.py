"""What a model's files say about chatting, whatever its layers: tokenizer, template, end tokens and sampling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tokenizers

from core.models.families import family_of
from core.prompt.gguf_tokenizer import read_tokenizer
from core.prompt.tokenizer import Tokenizer
from core.request.errors import LoadError, NotNativeError
from core.request.groups import Sampling
from core.sampling.defaults import hints
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile

_WRITERS = ("ForCausalLM", "ForConditionalGeneration", "ForImageTextToText", "LMHeadModel")
_GGUF_TOKENS = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}


@dataclass(frozen=True)
class ChatFiles:
    tokenizer: Tokenizer
    template: str | None
    special_tokens: Mapping[str, str]  # `bos_token` and the like, for the template
    listed_ends: Sequence[int]
    hints: Sampling

    def end_ids(self, end_tokens: Sequence[str]) -> frozenset[int]:
        texts = [*end_tokens, self.special_tokens.get("eos_token", "")]
        ends = [*self.listed_ends, *map(self.tokenizer.id_of, texts)]
        return frozenset(end for end in ends if end is not None and 0 <= end < self.tokenizer.size)


def read_chat_files(source: Folder | GgufFile) -> ChatFiles:
    return _from_folder(source) if isinstance(source, Folder) else _from_gguf(source)


def _from_gguf(file: GgufFile) -> ChatFiles:
    tokenizer = Tokenizer(read_tokenizer(file))
    metadata = file.under("tokenizer.ggml.")
    ids = {name: metadata.get(f"{key}_token_id", -1) for name, key in _GGUF_TOKENS.items()}
    ends = [metadata[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in metadata]
    return ChatFiles(
        tokenizer=tokenizer,
        template=template_in(file),
        special_tokens={name: tokenizer.text_of(token) for name, token in ids.items() if 0 <= token < tokenizer.size},
        listed_ends=[*ends, *metadata.get("eos_token_ids", ())],
        hints=hints(file.under("general.sampling.") | {"suppress_tokens": metadata.get("suppress_tokens")}),
    )


def _from_folder(folder: Folder) -> ChatFiles:
    generation = folder.settings("generation_config.json")
    sources = (folder.config.get("text_config") or folder.config, generation)
    settings = folder.settings("special_tokens_map.json") | folder.settings("tokenizer_config.json")
    return ChatFiles(
        tokenizer=Tokenizer(folder_tokenizer(folder)),
        template=template_in(folder),
        special_tokens={name: _token_text(settings[name]) for name in _GGUF_TOKENS if settings.get(name)},
        listed_ends=[int(end) for source in sources for end in np.ravel(source.get("eos_token_id") or [])],
        hints=hints(generation),
    )


def _token_text(token: Any) -> str:
    return str(token.get("content", "") if isinstance(token, dict) else token)


def folder_tokenizer(folder: Folder) -> tokenizers.Tokenizer:
    path = folder.path / "tokenizer.json"
    if not path.exists() and any((folder.path / name).exists() for name in ("tokenizer.model", "vocab.json")):
        raise NotNativeError("it has no tokenizer.json")
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing more exact
        raise LoadError(f"{path} is missing or damaged: download it again.") from error


def template_in(source: Folder | GgufFile) -> str | None:
    """The text of the model's own chat template."""
    if isinstance(source, GgufFile):
        return source.metadata.get("tokenizer.chat_template")
    path = source.path / "chat_template.jinja"
    if path.is_file():
        return path.read_text(encoding="utf-8-sig")
    template = (source.settings("chat_template.json") or source.settings("tokenizer_config.json")).get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: str(entry["template"]) for entry in template}.get("default")
    return str(template) if template else None


def check_chats(name: str, model: Folder | GgufFile) -> None:
    """Raise if it is a model for another task, or has no chat template."""
    family = family_of(model)
    if family is None and isinstance(model, Folder):
        architectures = [str(architecture) for architecture in model.config.get("architectures") or ()]
        if architectures and not any(architecture.endswith(_WRITERS) for architecture in architectures):
            raise LoadError(f"{name} cannot chat, since it is a {architectures[0]}: choose a chat or Instruct model.")
    if not template_in(model) and not (family and family.spare_template):
        raise LoadError(
            f"{name} cannot chat, since it has no chat template: choose a chat or Instruct model, "
            "or give a template as --template."
        )
