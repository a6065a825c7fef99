"""Qwen4, dense or with experts: Qwen3.5's layers on several residual streams, and an indexer that picks keys.

The one with experts may also give some layers an embedding of the last few tokens together, from a hashed table.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import count, islice
from operator import add
from typing import Literal, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from core.kernels import ops
from core.kernels.graph import Value
from core.models import formats, qwen_files, qwen_vision
from core.models.families import qwen3_5
from core.models.family import CHATML_ENDS, Checkpoint, Family, SideInput
from core.models.layers import feed_forward
from core.models.weights import Weights
from core.sampling.defaults import QWEN
from core.weights.folder import Folder
from core.weights.stored import Stored

Streams = list[Value]


class Qwen4Config(qwen3_5.Qwen35Config, frozen=True):
    """With transformers' defaults."""

    output_gate_type: Literal["silu", "sigmoid"] = "silu"
    hc_count: PositiveInt = 4  # residual streams
    hc_lowrank: PositiveInt = 320
    indexer_n_heads: PositiveInt = 16
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: PositiveInt = 256
    indexer_budget: PositiveInt = 2048  # tokens
    indexer_compress_ratio: PositiveInt = 4  # tokens that are picked together

    ple_layer_ids: tuple[PositiveInt, ...] = ()  # the layers that get n-grams, counted from 1
    ple_embed_dim: PositiveInt
    ple_conv_kernel_size: PositiveInt = 4
    ngram_size: PositiveInt = 3
    heads_per_ngram: PositiveInt = 8
    ngram_vocab_size_base: PositiveInt = 20_000_000
    make_ngram_vocab_size_divisible_by: PositiveInt = 128
    seed: int = 1234
    boundary_token: int = 0  # no n-gram reaches back past it

    @model_validator(mode="after")
    def _indexer_is_consistent(self) -> Self:
        if self.rotary_dim > self.indexer_head_dim or self.indexer_budget % self.indexer_compress_ratio:
            raise ValueError("the indexer's sizes do not fit each other")
        return self


def forward(config: Qwen4Config, weights: Weights, x: Value, ngrams: Value | None = None) -> Value:
    streams = [x] * config.hc_count
    for number, kind in enumerate(config.layer_types):
        layer = weights / "layers" / number
        if ngrams and number + 1 in config.ple_layer_ids:
            first = config.ple_layer_ids.index(number + 1) * config.ple_embed_dim
            streams = with_ngrams(config, layer / "ple", streams, ngrams[first : first + config.ple_embed_dim])
        if kind == "linear_attention":
            gate = ops.silu if config.output_gate_type == "silu" else ops.sigmoid
            mixer = partial(qwen3_5.delta_net, config, layer / "linear_attn", gate=gate)
        else:
            mixer = partial(attention, config, layer / "self_attn")
        streams = through(config, layer / "attn_hyper_connection", streams, mixer)
        streams = through(config, layer / "mlp_hyper_connection", streams, partial(feed_forward, config, layer / "mlp"))
    return mixed(config, weights / "hyper_connection_mixer", streams)[0]


def through(config: Qwen4Config, weights: Weights, streams: Streams, block: Callable[[Value], Value]) -> Streams:
    """The block gets a mix of the streams, and each stream gets its own share of the result."""
    x, (shares,) = mixed(config, weights, streams, {"block_inject_weight": len(streams)})
    y, shares = block(x), ops.sigmoid(shares) * 2
    return [stream + y * shares[number : number + 1] for number, stream in enumerate(streams)]


def mixed(
    config: Qwen4Config, weights: Weights, streams: Streams, others: dict[str, int] | None = None
) -> tuple[Value, list[Value]]:
    """The mean of the normed streams, each behind a gate; and the `others` projections of them all."""
    normed = _normed(weights, "hc_norm", streams)
    rows = {"input_mix_weight_down": config.hc_lowrank} | (others or {})
    low, *rest = (y * (1 / len(streams)) for y in weights.linears(reduce(ops.concat, normed), rows))
    gates = _split(weights.linear("input_mix_weight_up", ops.silu(low), len(streams) * config.hidden_size), config)
    return reduce(add, (ops.sigmoid(gate) * y for gate, y in zip(gates, normed, strict=True))) * (
        1 / len(streams)
    ), rest


def _normed(weights: Weights, module: str, streams: Streams) -> Streams:
    return [weights.rms_norm(f"{module}.{number}", stream) for number, stream in enumerate(streams)]


def _split(x: Value, config: Qwen4Config) -> Streams:
    return [x[first : first + config.hidden_size] for first in range(0, x.width, config.hidden_size)]


def attention(config: Qwen4Config, weights: Weights, x: Value) -> Value:
    indexer, size, group = weights / "indexer", config.indexer_head_dim, config.indexer_compress_ratio
    projected = indexer.linear("index_qk_proj", x, (config.indexer_n_heads + 1) * size)
    selection = ops.select(
        ops.rope(indexer.rms_norm("q_layernorm", projected[:-size].heads(size)), config.rotary),
        projected[-size:],
        config.rotary,
        norm=(indexer.vector("k_layernorm.weight", size), weights.eps),
        groups=(config.indexer_budget // group, group),
        name=indexer.prefix,
    )
    q, gate, k, v, cache = qwen3_5.attention_heads(config, weights, x)
    attended = ops.attention(q, k, v, cache, selection=selection)
    return weights.linear("o_proj", (attended * ops.sigmoid(gate)).flatten(), x.width)


def with_ngrams(config: Qwen4Config, weights: Weights, streams: Streams, ngrams: Value) -> Streams:
    """Each stream takes as much of the n-grams' value as it agrees with their key."""
    width, taps = config.hidden_size, config.ple_conv_kernel_size
    keys, value = weights.linears(ngrams, {"key_proj": len(streams) * width, "value_proj": width})
    pairs = zip(
        _normed(weights, "norm_key", _split(keys, config)), _normed(weights, "norm_query", streams), strict=True
    )
    taken = [value * ops.sigmoid(ops.signed_sqrt(weights.sum(k * q) * width**-0.5)) for k, q in pairs]
    kernel = weights.transposed("conv1d.weight", len(streams) * width, taps)
    normed = reduce(ops.concat, _normed(weights, "norm_conv", taken))
    spread = ops.silu(ops.causal_convolution(normed, kernel, taps, config.ngram_size, weights.prefix))
    return [reduce(add, parts) for parts in zip(streams, taken, _split(spread, config), strict=True)]


class NgramTable:
    """For each length of n-gram, several heads hash it into tables whose sizes are different primes."""

    def __init__(self, config: Qwen4Config, weights: Weights, number: int) -> None:
        self._config = config
        heads = (config.ngram_size - 1) * config.heads_per_ngram
        self._sizes = np.array(
            list(islice(_primes(config.ngram_vocab_size_base), number * heads, (number + 1) * heads))
        )
        half = max((2**63 - 1) // config.vocab_size // 2, 1)
        self._factors = [2 * (x % half) + 1 for x in islice(_splitmix(config.seed + 10007 * number), config.ngram_size)]
        step = config.make_ngram_vocab_size_divisible_by
        rows = math.ceil(self._sizes.sum() / step) * step
        self._lookup = weights.embedding_on_disk("ngram_embedding", rows, config.ple_embed_dim // heads)

    def __call__(self, tokens: Sequence[int]) -> np.ndarray:
        """The first of the tokens are only there as the earlier ones of the rest; -1 is before the prompt."""
        before, boundary = self._config.ngram_size - 1, self._config.boundary_token
        ids = np.array([boundary if token < 0 else token for token in tokens], np.int64)
        hashes = [ids[before:] * self._factors[0]]
        is_cut = np.zeros(len(ids) - before, bool)
        for back in range(1, before + 1):
            is_cut |= ids[before - back : -back] == boundary
            hashes.append(hashes[-1] ^ np.where(is_cut, boundary, ids[before - back : -back]) * self._factors[back])
        by_head = np.stack(hashes[1:], 1).repeat(self._config.heads_per_ngram, 1)
        rows = by_head % self._sizes + self._sizes.cumsum() - self._sizes
        return self._lookup(rows.ravel().tolist()).reshape(len(rows), -1)


def _primes(least: int) -> Iterator[int]:
    return (n for n in count(max(least, 2)) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))


def _splitmix(seed: int) -> Iterator[int]:
    """SplitMix64's numbers, from the second on."""
    for step in count(2):
        x = (seed + step * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            x = (x ^ x >> shift) * factor % 2**64
        yield x ^ x >> 31


def side_input(config: Qwen4Config, weights: Weights) -> SideInput | None:
    places = (weights / "layers" / (number - 1) / "ple.ple_embedding" for number in config.ple_layer_ids)
    tables = [NgramTable(config, place, number) for number, place in enumerate(places)]
    if not tables:
        return None
    width = len(tables) * config.ple_embed_dim
    return SideInput(width, lambda tokens: np.hstack([table(tokens) for table in tables]), config.ngram_size - 1)


# Files

_IMPLEMENTED: formats.Implemented = {"mrope_interleaved": [True], "attention_bias": [False]}
_FOR_EACH_STREAM = ("hc_norm.weight", "norm_key.weight", "norm_query.weight", "norm_conv.weight")


def read_folder(folder: Folder) -> Checkpoint:
    settings = formats.folder_settings(folder.config, _IMPLEMENTED)
    kinds = ["linear_attention" if kind == "linear_attention" else "full_attention" for kind in settings["layer_types"]]
    derived = {
        "layer_types": kinds,
        "rotary_dim": int(settings["head_dim"] * settings.get("partial_rotary_factor", 1)),
        "ple_layer_ids": sorted(set(settings.get("ple_layer_ids", ()))),
        "boundary_token": int(np.ravel(settings.get("eos_token_id", 0))[0]),
    }
    text = Qwen4Config.model_validate({"ple_embed_dim": settings["hidden_size"]} | settings | derived)
    tensors: dict[str, Stored] = {}
    shards: dict[str, dict[int, Stored]] = {}
    for named in formats.folder_tensors(folder, text.num_experts).items():
        name, tensor = qwen3_5.settled(*named)
        if "conv1d" in name and tensor.columns == 1:  # as a conversion for MLX has it
            tensor = tensor.reshaped(text.ple_conv_kernel_size if ".ple." in name else text.linear_conv_kernel_dim)
        table, is_shard, rest = name.replace(".shards.", ".shard_").partition(".shard_")
        if is_shard:
            shards.setdefault(f"{table}.weight", {})[int(rest.partition(".")[0])] = tensor
        elif name.endswith(_FOR_EACH_STREAM):
            rows = tensor.floats().reshape(text.hc_count, 1, -1)
            tensors |= {name.replace(".weight", f".{n}.weight"): Stored.of(row) for n, row in enumerate(rows)}
        else:
            tensors[name] = tensor
    tensors |= {name: Stored.stacked([parts[n] for n in sorted(parts)]) for name, parts in shards.items()}
    return qwen_files.from_folder(folder, text, tensors)


FAMILY = Family(
    name="Qwen4",
    model_types=("qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text"),
    architectures=(),  # llama.cpp's converter does not write it
    read_folder=read_folder,
    read_gguf=None,
    forward=forward,
    end_tokens=CHATML_ENDS,
    sampling=lambda config: QWEN,
    vision=qwen_vision.VISION,
    side_input=side_input,
    template_defaults=qwen3_5.template_defaults,
)
