"""What the bodies of requests share. `Generation` holds the core's groups of settings, so each route has them all."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    PrivateAttr,
    StrictBool,
    StrictInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from core.engine.base import Engine
from core.request.errors import SettingError
from core.request.groups import (
    DEFAULT_THINKING_BUDGET,
    GROUPS,
    MAX_SEQUENCES,
    RTP_NAMES,
    SETTINGS,
    Choices,
    Detail,
    Returns,
    Sampling,
    Speed,
    Stopping,
    Structure,
    Thinking,
)
from core.request.request import Request
from ui.api.wire import Lenient, Many, body_error, is_wrong_type

ALIASES = {
    "max_tokens": ("max_completion_tokens", "n_predict", "max_new_tokens", "gen_length"),
    "min_new_tokens": ("min_tokens",),
    "reasoning_budget_tokens": ("thinking_budget_tokens", "max_thinking_tokens", "thinking_budget"),
    "enable_thinking": ("in_think_mode",),
    "n": ("n_cmpl", "num_return_sequences"),
    "seed": ("random_seed",),
    "stop": ("stop_words_str",),
    "top_logprobs": ("n_probs",),
    "stream": ("is_streaming", "yield_generator"),
    "return_logits": ("output_logits",),
    "return_hidden_states": ("output_hidden_states",),
    "return_input_ids": ("output_input_ids",),
    **{name: (alias,) for alias, name in RTP_NAMES.items()},
}
PER_SEQUENCE = (
    "temperature", "top_k", "top_p", "repetition_penalty", "min_new_tokens", "no_repeat_ngram_size", "seed",
    "top_p_decay", "top_p_min", "bad_words_list",
)  # fmt: skip

_OURS = {alias: name for name, aliases in ALIASES.items() for alias in aliases}
_MEANS: dict[tuple[str, float], Any] = {
    ("max_thinking_tokens", 0): None,
    ("num_return_sequences", 0): None,
    ("n_probs", 0): None,
}
_OPENAI_MEANS = _MEANS | {("max_tokens", -1): None, ("n_predict", -1): None, ("n_predict", -2): None, ("top_k", -1): 0}
_RTP_MEANS = _MEANS | {("top_p", 0): 1}


@dataclass
class Respelled:
    values: dict[str, Any] = field(default_factory=dict)
    sent_as: dict[str, str] = field(default_factory=dict)
    lists: dict[str, list[Any]] = field(default_factory=dict)  # with a value for each sequence

    def add(self, body: Mapping[str, Any], *, rtp: bool) -> None:
        """Of two names for one setting, the later counts; but stops add up, and any name may ask for a stream."""
        means = _RTP_MEANS if rtp else _OPENAI_MEANS
        for sent, value in body.items():
            name = _OURS.get(sent, sent)
            if value is None or (name == "stream" and value is False):
                continue
            self.sent_as[name] = sent
            self.lists.pop(name, None)
            if name in PER_SEQUENCE and _has_several(name, value):
                self.lists[name] = [_meaning(sent, item, means) for item in value]
                self.values.pop(name, None)
            else:
                self.values[name] = self._joined(name, _meaning(sent, _listed(name, value), means))

    def _joined(self, name: str, value: Any) -> Any:
        before = self.values.get(name)
        if name == "stop" and isinstance(before, list) and isinstance(value, list):
            return before + value
        return value

    def body(self) -> dict[str, Any]:
        count = self.values.get("n") or 1
        several = {name: values for name, values in self.lists.items() if len(values) != 1}
        for name, values in several.items():
            if len(values) != count or len(values) > MAX_SEQUENCES:
                raise SettingError(
                    self.sent_as[name], f"there are {len(values)} values: give one, or one for each reply."
                )
        body = self.values | {name: values[0] for name, values in self.lists.items() if len(values) == 1}
        rows = [dict(zip(several, row, strict=True)) for row in zip(*several.values(), strict=True)]
        return body | {"per_sequence": rows} if rows else body


def _has_several(name: str, value: Any) -> bool:
    if name != "bad_words_list":
        return isinstance(value, list)
    sets = [item for item in value if isinstance(item, list)] if isinstance(value, list) else []
    return any(isinstance(word, list) for words in sets for word in words)


def _listed(name: str, value: Any) -> Any:
    if name == "stop" and isinstance(value, str):
        return [value] if value else []
    return [value] if name in ("eos_token_id", "top_p_reset_ids") and isinstance(value, int) else value


def _meaning(sent: str, value: Any, means: Mapping[tuple[str, float], Any]) -> Any:
    return means.get((sent, value), value) if type(value) in (int, float) else value


MAX_BIAS_CHARACTERS = 100_000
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

    model: str | None = Field(default=None, description="A name from `/v1/models`. Any other means the default model.")

    @property
    def notes(self) -> list[str]:
        return [f"{name!a} has no effect in Mull.{self._hint(name)}" for name in self.model_extra or {}]

    def _hint(self, name: str) -> str:
        close = _INSTEAD.get(name) or next(iter(get_close_matches(name[:50], self.known_names(), 1, 0.85)), None)
        return f" Try {close}." if close else ""

    @classmethod
    def known_names(cls) -> list[str]:
        return list(cls.model_fields)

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


class Generation(Body):
    """A body is flat. Its fields here are the API's own, and the rest are sorted into the groups of `settings`."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    config_keys: ClassVar[tuple[str, ...]] = ("extra_configs",)  # of objects that hold RTP-LLM's fields
    speaks_rtp: ClassVar[bool] = False

    stream: bool | None = Field(default=None, description="Send the reply as it comes, in server-sent events.")
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = Field(
        default=None, description="`none` is no thinking; then budgets of 64, 256 and 2,048 tokens; `high` sets none."
    )
    response_format: ResponseFormat | None = Field(default=None, description="OpenAI's way to give `json_schema`.")
    logit_bias: _BiasMap | Many[tuple[StrictInt | str, _Bias]] | None = Field(
        default=None, description="Added to the scores of these token ids or texts, as a map or pairs; false bans."
    )
    tool_choice: str | ChosenTool | None = Field(
        default=None, description=Structure.model_fields["tool_choice"].description
    )
    video_sound: Annotated[bool | None, Lenient] = Field(
        default=None, description="With false, videos go in without their speech."
    )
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
    _settings: Request = PrivateAttr(Request())

    @property
    def settings(self) -> Request:
        """A request that has the body's settings, and no prompt."""
        return self._settings

    @classmethod
    def known_names(cls) -> list[str]:
        return [*SETTINGS, *cls.model_fields]

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        """Describes the flat body: the groups' settings, the API's own fields, and the other names of both."""
        reference = handler(core_schema)
        schema = handler.resolve_ref_schema(reference)
        fields: dict[str, Any] = {}
        for group in GROUPS.values():
            fields |= handler.resolve_ref_schema(handler(group.__pydantic_core_schema__))["properties"]
        fields |= schema["properties"]
        for name, aliases in ALIASES.items():
            for alias in aliases:
                fields[alias] = {**fields[name], "title": alias, "description": f"Another name for `{name}`."}
        schema["properties"] = fields
        return reference

    @model_validator(mode="wrap")
    @classmethod
    def _from_flat_body(cls, body: Any, validate: Any) -> Self:
        if not isinstance(body, dict):
            return validate(body)
        respelled = cls._respelled(body)
        values = respelled.body()
        settings = {name: values.pop(name) for name in SETTINGS if name in values and name not in cls.model_fields}
        groups, problems = _grouped(settings)
        try:
            found: Self = validate(values)
        except ValidationError as error:
            problems += error.errors()
        if problems:
            raise body_error(problems, respelled.sent_as)
        found._settings = Request(**groups)
        stand_ins = {"json_schema": "response_format", "enable_thinking": "reasoning_effort"}
        found._sent_as = {name: sent for name, sent in stand_ins.items() if getattr(found, sent)} | respelled.sent_as
        return found

    @classmethod
    def _respelled(cls, body: dict[str, Any]) -> Respelled:
        """Gathers the body's values under Mull's names. Loose values override those of an object."""
        respelled = Respelled()
        for key in cls.config_keys:
            config = body.get(key) or {}
            if not isinstance(config, dict):
                raise body_error([{"type": "dict_type", "loc": (key,), "msg": "Input should be an object"}])
            respelled.add(config, rtp=True)
        respelled.add(body, rtp=cls.speaks_rtp)
        adapters = respelled.values.get("adapter_name")
        if cls.speaks_rtp:
            _check_types(respelled, lenient={})
        elif body.get("extra_configs"):
            _check_types(respelled, lenient=body)
        if not cls.speaks_rtp and isinstance(adapters, list) and len(adapters) == 1:
            respelled.values["adapter_name"] = adapters[0]
        return respelled

    def sent_as(self, name: str) -> str:
        return self._sent_as.get(name, name)

    def request(self, engine: Engine, **given: Any) -> Request:
        """`given` are fields of the request, or settings in place of the body's."""
        fields = {key: getattr(self.settings, key) for key in GROUPS}
        for name, value in (dict(self._translated(engine)) | given).items():
            if group := SETTINGS.get(name):
                fields[group] = fields[group].model_copy(update={name: value})
            else:
                fields[name] = value
        if self.video_sound and fields.get("raw") is not None:
            fields["notes"] = (*fields.get("notes", ()), "video_sound has no effect: it needs messages.")
        return Request(**fields)

    def _translated(self, engine: Engine) -> Iterator[tuple[str, Any]]:
        """Yields the settings that the API's own fields stand for."""
        if effort := self.reasoning_effort:
            implied = Thinking(enable_thinking=effort != "none", reasoning_budget_tokens=EFFORTS[effort])
            yield from self.settings.thinking.over(implied)
        if self.response_format and (schema := self.response_format.read()) is not None:
            if self.settings.structure.json_schema is not None:
                raise SettingError("response_format", "json_schema is sent too: send only one.")
            yield "json_schema", schema
        yield "tool_choice", self._tool_choice()
        if self.logit_bias is not None:
            yield "logit_bias", dict(self._biases(engine))

    def _tool_choice(self) -> str | None:
        choice = self.tool_choice
        return choice.function.name if isinstance(choice, ChosenTool) else choice

    def _biases(self, engine: Engine) -> Iterator[tuple[int, float]]:
        given = self.logit_bias or []
        if isinstance(given, dict):
            given = [(int(key) if re.fullmatch(r"-?[0-9]{1,18}", key) else key, bias) for key, bias in given.items()]
        if sum(len(key) for key, _ in given if isinstance(key, str)) > MAX_BIAS_CHARACTERS:
            raise SettingError("logit_bias", f"its texts have over {MAX_BIAS_CHARACTERS:,} characters: send ids.")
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
        settings = self.model_dump(include={*Generation.model_fields, *SETTINGS}, exclude_none=True, warnings=False)
        for key in GROUPS:
            settings |= getattr(self.settings, key).model_dump(exclude_none=True)
        settings = {name: value for name, value in settings.items() if name not in ignored}
        rows = [
            {name: value for name, value in row.items() if name != "seed"} for row in settings.pop("per_sequence", ())
        ]
        text = json.dumps([settings, rows if any(rows) else []], sort_keys=True)
        return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


class Watched(Generation):
    """For the routes that take llama.cpp's ways to watch a reply."""

    return_progress: Annotated[bool | None, Lenient] = Field(None, description="Stream how far the prompt is read.")
    timings_per_token: Annotated[bool | None, Lenient] = Field(None, description="Stream `timings` with each piece.")
    post_sampling_probs: Annotated[bool | None, Lenient] = Field(
        None, description="Give the probabilities that tokens were drawn with."
    )

    @property
    def notes(self) -> list[str]:
        idle = [name for name in ("return_progress", "timings_per_token") if getattr(self, name) and not self.stream]
        return [*super().notes, *(f"{name} has no effect: it needs a stream." for name in idle)]

    def _translated(self, engine: Engine) -> Iterator[tuple[str, Any]]:
        yield from super()._translated(engine)
        yield "after_sampling", bool(self.post_sampling_probs)


def _grouped(settings: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Returns the groups that the settings make, and what pydantic finds wrong with them."""
    groups = {}
    problems = []
    for key, group in GROUPS.items():
        try:
            groups[key] = group.model_validate({name: settings[name] for name in settings if SETTINGS[name] == key})
        except ValidationError as error:
            problems += error.errors()
    return groups, problems


def _check_types(respelled: Respelled, lenient: Mapping[str, Any]) -> None:
    """RTP-LLM takes no "5" for 5. Only a wrong type is reported here; any other fault shows in the usual check."""
    values = {name: value for name, value in respelled.body().items() if respelled.sent_as.get(name) not in lenient}
    values.pop("logit_bias", None)
    wrong: list[Any] = []
    for group in (Sampling, Thinking, Stopping, Choices, Returns, Detail, Speed):
        settings = {name: value for name, value in values.items() if name in group.model_fields}
        try:
            group.model_validate_json(json.dumps(settings), strict=True)
        except ValidationError as error:
            wrong += filter(is_wrong_type, error.errors())
    if wrong:
        raise body_error(wrong, respelled.sent_as)
