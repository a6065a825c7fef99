"""The sampling that a model gets when nobody says otherwise."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from core.request.errors import SettingError
from core.request.groups import Sampling
from core.request.request import Request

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
    """The rows of a model's card. Few cards have rows of their own for prompts with pictures or video, or tools."""

    thinking: Sampling
    plain: Sampling
    thinking_with_media: Sampling | None = None
    plain_with_media: Sampling | None = None

    thinking_with_tools: Sampling | None = None
    plain_with_tools: Sampling | None = None

    def of_mode(self, *, thinking: bool, media: bool = False, tools: bool = False) -> Sampling:
        if tools and (row := self.thinking_with_tools if thinking else self.plain_with_tools):
            return row
        if thinking:
            return self.thinking_with_media if media and self.thinking_with_media else self.thinking
        return self.plain_with_media if media and self.plain_with_media else self.plain

    def under(self, settings: Sampling, modes: Collection[bool] = (True, False)) -> "Defaults":
        """With the settings laid over the rows for these values of `thinking`."""

        def row(*, thinking: bool, media: bool = False, tools: bool = False) -> Sampling:
            usual = self.of_mode(thinking=thinking, media=media, tools=tools)
            return settings.over(usual) if thinking in modes else usual

        return Defaults(
            thinking=row(thinking=True, media=False),
            plain=row(thinking=False, media=False),
            thinking_with_media=row(thinking=True, media=True),
            plain_with_media=row(thinking=False, media=True),
            thinking_with_tools=row(thinking=True, tools=True),
            plain_with_tools=row(thinking=False, tools=True),
        )

    def hinted(self, settings: Sampling, modes: Collection[bool] = (True, False)) -> "Defaults":
        """The same for what a model's files suggest. That is meant for chat, so a card's rows for tools stay."""
        general = self.under(settings, modes)
        return replace(
            general,
            thinking_with_tools=self.thinking_with_tools if self.is_precise else general.thinking_with_tools,
            plain_with_tools=self.plain_with_tools if self.is_precise else general.plain_with_tools,
        )

    @property
    def is_precise(self) -> bool:
        """Whether tools have rows of their own."""
        return self.thinking_with_tools not in (None, self.thinking)


def card_row(temperature: float, top_p: float, presence_penalty: float = 0) -> Sampling:
    return Sampling(temperature=temperature, top_k=20, top_p=top_p, presence_penalty=presence_penalty).over(NEUTRAL)


# Qwen3.5's "general" rows. A presence penalty pushes a model off repeating a path or a name, so tools get none.
QWEN = Defaults(
    thinking=card_row(1.0, 0.95, 1.5),
    plain=card_row(0.7, 0.8, 1.5),
    thinking_with_tools=card_row(0.6, 0.95),  # its row for precise work
    plain_with_tools=card_row(0.7, 0.8),
)
OTHER = Defaults(thinking=card_row(0.7, 0.95), plain=card_row(0.7, 0.8))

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
            if key == "suppress_tokens":
                found = Sampling(logit_bias=dict.fromkeys(value, -1e9) or None).over(found)
            else:
                found = Sampling(**{_HINTS.get(key, key): round(value, 6)}).over(found)
        except (ValidationError, TypeError):
            continue
    return found


def for_each_reply(request: Request, shared: Sampling) -> tuple[Sampling, ...]:
    """Each sequence's settings. One seed for all is counted up, or they would all be the same."""
    per_reply = request.choices.per_sequence or [Sampling()] * request.choices.count
    if len(per_reply) != request.choices.count:
        raise SettingError("per_sequence", f"give one for each of the {request.choices.count} replies.")
    seeds = [
        None if shared.seed in (None, -1) else (shared.seed or 0) % 2**64 + number for number in range(len(per_reply))
    ]
    return tuple(
        settings.over(Sampling(seed=seed).over(shared)) for settings, seed in zip(per_reply, seeds, strict=True)
    )
