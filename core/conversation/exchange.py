"""A question with its reply, and the messages by which a model is shown them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from core.chats.parts import Call, Part, Result, Text, Thought, with_calls_closed
from core.chats.records import SavedReply
from core.engine.base import ModelInfo
from core.media import documents
from core.request.attachment import Attachment
from core.request.messages import Message, ToolUse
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

    def question_message(self) -> Message:
        return documents.question("\n\n".join([*self.remarks, self.question]), self.files)

    def reply_messages(self) -> list[Message]:
        """Returns a message for each stretch that the model wrote, and one for each result in between."""
        messages = []
        for are_results, group in groupby(with_calls_closed(self.reply.parts), lambda part: isinstance(part, Result)):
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
