"""A time in a reply becomes a button that plays the clip or recording that it refers to."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token

from core.reply.marks import clips_named, find_times, seconds_of
from ui.common.widgets import button

_SENTENCE_END = re.compile(r"[.;!?](?=\s)|[。；！？]")


@dataclass(frozen=True)
class Clip:
    name: str
    digest: str
    duration: float


@dataclass(frozen=True)
class Clips:
    """Those of a chat, in the order in which they were sent."""

    all: tuple[Clip, ...] = ()
    asked_about: int = -1


def times_plugin(parser: MarkdownIt) -> None:
    parser.core.ruler.push("times", _mark_times)
    parser.add_render_rule("text", _with_buttons)


def _mark_times(state: StateCore) -> None:
    """A time is in the clip that its sentence names, or else in the one last named, or else in the one asked about."""
    clips: Clips = state.env["clips"]
    current = clips.asked_about
    for block in state.tokens if clips.all else ():
        tokens = block.children or []
        text = "".join(token.content or " " * token.type.endswith("break") for token in tokens)
        named = clips_named(text, [clip.name for clip in clips.all])
        offset = 0
        for index, token in enumerate(tokens):
            if token.type == "text" and not (index and tokens[index - 1].type == "link_open"):
                token.meta["times"] = [
                    (time, clip)
                    for time in find_times(token.content)
                    if (clip := _holding(time[0], clips, _named_at(offset + time.start(), text, named, current)))
                ]
            offset += len(token.content) or token.type.endswith("break")
        current = named[-1][1] if named else current


def _named_at(position: int, text: str, named: Sequence[tuple[int, int]], otherwise: int) -> int:
    before = [(at, clip) for at, clip in named if at < position][-1:]
    after = [(at, clip) for at, clip in named if at >= position][:1]
    for at, clip in before + after:
        if not _SENTENCE_END.search(text, min(at, position), max(at, position)):
            return clip
    return before[0][1] if before else otherwise


def _holding(time: str, clips: Clips, meant: int) -> Clip | None:
    """A time past the end of the clip that seems meant can only be in a longer one."""
    candidates = (clips.all[meant], *reversed(clips.all))
    return next((clip for clip in candidates if seconds_of(time) <= clip.duration + 1), None)


def _with_buttons(_: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    text = tokens[index].content
    pieces = []
    done = 0
    for time, clip in tokens[index].meta.get("times", ()):
        where = {"clip": clip.digest, "seconds": seconds_of(time[0])}
        pieces.append(html.escape(text[done : time.start()]))
        pieces.append(button("seek", html.escape(time[0]), where, title="Play from here"))
        done = time.end()
    return "".join(pieces) + html.escape(text[done:])
