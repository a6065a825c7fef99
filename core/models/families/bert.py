"""BERT, RoBERTa and XLM-RoBERTa, which most small embedders and rerankers are. Each norm comes after its residual.

Nomic's BERT has rotary positions in place of learned ones, a gated MLP, and no biases.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from core.kernels import ops
from core.kernels.backend import Backend
from core.kernels.graph import Value
from core.kernels.state import to_numpy
from core.models import formats
from core.models.family import Depth, Sixteens
from core.models.layers import gated_mlp
from core.models.weights import Weights
from core.request.errors import LoadError, NotNativeError
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile
from core.weights.stored import Stored

MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")
WORDS, PLACES, TYPES = (f"embeddings.{name}_embeddings.weight" for name in ("word", "position", "token_type"))


class NomicConfig(BaseModel, frozen=True):
    rope_theta: PositiveFloat
    context: PositiveInt


class BertConfig(BaseModel, frozen=True):
    hidden_size: Sixteens
    intermediate_size: Sixteens
    num_hidden_layers: Depth
    num_attention_heads: PositiveInt
    layer_norm_eps: float = 1e-12
    first_position: int = 0
    nomic: NomicConfig | None = None

    @cached_property
    def rotary(self) -> ops.Rotary | None:
        head_size = self.hidden_size // self.num_attention_heads
        return ops.Rotary(ops.frequencies(self.nomic.rope_theta, head_size)) if self.nomic else None


def attend(config: BertConfig, layer: Weights, x: Value) -> Value:
    projections = dict.fromkeys(("query", "key", "value"), x.width)
    q, k, v = (
        y.heads(x.width // config.num_attention_heads) for y in (layer / "attention.self").linears(x, projections)
    )
    if config.rotary:
        q, k = ops.rope(q, config.rotary), ops.rope(k, config.rotary)
    return ops.full_attention(q, k, v).flatten()


def finish(config: BertConfig, layer: Weights, x: Value, attended: Value) -> Value:
    x = layer.layer_norm("attention.output.LayerNorm", x + layer.linear("attention.output.dense", attended, x.width))
    if config.nomic:
        return layer.layer_norm("output.LayerNorm", x + gated_mlp(layer / "mlp", x, config.intermediate_size))
    hidden = ops.gelu(layer.linear("intermediate.dense", x, config.intermediate_size))
    return layer.layer_norm("output.LayerNorm", x + layer.linear("output.dense", hidden, x.width))


class Bert:
    """The last layer is finished apart, since often only the first token's result is wanted."""

    def __init__(self, name: str, source: Folder | GgufFile, backend: Backend, *, ranks: bool) -> None:
        config, tensors = _read_folder(source) if isinstance(source, Folder) else _read_gguf(source)
        tensors = {key: x.converted(Kind.F16) if x.kind == Kind.F32 and x.rows > 2 else x for key, x in tensors.items()}
        if ranks and not {"classifier.dense.weight", "classifier.out_proj.weight"} <= tensors.keys():
            raise LoadError(f"{name} has no layers that score a pair: choose a cross-encoder, or its safetensors.")
        if ranks and tensors["classifier.out_proj.weight"].rows != 1:
            raise LoadError(f"{name} gives several scores for a pair, so it is no reranker: choose a cross-encoder.")
        weights = Weights(name, tensors, backend).of_encoder(config.layer_norm_eps)
        width, rows = config.hidden_size, {key: tensors[key].rows if key in tensors else 1 for key in (PLACES, TYPES)}
        if config.nomic:
            weights = replace(weights, biased=())
            self._places = np.broadcast_to(np.float32(0), (config.nomic.context, width))
        else:
            self._places = weights.table(PLACES, rows[PLACES], width)[config.first_position :]
        self._types = weights.table(TYPES, rows[TYPES], width)
        if (words := tensors.get(WORDS)) is None or words.columns != width:
            raise LoadError(f"{name} lacks the tensor {WORDS}: download all of the model's files again.")
        self._words = np.concatenate([words.read(*span) for span in words.spans()]), words.kind
        self.context, self.vocabulary = len(self._places), words.rows
        *early, last = (weights / "encoder.layer" / number for number in range(config.num_hidden_layers))

        def begin(x: Value) -> tuple[Value, Value]:
            x = weights.layer_norm("embeddings.LayerNorm", x)
            for layer in early:
                x = finish(config, layer, x, attend(config, layer, x))
            return x, attend(config, last, x)

        def score(x: Value, attended: Value) -> Value:
            head = replace(weights / "classifier", bulk=False)
            return head.linear("out_proj", ops.tanh(head.linear("dense", finish(config, last, x, attended), width)), 1)

        self._begin = weights.record(begin, width)
        self._finish = weights.record(score if ranks else partial(finish, config, last), width, width)

    def __call__(self, tokens: list[int], types: list[int], *, first_only: bool) -> np.ndarray:
        """Each token's hidden state, or a reranker's score."""
        table, kind = self._words
        x = gguf.dequantize(table[tokens], Kind(kind)) + self._places[: len(tokens)]  # type: ignore[arg-type]
        x += self._types[np.minimum(types, len(self._types) - 1)]
        begun = self._begin(x, positions=np.arange(len(tokens))[:, None])
        return to_numpy(self._finish(*(y[:1] if first_only else y for y in begun))[0])


# Files

_IMPLEMENTED: formats.Implemented = {
    "model_type": MODEL_TYPES,
    "hidden_act": ["gelu"],
    "position_embedding_type": ["absolute"],
    "is_decoder": [False],
}
_RENAMED = {r"^(ro)?berta?\.": "", r"^pooler\.": "classifier.", r"^classifier\.(?=weight|bias)": "classifier.out_proj."}
_RENAMED |= {r"\.gamma$": ".weight", r"\.beta$": ".bias"}
_LAYER = "encoder.layer.{}"
_GGUF_NAMES = formats.modules(
    {
        "token_embd": "embeddings.word_embeddings",
        "position_embd": "embeddings.position_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "token_embd_norm": "embeddings.LayerNorm",
        **{f"blk.{{}}.attn_{name[0]}": f"{_LAYER}.attention.self.{name}" for name in ("query", "key", "value")},
        "blk.{}.attn_output": f"{_LAYER}.attention.output.dense",
        "blk.{}.attn_output_norm": f"{_LAYER}.attention.output.LayerNorm",
        "blk.{}.ffn_up": f"{_LAYER}.intermediate.dense",
        "blk.{}.ffn_down": f"{_LAYER}.output.dense",
        "blk.{}.layer_output_norm": f"{_LAYER}.output.LayerNorm",
        "cls": "classifier.dense",
        "cls.output": "classifier.out_proj",
    }
)
_NOMIC_NAMES = _GGUF_NAMES | formats.modules(
    {f"blk.{{}}.ffn_{name}": f"{_LAYER}.mlp.{name}_proj" for name in ("gate", "up", "down")}
)
_GGUF_SETTINGS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "layer_norm_eps": "attention.layer_norm_epsilon",
}
_NOMIC_SETTINGS = {"rope_theta": "rope.freq_base", "context": "context_length"}


def _config(settings: Mapping[str, Any]) -> BertConfig:
    try:
        config = BertConfig.model_validate(settings)
    except ValidationError as error:
        raise NotNativeError(f"{error.errors()[0]['loc'][0]} is not one that Mull's kernels take") from error
    if config.hidden_size % config.num_attention_heads:
        raise NotNativeError("hidden_size is no multiple of num_attention_heads")
    return config


def _read_folder(folder: Folder) -> tuple[BertConfig, dict[str, Stored]]:
    formats.check_implemented(folder.config, _IMPLEMENTED)
    folder.refuse_quantized(readable=())
    first = 0 if folder.architecture == "bert" else folder.config.get("pad_token_id", 1) + 1
    tensors = {}
    for name, tensor in folder.tensors().items():
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    return _config(folder.config | {"first_position": first}), tensors


def _read_gguf(file: GgufFile) -> tuple[BertConfig, dict[str, Stored]]:
    """The converter has left out RoBERTa's unused positions."""
    if (kind := file.architecture) not in ("bert", "nomic-bert"):
        raise NotNativeError(f"its architecture is {kind}")
    settings = {name: file.need(f"{kind}.{key}") for name, key in _GGUF_SETTINGS.items()}
    if kind == "nomic-bert":
        settings["nomic"] = {name: file.need(f"{kind}.{key}") for name, key in _NOMIC_SETTINGS.items()}
    tensors = dict(file.tensors)
    for name in filter(re.compile(r"blk\.\d+\.attn_qkv\.weight").fullmatch, file.tensors):
        tensors |= {name.replace("qkv", own): file.tensors[name].part(n, 3) for n, own in enumerate("qkv")}
    config = _config(settings)
    return config, formats.renamed(tensors, _NOMIC_NAMES if config.nomic else _GGUF_NAMES)
