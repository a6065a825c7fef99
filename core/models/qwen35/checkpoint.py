"""A Qwen3.5 as both formats are read into it, so that one model class serves them.

Tensors have a safetensors checkpoint's names, less the prefix. Three things are settled on the way in: a norm's weight
is its whole scale, `decay_rate` stands for -exp(A_log), and each expert has its own three names.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gguf import GGMLQuantizationType as Kind

from core.errors import LoadError
from core.media.sizing import Sizing
from core.models.qwen35.config import TextConfig, VisionConfig
from core.prompt.tokenizer import Tokenizer
from core.request import Sampling
from core.weights.forms import FLOAT_KINDS
from core.weights.stored import Stored


@dataclass(frozen=True)
class Checkpoint:
    text: TextConfig
    vision: VisionConfig | None
    tensors: Mapping[str, Stored]
    tokenizer: Tokenizer
    template: str | None
    end_ids: list[int]
    hints: Sampling
    sizing: Sizing
    dtype: str | None = None

    def needed(self, name: str) -> dict[str, Stored]:
        """The tensors that the model uses. The kernels check no bounds, so every shape is checked here."""
        shapes = self.text.shapes(tied="lm_head.weight" not in self.tensors) | (
            self.vision.shapes() if self.vision else {}
        )
        if self.tensors.keys() >= (drafting := self.text.draft_shapes()).keys():
            shapes |= drafting
        for key, (rows, columns) in shapes.items():
            if (found := self.tensors.get(key)) is None:
                raise LoadError(f"{name} lacks the tensor {key}: download all of the model's files again.")
            if (found.rows, found.columns) != (rows, columns):
                raise LoadError(
                    f"In {name}, {key} is {found.rows} by {found.columns} where the settings say {rows} by {columns}: "
                    "use files that belong to one model."
                )
        if self.tokenizer.size > self.text.vocab_size:
            raise LoadError(f"{name} has a tokenizer larger than its embedding: use files that belong to one model.")
        return {key: self.tensors[key] for key in shapes}

    def packed(self, bits: int) -> "Checkpoint":
        """With the language model's large float matrices quantised as they are read.

        The embedding and the output head, which suffer most, get 8 bits either way. Small matrices, such as routers
        and the delta rule's gates, and the vision tower, whose activations have the worst outliers, stay as they are.
        """

        def kind(name: str, tensor: Stored) -> Kind:
            small = tensor.rows < 64 or tensor.columns % 32 or name.endswith(".gate.weight")
            if small or name.startswith("visual.") or tensor.kind not in FLOAT_KINDS:
                return tensor.kind
            return Kind.Q8_0 if bits == 8 or name in ("embed_tokens.weight", "lm_head.weight") else Kind.Q4_1

        return replace(self, tensors={name: t.converted(kind(name, t)) for name, t in self.tensors.items()})


def split_experts(tensors: Mapping[str, Stored], count: int) -> dict[str, Stored]:
    """Give each expert its own names, where a file stacks them."""
    split = {}
    for name, tensor in tensors.items():
        layer, _, stack = name.partition(".mlp.experts.")
        if stack not in ("gate_up_proj", "gate_proj", "up_proj", "down_proj"):
            split[name] = tensor
            continue
        kinds = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
        for index in range(count * len(kinds)):
            expert, kind = divmod(index, len(kinds))
            split[f"{layer}.mlp.experts.{expert}.{kinds[kind]}.weight"] = tensor.part(index, count * len(kinds))
    return split
