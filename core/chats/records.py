"""What is kept of a chat. These are stored and exported as JSON, so a new field needs a default."""

from typing import Literal

from pydantic import BaseModel, Field

from core.attachment import Span

DIGEST = r"[0-9a-f]{64}"
LOST = "0" * 64  # the digest of a file that was missing when its chat was exported


class Record(BaseModel, frozen=True, allow_inf_nan=False):
    pass


class File(Record, frozen=True):
    name: str
    digest: str = Field(pattern=f"^{DIGEST}$")
    span: Span | None = None


class SavedReply(Record, frozen=True):
    state: Literal["writing", "stop", "length", "cancelled", "failed", "refused"] = "writing"
    """One that is `writing` while no reply runs was cut off by a crash. A `refused` question reached no model."""
    reasoning: str = ""
    answer: str = ""
    notes: tuple[str, ...] = ()
    error: str = ""
    thought_seconds: float = 0
    tokens: int = 0
    first_token_seconds: float = 0
    tokens_per_second: float = 0
    model: str = ""
    context: int = 0  # of that model
    used: int = 0  # of that context, by the prompt and the reply
    left_out: int = Field(default=0, ge=0)  # so many of the branch's first turns were not in the prompt
    seen_at: str = ""  # the size at which the model got the branch's latest picture
    boxes_on: int | None = Field(default=None, ge=0)  # which of the branch's pictures, if the user has chosen one
    box_scale: int = Field(default=1000, gt=0)  # what the model's boxes count up to


class Turn(Record, frozen=True):
    """A question and its reply. Turns with one parent are branches: edits of the question, or retries."""

    id: int
    parent: int | None
    question: str
    files: tuple[File, ...] = ()
    reply: SavedReply = SavedReply()


class Listed(Record, frozen=True):
    id: str
    title: str
    updated: float


class Found(Listed, frozen=True):
    turn: int | None = None  # the latest that has the words searched for


class Chat(Listed, frozen=True):
    turns: tuple[Turn, ...]  # oldest first, so each comes after its parent
    leaf: int  # the last turn of the branch that is shown

    def check_tree(self) -> None:
        """Raises ValueError unless each turn comes after its parent, and the leaf is among them."""
        seen: set[int | None] = {None}
        for turn in self.turns:
            if turn.parent not in seen or turn.id in seen:
                raise ValueError("its turns are out of order")
            seen.add(turn.id)
        if self.leaf not in seen:
            raise ValueError("its last turn is missing")

    @property
    def branch(self) -> list[Turn]:
        return self.branch_to(self.leaf)

    def branch_to(self, last: int) -> list[Turn]:
        """Empty if the chat has no such turn."""
        by_id, found = {turn.id: turn for turn in self.turns}, []
        turn = by_id.get(last)
        while turn:
            found.append(turn)
            turn = None if turn.parent is None else by_id[turn.parent]
        return found[::-1]
