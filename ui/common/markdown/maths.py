"""Formulas, which the page's KaTeX typesets. A dollar sign may as well begin a price or a shell's variable."""

import html
import re
from collections.abc import Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from mdit_py_plugins.amsmath import RE_OPEN, amsmath_plugin

# While a reply streams, hold back its end for as long as it may yet turn into something else.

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


# Gradio looks for formulas everywhere, code included, so it is given delimiters that only this module writes.
_DISPLAY, _INLINE, _END = DELIMITERS = "\ufdd1\ufdd2\ufdd3"
LATEX_DELIMITERS: list[dict[str, str | bool]] = [
    {"left": _DISPLAY, "right": _END, "display": True},
    {"left": _INLINE, "right": _END, "display": False},
]
MAX_CHARACTERS = 2000
MAX_LINES = 100

_CLOSERS = {"$$": "$$", "$": "$", "\\[": "\\]", "\\(": "\\)"}
_OPENER = re.compile(r"\$+|\\[\[(]")
_DOLLARS = re.compile(r"(?<!\\)\$+")
_COMMAND = re.compile(r"\\(?:text\w*|math\w+|operatorname|mbox|begin|end)\{[^}]*\}|\\[A-Za-z]+|[_^]\{[^}]*\}")
_WORD = re.compile(r"(?:^|[\s(/])[^\W\d_]{2}|[\u3000-\u9fff\uac00-\ud7af\uff00-\uffef]")
_PRICE = re.compile(r"\s*\d[\d.,]*")
_PROSE = re.compile(r"[^\W\d_]{2}[,.]? +[^\W\d_]{2}")
_CONJUNCTION = re.compile(r"\s(?:and|or|then|to)\s")
_EQUATION = re.compile(r"\s*[^\s=<>].* [=<>≤≥≈] .*[^\s=<>]\s*")
_SHELL = re.compile(r"[@#?!&*'.]|_(?![{\d])|[^\\]*\"")  # as in "$@", $? and $("a")
_CODE = re.compile(r"\\[dswDSW](?![A-Za-z ])|\.\*|\[(?:\^|a-z|A-Z|0-9)")  # a regular expression
_PATH = re.compile(r"(?:^|\s)(?:[A-Z]:|\.\.?|\\)\\[\w.]+(?:\\[^\s{]|\\?\s+[a-z]{2})|\\\*")


def formula(source: str, *, display: bool) -> str:
    braces = re.sub(r"\\.", "", source)
    if not source.strip() or braces.count("{") != braces.count("}") or braces.find("}") < braces.find("{"):
        return f"<code>{html.escape(source)}</code>"  # KaTeX would not find its end
    return f'<span dir="ltr">{_DISPLAY if display else _INLINE}{html.escape(source)}{_END}</span>'


def _has_words(source: str) -> bool:
    return bool(_WORD.search(_COMMAND.sub("", source)))


def _is_formula(source: str, after: str) -> bool:
    """Whether the text between two single dollar signs is a formula. `after` is the character that follows them."""
    if "\n" in source or source[0].isspace() != source[-1].isspace() or after.isdigit():
        return False
    if source.strip()[:1] in ("", ",", ")") or _SHELL.match(source):
        return False
    if _PRICE.match(source) and source.rstrip()[-1] in "-–+/,(=":  # as in "$5-$10"
        return False
    is_latex = bool(re.search(r"\\[A-Za-z]{2}|\^", source))
    if _PATH.search(source) or (_PRICE.match(source) and _CONJUNCTION.search(_COMMAND.sub("", source))):
        return False
    if after in ("{", "(", "_") or (after.isascii() and after.isalpha()):  # the closer may begin a variable
        joins_variables = after.isupper() or not source[-1].isalnum()  # as in "$A$B" and "${A}/${B}"
        return (is_latex and not source.endswith("\\")) or not (joins_variables or _has_words(source))
    if _PRICE.match(source) or source[0].isspace():
        is_equation = _EQUATION.fullmatch(source) and not _PRICE.match(source) and not _PROSE.search(source)
        return is_latex or bool(is_equation) or not _has_words(source)
    return is_latex or not _PROSE.search(source)


def _is_delimited_formula(opener: str, source: str, after: str) -> bool:
    r"""`$$` is also a price class and a shell's process id, and `\(` also a bracket in a pattern."""
    if _CODE.search(source):
        return False
    if opener == "$":
        return _is_formula(source, after)
    if opener == "$$":
        is_only_words = " " in source and _has_words(source) and not re.search(r"[\\^_=<>+*/]", source)
        return not is_only_words and not source.startswith((")", ",", '"'))
    return True


def _may_become_formula(opener: str, source: str) -> bool:
    if len(source) > MAX_CHARACTERS or "`" in source:
        return False
    if opener == "$$":
        return not source.startswith((")", ",", "."))
    return opener != "$" or _is_formula(source + (" 0 " if source[:1].isspace() else "0"), " ")


def _inline(state: StateInline, silent: bool) -> bool:
    if not (found := _OPENER.match(state.src, state.pos, state.posMax)):
        return False
    opener = found[0]
    start = found.end()
    before = state.src[state.pos - 1 : state.pos]
    if opener in _CLOSERS and not (opener == "$" and before.isascii() and before.isalnum()):  # as in "US$"
        source, end = _up_to_closer(state, opener, start)
        after = state.src[end : end + 1] if end else ""
        if end and source and "`" not in source and _is_delimited_formula(opener, source, after):
            if not silent:
                state.push("formula", "", 0).content = source
                state.tokens[-1].markup = opener
            state.pos = end
            return True
        is_open = not end and start + len(source) >= state.posMax - 1
        if is_open and not silent and may_go_on(state) and _may_become_formula(opener, source):
            state.pos = state.posMax
            return True
    if not silent:
        state.pending += opener
    state.pos = start
    return True


def _up_to_closer(state: StateInline, opener: str, start: int) -> tuple[str, int]:
    """Returns the text up to the next closer, and where that ends, which is 0 if there is no fitting one."""
    limit = min(state.posMax, start + MAX_CHARACTERS)
    pattern = _DOLLARS if "$" in opener else re.compile(re.escape(_CLOSERS[opener]))
    if not (closer := pattern.search(state.src, start, limit)):
        return state.src[start:limit], 0
    return state.src[start : closer.start()], closer.end() if closer[0] == _CLOSERS[opener] else 0


def _line(state: StateBlock, number: int) -> str:
    """Returns a line without the marks of the quotes and lists around it."""
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()


def _block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A formula of several lines, some of which may look like a list's item or a heading's underline."""
    first = _line(state, start)
    opener = next((opener for opener in ("$$", "\\[") if _ends_open(first, opener)), None)
    if not opener or state.is_code_block(start):
        return False
    lead, _, source = first.rpartition(opener)
    if lead and (silent or source):
        return False
    earlier = range(max(state.line, start - MAX_LINES), start)
    if silent and opener == "$$" and sum(_line(state, number).count("$$") for number in earlier) % 2:
        return False  # this closes a formula that the paragraph opened
    for number in range(start + 1, min(end, start + MAX_LINES)):
        line = _line(state, number)
        if "`" in line or (line and state.sCount[number] < state.blkIndent) or (not line and first != opener):
            return False
        inside, closer, rest = line.partition(_CLOSERS[opener])
        source += f"\n{inside}"
        if closer:
            if not silent:
                _push_prose(state, lead, start)
                state.push("formula", "", 0).content = source
                state.tokens[-1].markup = opener
                _push_prose(state, rest, number)
                state.line = number + 1
            return True
    if _may_yet_close(state, start, end):
        if not silent:
            _push_prose(state, lead, start)
            state.line = end
        return True
    return False


def _open_environment(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    r"""Holds back a `\begin{align}` whose end is still to come."""
    opener = re.match(RE_OPEN, _line(state, start))
    if not opener or not _may_yet_close(state, start, end):
        return False
    if opener[0].replace("begin", "end") in state.src[state.bMarks[start] :]:
        return False
    if not silent:
        state.line = end
    return True


def _may_yet_close(state: StateBlock, start: int, end: int) -> bool:
    """Whether these lines are the last of a reply that still grows, and few enough to be a formula."""
    return bool(state.env["growing"]) and state.eMarks[end - 1] >= len(state.src) - 1 and end <= start + MAX_LINES


def _ends_open(line: str, opener: str) -> bool:
    if "`" in line:
        return False
    return line.count("$$") % 2 == 1 and "$$$" not in line if opener == "$$" else line.rfind("\\[") > line.rfind("\\]")


def _push_prose(state: StateBlock, text: str, line: int) -> None:
    """Adds the words that share a line with a formula's opener or closer."""
    if text.strip():
        state.push("paragraph_open", "p", 1)
        token = state.push("inline", "", 0)
        token.content = text.strip()
        token.map = [line, line + 1]
        token.children = []
        state.push("paragraph_close", "p", -1)


def _rendered(_: Any, tokens: Sequence[Token], index: int, *unused: Any) -> str:
    return formula(tokens[index].content, display=tokens[index].markup not in ("$", "\\("))


def maths_plugin(parser: MarkdownIt) -> None:
    parser.use(amsmath_plugin)
    parser.inline.ruler.before("escape", "formula", _inline)
    parser.block.ruler.before("lheading", "formula", _block, {"alt": ["paragraph"]})
    parser.block.ruler.after("amsmath", "open_environment", _open_environment, {"alt": ["paragraph"]})
    parser.add_render_rule("formula", _rendered)
    parser.add_render_rule("amsmath", _rendered)
