"""A question with its reply, the messages by which a model is shown them, and how it is asked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from core.chats.records import Call, Part, Result, SavedReply, Text, Thought, with_calls_closed
from core.engine.base import ModelInfo
from core.engine.eyes import pictures_in, told
from core.media import documents
from core.media.documents import notes_on_words, with_names
from core.request.groups import Detail, Thinking
from core.request.request import Attachment, Message, Request, ToolUse
from core.request.speech import Speech

UNSEEN = "(a picture, which this model cannot see)\n"


@dataclass(frozen=True)
class Exchange:
    question: str
    files: Sequence[Attachment] = ()
    reply: SavedReply = field(default_factory=SavedReply)
    result_files: Mapping[str, Attachment] = field(default_factory=dict)
    """The files that tools gave, by their digests."""
    remarks: tuple[str, ...] = ()
    """What was left out of the files. Both the model and the user are told."""
    sees: bool = True

    def for_model(self, model: ModelInfo) -> "Exchange":
        return self if model.sees else self.in_words()

    def in_words(self) -> "Exchange":
        """Returns this with only the text of its documents, and only the speech of its clips that have any."""
        return replace(self, files=[documents.in_words(file) for file in self.files], sees=False)

    def as_seen(self) -> "Exchange":
        """With what another model saw in the files, in place of their pictures."""
        files = []
        for file in self.files:
            if not (seen := [own for own in self.reply.seen if own.digest == file.digest]) or not pictures_in(file):
                files.append(file)
                continue
            text = "\n".join(told(own.label, own.question, own.model, own.text) for own in seen)
            files += [words] if (words := documents.in_words(file)).form == "text" else []
            files.append(Attachment(text.encode("utf-8-sig"), f"{file.name} (seen)", form="source"))
        return replace(self, files=files)

    def question_message(self) -> Message:
        asked = documents.question("\n\n".join([*self.remarks, self.question]), self.files)
        given = [part for part in self.reply.parts if isinstance(part, Result) and part.is_ours]
        before = [piece for result in given for piece in (*self._result_message(result).parts, "\n\n")]
        return replace(asked, content=[*before, *asked.parts])

    def reply_messages(self) -> list[Message]:
        """Returns a message for each stretch that the model wrote, and one for each result in between."""
        messages = []
        parts = [part for part in self.reply.parts if not getattr(part, "is_ours", False)]
        for are_results, group in groupby(with_calls_closed(parts), lambda part: isinstance(part, Result)):
            if are_results:
                messages += [self._result_message(part) for part in group if isinstance(part, Result)]
            else:
                messages.append(_assistant_message(list(group)))
        return messages

    def messages(self) -> list[Message]:
        """As an earlier turn. An empty reply gets a message too, since templates want the roles to take turns."""
        return [self.question_message(), *(self.reply_messages() or [_assistant_message([])])]

    def _result_message(self, result: Result) -> Message:
        content: list[str | Attachment] = []
        for file in result.files:
            if file.digest in self.result_files:
                content += self._parts_of(self.result_files[file.digest].but(name=file.name, **file.chosen))
        return Message("tool", [*content, result.text], tool_call_id=result.id)

    def _parts_of(self, file: Attachment) -> list[str | Attachment]:
        file = file.but(speech=Speech())  # what is said in a clip is in the result's text
        if self.sees:
            return documents.parts_of(file)
        parts = documents.parts_of(documents.in_words(file))
        return [part if isinstance(part, str) else UNSEEN for part in parts]


def _assistant_message(parts: Sequence[Part]) -> Message:
    return Message(
        "assistant",
        "".join(part.text for part in parts if isinstance(part, Text)),
        reasoning="".join(part.text for part in parts if isinstance(part, Thought)),
        tool_calls=tuple(ToolUse(part.name, part.arguments, part.id) for part in parts if isinstance(part, Call)),
    )


def thinking_switch(wanted: bool, model: ModelInfo) -> bool | None:
    """Returns the request's `enable_thinking`. A model that has no switch is not asked to think."""
    if not wanted:
        return False
    return True if model.switches_thinking else None


@dataclass(frozen=True)
class TurnOptions:
    """How a turn is asked. This is the one place that decides whether the model thinks.

    These can be chosen before it is known which model will answer.
    """

    system: str = ""
    think: bool = True
    thinking_budget: int | None = None
    detail_scale: float = 1
    """Multiplies the token budgets of pictures and video."""
    settings: Request = field(default_factory=Request)
    """Holds every other setting, and the owner. Its messages and its `thinking` are not used."""
    listen: bool = True
    """Whether a clip's speech goes into the prompt with its frames."""
    look_again: bool = False
    tools_off: frozenset[str] = frozenset()
    """The switches of the MCP servers and tools that the model is not offered."""
    model: str = ""
    """The source of the model that is to answer, if not the default one."""
    cites: bool = False
    """Whether the model is asked to cite the attachments, and its answer is checked. In a project it always is."""

    def detail(self, model: ModelInfo) -> Detail:
        return self.settings.detail.over(model.detail).scaled(self.detail_scale)

    def request(self, model: ModelInfo, history: Sequence[Message], last: Exchange) -> Request:
        """If `last` has the beginning of a reply, the request continues that."""
        system = [Message("system", self.system)] if self.system.strip() else []
        last = last if model.sees else last.in_words()
        thinking = Thinking(
            enable_thinking=thinking_switch(self.think, model),
            reasoning_budget_tokens=self.thinking_budget,
        )
        return replace(
            self.settings,
            messages=with_names([*system, *history, last.question_message(), *last.reply_messages()]),
            thinking=thinking,
            detail=self.detail(model),
            notes=(*self.settings.notes, *notes_on_words(last.files)),
        )
