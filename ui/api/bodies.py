"""What the bodies of requests share. `Generation` inherits every setting from the core, so each route has them all."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    StrictBool,
    StrictInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from core.engine.base import Engine
from core.errors import SettingError
from core.request import (
    DEFAULT_THINKING_BUDGET,
    GROUPS,
    Choices,
    Detail,
    Request,
    Returns,
    Sampling,
    Setup,
    Speed,
    Stopping,
    Structure,
    Thinking,
)
from ui.api.errors import body_error, is_wrong_type
from ui.api.spelling import ALIASES, Respelled
from ui.api.wire import Many

MOST_BIAS_CHARACTERS = 100_000
EFFORTS = {"none": None, "minimal": 64, "low": 256, "medium": DEFAULT_THINKING_BUDGET, "high": None, "xhigh": None}
BAN = -1e9
_CLUSTER = "it is for a cluster of machines"
INERT = {
    "chat_id": _CLUSTER,
    "can_use_pd_separation": _CLUSTER,
    "global_request_id": _CLUSTER,
    "pad_token_id": "batches are not padded",
    "bos_token_id": "the model's own start token is used, if it has one",
    "using_hf_sampling": "there is one sampler",
}
_INSTEAD = {
    "functions": "tools",
    "function_call": "tool_choice",
    "reasoning": "reasoning_effort",
    "image_data": "multimodal_data",
}
_Bias = StrictBool | Annotated[float, Field(ge=BAN, le=-BAN)]  # not Literal[False], which would take 0 too
_BIASES = TypeAdapter(Many[_Bias])
_Ids = Annotated[int, Field(ge=0)] | Many[Annotated[int, Field(ge=0)]]


def _cut_to_first_fault(biases: Any) -> Any:
    """Pydantic 2.12, the latest that a Space can have, would report each wrong entry of a map."""
    if isinstance(biases, dict):
        try:
            _BIASES.validate_python(list(biases.values()))
        except ValidationError as error:
            key = list(biases)[int(error.errors()[0]["loc"][0])]
            return {key: biases[key]}
    return biases


_BiasMap = Annotated[dict[str, _Bias], BeforeValidator(_cut_to_first_fault)]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = Field(default=None, description="Any name means the model that is loaded.")

    @property
    def notes(self) -> list[str]:
        return [f"{name!a} has no effect in Mull.{self._hint(name)}" for name in self.model_extra or {}]

    def _hint(self, name: str) -> str:
        close = _INSTEAD.get(name) or next(iter(get_close_matches(name[:50], type(self).model_fields, 1, 0.85)), None)
        return f" Try {close}." if close else ""

    def sent_as(self, name: str) -> str:
        return name


class NamedSchema(BaseModel):
    body: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    body: dict[str, Any] | None = Field(default=None, alias="schema")

    def read(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and not self.json_schema and self.body is None:
            raise SettingError("response_format.json_schema", "it is missing: send an object with a `schema`.")
        given = self.json_schema.body if self.json_schema else self.body or {"type": "object"}
        return None if self.type == "text" else given


class ChosenFunction(BaseModel):
    name: str


class ChosenTool(BaseModel):
    function: ChosenFunction


def _describe_aliases(schema: dict[str, Any]) -> None:
    fields = schema["properties"]
    fields |= {
        alias: {**fields[name], "title": alias, "description": f"Another name for `{name}`."}
        for name, aliases in ALIASES.items()
        for alias in aliases
    }


class Generation(Body, Sampling, Thinking, Stopping, Structure, Choices, Returns, Setup, Detail, Speed):
    model_config = ConfigDict(extra="allow", json_schema_extra=_describe_aliases)
    config_keys: ClassVar[tuple[str, ...]] = ("extra_configs",)  # of objects that hold RTP-LLM's fields
    speaks_rtp: ClassVar[bool] = False

    stream: bool | None = Field(default=None, description="Send the reply as it comes, in server-sent events.")
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = Field(
        default=None, description="`none` is no thinking; then budgets of 64, 256 and 2,048 tokens; `high` sets none."
    )
    response_format: ResponseFormat | None = Field(default=None, description="OpenAI's way to give `json_schema`.")
    logit_bias: _BiasMap | Many[tuple[StrictInt | str, _Bias]] | None = Field(  # type: ignore[assignment]
        default=None, description="Added to the scores of these token ids or texts, as a map or pairs; false bans."
    )
    tool_choice: str | ChosenTool | None = Structure.model_fields["tool_choice"]  # type: ignore[assignment]
    extra_configs: dict[str, Any] | None = Field(default=None, description="More settings, by RTP-LLM's conventions.")
    gen_timeline: bool | None = Field(default=None, description="When each phase began, and how long it took.")
    custom_prop: str | None = Field(default=None, description="Sent back as it is.")
    md5_value: str | None = Field(default=None, description="Ignored: the reply has the hash of the settings.")
    chat_id: str | None = None
    can_use_pd_separation: bool | None = None
    global_request_id: int | None = None
    pad_token_id: _Ids | None = None
    bos_token_id: _Ids | None = None
    using_hf_sampling: bool | None = None
    _sent_as: Mapping[str, str] = PrivateAttr({})

    @model_validator(mode="wrap")
    @classmethod
    def _respelled(cls, body: Any, validate: Any) -> Self:
        """Loose values override those of an object."""
        if not isinstance(body, dict):
            return validate(body)
        spelt = Respelled()
        try:
            for key in cls.config_keys:
                if not isinstance(config := body.get(key) or {}, dict):
                    raise body_error([{"type": "dict_type", "loc": (key,), "msg": "Input should be an object"}])
                spelt.add(config, rtp=True)
            spelt.add(body, rtp=cls.speaks_rtp)
            if not cls.speaks_rtp and isinstance(names := spelt.values.get("adapter_name"), list) and len(names) == 1:
                spelt.values["adapter_name"] = names[0]
            if cls.speaks_rtp or body.get("extra_configs"):
                _check_types(spelt, body if not cls.speaks_rtp else {})
            found: Self = validate(spelt.body())
        except ValidationError as error:
            raise body_error(error.errors(), spelt.sent_as) from error
        stand_ins = {"json_schema": "response_format", "enable_thinking": "reasoning_effort"}
        found._sent_as = {name: own for name, own in stand_ins.items() if getattr(found, own)} | spelt.sent_as
        return found

    def sent_as(self, name: str) -> str:
        return self._sent_as.get(name, name)

    def request(self, engine: Engine, **given: Any) -> Request:
        """`given` are fields of the request, or settings in place of the body's."""
        assert given.keys() <= {*Generation.model_fields, *Request.__annotations__}
        settings = vars(self) | dict(self._translated(engine)) | given
        groups: dict[str, Any] = {
            key: group.model_construct(**{name: settings[name] for name in group.model_fields})
            for key, group in GROUPS.items()
        }
        return Request(**groups, **{name: value for name, value in given.items() if name in Request.__annotations__})

    def _translated(self, engine: Engine) -> Iterator[tuple[str, Any]]:
        if effort := self.reasoning_effort:
            own = Thinking(enable_thinking=effort != "none", reasoning_budget_tokens=EFFORTS[effort])
            yield from ((name, value) for name, value in own if getattr(self, name) is None)
        if self.response_format and (schema := self.response_format.read()) is not None:
            if self.json_schema is not None:
                raise SettingError("response_format", "json_schema is sent too: send only one.")
            yield "json_schema", schema
        if isinstance(self.tool_choice, ChosenTool):
            yield "tool_choice", self.tool_choice.function.name
        if self.logit_bias is not None:
            yield "logit_bias", dict(self._biases(engine))

    def _biases(self, engine: Engine) -> Iterator[tuple[int, float]]:
        given = self.logit_bias or []
        if isinstance(given, dict):
            given = [(int(key) if re.fullmatch(r"-?[0-9]{1,18}", key) else key, bias) for key, bias in given.items()]
        if sum(len(key) for key, _ in given if isinstance(key, str)) > MOST_BIAS_CHARACTERS:
            raise SettingError("logit_bias", f"its texts have over {MOST_BIAS_CHARACTERS:,} characters: send ids.")
        for key, bias in given:
            for token in [key] if isinstance(key, int) else engine.tokenizer.encode(key):
                yield token, BAN if bias is False else float(bias)

    @property
    def notes(self) -> list[str]:
        inert = [f"{name} has no effect: {why}." for name, why in INERT.items() if getattr(self, name) is not None]
        return super().notes + inert

    @cached_property
    def config_hash(self) -> str:
        """Length, seed and time-out are left out, so it must never key a cache of replies."""
        ignored = {"max_tokens", "seed", "timeout_ms", "chat_id", "md5_value", "extra_configs", "model"}
        settings = self.model_dump(include=Generation.model_fields.keys() - ignored, exclude_none=True, warnings=False)
        rows = [
            {name: value for name, value in row.items() if name != "seed"} for row in settings.pop("per_sequence", ())
        ]
        text = json.dumps([settings, rows if any(rows) else []], sort_keys=True)
        return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


class _Strict(Sampling, Thinking, Stopping, Choices, Returns, Detail, Speed):
    model_config = ConfigDict(extra="ignore", strict=True)


def _check_types(spelt: Respelled, lenient: Mapping[str, Any]) -> None:
    """RTP-LLM takes no "5" for 5. Only a wrong type is reported here; any other fault shows in the usual check."""
    own = {k: v for k, v in spelt.body().items() if spelt.sent_as.get(k) not in lenient and k != "logit_bias"}
    try:
        _Strict.model_validate_json(json.dumps(own), strict=True)
    except ValidationError as error:
        if wrong := [problem for problem in error.errors() if is_wrong_type(problem)]:
            raise body_error(wrong, spelt.sent_as) from error
