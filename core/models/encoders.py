"""Models that are trained to embed or to rank. They run on the CPU, beside whatever chat models are loaded."""

import contextlib
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Kind

from core.kernels.threads import (
    available_cores,
    dismiss_threads,
    kernels_run_side_by_side,
    turn_at_kernels,
    use_threads,
)
from core.models.base import pooled
from core.models.chat_files import folder_tokenizer
from core.models.families.bert import Bert
from core.models.locate import ModelFiles, locate
from core.models.placement import CPU
from core.models.planning import backend_for, fault_note
from core.prompt.gguf_tokenizer import read_encoder_tokenizer
from core.prompt.tokenizer import cleaned
from core.request.errors import ContextError, LoadError, MediaError, NotNativeError, SettingError
from core.request.events import Progress, Report
from core.request.groups import Pooling
from core.request.request import Attachment, RawPrompt
from core.system.logs import log
from core.system.settings import ModelSettings
from core.weights.folder import Folder

MAX_CHARACTERS_PER_TOKEN = 100
_POOLINGS: dict[object, Pooling] = {"mean_tokens": "mean", "mean": "mean", "cls_token": "cls", "cls": "cls"}
_POOLINGS |= {"lasttoken": "last", 1: "mean", 2: "cls", 3: "last"}  # a GGUF has numbers


def _located(model: str, report: Report) -> ModelFiles:
    """One that is here is not looked up again, since stored vectors rely on its staying the same."""
    with contextlib.suppress(LoadError):
        return locate(model, offline=True)
    return locate(model, None, report)


class _Encoder:
    def __init__(self, model: str, settings: ModelSettings, report: Report, *, ranks: bool, offline: bool) -> None:
        files = locate(model, offline=True) if offline else _located(model, report)
        self.name = files.name
        self._source = source = files.weights
        self._threads = settings.threads
        self._lock = threading.Lock()
        report(Progress(f"Loading {self.name}"))
        backend = backend_for(CPU, ModelSettings(dtype="auto"))
        if fault := fault_note(backend, [Kind.F16], report):
            log.warning(fault)
            backend = backend_for(CPU, ModelSettings(dtype="float32"))
        self._run: Any
        try:
            with turn_at_kernels():
                self._run = Bert(self.name, source, backend, ranks=ranks)
        except NotNativeError as error:
            if not isinstance(source, Folder):
                raise LoadError(f"{self.name} cannot embed or rank, since {error}: use its safetensors.") from error
            from core.models.others.encoders import TransformersEncoder

            self._run = TransformersEncoder(self.name, source, settings, ranks=ranks)
        self.context: int = self._run.context
        if isinstance(source, Folder):
            self._tokenizer: Any = folder_tokenizer(source)
            self.context = min(self.context, source.settings("tokenizer_config.json").get("model_max_length", 10**9))
        else:
            self._tokenizer = read_encoder_tokenizer(source)
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # so that a typed one stays text

    def _encoded(self, *texts: str, cut: bool) -> tuple[list[int], list[int]]:
        most = self.context * MAX_CHARACTERS_PER_TOKEN
        if (characters := sum(map(len, texts))) > most and not cut:
            raise ContextError(
                f"An input has {characters:,} characters, and {self.name} takes {self.context:,} tokens: split it."
            )
        with self._lock:
            self._tokenizer.enable_truncation(self.context) if cut else self._tokenizer.no_truncation()
            found = self._tokenizer.encode(*(cleaned(text[:most]).strip() for text in texts))
        return found.ids, found.type_ids

    def _outputs(self, rows: Sequence[Any], *, first_only: bool) -> Generator[tuple[np.ndarray, int]]:
        """For each row of tokens and their types: the model's output, and the row's length."""
        lengths = [len(tokens) for tokens, _ in rows]
        if (longest := max(lengths, default=0)) > self.context:
            problem = f"Input {lengths.index(longest)} has {longest:,} tokens, and {self.name} takes {self.context:,}"
            raise ContextError(f"{problem}: split it.", longest, self.context)
        cores = min(self._threads or available_cores(), available_cores())
        # Threads that take a text each never wait for one another.
        workers = cores if len(rows) >= 2 * cores and kernels_run_side_by_side() else 1

        def output(row: tuple[list[int], list[int]]) -> np.ndarray:
            with turn_at_kernels():
                use_threads(cores // workers)
                return self._run(*row, first_only=first_only)

        pool = ThreadPoolExecutor(workers)
        try:
            yield from zip(pool.map(output, rows) if workers > 1 else map(output, rows), lengths, strict=True)
        finally:
            pool.shutdown(cancel_futures=True)
            dismiss_threads()


class SentenceEncoder(_Encoder):
    def __init__(self, model: str, settings: ModelSettings, report: Report, *, offline: bool = False) -> None:
        super().__init__(model, settings, report, ranks=False, offline=offline)
        source = self._source
        if isinstance(source, Folder):
            config, listed = source.settings("1_Pooling/config.json"), source.path / "modules.json"
            ways = [key.removeprefix("pooling_mode_") for key, on in config.items() if "_mode_" in key and on]
            way = "+".join(ways) or str(config.get("pooling_mode", "mean"))
            has_dense = listed.is_file() and b'.Dense"' in listed.read_bytes()
        else:
            way, has_dense = source.metadata.get(f"{source.architecture}.pooling_type", 1), False
        if way not in _POOLINGS or has_dense:
            raise LoadError(f"{self.name} pools by {way}, or has a layer after that, which Mull lacks: choose another.")
        self._pooling = _POOLINGS[way]

    def embed(
        self, inputs: Sequence[RawPrompt], pooling: Pooling | None, *, cut: bool = False
    ) -> Generator[tuple[np.ndarray, int]]:
        pooling = pooling or self._pooling
        for hidden, length in self._outputs([self._row(raw, cut) for raw in inputs], first_only=pooling == "cls"):
            yield pooled(hidden, pooling), length

    def _row(self, raw: RawPrompt, cut: bool) -> tuple[list[int], list[int]]:
        if any(isinstance(part, Attachment) for part in raw):
            advice = "With --embedding-model chat, the chat model embeds pictures too."
            raise MediaError(f"{self.name} embeds only text: leave out the media.", advice=advice)
        ids = [part for part in raw if isinstance(part, int)]
        if 0 < len(ids) < len(raw):
            raise SettingError("input", "each must be a text or a list of token ids.")
        if not all(0 <= token < self._run.vocabulary for token in ids):
            raise SettingError("input", f"{self.name} has token ids from 0 to {self._run.vocabulary - 1}: send text.")
        return (ids, [0] * len(ids)) if ids else self._encoded("".join(map(str, raw)), cut=cut)


class CrossEncoder(_Encoder):
    def __init__(self, model: str, settings: ModelSettings, report: Report, *, offline: bool = False) -> None:
        super().__init__(model, settings, report, ranks=True, offline=offline)

    def rank(self, query: str, documents: Sequence[str], *, cut: bool = False) -> Generator[tuple[float, int]]:
        rows = [self._encoded(query, document or " ", cut=cut) for document in documents]
        for scores, length in self._outputs(rows, first_only=True):
            yield float(scores[0, 0]), length
