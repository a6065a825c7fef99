"""`--pack`: which of a model's float matrices are quantized, and to what."""

from collections.abc import Mapping

from gguf import GGMLQuantizationType as Kind

from core.models.weights import stays_on_disk
from core.weights.affine import Affine
from core.weights.forms import FLOAT_KINDS
from core.weights.stored import Stored


def quantized_kind(name: str, tensor: Stored, bits: int | None) -> Kind | Affine:
    """The embedding and the output head, which suffer most, get 8 bits either way.

    Small matrices, such as routers and the delta rule's gates, stay as they are. The vision tower, whose activations
    have the worst outliers, keeps 16 bits.
    """
    small = tensor.rows < 64 or tensor.columns % 32 or name.endswith(".gate.weight")
    if not bits or small or tensor.kind not in FLOAT_KINDS or stays_on_disk(name):
        return tensor.kind
    if name.startswith("visual."):
        return Kind.F16 if tensor.kind == Kind.F32 else tensor.kind
    return Kind.Q8_0 if bits == 8 or name in ("embed_tokens.weight", "lm_head.weight") else Kind.Q4_1


def quantized(tensors: Mapping[str, Stored], bits: int | None) -> dict[str, Stored]:
    """Each is quantized whenever it is read."""
    return {name: tensor.converted(quantized_kind(name, tensor, bits)) for name, tensor in tensors.items()}
