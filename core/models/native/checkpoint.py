"""A model as both formats are read into it, so that one set of layers serves them.

Tensors have a safetensors checkpoint's names, less the prefix; the vision tower's begin with `visual.`. A norm's
weight is its whole scale, and each expert has its own three names.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from core.models.layers.config import Shapes, TextConfig
from core.request.errors import LoadError
from core.weights.stored import Stored

# A draft head that is not whole only goes unused, and a trainer's value head has no part in a reply.
_HARMLESS = re.compile(r"(mtp|v_head)\..*|.*\.(inv_freq|position_ids)")


class VisionConfig(Protocol):
    def shapes(self) -> Shapes: ...


Text = TypeVar("Text", bound=TextConfig)
Vision = TypeVar("Vision", bound=VisionConfig)


@dataclass(frozen=True)
class Checkpoint(Generic[Text, Vision]):
    text: Text
    vision: Vision | None
    tensors: Mapping[str, Stored]

    def shapes(self, *, tied: bool) -> Shapes:
        return self.text.shapes(tied=tied) | (self.vision.shapes() if self.vision else {})

    def needed(self, name: str) -> dict[str, Stored]:
        """The tensors that the model uses. The kernels check no bounds, so every shape is checked here."""
        shapes = self.shapes(tied="lm_head.weight" not in self.tensors)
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
            if not found.readable:
                raise LoadError(
                    f"In {name}, {key} has the type {found.kind.name}, which Mull cannot read: "
                    "use another quantisation, such as Q4_K_M."
                )
        for key in self.tensors:
            if key not in shapes and not _HARMLESS.fullmatch(key):
                raise LoadError(
                    f"{name} holds the tensor {key}, which Mull does not know how to apply, and its answers would be "
                    "wrong without it: use another file of this model, such as its Q4_K_M."
                )
        return {key: self.tensors[key] for key in shapes}


def split_experts(tensors: Mapping[str, Stored], count: int) -> dict[str, Stored]:
    """Give each expert its own names, where a file stacks them."""
    split = {}
    for name, tensor in tensors.items():
        layer, _, stack = name.partition(".mlp.experts.")
        if not count or stack not in ("gate_up_proj", "gate_proj", "up_proj", "down_proj"):
            split[name] = tensor
            continue
        kinds = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
        for index in range(count * len(kinds)):
            expert, kind = divmod(index, len(kinds))
            split[f"{layer}.mlp.experts.{expert}.{kinds[kind]}.weight"] = tensor.part(index, count * len(kinds))
    return split
