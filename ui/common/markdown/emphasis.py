"""Where `*`, `_` and `~~` are emphasis.

CommonMark would eat those of `2*3*4`, `COUNT(*)`, `**/*.py` and `__init__`, and miss bold in Chinese. A mark that is
shown by mistake costs little, and one that is eaten changes the meaning. So a doubtful one stays text.
"""

import re

import regex
from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, emphasis, strikethrough

# In these scripts no space sets a word apart, and CommonMark needs one beside punctuation.
UNSPACED_LETTER = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}ー"
_UNSPACED = regex.compile(rf"[{UNSPACED_LETTER}\u3001-\u303f\uff00-\uffef]")
_DUNDER = re.compile(r"__(?:[a-z][a-z0-9_]{0,40}|[A-Z][A-Z0-9_]{0,40})__(?!\w)", re.ASCII)
_LONGEST_RUN = 3  # a longer one is a mask or a blank to fill in
_CONTEXT = 80  # characters on each side of a run that are looked at

_BEFORE_A_WORD = regex.compile(r"(?:^|[\s\p{Ps}\p{Pi}\"'—–，。、；：！？]|\*\*|__|~~)\Z")
_ENDS_A_PHRASE = regex.compile(r"[\p{Pe}\p{Pf},;:=，。、；：]")
_GOES_ON_AS_CODE = re.compile(r"\.[A-Za-z0-9]|[(\[_]|/\S")
_POINTER = re.compile(r"(?<![\w*])(?:void|char|int|float|double|FILE|\w+_t) ?\Z")
_REST_OF_A_WORD = re.compile(r"[^\W\d]\w*\*\*")
_START_OF_A_WORD = re.compile(r"\*\*[^\W\d]\w*\Z")
_CLOSES_ITS_BRACKET = re.compile(r"(?:[^*_(\[{\n]|\*\*[a-z])*[)\]}]")
_LONE_ASTERISK = re.compile(r"(?<!\*)\*(?!\*)|\*{3}|`")


def _light_roles(before: str, after: str) -> tuple[bool, bool]:
    """Whether a single `*` or `_` may open, and may close. It must stand at the edge of a word."""
    if _POINTER.search(before):
        return False, False
    opens = bool(_BEFORE_A_WORD.search(before)) and not after.startswith((".", "/", "_", "\\"))
    joins_a_word = after[:1].isalnum() and not _UNSPACED.match(after)
    return opens, not joins_a_word and not _GOES_ON_AS_CODE.match(after)


def _strong_roles(before: str, after: str) -> tuple[bool, bool]:
    """The same for a longer run, which may stand inside a word, but not inside a power or a glob."""
    last = before[-1:]
    if last == "/" or after.startswith("/*"):
        return not after.startswith(("/", ".", "*")), last != "/"
    follows_an_operand = last.isalnum() or last in (")", "]")
    if follows_an_operand and not _UNSPACED.search(last + after[:1]):
        return bool(_REST_OF_A_WORD.match(after)), not after[:1].isalnum() or bool(_START_OF_A_WORD.search(before))
    return True, True


def _around(state: StateInline, start: int, end: int) -> tuple[str, str]:
    return state.src[max(start - _CONTEXT, 0) : start], state.src[end : min(end + _CONTEXT, state.posMax)]


def _meets_a_stray_asterisk(state: StateInline) -> bool:
    """Whether the next single asterisk could not close the one just read, as in `*test*.py`."""
    following = _LONE_ASTERISK.search(state.src, state.pos, state.posMax)
    return following is not None and following[0] == "*" and not _roles("*", *_around(state, *following.span()))[1]


def _roles(run: str, before: str, after: str) -> tuple[bool, bool]:
    if len(run) > _LONGEST_RUN:
        return False, False
    opens, closes = _light_roles(before, after) if len(run) == 1 else _strong_roles(before, after)
    in_brackets = before.endswith(("(", "[", "{"))
    if _ENDS_A_PHRASE.match(after) or (in_brackets and _CLOSES_ITS_BRACKET.match(after)):
        opens = False
    return opens, closes and not in_brackets and not before.endswith(("/", "\\"))


def _tokenize(state: StateInline, silent: bool) -> bool:
    if dunder := _DUNDER.match(state.src, state.pos, state.posMax):
        if not silent:
            state.pending += dunder[0]
        state.pos = dunder.end()
        return True
    start = state.pos
    known = len(state.delimiters)
    if not (emphasis.tokenize(state, silent) or strikethrough.tokenize(state, silent)):
        return False
    run = state.src[start : state.pos]
    before, after = _around(state, start, state.pos)
    opens, closes = _roles(run, before, after)
    if opens and run == "*":
        opens = not _meets_a_stray_asterisk(state)
    for delimiter in state.delimiters[known:]:
        if run[0] == "*" and _UNSPACED.search(before[-1:] + after[:1]):
            delimiter.open = bool(after[:1].strip())
            delimiter.close = bool(before[-1:].strip())
        delimiter.open &= opens
        delimiter.close &= closes
    return True


def _part_unequal_pairs(state: StateInline) -> None:
    """CommonMark would close one asterisk of `**kwargs` with that of `5*`."""
    inside_links = (meta["delimiters"] for meta in state.tokens_meta if meta)
    for delimiters in (state.delimiters, *inside_links):
        for opener in delimiters:
            if opener.end >= 0 and {opener.length, delimiters[opener.end].length} == {1, 2}:
                opener.end = -1
                opener.open = False


def emphasis_plugin(parser: MarkdownIt) -> None:
    parser.inline.ruler2.after("balance_pairs", "unequal_pairs", _part_unequal_pairs)
    parser.inline.ruler.at("emphasis", _tokenize)
    parser.inline.ruler.disable("strikethrough")  # `_tokenize` calls it
