"""End an answer at a stop string."""

from collections.abc import Sequence

from core.reply.holdback import partial_match


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._pending = stops, ""
        self.found = False

    def feed(self, text: str) -> str:
        """The text that is now safe to show. Of several stop strings, the one that is complete first counts."""
        if self.found:
            return ""
        text = self._pending + text
        if matches := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.found, self._pending = True, ""
            return text[: min(matches)[1]]
        safe = min((partial_match(text, stop) for stop in self._stops), default=len(text))
        self._pending = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        text, self._pending = self._pending, ""
        return text
