"""End an answer at a stop string."""

from collections.abc import Sequence

from core.reply.reasoning import partial_match


class StopStrings:
    def __init__(self, stops: Sequence[str] = (), *, keep: bool = False) -> None:
        """With `keep`, the stop stays in the text."""
        self._stops = stops
        self._keep = keep
        self._pending = ""
        self.found: str | None = None
        self.paused = False

    def feed(self, text: str) -> str:
        """The text that is now safe to show. Of several stop strings, the one that is complete first counts."""
        if self.found:
            return ""
        text = self._pending + text
        stops = () if self.paused else self._stops
        if matches := [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]:
            end, start = min(matches)
            self.found = text[start:end]
            self._pending = ""
            return text[: end if self._keep else start]
        safe = min((partial_match(text, stop) for stop in stops), default=len(text))
        self._pending = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        text = self._pending
        self._pending = ""
        return text


def as_characters(tokens: Sequence[int]) -> str:
    """Runs of token ids are stopped at in the same way, with a character for each id."""
    return "".join(map(chr, tokens))
