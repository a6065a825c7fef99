"""A fill-in-the-middle prompt, from the text around a gap and from other files of the project."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from core.request.errors import UnsupportedError

if TYPE_CHECKING:
    from core.prompt.tokenizer import Tokenizer

REACH = 8  # characters that are read for each token of room: twice what code takes
_NEEDED = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
_PAD = "<|fim_pad|>"
_PROJECT = "<|repo_name|>"
_FILE = "<|file_sep|>"


@dataclass(frozen=True)
class Infill:
    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()  # names and texts

    def tokens(self, tokenizer: "Tokenizer", room: int) -> list[int]:
        """What does not fit is cut, furthest from the gap first. The prefix gets three parts in four of the room."""
        before, after, middle = (tokenizer.id_of(token) for token in _NEEDED)
        if before is None or after is None or middle is None:
            raise UnsupportedError(f"This model has no {_NEEDED[0]} tokens, so it cannot fill in: choose another.")
        reach = room * REACH
        plain = tokenizer.escape
        project = tokenizer.encode(f"{_PROJECT}myproject\n") if tokenizer.id_of(_PROJECT) is not None else []
        separator = _FILE if tokenizer.id_of(_FILE) is not None else "\n\n"
        this_file = tokenizer.encode(f"{_FILE}filename\n") if separator == _FILE else []
        room = max(room - len(tokenizer.opening) - len(project) - len(this_file) - len(_NEEDED), 0)

        prefix = tokenizer.encode(plain(self.prefix[-reach:]))
        suffix = tokenizer.encode(plain(self.suffix[:reach]))
        suffix = suffix[: max(room // 4, room - len(prefix))]
        prefix = _end(prefix, room - len(suffix))
        extras = "".join(f"{separator}{plain(name)}\n{plain(text)}" for name, text in self.files)
        others = _end(tokenizer.encode(extras[-reach:]), room - len(prefix) - len(suffix))
        return [*tokenizer.opening, *project, *others, *this_file, before, *prefix, after, *suffix, middle]


def infill_stops(tokenizer: "Tokenizer") -> list[tuple[int]]:
    return [(token,) for text in (_PAD, _PROJECT, _FILE) if (token := tokenizer.id_of(text)) is not None]


def _end(tokens: list[int], count: int) -> list[int]:
    return tokens[max(len(tokens) - count, 0) :]
