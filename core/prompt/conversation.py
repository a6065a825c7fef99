"""A conversation template in MLC LLM's form: a few strings of JSON in place of a Jinja program."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictBool, StrictInt

from core.media.urls import UrlReader
from core.prompt.chat import Extras, TemplateInput
from core.reply.reasoning import TAGS, holds_thought
from core.request.errors import RequestError, SettingError
from core.request.request import Attachment, Message

FUNCTIONS = "{function_string}"
Pieces = Iterator[str | None]  # None is a place for the tools
_Ids = list[Annotated[StrictInt, Field(ge=0)]]


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: str | dict[Literal["url"], str]


class Fields(BaseModel):
    """Unknown keys are ignored."""

    name: str | None = None
    system_template: str = "{system_message}"
    system_message: str = ""
    system_prefix_token_ids: _Ids | None = None
    add_role_after_system_message: StrictBool = True
    roles: dict[str, str]
    role_templates: dict[str, str] = {}
    messages: list[tuple[str, str | list[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]] | None]] = []
    seps: list[str] = Field(min_length=1, max_length=2)
    role_content_sep: str = ""
    role_empty_sep: str = ""
    stop_str: list[str] = []
    stop_token_ids: _Ids = []
    strip_reasoning_in_history: StrictBool = False
    function_string: str = ""  # MLC saves these two, and sets them anew for each request
    use_function_calling: StrictBool = False


@dataclass(frozen=True)
class _Turn:
    """Its texts are ready to be written."""

    role: str
    parts: Sequence[str | Attachment] | None


class Conversation:
    switches_thinking = False

    def __init__(self, fields: Fields, source: str, extras: Extras) -> None:
        """`extras` are those of the model's config around the template."""
        self._fields = fields
        self.source = source
        self._fixed = [
            (role, [_fixed_part(part, at) for part in content] if isinstance(content, list) else content)
            for at, (role, content) in enumerate(fields.messages)
        ]
        for role in ("assistant", *(role for role, _ in self._fixed if role != "system")):
            self._prefix(role)
        if any(role == "system" and not isinstance(content, str) for role, content in self._fixed):
            raise SettingError("messages", "a system message must be plain text.")
        lists = [content for _, content in self._fixed if isinstance(content, list)]
        self.extras = replace(
            extras,
            opening_ids=fields.system_prefix_token_ids or (),
            attachments=[part for parts in lists for part in parts if isinstance(part, Attachment)],
            stops=[stop for stop in fields.stop_str if stop],
            end_ids=fields.stop_token_ids,
        )
        patterns = (fields.system_template, fields.system_message, *fields.role_templates.values())
        self.shows_tools = any(FUNCTIONS in text for text in patterns)

    def write(self, chat: TemplateInput) -> str:
        pieces = list(self._pieces(chat))
        if holes := [at for at, piece in enumerate(pieces) if piece is None]:
            pieces[holes[-1]] = _function_string(chat)
        return "".join(filter(None, pieces))

    def _pieces(self, chat: TemplateInput) -> Pieces:
        fields = self._fields
        turns = self._turns(chat)
        systems = [str(part) for turn in turns if turn.role == "system" for part in turn.parts or ()]
        instructions = systems if any(turn.role == "system" for turn in turns) else [*_filled(fields.system_message)]
        opening = list(_filled(fields.system_template, "{system_message}", instructions))
        yield from opening
        bare = not fields.add_role_after_system_message and any(piece != "" for piece in opening)
        for turn in (*(turn for turn in turns if turn.role != "system"), _Turn("assistant", None)):
            prefix = self._prefix(turn.role)
            slot = f"{{{turn.role}_message}}"
            if turn.parts is None:
                yield prefix + fields.role_empty_sep
            else:
                yield "" if bare else prefix + fields.role_content_sep
                for part in turn.parts:
                    if isinstance(part, Attachment):
                        yield chat.written(chat.parts_of(part))
                    else:
                        yield from _filled(fields.role_templates.get(turn.role, slot), slot, [part])
                yield fields.seps[-1 if turn.role == "assistant" else 0]
            bare = False

    def _prefix(self, role: str) -> str:
        if role not in self._fields.roles:
            raise RequestError(f"The conversation template has no role {role!r}: add it to the template's roles.")
        return self._fields.roles[role]

    def _turns(self, chat: TemplateInput) -> list[_Turn]:
        roles = [*(role for role, _ in self._fixed), *(message.role for message in chat.messages)]
        last_user = max((at for at, role in enumerate(roles) if role == "user"), default=0)
        stripping = self._fields.strip_reasoning_in_history
        stripped = [stripping and role == "assistant" and at < last_user for at, role in enumerate(roles)]
        fixed = [
            _Turn(role, [_answer(content) if strip else content] if isinstance(content, str) else content)
            for (role, content), strip in zip(self._fixed, stripped, strict=False)
        ]
        return fixed + [_turn(chat, *pair) for pair in zip(chat.messages, stripped[len(fixed) :], strict=True)]


def _turn(chat: TemplateInput, message: Message, strip: bool) -> _Turn:
    parts = [chat.text(part, message.role) if isinstance(part, str) else part for part in message.parts]
    if message.role != "assistant":
        return _Turn(message.role, parts)
    reply_format = chat.reply_format
    if isinstance(message.content, str) and message.reasoning is None and holds_thought(message.content):
        text = chat.escape(_answer(message.content) if strip else message.content)
        for tag in TAGS[:2]:
            text = text.replace(chat.escape(tag), tag, 1)
        parts = [text]
    before = ""
    if message.reasoning and not strip:
        before = reply_format.opening + chat.escape(message.reasoning) + reply_format.closing
    after = chat.calls_after_text(message)
    if len(parts) == 1 and isinstance(parts[0], str):
        return _Turn(message.role, [before + parts[0] + after])
    return _Turn(message.role, [*filter(None, [before]), *parts, *filter(None, [after])])


def _answer(text: str) -> str:
    _, tag, answer = text.rpartition(TAGS.thought_end)
    return answer.lstrip("\n") if tag else text


def _filled(template: str, slot: str = "", filling: Sequence[str | None] = ()) -> Pieces:
    """Only the template is searched for placeholders, never what fills it."""
    for number, stretch in enumerate(template.split(FUNCTIONS)):
        if number:
            yield None
        for place, text in enumerate(stretch.split(slot) if slot else [stretch]):
            yield from (*(filling if place else ()), text)


def _function_string(chat: TemplateInput) -> str:
    functions: list[Mapping[str, Any]] = [tool.get("function", tool) for tool in chat.tools]
    chosen = next((function for function in functions if function.get("name") == chat.tool_choice), functions)
    return chat.escape(json.dumps(chosen, ensure_ascii=False)) if functions else ""


def _fixed_part(part: _TextPart | _ImagePart, turn: int) -> str | Attachment:
    if isinstance(part, _TextPart):
        return part.text
    url = part.image_url if isinstance(part.image_url, str) else part.image_url.get("url", "")
    return UrlReader().read("data:," + url.split(",", 1)[-1], f"The picture in messages.{turn}")
