"""Whisper. The encoder reads 30 seconds of sound, and the decoder writes tokens while it attends to them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType as Kind

from core.kernels import ops
from core.kernels.backend import Backend, Span
from core.kernels.graph import Value
from core.kernels.state import Array, LayerState, to_numpy
from core.models.layers import EncoderLayer
from core.models.weights import Weights
from core.weights.folder import Folder
from core.weights.stored import Stored

RATE = 16_000  # samples a second
WINDOW_SECONDS = 30
FFT_SAMPLES = 400
HOP_SAMPLES = 160
EPS = 1e-5
WEIGHT_KINDS = (Kind.F16, Kind.Q8_0)
_BIASED = ("q_proj", "v_proj", "out_proj", "fc1", "fc2", "conv1", "conv2")
_ENCODER_LAYER = EncoderLayer(
    norm1="self_attn_layer_norm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    norm2="final_layer_norm",
    up="fc1",
    down="fc2",
    tanh=False,
)


@dataclass
class Heard:
    """The decoder's state for one window. The keys and the queries tell which sound each token came from."""

    caches: dict[str, LayerState]
    sound_keys: Sequence[Array]  # for each layer, [frames, heads, size]
    queries: list[Sequence[Array]] = field(default_factory=list)  # for each token and layer, [1, heads, size]


class Whisper:
    def __init__(self, folder: Folder, backend: Backend, *, quantized: bool = True) -> None:
        config = folder.config
        width = config["d_model"]
        self.layers, self.heads = config["decoder_layers"], config["decoder_attention_heads"]
        self._config = config
        tensors = {name.removeprefix("model."): tensor for name, tensor in folder.tensors().items()}
        tensors = {name: _prepared(name, tensor, config, quantized) for name, tensor in tensors.items()}
        weights = Weights(folder.path.name, tensors, backend, eps=EPS, biased=_BIASED)
        encoder, decoder = replace(weights / "encoder", bulk=True), weights / "decoder"
        self._mel_filters = _mel_filters(config["num_mel_bins"])
        self._sound_positions = encoder.table("embed_positions.weight", config["max_source_positions"], width)
        self._token_positions = decoder.table("embed_positions.weight", config["max_target_positions"], width)
        self._embedding = decoder.embedding("embed_tokens", config["vocab_size"], width)
        self._convolutions = [
            weights.record(partial(_convolution, encoder, module, width), 3 * channels)
            for module, channels in (("conv1", config["num_mel_bins"]), ("conv2", width))
        ]
        self._encode = weights.record(partial(self._encoder, encoder), width, width)
        self._listen = weights.record(partial(self._sound_keys, replace(decoder, bulk=True)), width)
        self._decode = weights.record(partial(self._decoder, decoder), width, width)

    def _encoder(self, weights: Weights, x: Value, places: Value) -> Value:
        sizes = {"heads": self._config["encoder_attention_heads"], "inner": self._config["encoder_ffn_dim"]}
        x = x + places
        for number in range(self._config["encoder_layers"]):
            x = _ENCODER_LAYER(weights / "layers" / number, x, **sizes)
        return weights.layer_norm("layer_norm", x)

    def _sound_keys(self, weights: Weights, sound: Value) -> list[Value]:
        """Stores each layer's keys and values of the sound. The keys come first among the outputs."""
        keys, stored = [], []
        for number in range(self.layers):
            cross = weights / "layers" / number / "encoder_attn"
            k, v = self._project(cross, sound, "k_proj", "v_proj")
            keys.append(k)
            stored.append(ops.store(k, v, ops.KvCache.of(cross.prefix, k)))
        return keys + stored

    def _decoder(self, weights: Weights, x: Value, places: Value) -> list[Value]:
        """The logits, and then each layer's queries of the sound."""
        x = x + places
        queries = []
        for number in range(self.layers):
            layer = weights / "layers" / number
            own, cross = layer / "self_attn", layer / "encoder_attn"
            q, k, v = self._project(own, layer.layer_norm("self_attn_layer_norm", x), "q_proj", "k_proj", "v_proj")
            x = x + own.linear("out_proj", ops.attention(q, k, v, ops.KvCache.of(own.prefix, k)).flatten(), x.width)
            (q,) = self._project(cross, layer.layer_norm("encoder_attn_layer_norm", x), "q_proj")
            x = x + cross.linear("out_proj", ops.cross_attention(q, ops.KvCache.of(cross.prefix, q)).flatten(), x.width)
            hidden = layer.linear("fc1", layer.layer_norm("final_layer_norm", x), self._config["decoder_ffn_dim"])
            x = x + layer.linear("fc2", ops.gelu(hidden), x.width)
            queries.append(q)
        vocabulary = self._config["vocab_size"]
        return [weights.head(weights.layer_norm("layer_norm", x), vocabulary, vocabulary), *queries]

    def _project(self, weights: Weights, x: Value, *modules: str) -> list[Value]:
        return [y.heads(x.width // self.heads) for y in weights.linears(x, dict.fromkeys(modules, x.width))]

    def spectrogram(self, samples: np.ndarray) -> np.ndarray:
        """Returns the log-mel spectrogram, [bins, 3000], of up to 30 seconds of sound."""
        padded = F.pad(torch.from_numpy(samples), (0, WINDOW_SECONDS * RATE - len(samples)))
        window = torch.hann_window(FFT_SAMPLES)
        power = torch.stft(padded, FFT_SAMPLES, HOP_SAMPLES, window=window, return_complex=True)[:, :-1].abs() ** 2
        levels = (self._mel_filters @ power).clamp(min=1e-10).log10()
        return ((levels.clamp(min=float(levels.max()) - 8) + 4) / 4).numpy()

    def encode(self, samples: np.ndarray, seconds: float = WINDOW_SECONDS) -> Heard:
        """Returns the state of a decoder that has heard the samples, and written nothing yet.

        A window of fewer `seconds` is quicker in proportion, and good enough to tell a language.
        """
        x = self.spectrogram(samples)[:, : round(seconds * RATE / HOP_SAMPLES)].T
        for convolution, stride in zip(self._convolutions, (1, 2), strict=True):
            windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((1, 1), (0, 0))), 3, 0)[::stride]
            x = to_numpy(convolution(windows.reshape(len(windows), -1).copy())[0])
        (sound,) = self._encode(x, self._sound_positions[: len(x)])
        caches = self._decode.new_states()
        return Heard(caches, self._listen(sound, spans=[Span(len(sound), caches)])[: self.layers])

    def step(self, token: int, heard: Heard) -> np.ndarray:
        """Reads one token, and returns the logits of the next."""
        place = self._token_positions[len(heard.queries)][None]
        logits, *queries = self._decode(self._embedding.lookup([token]), place, spans=[Span(1, heard.caches)])
        heard.queries.append(queries)
        return to_numpy(logits)[0]

    def forget_the_written(self, heard: Heard) -> None:
        heard.caches |= {name: empty for name, empty in self._decode.new_states().items() if "self_attn" in name}
        heard.queries.clear()


def _convolution(weights: Weights, module: str, width: int, windows: Value) -> Value:
    """Over three frames, which lie side by side in each row."""
    return ops.gelu(weights.linear(module, windows, width))


def _prepared(name: str, tensor: Stored, config: dict[str, int], quantized: bool) -> Stored:
    """A matrix that meets one token at a time is bound by memory, so it gets 8 bits. The others get 16."""
    if name.endswith(("conv1.weight", "conv2.weight")):
        tensor = tensor.reshaped(tensor.size // config["d_model"])
    elif not name.endswith(("proj.weight", "fc1.weight", "fc2.weight", "embed_tokens.weight")):
        return tensor
    meets_the_sound = name.startswith("encoder.") or "encoder_attn.k_" in name or "encoder_attn.v_" in name
    return tensor.converted(Kind.F16 if meets_the_sound else Kind.Q8_0) if quantized else tensor


def _mel_filters(bins: int) -> torch.Tensor:
    from transformers.audio_utils import mel_filter_bank

    filters = mel_filter_bank(FFT_SAMPLES // 2 + 1, bins, 0, RATE / 2, RATE, norm="slaney", mel_scale="slaney")
    return torch.from_numpy(filters.T).float()
