"""What a request remembers, over all layers."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from core.kernels.state import AttentionState, DeltaState


@dataclass
class State:
    layers: list[AttentionState | DeltaState]  # with the draft head's last, if there is one
    hidden: Tensor  # of the latest step's tokens
    position: int = 0  # the rotary counter, which a picture advances by less than its tokens

    def save(self, back: int) -> dict[str, Tensor]:
        """The state as it was `back` text tokens ago, in tensors that later tokens cannot change."""
        saved = {f"{n}.{name}": x for n, layer in enumerate(self.layers) for name, x in layer.save(back).items()}
        return saved | {"hidden": self.hidden[-1 - back][None].clone(), "position": torch.tensor(self.position - back)}

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        for number, layer in enumerate(self.layers):
            layer.restore({name.partition(".")[2]: x for name, x in saved.items() if name.startswith(f"{number}.")})
        self.hidden = saved["hidden"].to(self.hidden.device)
        self.position = int(saved["position"])

    def rewind(self, back: int) -> None:
        for layer in self.layers:
            layer.rewind(back)
        self.hidden = self.hidden[:-back]
        self.position = self.position - back
