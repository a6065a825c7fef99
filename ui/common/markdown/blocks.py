"""Blocks of code, and tables."""

import html
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, table
from markdown_it.rules_core import StateCore
from markdown_it.token import Token
from pygments import token as kinds
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from ui.common.markdown.maths import formula
from ui.common.widgets import button

MAX_HIGHLIGHTED = 20_000  # characters; longer code is shown plain
_COPY = '<button class="copy-code" title="Copy code">Copy</button>'
_SVG = re.compile(r"\s*(<\?xml[^>]*>\s*)?<svg\b")
_CLASSES = {
    kinds.Comment: "comment",
    kinds.Keyword: "keyword",
    kinds.Operator.Word: "keyword",
    kinds.String: "string",
    kinds.Number: "number",
    kinds.Name.Function: "name",
    kinds.Name.Class: "name",
    kinds.Name.Builtin: "name",
    kinds.Name.Tag: "name",
    kinds.Generic.Inserted: "added",
    kinds.Generic.Deleted: "removed",
}


@lru_cache(64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False, ensurenl=False)
    except ClassNotFound:
        return None


@lru_cache(64)  # a reply that streams is rendered again and again
def _highlighted(code: str, language: str) -> str:
    lexer = _lexer(language) if len(code) <= MAX_HIGHLIGHTED else None
    tokens = list(lexer.get_tokens(code)) if lexer else []
    if "".join(text for _, text in tokens) != code:  # some lexers drop what they do not expect
        return html.escape(code)
    pieces = []
    for kind, text in tokens:
        name = next((name for parent, name in _CLASSES.items() if kinds.is_token_subtype(kind, parent)), None)
        pieces.append(f'<span class="code-{name}">{html.escape(text)}</span>' if name else html.escape(text))
    return "".join(pieces)


def _preview_button(code: str, language: str) -> str:
    """Models often label a drawing as XML, or not at all."""
    kind = language.lower()
    if kind in ("", "xml") and _SVG.match(code):
        kind = "svg"
    return button("show-block", "Preview", {"kind": kind}) if kind in ("html", "svg", "mermaid") else ""


def _block(_: Any, tokens: Sequence[Token], index: int, *unused: Any) -> str:
    code = tokens[index].content
    label = tokens[index].info.strip()
    if label == "math":
        return formula(code, display=True)
    language = label.partition(" ")[0]
    bar = f'<div class="code-bar"><span>{html.escape(label)}</span>{_preview_button(code, language)}{_COPY}</div>'
    highlighted = _highlighted(code, language)
    return f'<div class="code-block" dir="ltr">{bar}<pre tabindex="0"><code>{highlighted}</code></pre></div>'


def code_plugin(parser: MarkdownIt) -> None:
    parser.add_render_rule("fence", _block)
    parser.add_render_rule("code_block", _block)


# Tables that lose nothing: GitHub drops the cells that a row has too many, as with `$|x|$` in one of them.

_BAR = re.compile(r"(?<!\\)\|")
_BAR_OR_SPAN = re.compile(r"`[^`]+`|\$[^$\s][^$]*(?<!\s)\$|\\\(.{1,200}?\\\)|(?P<bar>(?<!\\)\|)")
_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)
_ACTIONS = (
    '<div class="actions"><button class="copy-table">Copy table</button>'
    '<button class="save-table">Save as CSV</button></div>'
)
_LONGEST_UNWRAPPED = 20  # characters in a cell


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    first = len(state.tokens)
    if not table(state, start, end, silent):
        return False
    rows: dict[int, list[Token]] = {}
    for token in state.tokens[first:]:
        if token.type == "inline" and token.map:
            token.meta["cell"] = True
            rows.setdefault(token.map[0], []).append(token)
    for line, cells in rows.items():
        row = state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]].strip()
        row = re.sub(r"^\||(?<!\\)\|$", "", row)
        if len(_BAR.findall(row)) >= len(cells):
            for cell, content in zip(cells, _split(row, len(cells)), strict=True):
                cell.content = content.strip().replace("\\|", "|")
    return True


def _split(row: str, count: int) -> list[str]:
    """A bar inside code or a formula parts no cells, and the last cell takes all that is left."""
    bars = [match.start() for match in _BAR_OR_SPAN.finditer(row) if match["bar"]][: count - 1]
    cells = [row[left + 1 : right] for left, right in zip([-1, *bars], [*bars, len(row)], strict=True)]
    return cells + [""] * (count - len(cells))


def _break_lines(state: StateCore) -> None:
    """`<br>` is the only way to begin a new line in a cell. Elsewhere it stays text, as all HTML does."""
    for cell in (token for token in state.tokens if token.meta.get("cell")):
        children = []
        for child in cell.children or []:
            if child.type != "text":
                children.append(child)
                continue
            for number, line in enumerate(_BREAK.split(child.content)):
                if number:
                    children.append(Token("hardbreak", "br", 0))
                children.append(child.copy(content=line))
        cell.children = children


def _mark_long_cells(state: StateCore) -> None:
    """The page wraps these alone. A browser would squeeze every column of a wide table to its longest word."""
    for opening, cell in pairwise(state.tokens):
        if cell.meta.get("cell") and len(cell.content) > _LONGEST_UNWRAPPED:
            opening.attrs["class"] = "long"


def _mark_growing_table(state: StateCore) -> None:
    last = next((token for token in reversed(state.tokens) if token.type == "table_close" or token.nesting != -1), None)
    if state.env["growing"] and last and last.type == "table_close":
        last.meta["growing"] = True


def _close(_: Any, tokens: Sequence[Token], index: int, *unused: Any) -> str:
    """A table gets its buttons once it is whole."""
    return "</table>" if tokens[index].meta.get("growing") else f"</table>{_ACTIONS}"


def tables_plugin(parser: MarkdownIt) -> None:
    parser.block.ruler.at("table", _table, {"alt": ["paragraph", "reference"]})
    parser.core.ruler.push("breaks_in_cells", _break_lines)
    parser.core.ruler.push("long_cells", _mark_long_cells)
    parser.add_render_rule("table_open", lambda *_: '<table tabindex="0">')  # so that keys can scroll a wide one
    parser.core.ruler.push("growing_table", _mark_growing_table)
    parser.add_render_rule("table_close", _close)
