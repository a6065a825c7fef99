"""Turn a request's messages, or its raw prompt, into a prompt."""

import contextlib
import os
import threading
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from cachetools import LRUCache, cachedmethod

from core.prompt.chat import ChatTemplate, Parts, TemplateInput, check_answerable, is_question
from core.prompt.segments import (
    MAX_CHARACTERS_PER_TOKEN,
    Media,
    MediaProcessor,
    Preview,
    Prompt,
    Segment,
    TextTokens,
    View,
)
from core.prompt.tokenizer import MARK, SLICE_CHARACTERS, Tokenizer, cleaned
from core.reply.format import COMMON_FORMAT, ReplyFormat, ThoughtState
from core.reply.reasoning import holds_thought, split_thought
from core.request.errors import ContextError, NoVisionError, RequestError, SettingError
from core.request.groups import Detail, Thinking
from core.request.request import Attachment, Message, RawPrompt, Request, in_call_order

DECODED_BYTES = 128_000_000
MAX_COUNTED_CHARACTERS = 20_000_000
SAMPLES, SAMPLE_CHARACTERS = 32, 1024
_ANY_QUESTION = Message("user", "\ufffd")


@dataclass
class PromptBuilder:
    tokenizer: Tokenizer
    template: ChatTemplate
    processor: MediaProcessor | None
    reply_format: ReplyFormat = COMMON_FORMAT
    tasks: Mapping[str, str] = field(default_factory=dict)
    template_defaults: Callable[[Thinking], Mapping[str, Any]] | None = None
    """Gives values for the template variables that a request does not set."""
    opening: Sequence[Message] = ()
    """Begins every chat. A request's own system prompt takes the place of one in here."""

    def __post_init__(self) -> None:
        self._decoded: LRUCache[Any, View] = LRUCache(DECODED_BYTES, lambda view: sum(p.nbytes for p in view.pieces))
        self._lock = threading.Lock()
        self.tokenizer.show([*self.reply_format.tags, *self.reply_format.other_markers])

    def build(self, request: Request, context: int) -> Prompt:
        """The prompt, which leaves room in the context for at least one token."""
        request = replace(request, messages=in_call_order(request.messages))
        most = request.setup.max_input_tokens
        if request.raw is not None:
            prompt = self._from_raw(request.raw, request, context)
        else:
            kept, notes = self._trimmed(request, context)
            prompt = self._from_chat(kept, context)
            prompt = replace(prompt, notes=(*prompt.notes, *notes))
        if len(prompt) >= context:
            raise _too_long("", len(prompt), context)
        if most is not None and len(prompt) > most:
            problem = f"The shortest prompt has {len(prompt):,} tokens, and max_input_tokens allows {most:,}: raise it."
            raise ContextError(problem, len(prompt), most)
        if not len(prompt):
            raise RequestError("The prompt is empty: send some text.")
        return prompt

    def length(self, request: Request, context: int) -> int:
        """The tokens in a chat that may be far longer than the context. It holds one slice or picture at a time."""
        request = self._trimmed(replace(request, messages=in_call_order(request.messages)), context)[0]
        tokens = len(self.template.extras.opening_ids)
        parts = {}
        for attachment in (*self.template.extras.attachments, *request.attachments):
            view = self._view(self._processor_for(attachment), attachment, request.detail)
            parts[attachment] = view.parts
            written = self._written(view.parts)
            tokens += sum(len(segment.tokens) for segment in self._segments(written, [view]))
            tokens -= len(self.tokenizer.encode(written))
        text = self._rendered(request, parts.__getitem__)
        if len(text) > MAX_COUNTED_CHARACTERS:
            raise RequestError(
                f"Mull counts a prompt of up to {MAX_COUNTED_CHARACTERS:,} characters: send it in parts."
            )
        return tokens + self.tokenizer.count(text, most=4 * len(text))

    def text(self, request: Request, context: int, marker: str) -> str:
        """A chat as its template writes it, with the marker for each attachment."""
        request = replace(request, messages=in_call_order(request.messages))
        text = self._rendered(self._trimmed(request, context)[0], lambda _: [{"type": "image"}])
        return (text.replace(self.processor.placeholder("image"), marker) if self.processor else text).replace(MARK, "")

    def sight(self, attachment: Attachment, detail: Detail) -> View:
        processor = self._processor_for(attachment)
        view = self._view(processor, attachment, detail)
        return replace(view, shots=[processor.shot(piece) for piece in view.pieces])

    def preview(self, prompt: Prompt) -> Preview:
        parts = [
            self.processor.shot(segment)
            if self.processor and isinstance(segment, Media)
            else b"".join(map(self.tokenizer.spelling, segment.tokens)).decode(errors="replace")
            for segment in prompt.segments
        ]
        return Preview(parts, len(prompt), prompt.notes)

    @property
    def switches_thinking(self) -> bool:
        return self.template.switches_thinking or self.reply_format.switches_thinking

    @cached_property
    def thinks_unasked(self) -> bool:
        """Whether a reply has a thought when the request leaves `enable_thinking` open."""
        with contextlib.suppress(RequestError):
            return self._thought_state(self._rendered(Request([_ANY_QUESTION]), lambda _: [])) != "closed"
        return False

    def _thought_state(self, text: str) -> ThoughtState:
        return self.reply_format.thought_state(text, may_open=self.switches_thinking)

    def _task(self, request: Request) -> str:
        name = request.setup.task_id
        if name is not None and str(name) not in self.tasks:
            cure = f"use one of {', '.join(self.tasks)}" if self.tasks else "leave it out"
            raise SettingError("task_id", f"there is no task {name!r}: {cure}.", advice="Tasks are added with --tasks.")
        return "" if name is None else self.tasks[str(name)]

    def _trimmed(self, request: Request, context: int) -> tuple[Request, list[str]]:
        """Without as few of the oldest turns as need be, and a note. System messages and the last turn always stay."""
        messages = request.messages
        most = request.setup.max_input_tokens
        if most is None:
            return request, []
        starts = [0, *[at for at, message in enumerate(messages) if is_question(message)][1:]]

        def since(start: int) -> Request:
            return replace(
                request,
                messages=[message for at, message in enumerate(messages) if at >= start or message.role == "system"],
            )

        def fits(start: int) -> bool:
            try:
                return len(self._from_chat(since(start), context)) <= min(most, context - 1)
            except ContextError:
                return False

        dropped = bisect_left(starts[:-1], True, key=fits)
        note = f"To fit max_input_tokens, {dropped} of the oldest turns were left out."
        return since(starts[dropped]), [note] if dropped else []

    def _from_chat(self, request: Request, context: int) -> Prompt:
        messages = request.messages
        extras = self.template.extras
        self._check_length([message.text for message in messages], context)
        attachments = [*extras.attachments, *(attachment for message in messages for attachment in message.attachments)]
        views = self._views(attachments, request, context)
        text = self._rendered(request, lambda attachment: views[attachment].parts)
        self._check_may_fit(text, context)  # now with the tools
        segments = [TextTokens(extras.opening_ids), *self._segments(text, [views[item] for item in attachments])]
        latest = [message.attachments for message in messages if message.role != "system"][-1]
        notes = dict.fromkeys(note for attachment in latest for note in views[attachment].notes)
        task = self.tokenizer.escape(self._task(request)).strip()
        shared = len(self.tokenizer.encode(text[: text.index(task)] + task)) if task and task in text else 0
        begun = _is_begun(messages)
        thought = self._thought_state(text)
        if begun and thought != "opened" and (messages[-1].text or messages[-1].reasoning):
            # Tags in messages are still escaped, so these are the real ones.
            thought = "begun" if self.reply_format.ends_inside_thought(text) else "closed"
        systems = [message for message in messages if message.role == "system"]
        instructed = replace(request, messages=systems)
        instructions = self._tokens_before_question(text, instructed) if systems or request.tools else 0
        bare = Request(thinking=request.thinking)
        return Prompt(
            text=text.replace(MARK, ""),
            segments=_joined(segments),
            notes=tuple(notes),
            shared=shared,
            continued=begun,
            thought=thought,
            preamble=instructions if request.project else self._tokens_before_question(text, bare),
            instruction_tokens=instructions,
        )

    def _check_may_fit(self, text: str, context: int) -> None:
        """Refuse a long text that cannot fit, before the memory is spent to tokenise it whole."""
        self._check_length([text], context)
        if len(text) > max(SLICE_CHARACTERS, context) and self.tokenizer.count(text, most=context) > context:
            raise _too_long("about ", max(self._estimate([text]), context + 1), context)

    def _check_length(self, texts: Sequence[str], context: int) -> None:
        if sum(map(len, texts)) > context * MAX_CHARACTERS_PER_TOKEN:
            raise _too_long("about ", max(self._estimate(texts), context + 1), context)

    def _estimate(self, texts: Sequence[str]) -> int:
        """The tokens in texts, judged by samples from all through the longest."""
        longest = max(texts, key=len)
        step = max(len(longest) // SAMPLES, SAMPLE_CHARACTERS)
        sample = "".join(longest[start : start + SAMPLE_CHARACTERS] for start in range(0, len(longest), step))
        tokens = len(self.tokenizer.encode(sample)) * sum(map(len, texts)) // len(sample)
        return round(tokens, 3 - len(str(tokens)))

    def _tokens_before_question(self, text: str, opening: Request) -> int:
        """How many tokens of the text stand in any chat that opens so, whatever is then asked."""
        extras = self.template.extras
        if extras.attachments:  # whose tokens are not in the text
            return 0
        try:
            other = self._rendered(replace(opening, messages=[*opening.messages, _ANY_QUESTION]), lambda _: [])
        except RequestError:
            return 0
        common = len(self.tokenizer.encode(os.path.commonprefix([text, other])))  # noqa: RUF071 (not paths)
        return len(extras.opening_ids) + max(common - 1, 0)  # the last may merge with what follows

    def _rendered(self, request: Request, parts_of: Callable[[Attachment], Parts]) -> str:
        task = self._task(request)
        thinking = request.thinking.enable_thinking
        messages = [*([Message("system", task)] if task else []), *request.messages]
        has_system = any(message.role == "system" for message in messages)
        messages[:0] = [message for message in self.opening if message.role != "system" or not has_system]
        begun = messages.pop() if _is_begun(messages) else None
        check_answerable(messages)
        variables = dict(self.template_defaults(request.thinking)) if self.template_defaults else {}
        variables |= request.template_variables
        if thinking is not None:
            variables["enable_thinking"] = thinking
        tools = request.offered_tools
        choice = request.structure.tool_choice
        chat = TemplateInput(
            messages, tools, choice, variables, self.tokenizer.escape, parts_of, self._written, self.reply_format
        )
        text = self.template.write(chat)
        if self._thought_state(text) == "expected" and any(message.tool_calls for message in messages):
            # Shown its call with no thought, or with a whole one, SmolLM3 often calls again or never answers.
            text = self.template.write(replace(chat, before_calls=self.reply_format.empty_thought))
        text += self.reply_format.after_template(text, thinking)
        state = self._thought_state(text)
        if begun:
            return text + self._beginning(begun, state)
        follows_up = messages[-1].role == "user" and any(message.role == "assistant" for message in messages)
        if thinking and state == "expected" and follows_up:
            # Earlier answers are shown without their thoughts, and left to itself, SmolLM3 imitates that.
            return text + self.reply_format.opening
        return text

    def _beginning(self, begun: Message, state: ThoughtState) -> str:
        """The start of the reply, as the caller wrote it. Without an answer, its thought is left open."""
        escape = self.tokenizer.escape
        reply_format = self.reply_format
        thought = begun.reasoning or ""
        answer = begun.text
        if begun.reasoning is None and holds_thought(answer):
            thought, answer = split_thought(answer)
        answer = answer and reply_format.before_answer + escape(answer)
        if state == "closed" or (state == "expected" and not thought):
            return answer
        opening = reply_format.opening if state == "expected" else ""
        return opening + escape(thought) + (reply_format.closing + answer if answer else "")

    def _written(self, parts: Parts) -> str:
        """Writes a message's parts as one text, with the model's placeholder for each picture or video."""
        texts = []
        for part in parts:
            if self.processor and "text" not in part:
                texts.append(self.processor.placeholder(part["type"]))
            else:
                texts.append(part.get("text", ""))
        return "".join(texts)

    def _from_raw(self, raw: RawPrompt, request: Request, context: int) -> Prompt:
        task = self._task(request)
        if len(raw) > context * MAX_CHARACTERS_PER_TOKEN:
            raise _too_long("at least ", len(raw), context)
        self._check_may_fit("".join(part for part in raw if isinstance(part, str)), context)
        self.tokenizer.check("prompt", (part for part in raw if isinstance(part, int)))
        views = self._views([part for part in raw if isinstance(part, Attachment)], request, context)
        segments: list[Segment] = []
        for part in raw:
            if isinstance(part, Attachment):
                segments += self._segments(self._written(views[part].parts), [views[part]])
            else:
                segments.append(TextTokens([part] if isinstance(part, int) else self.tokenizer.encode(cleaned(part))))
        if not any(segment.tokens for segment in segments):
            raise SettingError("prompt", "it is empty: send some text.")
        opening = [
            *(self.tokenizer.opening if task or not isinstance(raw[0], int) else ()),
            *self.tokenizer.encode(task),
        ]
        segments = _joined([TextTokens(opening), *segments])
        text = "".join(self.tokenizer.decode(segment.tokens) for segment in segments if isinstance(segment, TextTokens))
        notes = dict.fromkeys(note for view in views.values() for note in view.notes)
        thought = self.reply_format.thought_state(text)
        if thought == "closed" and request.thinking.enable_thinking:
            thought = "begun"
        return Prompt(text, segments, tuple(notes), len(opening) if task else 0, continued=True, thought=thought)

    def _segments(self, text: str, views: Sequence[View]) -> list[Segment]:
        return (
            self.processor.segments(text, views)
            if self.processor and views
            else [TextTokens(self.tokenizer.encode(text))]
        )

    def _views(self, attachments: Sequence[Attachment], request: Request, context: int) -> dict[Attachment, View]:
        views: dict[Attachment, View] = {}
        tokens = 0
        cached = request.speed.cache_prompt is not False
        for attachment in attachments:
            if attachment not in views:
                processor = self._processor_for(attachment)
                if cached:
                    views[attachment] = self._view(processor, attachment, request.detail)
                else:
                    views[attachment] = processor.view(attachment, request.detail)
            if (tokens := tokens + views[attachment].tokens) >= context:
                raise _too_long("at least ", tokens, context, " of pictures and video")
        return views

    def _processor_for(self, attachment: Attachment) -> MediaProcessor:
        if self.processor is None:
            raise NoVisionError(
                f"This model has no vision weights, so it cannot see {attachment.name}: leave it out.",
                advice="Or choose a vision model (a GGUF needs its mmproj).",
            )
        return self.processor

    @cachedmethod(
        lambda self: self._decoded,
        key=lambda _, processor, attachment, detail: (attachment.key, detail),
        lock=lambda self: self._lock,
    )
    def _view(self, processor: MediaProcessor, attachment: Attachment, detail: Detail) -> View:
        """Each turn of a chat brings its media again, and a video takes seconds to decode."""
        return processor.view(attachment, detail)


def _is_begun(messages: Sequence[Message]) -> bool:
    """Whether the chat ends in an assistant's text, which the reply is then to continue."""
    return any(last.role == "assistant" and not (last.tool_calls or last.attachments) for last in messages[-1:])


def _joined(segments: Sequence[Segment]) -> list[Segment]:
    """With neighbouring texts as one, since each segment costs a pass through the weights."""
    joined: list[Segment] = []
    for is_text, run in groupby(segments, lambda segment: isinstance(segment, TextTokens)):
        neighbours = list(run)
        joined += [TextTokens([token for segment in neighbours for token in segment.tokens])] if is_text else neighbours
    return [segment for segment in joined if segment.tokens]


def _too_long(roughly: str, tokens: int, context: int, kind: str = "") -> ContextError:
    return ContextError(
        f"The prompt has {roughly}{tokens:,} tokens{kind}, and the context holds {context:,} with the reply: "
        "shorten it.",
        tokens,
        context,
        advice="Or raise --context.",
    )
