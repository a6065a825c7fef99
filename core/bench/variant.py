"""One way of asking: a model, a prompt and settings."""

import operator
import secrets
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, field_validator

from core.conversation.exchange import TurnOptions, thinking_switch
from core.engine.base import ModelInfo
from core.request.errors import RequestError
from core.request.groups import (
    DEFAULT_THINKING_BUDGET,
    DETAIL_LEVELS,
    THINKING_LEVELS,
    Detail,
    Sampling,
    Speed,
    Stopping,
    Structure,
)
from core.request.request import Request

MAX_VARIANTS = 4
ANSWER_TOKENS = 2048  # beyond the thinking budget, so that one endless reply cannot hold up a folder
SLOT = "{question}"
_LIKELIEST = Sampling(temperature=0, presence_penalty=0, frequency_penalty=0, repeat_penalty=1)
_SWITCH = {"On": "Auto", "True": "Auto", "Yes": "Auto", "False": "Off", "No": "Off"}


class Variant(BaseModel, frozen=True, extra="forbid"):
    model: str | None = None
    """As `--model` takes it. By default, the one that runs."""
    prompt: str | None = None
    """In place of the question, which `{question}` in it stands for."""
    system: str = ""
    think: Literal["Off", "Brief", "Auto", "Long"] = "Auto"
    thinking_budget: int | None = Field(default=None, ge=-1)
    detail: Literal["Low", "Normal", "High"] = "Normal"
    max_tokens: int | None = Field(default=None, ge=1)
    json_schema: dict[str, Any] | None = None
    # These two are not written unless they are set, as a row's key is a hash of its variant.
    look_again: bool = Field(default=False, exclude_if=operator.not_)
    tools: bool = Field(default=False, exclude_if=operator.not_)
    """Whether the model is offered the tools of the MCP servers."""
    media: Detail = Detail()
    sampling: Sampling = Sampling(seed=1)

    @field_validator("think", "detail", mode="before")
    @classmethod
    def _any_case(cls, level: object) -> str:
        return _SWITCH.get(str(level).capitalize(), str(level).capitalize())

    @property
    def flat(self) -> dict[str, Any]:
        """The settings that are given, with no groups."""
        given = self.model_dump(mode="json", exclude_none=True)
        groups = given.pop("media") | given.pop("sampling")
        return given | groups

    def changed(self, flat: Mapping[str, Any]) -> Self:
        """A seed of -1 is drawn here, so that it can be recorded."""
        fields: dict[str, Any] = {"media": {}, "sampling": {}}
        for name, value in (self.flat | dict(flat)).items():
            if name not in NAMES:
                close = get_close_matches(name[:50], NAMES, 1, 0.5) or [*_USUAL, "seed", "a sampling setting"]
                raise RequestError(f"There is no setting {name}: try {', '.join(close)}.")
            group = "media" if name in Detail.model_fields else "sampling" if name in Sampling.model_fields else None
            (fields[group] if group else fields)[name] = value
        if str(fields["sampling"].get("seed")) == "-1":
            fields["sampling"]["seed"] = secrets.randbelow(2**31)
        try:
            return type(self)(**fields)
        except ValidationError as error:
            problem = error.errors()[0]
            name = next(step for step in problem["loc"] if step in NAMES)
            raise RequestError(f"{name} cannot be {problem['input']}: {problem['msg']}.") from error

    def complete(self, model: ModelInfo, source: str, *, media: bool, cap: int | None = None) -> Self:
        """With nothing left to a default, so that it means the same whatever the defaults become.

        `media` says whether the run shows the model files, for which some models' cards have their own sampling.
        `cap` is the most tokens that a public server writes in a reply, of which a thought may take half.
        """
        budget = THINKING_LEVELS[self.think] if self.thinking_budget is None else self.thinking_budget
        most = model.context if budget == -1 else (budget or DEFAULT_THINKING_BUDGET) + ANSWER_TOKENS
        if cap:
            most = min(most, cap)
            if budget and self.think == "Auto" and self.thinking_budget is None:
                budget = min(budget, cap // 2)
        thinks = thinking_switch(self.think != "Off", model)
        usual = model.sampling.of_mode(thinking=bool(thinks), media=media, tools=self.tools)
        budgets = self.media.over(model.detail).scaled(DETAIL_LEVELS[self.detail])
        return self.model_copy(
            update={
                "model": source,
                "thinking_budget": budget,
                "max_tokens": self.max_tokens or most,
                "detail": "Normal",
                "media": budgets,
                "sampling": self.sampling.over(usual),
            }
        )

    def contrasted(self, model: ModelInfo) -> Self:
        """Returns the variant that Compare holds against this one, unless the user names another."""
        if model.switches_thinking:
            return self.changed({"think": "Off"})
        is_greedy = not self.sampling.over(model.sampling.of_mode(thinking=False)).temperature
        return self.changed({"temperature": 1 if is_greedy else 0})

    def for_tables(self) -> Self:
        """A table wants the likeliest value, and a penalty would change a digit that comes twice.

        A value that is copied from a thought always looks certain, so on Auto the model does not think.
        """
        unasked = self.think == "Auto" and self.thinking_budget is None
        return self.model_copy(
            update={"think": "Off" if unasked else self.think, "sampling": self.sampling.over(_LIKELIEST)}
        )

    def asking(self, text: str) -> str:
        return self.prompt.replace(SLOT, text) if self.prompt else text

    def options(self, **request_fields: Any) -> TurnOptions:
        """It uses no cache, so that its times are those of a first sight. Only the steps of a tool loop need one."""
        settings = Request(
            sampling=self.sampling,
            stopping=Stopping(max_tokens=self.max_tokens),
            detail=self.media,
            structure=Structure(json_schema=self.json_schema),
            speed=Speed(cache_prompt=None if self.tools or self.look_again else False),
            temporary=True,
            **request_fields,
        )
        return TurnOptions(
            self.system, self.think != "Off", self.thinking_budget, settings=settings, look_again=self.look_again
        )

    def concerns(self, note: str) -> bool:
        """A request spells out every setting, but only one that this variant gives is worth a "has no effect"."""
        name, found, _ = note.partition(" has no effect: ")
        given = self.flat.keys() | ({"enable_thinking"} if self.think != "Auto" else set())
        return not found or name in given


_USUAL = [name for name in Variant.model_fields if name not in ("media", "sampling")]
NAMES = {*_USUAL, *Detail.model_fields, *Sampling.model_fields}
