"""Where `*` and `_` are emphasis. CommonMark would eat those of `2*3*4` and `__init__`, and miss bold in Chinese."""

import re

import regex
from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, emphasis

_DUNDER = re.compile(r"__[a-z][a-z0-9_]{0,40}__(?!\w)", re.ASCII)
# In these scripts no space sets a word apart, and CommonMark needs one beside punctuation.
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}ー\u3001-\u303f\uff00-\uffef]")


def _is_operator(before: str, run: str, after: str) -> bool:
    """Whether the asterisks stand inside a product, a power or a path."""
    if run == "*":
        return before == "/" or ((before.isalnum() or before in ")]") and (after.isalnum() or after in "(["))
    return run == "**" and (before.isalnum() or before in ")]") and (after.isdigit() or after == "(")


def _tokenize(state: StateInline, silent: bool) -> bool:
    if dunder := _DUNDER.match(state.src, state.pos, state.posMax):
        if not silent:
            state.pending += dunder[0]
        state.pos = dunder.end()
        return True
    start = state.pos
    if not emphasis.tokenize(state, silent):
        return False
    run = state.src[start : state.pos]
    before = state.src[start - 1] if start else " "
    after = state.src[state.pos] if state.pos < state.posMax else " "
    for delimiter in state.delimiters[-len(run) :]:
        if run[0] == "*" and _UNSPACED.search(before + after):
            delimiter.open = not after.isspace()
            delimiter.close = not before.isspace()
        elif _is_operator(before, run, after):
            delimiter.open = False
            delimiter.close &= not (before.isdigit() and after.isdigit())
    return True


def emphasis_plugin(parser: MarkdownIt) -> None:
    parser.inline.ruler.at("emphasis", _tokenize)
