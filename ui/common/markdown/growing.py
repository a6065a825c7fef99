"""While a reply streams, hold back its end for as long as it may yet turn into something else."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline

# A last line that may become a fence, a rule, an item or a formula, or that is a fence's or a table's unfinished line.
_HALF_LINE = re.compile(r"[\s>`~=*_#+$\\\[-]*|[\s>]*(?:(?:```|~~~)[^`]{0,40}|\|.*|\\[a-z{*]+)")


def without_half_markup(text: str) -> str:
    whole_lines, newline, last = text.rpartition("\n")
    if not _HALF_LINE.fullmatch(last):
        return text.removesuffix("\\").rstrip("*")
    lines = whole_lines.rsplit("\n", 2)
    is_row = [line.lstrip(" >").startswith("|") for line in lines[-2:]]
    if is_row in ([True], [False, True]):  # a table's header, whose line of dashes has not come yet
        return whole_lines.removesuffix(lines[-1])
    return whole_lines + newline


def may_go_on(state: StateInline) -> bool:
    """Whether the text that is being parsed is the end of a reply that still grows."""
    return state.src is state.env.get("growing_end")


def _mark_the_end(state: StateCore) -> None:
    if state.env["growing"] and not state.src.endswith("\n\n"):
        last = next((token for token in reversed(state.tokens) if token.nesting != -1), None)
        if last and last.type == "inline":
            state.env["growing_end"] = last.content


def _hide_open_asterisks(state: StateInline) -> None:
    """The words of `**Bol` are shown at once, and turn bold when their closer comes."""
    if may_go_on(state):
        for delimiter in state.delimiters:
            if delimiter.marker == ord("*") and delimiter.open and delimiter.end < 0:
                state.tokens[delimiter.token].content = ""


def growing_plugin(parser: MarkdownIt) -> None:
    parser.core.ruler.before("inline", "growing", _mark_the_end)
    parser.inline.ruler2.after("balance_pairs", "open_asterisks", _hide_open_asterisks)
