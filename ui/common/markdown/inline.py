"""Markdown within a line, where CommonMark would take plain text for markup."""

import html
import re
from collections.abc import Callable, Sequence
from typing import Any

import regex
from linkify_it import LinkifyIt
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, hr, list_block
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline, emphasis, strikethrough
from markdown_it.token import Token

# Where `*`, `_` and `~~` are emphasis.
# CommonMark would eat those of `2*3*4`, `COUNT(*)`, `**/*.py` and `__init__`, and miss bold in Chinese. A mark that is
# shown by mistake costs little, and one that is eaten changes the meaning. So a doubtful one stays text.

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


# Links lead to the web or to mail, open in a tab of their own, and show their address as it was written.

_ENDS_AN_ADDRESS = regex.compile(rf"[，。、；：！？（）【】《》「」『』“”‘’…،؛؟]|(?<=[A-Za-z0-9])[{UNSPACED_LETTER}]")
_OUTSIDE = re.compile(r"https?://|mailto:", re.IGNORECASE)
_NEW_TAB = 'target="_blank" rel="noopener noreferrer"'
_LONGEST_ADDRESS = 2000
_LONGEST_TITLE = 200


class _Addresses(LinkifyIt):  # type: ignore[misc]
    """Ends an address at other scripts' punctuation, and where Chinese or Thai runs on. `setup.py` is no address."""

    def __init__(self) -> None:
        super().__init__(options={"fuzzy_link": False})
        www = re.compile(r"^[a-z0-9-]+(?:\.[a-z0-9-]+)+(?:/[\w./?=&%#~+-]*[\w/])?", re.IGNORECASE | re.ASCII)
        self.add("www.", {"validate": www, "normalize": lambda _, match: setattr(match, "url", f"http://{match.url}")})

    def match(self, text: str) -> Any:
        return super().match(_ENDS_AN_ADDRESS.sub(" ", text))

    def test(self, text: str) -> Any:
        return super().test(_ENDS_AN_ADDRESS.sub(" ", text))

    def match_at_start(self, text: str) -> Any:
        return super().match_at_start(_ENDS_AN_ADDRESS.sub(" ", text[:_LONGEST_ADDRESS]))


def _link(_: Any, tokens: Sequence[Token], index: int, *unused: Any) -> str:
    """A link without a label shows its address."""
    address = html.escape(str(tokens[index].attrs["href"]))
    title = html.escape(str(tokens[index].attrs.get("title", ""))[:_LONGEST_TITLE]) or address
    label = address if tokens[index + 1].type == "link_close" else ""
    return f'<a href="{address}" title="{title}" {_NEW_TAB}>{label}'


def _definition(_: Any, tokens: Sequence[Token], index: int, *unused: Any) -> str:
    """Models list their sources as `[1]: address`, which CommonMark would hide."""
    label, address, title = (html.escape(tokens[index].meta[name]) for name in ("label", "url", "title"))
    return f'<p>[{label}]: <a href="{address}" {_NEW_TAB}>{address}</a> {title}</p>'


def links_plugin(parser: MarkdownIt) -> None:
    parser.options["linkify"] = True
    parser.linkify = _Addresses()
    parser.validateLink = lambda url: bool(_OUTSIDE.match(url)) and len(url) <= _LONGEST_ADDRESS  # type: ignore[method-assign]
    parser.normalizeLinkText = lambda link: link  # type: ignore[method-assign]
    parser.add_render_rule("link_open", _link)
    parser.add_render_rule("definition", _definition)


# Backslashes and line openings that CommonMark takes for markup, though they are part of a path, a pattern or code.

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
