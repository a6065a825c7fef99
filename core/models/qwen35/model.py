"""Put a Qwen3.5 together from its layers."""

from core.kernels.backend import Mixer
from core.models.layers.attention import attention_block
from core.models.layers.text import TextModel
from core.models.layers.weights import Weights
from core.models.native.checkpoint import Checkpoint
from core.models.native.model import NativeModel
from core.models.qwen35.config import Qwen35Config, VisionConfig
from core.models.qwen35.delta_net import delta_block
from core.models.qwen35.drafting import DraftHead
from core.models.qwen35.vision import VisionTower
from core.prompt.tokenizer import Tokenizer


def build(checkpoint: Checkpoint[Qwen35Config, VisionConfig], weights: Weights, tokenizer: Tokenizer) -> NativeModel:
    config = checkpoint.text
    mixers = [_mixer(config, weights / "layers" / number, kind) for number, kind in enumerate(config.layer_types)]
    text = TextModel(config, weights, mixers)
    visual = VisionTower(checkpoint.vision, weights / "visual") if checkpoint.vision else None
    mtp = DraftHead(config, weights / "mtp", text, tokenizer.size) if "mtp.fc.weight" in weights else None
    return NativeModel(text, tokenizer.size, visual, mtp)


def _mixer(config: Qwen35Config, layer: Weights, kind: str) -> Mixer:
    return delta_block(config, layer) if kind == "linear_attention" else attention_block(config, layer)
