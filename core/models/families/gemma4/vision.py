"""Gemma 4's vision towers, and their processor."""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt

from core.kernels import ops
from core.kernels.graph import Value
from core.kernels.state import Array, to_numpy
from core.media.pixels import Size
from core.models.families.gemma4.decoder import PADDING, gelu
from core.models.family import Embedded, Lookup
from core.models.frames import ResizingProcessor, require_tokens
from core.models.weights import Weights
from core.prompt.segments import Media
from core.prompt.tokenizer import Tokenizer

START, PLACEHOLDER, END = "<|image>", "<|image|>", "<image|>"
TRAINED_BUDGETS, USUAL_BUDGET = (70, 140, 280, 560, 1120), 280
PROJECTION = "embedding_projection"


class VisionConfig(BaseModel, frozen=True):
    """With transformers' defaults. The unified model's has no layers."""

    num_hidden_layers: NonNegativeInt = 16
    hidden_size: PositiveInt = 768
    intermediate_size: NonNegativeInt = 3072
    num_attention_heads: PositiveInt = 12
    head_dim: PositiveInt = 64
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rms_norm_eps: float = 1e-6
    rope_theta: PositiveFloat = 100
    patch_size: PositiveInt = 16
    pooling_kernel_size: PositiveInt = 3
    position_embedding_size: PositiveInt = 10240  # patches along a side
    use_clipped_linears: bool = False
    standardize: bool = False
    out_hidden_size: PositiveInt
    mutual: bool  # whether an image's tokens see each other both ways in the sliding layers

    @property
    def unit(self) -> int:
        return self.patch_size * self.pooling_kernel_size


class Gemma4Tower:
    """An image of any shape in, and one embedding for each 3 by 3 block of patches out."""

    def __init__(self, config: VisionConfig, weights: Weights, tokenizer: Tokenizer) -> None:
        self.config = config
        weights = replace(weights, eps=config.rms_norm_eps, biased=(), bulk=True)
        self._places = weights.table("places", 2 * config.position_embedding_size, config.hidden_size)
        self._record(weights)
        out = config.out_hidden_size  # the forward pass scales its input, which is meant for text alone
        self._project = weights.record(
            lambda x: weights.linear(PROJECTION, weights.plain_norm(x), out) * out**-0.5, config.hidden_size
        )

    def _record(self, weights: Weights) -> None:
        config, width = self.config, self.config.hidden_size
        frequencies = ops.frequencies(config.rope_theta, config.head_dim // 2)
        self._rotary = ops.Rotary(np.tile(frequencies, 2), np.repeat([0, 1], len(frequencies)))
        self._embed = weights.record(
            lambda patches, places: weights.linear("patch_embedder.input_proj", patches, width) + places,
            *(3 * config.patch_size**2, width),
        )
        layers = (weights / "encoder.layers" / number for number in range(config.num_hidden_layers))
        self._layers = [weights.record(partial(self._layer, layer), width) for layer in layers]
        self._standard = [weights.table(name, 1, width) for name in ("std_bias", "std_scale") if config.standardize]

    def _layer(self, weights: Weights, x: Value) -> Value:
        config = self.config

        def linear(module: str, y: Value, rows: int) -> Value:
            if not config.use_clipped_linears:
                return weights.linear(module, y, rows)
            bounds = [
                weights.number(f"{module}.{side}_{end}") for side in ("input", "output") for end in ("min", "max")
            ]
            return ops.clamp(weights.linear(module, ops.clamp(y, *bounds[:2]), rows), *bounds[2:])

        y, size = weights.rms_norm("input_layernorm", x), config.head_dim
        q, k, v = (linear(f"self_attn.{name}_proj", y, config.num_attention_heads * size).heads(size) for name in "qkv")
        q = ops.rope(weights.rms_norm("self_attn.q_norm", q), self._rotary) * math.sqrt(size)  # scores are not scaled
        k = ops.rope(weights.rms_norm("self_attn.k_norm", k), self._rotary)
        y = linear("self_attn.o_proj", ops.full_attention(q, k, weights.plain_norm(v)).flatten(), x.width)
        x = x + weights.rms_norm("post_attention_layernorm", y)
        y = weights.rms_norm("pre_feedforward_layernorm", x)
        gate, up = (linear(f"mlp.{name}_proj", y, config.intermediate_size) for name in ("gate", "up"))
        return x + weights.rms_norm("post_feedforward_layernorm", linear("mlp.down_proj", gelu(gate) * up, x.width))

    def __call__(self, frames: np.ndarray) -> Generator[float, None, Array]:
        patches, positions, places = self._patches(frames[0], self.config.patch_size)
        (x,) = self._embed(2 * patches - 1, places)
        for done, layer in enumerate(self._layers, 1):
            (x,) = layer(x, positions=positions)
            yield done / len(self._layers)
        pool, (rows, columns) = self.config.pooling_kernel_size, np.array(frames.shape[1:3]) // self.config.unit
        pooled = to_numpy(x).reshape(rows, pool, columns, pool, -1).mean((1, 3), np.float32).reshape(rows * columns, -1)
        pooled *= math.sqrt(self.config.hidden_size)
        return self._project((pooled - self._standard[0]) * self._standard[1] if self._standard else pooled)[0]

    def _patches(self, pixels: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Rows of (y, x, channel) from 0 to 1; each one's column and row; and the embedding of those."""
        rows, columns = (side // size for side in pixels.shape[:2])
        patches = pixels.reshape(rows, size, columns, -1).swapaxes(1, 2).reshape(rows * columns, -1) / np.float32(255)
        y, x = np.indices((rows, columns)).reshape(2, -1)
        return patches, np.stack([x, y], 1), self._places[x] + self._places[self.config.position_embedding_size + y]

    def embed(self, media: Media, seen: Array, lookup: Lookup) -> Embedded:
        return Embedded.in_line(seen, mutual=self.config.mutual)


class UnifiedTower(Gemma4Tower):
    """Each token is one large patch, projected."""

    def _record(self, weights: Weights) -> None:
        own, width = weights.of_encoder(1e-5), self.config.hidden_size

        def embed(patches: Value, places: Value) -> Value:
            x = own.layer_norm("patch_ln2", own.linear("patch_dense", own.layer_norm("patch_ln1", patches), width))
            return own.layer_norm("pos_norm", x + places)

        self._embed = weights.record(embed, 3 * self.config.unit**2, width)

    def __call__(self, frames: np.ndarray) -> Generator[float, None, Array]:
        patches, _, places = self._patches(frames[0], self.config.unit)
        (x,) = self._embed(patches, places)
        yield 1.0
        return self._project(x)[0]


def tower(config: VisionConfig, weights: Weights, tokenizer: Tokenizer) -> Gemma4Tower:
    return (Gemma4Tower if config.num_hidden_layers else UnifiedTower)(config, weights, tokenizer)


class Gemma4Processor(ResizingProcessor):
    """An image keeps its shape, and is scaled up or down to fill one of the budgets that the model was trained on."""

    FRAME_TOKENS = TRAINED_BUDGETS[0]

    def __init__(self, config: VisionConfig, tokenizer: Tokenizer) -> None:
        require_tokens(tokenizer, START, PLACEHOLDER, END)
        super().__init__(tokenizer, PLACEHOLDER, unit=config.unit, around=(START, END))
        self._longest = config.position_embedding_size // (
            config.pooling_kernel_size if config.num_hidden_layers else 1
        )

    def _grid(self, size: Size, budget: int) -> Size:
        budget = min(budget, max(size.width * size.height // self._unit**2, USUAL_BUDGET))
        budget = max((tokens for tokens in TRAINED_BUDGETS if tokens <= budget), default=budget)
        scale = math.sqrt(budget * self._unit**2 / (size.width * size.height))
        return Size(*(min(max(int(side * scale / self._unit), 1), budget, self._longest) for side in size))

    def _tokens(self, grid: Size) -> Sequence[int]:
        return [PADDING] * (grid.width * grid.height)
