"""Whisper's layers. The encoder reads 30 seconds of sound, and the decoder writes tokens while it attends to them."""

from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from core.kernels.backend import Backend
from core.kernels.state import AttentionState
from core.models.layers.vision import LayerNorm
from core.models.layers.weights import Weights
from core.weights.folder import Folder
from core.weights.stored import Stored

RATE = 16_000  # samples a second
WINDOW_SECONDS = 30
FFT_SAMPLES = 400
HOP_SAMPLES = 160
EPS = 1e-5
WEIGHT_KINDS = (Kind.F16, Kind.Q8_0)


class EncoderLayer:
    def __init__(self, weights: Weights, heads: int) -> None:
        self.ops = weights.backend
        self.heads = heads
        self.attention_norm = LayerNorm(weights / "self_attn_layer_norm", EPS)
        self.qkv = (weights / "self_attn").bulk_matrix("q_proj", "k_proj", "v_proj")
        self.out = (weights / "self_attn").bulk_matrix("out_proj")
        self.mlp_norm = LayerNorm(weights / "final_layer_norm", EPS)
        self.up = weights.bulk_matrix("fc1")
        self.down = weights.bulk_matrix("fc2")

    def __call__(self, x: Tensor) -> Tensor:  # x: [1500, width]
        q, k, v = self.qkv(self.attention_norm(x)).view(len(x), 3, self.heads, -1).unbind(1)
        x = x + self.out(self.ops.attend(q, k, v, None).flatten(1))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


@dataclass
class LayerState:
    written: AttentionState
    heard: AttentionState
    sound_keys: Tensor  # [frames, heads, width]. These and the queries tell which sound each token came from.
    queries: list[Tensor] = field(default_factory=list)

    def forget_the_written(self) -> None:
        self.written.rewind(self.written.length)
        self.queries.clear()


class DecoderLayer:
    def __init__(self, weights: Weights, heads: int) -> None:
        self.ops = weights.backend
        self.heads = heads
        self.attention_norm = LayerNorm(weights / "self_attn_layer_norm", EPS)
        self.qkv = (weights / "self_attn").matrix("q_proj", "k_proj", "v_proj")
        self.out = (weights / "self_attn").matrix("out_proj")
        self.cross_norm = LayerNorm(weights / "encoder_attn_layer_norm", EPS)
        self.cross_q = (weights / "encoder_attn").matrix("q_proj")
        self.cross_kv = (weights / "encoder_attn").bulk_matrix("k_proj", "v_proj")
        self.cross_out = (weights / "encoder_attn").matrix("out_proj")
        self.mlp_norm = LayerNorm(weights / "final_layer_norm", EPS)
        self.up = weights.matrix("fc1")
        self.down = weights.matrix("fc2")

    def new_state(self, sound: Tensor) -> LayerState:
        k, v = self.cross_kv(sound).view(len(sound), 2, self.heads, -1).unbind(1)
        state = LayerState(self.ops.attention_state(*k.shape[1:]), self.ops.attention_state(*k.shape[1:]), k)
        self.ops.attend(k[:1], k, v, state.heard)  # only to store the keys and values
        return state

    def __call__(self, x: Tensor, state: LayerState) -> Tensor:  # x: [1, width]
        q, k, v = self.qkv(self.attention_norm(x)).view(1, 3, self.heads, -1).unbind(1)
        x = x + self.out(self.ops.attend(q, k, v, state.written).flatten(1))
        # One query that brings no keys of its own sees all that the state holds.
        q = self.cross_q(self.cross_norm(x)).view(1, self.heads, -1)
        state.queries.append(q[0].clone())
        x = x + self.cross_out(self.ops.attend(q, q[:0], q[:0], state.heard).flatten(1))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Whisper:
    def __init__(self, folder: Folder, backend: Backend, *, packed: bool = True) -> None:
        config = folder.config
        tensors = {name.removeprefix("model."): tensor for name, tensor in folder.tensors().items()}
        if packed:
            tensors = {name: _packed(name, tensor) for name, tensor in tensors.items()}
        weights = Weights(tensors, backend, loaded=lambda _: None)
        encoder = weights / "encoder"
        decoder = weights / "decoder"
        self.mel_filters = _mel_filters(config["num_mel_bins"])
        self.convolutions = [
            (encoder.table(f"{name}.weight").view(config["d_model"], -1, 3), encoder.vector(f"{name}.bias"), stride)
            for name, stride in (("conv1", 1), ("conv2", 2))
        ]
        self.sound_positions = encoder.table("embed_positions.weight")
        self.encoder_layers = [
            EncoderLayer(encoder / "layers" / number, config["encoder_attention_heads"])
            for number in range(config["encoder_layers"])
        ]
        self.encoder_norm = LayerNorm(encoder / "layer_norm", EPS)
        self.embedding = decoder.matrix("embed_tokens")  # also the output head
        self.token_positions = decoder.table("embed_positions.weight")
        self.decoder_layers = [
            DecoderLayer(decoder / "layers" / number, config["decoder_attention_heads"])
            for number in range(config["decoder_layers"])
        ]
        self.decoder_norm = LayerNorm(decoder / "layer_norm", EPS)

    def spectrogram(self, samples: np.ndarray) -> Tensor:
        """Returns the log-mel spectrogram, [bins, 3000], of up to 30 seconds of sound."""
        padded = F.pad(torch.from_numpy(samples), (0, WINDOW_SECONDS * RATE - len(samples)))
        window = torch.hann_window(FFT_SAMPLES)
        power = torch.stft(padded, FFT_SAMPLES, HOP_SAMPLES, window=window, return_complex=True)[:, :-1].abs() ** 2
        levels = (self.mel_filters @ power).clamp(min=1e-10).log10()
        return (levels.clamp(min=float(levels.max()) - 8) + 4) / 4

    def encode(self, samples: np.ndarray, seconds: float = WINDOW_SECONDS) -> list[LayerState]:
        """Returns the state of a decoder that has heard the samples, and written nothing yet.

        A window of fewer `seconds` is quicker in proportion, and good enough to tell a language.
        """
        x = self.spectrogram(samples)[:, : round(seconds * RATE / HOP_SAMPLES)]
        for weight, bias, stride in self.convolutions:
            x = F.gelu(F.conv1d(x, weight, bias, stride, padding=1))
        x = x.T.contiguous() + self.sound_positions[: x.shape[1]]
        for layer in self.encoder_layers:
            x = layer(x)
        sound = self.encoder_norm(x)
        return [layer.new_state(sound) for layer in self.decoder_layers]

    def step(self, token: int, states: list[LayerState]) -> np.ndarray:
        """Reads one token, and returns the logits of the next."""
        x = self.embedding.lookup([token]) + self.token_positions[states[0].written.length]
        for layer, state in zip(self.decoder_layers, states, strict=True):
            x = layer(x, state)
        return self.embedding(self.decoder_norm(x))[0].numpy()


def _packed(name: str, tensor: Stored) -> Stored:
    """A matrix that meets one token at a time is bound by memory, so it gets 8 bits. The others get 16."""
    if not name.endswith(("proj.weight", "fc1.weight", "fc2.weight", "embed_tokens.weight")):
        return tensor
    meets_the_sound = name.startswith("encoder.") or "encoder_attn.k_" in name or "encoder_attn.v_" in name
    return tensor.converted(Kind.F16 if meets_the_sound else Kind.Q8_0)


def _mel_filters(bins: int) -> Tensor:
    from transformers.audio_utils import mel_filter_bank

    filters = mel_filter_bank(FFT_SAMPLES // 2 + 1, bins, 0, RATE / 2, RATE, norm="slaney", mel_scale="slaney")
    return torch.from_numpy(filters.T).float()
