"""The body of a Messages request, and its translation to a `Request`."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from core.conversation.exchange import thinking_switch
from core.engine.base import Engine
from core.request.groups import Thinking
from core.request.request import Attachment, Message, Request, ToolUse
from ui.api.agents import MAX_ITEMS, Transcript, apart, check_one_reply, unsealed
from ui.api.bodies import EFFORTS, Generation
from ui.api.media import MediaReader, Sent
from ui.api.wire import Many

BILLING_LINE = "x-anthropic-billing-header:"
_NEEDED = {
    "text": ("text",),
    "image": ("source",),
    "document": ("source",),
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id",),
    "thinking": ("thinking",),
}


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class BlockSource(BaseModel):
    type: Literal["base64", "url", "text", "content"]
    data: str = ""
    url: str = ""
    content: "Blocks" = []


class ContentBlock(BaseModel):
    """Of any type. Those of Anthropic's own tools have content of many shapes, which is left out."""

    type: str
    text: str | None = None
    source: BlockSource | None = None
    title: str | None = None
    context: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "Blocks | None" = None
    is_error: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_what_is_not_read(cls, block: Any) -> Any:
        if not isinstance(block, dict) or not isinstance(kind := block.get("type"), str):
            return block
        if kind == "search_result":
            heading = {"type": "text", "text": f"{block.get('title')} ({block.get('source')})"}
            found = block["content"] if isinstance(block.get("content"), list) else []
            return {"type": "document", "source": {"type": "content", "content": [heading, *found]}}
        if kind == "tool_reference":
            return {"type": "text", "text": f"The tool {block.get('tool_name')} can now be called."}
        return block if kind in _NEEDED else {"type": kind}

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> Self:
        if missing := [name for name in _NEEDED.get(self.type, ()) if getattr(self, name) is None]:
            raise ValueError(f"a block of type {self.type} needs {missing[0]}")
        return self


Blocks = Annotated[Many[ContentBlock], BeforeValidator(_as_blocks)]


class AnthropicMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class AnthropicTool(BaseModel):
    name: str = ""
    type: str | None = None
    description: str = ""
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def is_anthropics_own(self) -> bool:
        return self.type not in (None, "custom")

    @property
    def definition(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.input_schema or {}}
        return {"type": "function", "function": function | ({"strict": True} if self.strict else {})}


class AnthropicToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="after")
    def _names_its_tool(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("a choice of type tool needs name")
        return self


class ThinkingConfig(BaseModel):
    type: str = Field(description="`disabled`, `enabled` or `adaptive`.")
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str | None = Field(default=None, description="With `omitted`, only a thought's signature is sent.")


class OutputFormat(BaseModel):
    body: dict[str, Any] = Field(alias="schema")


class OutputConfig(BaseModel):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(Generation):
    messages: Many[AnthropicMessage] = Field(max_length=MAX_ITEMS)
    system: Blocks | None = None
    tools: Many[AnthropicTool] | None = None
    tool_choice: AnthropicToolChoice | None = None  # type: ignore[assignment]
    thinking: ThinkingConfig | None = None
    stop_sequences: Many[Annotated[str, Field(min_length=1, max_length=1000)]] | None = Field(None, max_length=256)
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(default=None, description="The name that `output_config.format` had.")

    def sent_as(self, name: str) -> str:
        ours = {"enable_thinking": "thinking", "json_schema": "output_config.format", "stop": "stop_sequences"}
        return ours.get(name) or super().sent_as(name)

    @property
    def hides_thoughts(self) -> bool:
        return self.thinking is not None and self.thinking.display == "omitted"

    def read(self, engine: Engine, media: MediaReader) -> Request:
        check_one_reply(self)
        reader = _Reader(media)
        transcript = Transcript()
        # Claude Code varies this line of its preamble, which would have all that follows it read again.
        system = [block for block in self.system or [] if not (block.text or "").startswith(BILLING_LINE)]
        if system:
            transcript.add(Message("system", reader.parts(system, "system")))
        for number, turn in enumerate(self.messages or [AnthropicMessage(role="user", content=[])]):
            for message in reader.messages(turn, f"messages.{number}.content"):
                transcript.add(message)
        tools = self.tools or []
        notes = [
            f"The tool {tool.name or tool.type!a} is Anthropic's own, and is left out."
            for tool in tools
            if tool.is_anthropics_own
        ]
        notes += [f"Blocks of type {kind[:50]!a} are left out." for kind in sorted(reader.left_out)[:20]]
        return self.request(
            engine,
            messages=transcript.messages,
            tools=[tool.definition for tool in tools if not tool.is_anthropics_own],
            notes=(*notes, *media.notes),
            implied=frozenset() if self.thinking else frozenset({"enable_thinking"}),
        )

    def _tool_choice(self) -> str | None:
        choice = self.tool_choice
        return {"any": "required", "tool": choice.name}.get(choice.type, choice.type) if choice else None

    def _translated(self, engine: Engine) -> Iterator[tuple[str, Any]]:
        config = self.output_config or OutputConfig()
        wanted = self.thinking or ThinkingConfig(type="disabled")
        thinks = wanted.type == "enabled" or thinking_switch(wanted.type != "disabled", engine.info)
        budget = EFFORTS.get(config.effort or "") if wanted.budget_tokens is None else wanted.budget_tokens
        yield from self.settings.thinking.over(Thinking(enable_thinking=thinks, reasoning_budget_tokens=budget))
        yield from super()._translated(engine)
        if self.stop_sequences:
            yield "stop", (*(self.settings.stopping.stop or ()), *self.stop_sequences)
        if self.tool_choice and self.tool_choice.disable_parallel_tool_use:
            yield "parallel_tool_calls", False
        if output := config.format or self.output_format:
            yield "json_schema", output.body


class _Reader:
    def __init__(self, media: MediaReader) -> None:
        self._media = media
        self.left_out: set[str] = set()

    def messages(self, turn: AnthropicMessage, place: str) -> Iterator[Message]:
        """A user's results come before the rest of what they say, wherever they stand."""
        blocks = turn.content
        if turn.role == "assistant":
            thoughts = [block.thinking or unsealed(block.signature) for block in blocks if block.type == "thinking"]
            calls = [ToolUse(b.name or "", b.input or {}, b.id) for b in blocks if b.type == "tool_use"]
            said = [block for block in blocks if block.type not in ("thinking", "tool_use")]
            yield Message("assistant", self.parts(said, place), "\n\n".join(thoughts) or None, calls)
            return
        for number, block in enumerate(blocks):
            if block.type == "tool_result":
                parts = self.parts(block.content or [], f"{place}.{number}.content")
                yield Message("tool", ["Error: ", *parts] if block.is_error else parts, tool_call_id=block.tool_use_id)
        said = [block for block in blocks if block.type != "tool_result"]
        if said or not blocks:
            yield Message(turn.role, self.parts(said, place))

    def parts(self, blocks: Sequence[ContentBlock], place: str) -> list[str | Attachment]:
        return self._media.parts(apart(list(self._content(blocks, place))))

    def _content(self, blocks: Sequence[ContentBlock], place: str) -> Iterator[str | Sent]:
        for number, block in enumerate(blocks):
            name = f"{place}.{number}"
            if block.type == "text":
                yield block.text or ""
            elif block.type in ("image", "document") and block.source:
                yield from self._media_of(block, block.source, name)
            else:
                self.left_out.add(block.type)

    def _media_of(self, block: ContentBlock, source: BlockSource, name: str) -> Iterator[str | Sent]:
        if block.context:
            yield f"{block.context}\n"
        if source.type == "content":
            yield from self._content(source.content, f"{name}.source.content")
        elif source.type == "text":
            yield "\n".join(filter(None, [block.title, source.data]))
        else:
            file = self._media.urls.read(source.url or source.data, block.title or name)
            yield Sent(file, is_document=block.type == "document")
