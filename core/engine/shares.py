"""Fit one message's files into the context, in the same way for every front end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from core.engine.base import Engine
from core.engine.fitting import line_tokens, room_in, tokens_of
from core.engine.summary import Summariser
from core.media.documents import as_parts, contents_of, in_words, parts_of
from core.media.limits import limits
from core.media.storyboard import lines_of
from core.request.events import Report, silent
from core.request.groups import Detail
from core.request.request import Attachment, Request

FILES_SHARE = 0.92  # of a prompt's room; the rest is for the system prompt and the question
SUMMARY_SHARE = 0.6  # of the room that the speech had, so that follow-ups fit too


@dataclass(frozen=True)
class Shares:
    """Text comes first. Speech that does not fit beside it is summed up, and pictures take what is left."""

    engine: Engine
    detail: Detail
    asker: Request = field(default_factory=Request)
    folder_for: Callable[[Attachment], Path | None] = lambda _: None

    def fitted(self, files: Sequence[Attachment], report: Report = silent) -> list[Attachment]:
        """To stop a summary, `report` may raise."""
        files = self._for_model(files)
        shares = self.speech_shares(files)
        files = [self._summed_up(file, shares[n], report) if n in shares else file for n, file in enumerate(files)]
        return self.with_pictures(files)

    def speech_shares(self, files: Sequence[Attachment]) -> dict[int, int]:
        """Returns the places of the files whose speech must be summed up, and the tokens that each summary may take."""
        said = {n: sum(line_tokens(self.engine, lines)) for n, file in enumerate(files) if (lines := lines_of(file))}
        if not said:
            return {}
        room = self._room_beside([self._bare(file) for file in self._for_model(files)], counts_speech=False)
        for number in sorted(said, key=said.__getitem__):
            if said[number] > room / len(said):
                break
            room -= said.pop(number)
        return {number: int(SUMMARY_SHARE * room / len(said)) for number in said if room > 0}

    def with_pictures(self, files: Sequence[Attachment]) -> list[Attachment]:
        """The documents take turns, so that the first does not get all the pictures."""
        optional = [contents_of(file).optional for file in files]
        if not any(optional):
            return list(files)
        room = self._room_beside([self._bare(file) for file in files], counts_speech=True)
        taken = [0] * len(files)
        turns = sorted((rank, number) for number, pieces in enumerate(optional) for rank in range(len(pieces)))
        for rank, number in turns[: limits().optional_pictures]:
            room -= tokens_of(self.engine, as_parts([optional[number][rank]], files[number]), self.detail, room)
            if room <= 0:
                break
            taken[number] += 1
        return [
            file if count == len(pieces) else file.but(max_pictures=count)
            for file, count, pieces in zip(files, taken, optional, strict=True)
        ]

    def _for_model(self, files: Sequence[Attachment]) -> list[Attachment]:
        return [file if self.engine.info.sees else in_words(file) for file in files]

    def _bare(self, file: Attachment) -> Attachment:
        return file.but(max_pictures=0) if contents_of(file).optional else file

    def _room_beside(self, files: Sequence[Attachment], *, counts_speech: bool) -> int:
        room = int(FILES_SHARE * room_in(self.engine.info.context))
        for file in files:
            if counts_speech or not lines_of(file):
                room -= tokens_of(self.engine, parts_of(file), self.detail, room)
            elif contents_of(file).kind == "clip" and file.form != "text":
                room -= self.detail.over(self.engine.info.detail).video_tokens or 0
        return room

    def _summed_up(self, file: Attachment, tokens: int, report: Report) -> Attachment:
        assert file.speech
        summariser = Summariser(self.engine, self.asker, file.name, self.folder_for(file), report)
        points = summariser.summary(lines_of(file), tokens)
        return file.but(speech=replace(file.speech, lines=tuple(points), is_summary=True), corrections=None)
