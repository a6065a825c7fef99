"""OpenAI's chat messages, and their translation to ours."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    PrivateAttr,
    StrictBool,
    StrictInt,
    model_validator,
)

from core.engine.base import Engine
from core.media.containers import has_only_sound
from core.media.timeline import FPS
from core.media.urls import UrlReader
from core.reply.tools import read_json
from core.request.errors import MediaError, RequestError, SettingError
from core.request.request import Message, RawPrompt, Request, ToolUse, pair_by_id
from ui.api.bodies import Watched
from ui.api.media import MediaReader, Sent
from ui.api.wire import Lenient, Many

MAX_NOTES = 20
PICTURE_DETAILS: dict[str, Literal["low", "high"]] = {"low": "low", "high": "high", "original": "high"}
_ONLY_FOR = {  # the role in which a field has an effect
    "refusal": "assistant",
    "reasoning_content": "assistant",
    "reasoning": "assistant",
    "reasoning_text": "assistant",
    "thinking": "assistant",
    "tool_calls": "assistant",
    "tool_call_id": "tool",
    "name": "tool",
    "tool_name": "tool",
}


_Text = Annotated[str | None, Lenient]
_Id = Annotated[str | int | None, Lenient]
_Rate = Annotated[Annotated[float, Field(ge=0.001, le=1000)] | None, Lenient]


class MediaSource(BaseModel):
    url: str | None = None
    data: str | None = None
    detail: Annotated[Literal["auto", "low", "high", "original"] | None, Lenient] = Field(
        default=None, description="A picture gets a quarter of its token budget with `low`, and four times with `high`."
    )


class Audio(BaseModel):
    data: str
    format: str | None = Field(default=None, description="The bytes say what it is.")


_Source = Annotated[
    MediaSource | None, BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)
]


class FileBody(BaseModel):
    file_data: str
    filename: str | None = None


class ContentPart(BaseModel):
    """Text or media, under the key that its type names. The bytes decide between picture and video."""

    type: Literal["text", "image_url", "image", "video_url", "video", "input_video", "input_audio", "file"]
    text: str | None = None
    image_url: _Source = None
    image: _Source = None
    video_url: _Source = None
    video: Many[str] | _Source = None
    input_video: _Source = None
    input_audio: Audio | None = None
    file: FileBody | None = None
    fps: _Rate = Field(FPS, description="Frames a second, of a video that is sent as its frames.")

    @model_validator(mode="after")
    def _holds_what_its_type_says(self) -> Self:
        held = [name for name, value in self if name not in ("type", "fps") and value is not None]
        if held != [self.type]:
            raise ValueError(f"a part of type {self.type} needs the key {self.type}, and no other content")
        return self

    def read(self, urls: UrlReader, name: str) -> str | Sent:
        if self.text is not None:
            return self.text
        if self.file:
            return Sent(urls.read(self.file.file_data, self.file.filename or name), is_document=True)
        if self.input_audio:
            sound = urls.read(self.input_audio.data, name)
            if not has_only_sound(sound):
                raise MediaError(f"{name} is no recording that Mull can read: send MP3, M4A, WAV, Ogg or FLAC.")
            return Sent(sound, is_document=True)
        if isinstance(self.video, list):
            return Sent(urls.read_frames(self.video, name, self.fps or FPS), is_document=False)
        source: MediaSource = getattr(self, self.type)
        media = urls.read(source.url or source.data or "", name, self.fps or FPS)
        return Sent(replace(media, detail=PICTURE_DETAILS.get(source.detail or "auto")), is_document=False)


def _decoded(arguments: Any) -> Any:
    try:
        return read_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise ValueError(f"this must be the text of a JSON object ({error})") from error


class CalledFunction(BaseModel):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_decoded)] = {}
    parsed_arguments: Any = None  # the same again, which the `openai` client adds


class ToolCallBody(BaseModel):
    function: CalledFunction
    id: _Id = None
    type: Any = None
    index: Any = None


class ChatMessage(BaseModel):
    """Clients send a thought back under several names, of which the first that is filled counts."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[ContentPart] | None = None
    refusal: _Text = None
    reasoning_content: str | None = None
    reasoning: _Text = None
    reasoning_text: _Text = None
    thinking: _Text = None
    tool_calls: Many[ToolCallBody] | None = None
    tool_call_id: _Id = None
    name: _Text = None
    tool_name: _Text = None
    _unread: Sequence[str] = PrivateAttr(())

    @model_validator(mode="wrap")
    @classmethod
    def _with_unread_fields(cls, sent: Any, validate: Any) -> Self:
        message: Self = validate(sent)
        misplaced = [name for name, role in _ONLY_FOR.items() if getattr(message, name) and message.role != role]
        message._unread = [*misplaced, *_unknown_fields(sent, message)]
        return message

    def read(self, media: MediaReader, name: str) -> Message:
        """`name` says where the message stands in the request, for errors."""
        if self.content is None and self.role != "assistant":
            raise RequestError(f"{name}.content is missing: a {self.role} message needs text or a list of parts.")
        content: Any = self.content or ""
        if isinstance(content, list):
            content = media.parts([part.read(media.urls, f"{name}.content.{at}") for at, part in enumerate(content)])
        if self.role != "assistant":
            return Message("system" if self.role == "developer" else self.role, content)
        if self.refusal:
            content = [*Message(self.role, content).parts, "\n\n", self.refusal] if content else self.refusal
        thought = self.reasoning_content or self.reasoning or self.reasoning_text or self.thinking
        calls = [ToolUse(call.function.name, call.function.arguments) for call in self.tool_calls or []]
        return Message(self.role, content, thought or self.reasoning_content, calls)


def _unknown_fields(sent: Any, read: Any, path: str = "") -> Iterator[str]:
    """The paths of the keys that were sent with something in them, and whose values were not read."""
    if isinstance(sent, list) and isinstance(read, list):
        for sent_item, read_item in zip(sent, read, strict=False):
            yield from _unknown_fields(sent_item, read_item, path)
    elif isinstance(sent, dict) and isinstance(read, BaseModel):
        for key, value in sent.items():
            if key in type(read).model_fields and getattr(read, key) is not None:
                yield from _unknown_fields(value, getattr(read, key), f"{path}{key}.")
            elif value:
                yield path + key[:50]


def message_notes(messages: Sequence[ChatMessage]) -> list[str]:
    """A note for each field that the model is not shown, and for each result whose id finds no call."""
    unread = dict.fromkeys((message.role, field) for message in messages for field in message._unread)
    notes = [f"{field!a} in a message of role {role} has no effect in Mull." for role, field in unread]
    for _, calls, results in _rounds(messages):
        if not any(call.id for call in calls):
            continue
        by_id = _paired_by_id(calls, results)
        for place, result in results.items():
            if result.tool_call_id and place not in by_id:
                notes.append(f"messages.{place}.tool_call_id is that of no open call, so the result pairs by order.")
    return notes[:MAX_NOTES]


def read_messages(messages: Sequence[ChatMessage], media: MediaReader) -> list[Message]:
    """Clients' ids may be missing or repeated, so the calls get new ones, and each result names its call's."""
    read = [message.read(media, f"messages.{number}") for number, message in enumerate(messages)]
    for turn, calls, results in _rounds(messages):
        numbered = [replace(call, id=str(number)) for number, call in enumerate(read[turn].tool_calls)]
        read[turn] = replace(read[turn], tool_calls=numbered)
        for place, number in _paired(calls, results).items():
            read[place] = replace(read[place], tool_call_id=str(number))
    return read


def _rounds(messages: Sequence[ChatMessage]) -> Iterator[tuple[int, list[ToolCallBody], dict[int, ChatMessage]]]:
    """Yields the place of each assistant message that has calls, its calls, and its results by their places."""
    turns = [number for number, message in enumerate(messages) if message.role == "assistant"]
    for turn, end in pairwise([*turns, len(messages)]):
        if calls := messages[turn].tool_calls:
            yield turn, calls, {place: messages[place] for place in range(turn, end) if messages[place].role == "tool"}


def _paired_by_id(calls: Sequence[ToolCallBody], results: Mapping[int, ChatMessage]) -> dict[int, int]:
    """Returns the number of each result's call, by the result's place."""
    result_ids = {place: _as_text(result.tool_call_id) for place, result in results.items()}
    return pair_by_id([_as_text(call.id) for call in calls], result_ids)


def _as_text(call_id: str | int | None) -> str | None:
    return None if call_id is None else str(call_id)


def _paired(calls: Sequence[ToolCallBody], results: Mapping[int, ChatMessage]) -> dict[int, int]:
    """Pairs by id, and then by the function's name. The core pairs the rest in order."""
    call_of = _paired_by_id(calls, results)
    answered = set(call_of.values())
    open_names = [None if number in answered else call.function.name for number, call in enumerate(calls)]
    names = {place: result.name or result.tool_name for place, result in results.items() if place not in call_of}
    return call_of | pair_by_id(open_names, names)


# llama.cpp's forms of a raw prompt, which include OpenAI's.

MARKER = "<__media__>"
MAX_PROMPTS = 128


class WithMedia(BaseModel):
    prompt_string: str = Field(validation_alias=AliasChoices("prompt_string", "prompt"))
    multimodal_data: Many[str] | None = None


Mixed = Many[StrictInt | str]
Prompts = str | WithMedia | Annotated[Many[StrictInt | str | Mixed | WithMedia], Field(min_length=1)]


def read_prompts(given: Prompts, urls: UrlReader, name: str, most: int = MAX_PROMPTS) -> list[RawPrompt]:
    """A list with a number directly in it is one prompt; any other list is several."""
    each: list[Any] = given if isinstance(given, list) and not any(isinstance(x, int) for x in given) else [given]
    if len(each) > most:
        raise SettingError(name, f"there are {len(each):,}: send at most {most:,} at once.")
    return [_read(prompt, urls, name if len(each) == 1 else f"{name}.{at}") for at, prompt in enumerate(each)]


def _read(prompt: Any, urls: UrlReader, name: str) -> RawPrompt:
    if isinstance(prompt, WithMedia):
        return with_media(prompt.prompt_string, prompt.multimodal_data or [], urls, f"{name}.multimodal_data")
    parts = [prompt] if isinstance(prompt, str) else prompt
    if not all(isinstance(part, int | str) for part in parts):
        raise SettingError(name, "a list with token ids is one prompt, so it may hold only ids and texts.")
    if all(part == "" for part in parts):
        raise SettingError(name, "it is empty: send some text.")
    return parts


def with_media(text: str, files: list[str], urls: UrlReader, name: str) -> RawPrompt:
    """Each marker takes the next file."""
    first, *rest = text.split(MARKER)
    if len(rest) != len(files):
        raise SettingError(name, f"there are {len(files)} files and {len(rest)} {MARKER} markers: send one for each.")
    attachments = [urls.read(file, f"{name}.{at}") for at, file in enumerate(files)]
    return [first, *(part for pair in zip(attachments, rest, strict=True) for part in pair)]


MAX_MESSAGES = 10_000


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class TemplateVariables(BaseModel, extra="allow"):
    enable_thinking: StrictBool | None = None


class ChatRequest(Watched):
    """The body of a chat completion."""

    messages: Many[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Many[dict[str, Any]] | None = None
    chat_template_kwargs: TemplateVariables | None = None
    logprobs: bool | None = None
    stream_options: StreamOptions | None = None
    store: bool | None = Field(default=None, description="With false, nothing of the request goes to disk.")

    @property
    def notes(self) -> list[str]:
        return [*super().notes, *message_notes(self.messages)]

    def read(self, engine: Engine, media: MediaReader) -> Request:
        variables = self.chat_template_kwargs or TemplateVariables()
        given: dict[str, Any] = {}
        if self.settings.thinking.enable_thinking is None and variables.enable_thinking is not None:
            given["enable_thinking"] = variables.enable_thinking
        if self.logprobs:
            given["top_logprobs"] = self.settings.returns.top_logprobs or 0
        elif self.logprobs is False:
            given["top_logprobs"] = None
        messages = read_messages(self.messages, media)
        return self.request(
            engine,
            messages=messages,
            notes=tuple(media.notes),
            tools=self.tools or (),
            template_variables=variables.model_extra or {},
            temporary=self.store is False,
            **given,
        )
