"""Blocks of code: the language's name, highlighting by Pygments, and a button that copies them."""

import html
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments import token as kinds
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from ui.common.buttons import button
from ui.common.markdown.maths import formula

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
