"""Backslashes and line openings that CommonMark takes for markup, though they are part of a path, a pattern or code."""

import re
from collections.abc import Callable

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, hr, list_block
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline

_LONGEST_WORD = 300
# What a writer has reason to escape: a mark of inline markup, or one that would open a block.
_ESCAPE = re.compile(r"\\(?:[_`$~|]|\*(?!\.\w))|^\\[#>+-]|(?<=\d)\\\.(?=\s)", re.MULTILINE)
_PATH_OR_PATTERN = re.compile(r"\\[^_`$~|*\s]|(?:\b[A-Za-z]:|%|^\W*[.~])\\|[\[^]")
_WORD = re.compile(r"\S*")
_CRON = re.compile(r"\*(?: +[\d*][\d*/,-]*){4}(?:\s|$)")

BlockRule = Callable[[StateBlock, int, int, bool], bool]


def _is_escape(text: str, at: int) -> bool:
    if not (escape := _ESCAPE.match(text, at)):
        return False
    if escape[0][1] in "#>+-.":
        return True
    start = at - len(_word(text[max(at - _LONGEST_WORD, 0) : at][::-1]))
    return not _PATH_OR_PATTERN.search(_word(text[start : at + _LONGEST_WORD]))


def _word(text: str) -> str:
    word = _WORD.match(text)
    return word[0] if word else ""


def _backslash(state: StateInline, silent: bool) -> bool:
    """A backslash that escapes nothing stays, and the mark after it is text too."""
    at = state.pos
    if state.src[at] != "\\":
        return False
    following = state.src[at + 1 : min(at + 2, state.posMax)].strip()
    if not silent:
        state.pending += following if following and _is_escape(state.src, at) else f"\\{following}"
    state.pos += 1 + len(following)
    return True


def _but_for_cron(rule: BlockRule) -> BlockRule:
    """A schedule such as `* * * * *` is neither a rule nor five lists."""

    def guarded(state: StateBlock, start: int, end: int, silent: bool) -> bool:
        line = state.src[state.bMarks[start] + state.tShift[start] : state.eMarks[start]]
        return not (_CRON.match(line) and line.count("*") > 1) and rule(state, start, end, silent)

    return guarded


def _keep_plus_signs(state: StateCore) -> None:
    """A line that opens with a plus may belong to a sum or a diff, so the plus is its bullet."""
    for token in state.tokens:
        if token.type == "bullet_list_open" and token.markup == "+":
            token.attrs["class"] = "plus"


def literals_plugin(parser: MarkdownIt) -> None:
    parser.inline.ruler.at("escape", _backslash)
    parser.block.ruler.at("hr", _but_for_cron(hr), {"alt": ["paragraph", "reference", "blockquote", "list"]})
    parser.block.ruler.at("list", _but_for_cron(list_block), {"alt": ["paragraph", "reference", "blockquote"]})
    parser.core.ruler.push("plus_signs", _keep_plus_signs)
