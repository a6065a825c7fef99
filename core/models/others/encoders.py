"""Models that are trained to embed or to rank, through transformers. They run on the caller's thread, one at a time."""

import threading
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from core.kernels.threads import use_threads
from core.models.base import pooled
from core.models.locate import locate
from core.models.others.loading import read_module
from core.models.placement import place, torch_device
from core.prompt.tokenizer import cleaned
from core.request.errors import ContextError, LoadError, MediaError, SettingError
from core.request.events import Progress, Report
from core.request.groups import Pooling
from core.request.request import Attachment, RawPrompt
from core.system.settings import ModelSettings
from core.weights.folder import Folder

BATCH = 16
MAX_CHARACTERS_PER_TOKEN = 100
_POOLINGS: dict[str, Pooling] = {
    "mean_tokens": "mean",
    "mean": "mean",
    "cls_token": "cls",
    "cls": "cls",
    "lasttoken": "last",
}


class _Encoder:
    def __init__(self, kind: Any, model: str, settings: ModelSettings, report: Report) -> None:
        files = locate(model, None, report)
        if not isinstance(files.weights, Folder):
            raise LoadError(f"{files.name} is a GGUF: to embed or rank, name a safetensors model.")
        self.name = files.name
        self._folder = files.weights
        self._threads = settings.threads
        self._lock = threading.Lock()
        report(Progress(f"Loading {self.name}"))
        size = 4 * sum(tensor.size for tensor in self._folder.tensors().values())
        source = {"pretrained_model_name_or_path": self._folder.path, "trust_remote_code": False}
        try:
            module = read_module(kind, source, torch.float32)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                **source, split_special_tokens=True, padding_side="right"
            )
        except (ValueError, OSError, KeyError, ImportError, RuntimeError) as error:
            reason = str(error).strip().split("\n")[0][:200]
            raise LoadError(
                f"{self.name} cannot be loaded to embed or rank ({reason}): choose another model."
            ) from error
        self._module = module.to(torch_device(place(self.name, settings.device, lambda _: size).device))
        self._context = min(self._tokenizer.model_max_length, getattr(module.config, "max_position_embeddings", 10**9))

    def _encoded(self, *texts: str) -> Any:
        if (characters := sum(map(len, texts))) > self._context * MAX_CHARACTERS_PER_TOKEN:
            raise ContextError(
                f"An input has {characters:,} characters, and {self.name} takes {self._context:,} tokens: split it."
            )
        with self._lock:
            return self._tokenizer(*map(cleaned, texts))

    def _outputs(self, rows: Sequence[Any]) -> Generator[tuple[np.ndarray, int]]:
        """Each row's share of the model's first output, and its length."""
        lengths = [len(row["input_ids"]) for row in rows]
        if (longest := max(lengths)) > self._context:
            problem = f"Input {lengths.index(longest)} has {longest:,} tokens, and {self.name} takes {self._context:,}"
            raise ContextError(f"{problem}: split it.", longest, self._context)
        for start in range(0, len(rows), BATCH):
            with self._lock, torch.inference_mode():
                use_threads(self._threads)
                batch = self._tokenizer.pad(rows[start : start + BATCH], return_tensors="pt").to(self._module.device)
                outputs = self._module(**batch)[0].cpu().numpy()
            yield from zip(outputs, lengths[start:], strict=False)


class SentenceEncoder(_Encoder):
    def __init__(self, model: str, settings: ModelSettings, report: Report) -> None:
        super().__init__(transformers.AutoModel, model, settings, report)
        pooling_config = self._folder.settings("1_Pooling/config.json")
        listed = self._folder.path / "modules.json"
        ways = [
            key.removeprefix("pooling_mode_")
            for key, on in pooling_config.items()
            if key.startswith("pooling_mode_") and on
        ]
        way = "+".join(ways) or str(pooling_config.get("pooling_mode", "mean"))
        if way not in _POOLINGS or (listed.is_file() and b'.Dense"' in listed.read_bytes()):
            raise LoadError(f"{self.name} pools by {way}, or has a layer after that, which Mull lacks: choose another.")
        self._pooling = _POOLINGS[way]

    def embed(self, inputs: Sequence[RawPrompt], pooling: Pooling | None) -> Generator[tuple[np.ndarray, int]]:
        for padded, length in self._outputs([self._row(raw) for raw in inputs]):
            yield pooled(padded[:length], pooling or self._pooling), length

    def _row(self, raw: RawPrompt) -> dict[str, Any]:
        if any(isinstance(part, Attachment) for part in raw):
            advice = "Without --embedding-model, the chat model embeds pictures too."
            raise MediaError(f"{self.name} embeds only text: leave out the media.", advice=advice)
        ids = [part for part in raw if isinstance(part, int)]
        if not any(part != "" for part in raw) or 0 < len(ids) < len(raw):
            raise SettingError("input", "each must be a text or a list of token ids, and not empty.")
        if not all(0 <= token < len(self._tokenizer) for token in ids):
            raise SettingError("input", f"{self.name} has token ids from 0 to {len(self._tokenizer) - 1}: send text.")
        return {"input_ids": ids or self._encoded("".join(map(str, raw)))["input_ids"]}


class CrossEncoder(_Encoder):
    def __init__(self, model: str, settings: ModelSettings, report: Report) -> None:
        super().__init__(transformers.AutoModelForSequenceClassification, model, settings, report)
        if self._module.config.num_labels != 1:
            raise LoadError(
                f"{self.name} gives several scores for a pair, so it is no reranker: choose a cross-encoder."
            )

    def rank(self, query: str, documents: Sequence[str]) -> Generator[tuple[float, int]]:
        for scores, length in self._outputs([self._encoded(query, document or " ") for document in documents]):
            yield float(scores[0]), length
