"""The sampling that a model gets when nobody says otherwise."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from core.errors import SettingError
from core.request import Request, Sampling

NEUTRAL = Sampling(
    temperature=1,
    top_k=0,
    top_p=1,
    min_p=0,
    presence_penalty=0,
    frequency_penalty=0,
    repeat_penalty=1,
    repeat_last_n=64,
)


@dataclass(frozen=True)
class Defaults:
    thinking: Sampling
    plain: Sampling

    def under(self, settings: Sampling) -> "Defaults":
        return Defaults(settings.over(self.thinking), settings.over(self.plain))

    def of_mode(self, *, thinking: bool) -> Sampling:
        return self.thinking if thinking else self.plain


# The "general" rows of Qwen's model cards.
QWEN = Defaults(
    thinking=Sampling(temperature=1.0, top_k=20, top_p=0.95, presence_penalty=1.5).over(NEUTRAL),
    plain=Sampling(temperature=0.7, top_k=20, top_p=0.8, presence_penalty=1.5).over(NEUTRAL),
)
OTHER = QWEN.under(Sampling(temperature=0.7, presence_penalty=0))

_HINTS = {
    "temp": "temperature",
    "penalty_repeat": "repeat_penalty",
    "repetition_penalty": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}


def hints(settings: Mapping[str, Any]) -> Sampling:
    """What a `generation_config.json` or a GGUF's `general.sampling` suggests. A senseless value is passed over."""
    found = Sampling()
    for key, value in settings.items():
        try:
            found = Sampling(**{_HINTS.get(key, key): round(value, 6)}).over(found)
        except (ValidationError, TypeError):
            continue
    return found


def for_each_reply(request: Request, shared: Sampling) -> tuple[Sampling, ...]:
    """Each sequence's settings. One seed for all is counted up, or they would all be the same."""
    own = request.choices.per_sequence or [Sampling()] * request.choices.count
    if len(own) != request.choices.count:
        raise SettingError("per_sequence", f"give one for each of the {request.choices.count} replies.")
    seeds = [None if shared.seed in (None, -1) else (shared.seed or 0) % 2**64 + number for number in range(len(own))]
    return tuple(settings.over(Sampling(seed=seed).over(shared)) for settings, seed in zip(own, seeds, strict=True))
