"""A language model in which every layer is attention."""

from typing import Any

from core.models.layers.attention import attention_block
from core.models.layers.config import TextConfig
from core.models.layers.text import TextModel
from core.models.layers.weights import Weights
from core.models.native.checkpoint import Checkpoint
from core.models.native.model import NativeModel
from core.prompt.tokenizer import Tokenizer


def text_model(config: TextConfig, weights: Weights) -> TextModel:
    mixers = [
        attention_block(config, weights / "layers" / number, rotates=number not in config.layers_without_rotary)
        for number in range(config.num_hidden_layers)
    ]
    return TextModel(config, weights, mixers)


def build(checkpoint: Checkpoint[TextConfig, Any], weights: Weights, tokenizer: Tokenizer) -> NativeModel:
    return NativeModel(text_model(checkpoint.text, weights), tokenizer.size)
