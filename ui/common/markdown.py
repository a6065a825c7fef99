"""Prepare a model's text for Gradio's Markdown, which would otherwise run its HTML, fetch its images and lose `a<b`.

Only the display is changed. Prompts and the clipboard get the text as it was written.
"""

import html
import re
from collections.abc import Callable
from functools import partial
from itertools import pairwise

from markdown_it import MarkdownIt

from core.reply.marks import TIME, seconds_of

# Gradio looks for formulas before it looks for code, so it is given delimiters that only this module writes.
_DISPLAY, _INLINE, _END = "\ufdd1", "\ufdd2", "\ufdd3"
LATEX_DELIMITERS: list[dict[str, str | bool]] = [
    {"left": _DISPLAY, "right": _END, "display": True},
    {"left": _INLINE, "right": _END, "display": False},
]
_MERMAID = re.compile(r"```mermaid(?=\s*\n)")  # Gradio would take such a block for HTML
_BLOCKS = MarkdownIt("commonmark", {"html": False}).enable("table").disable("inline")
_LEAVES = ("fence", "code_block", "inline", "tr_open")
_WITHIN = r"(?:(?!\n\s*\n).){1,2000}?"  # a span stays inside one paragraph
_PRICE = r"\d[\d.,]*(?:[^$\n]{0,500}?\s)\(?[A-Za-z]{2}"  # a number, and later a word
_SPAN = re.compile(
    rf"""
      (?P<code> (?<!`)(?P<ticks>`+)(?!`) {_WITHIN} (?<!`)(?P=ticks)(?!`) )
    | (?P<maths> (?<!\$)\$\$(?![$)]) {_WITHIN} (?<!\$)\$\$(?!\$) | \\\[ {_WITHIN} \\\] | \\\( {_WITHIN} \\\) )
    | (?<![\w$]) \$ (?!{_PRICE}) (?P<inline> [^\s$`,)] (?:[^$`\n]{{0,500}} [^\s$`\\])? ) \$ (?![\w$])
    | (?P<escaped> \\[`$\\] )
    | \\?(?P<unsafe> [<&] | !(?=\[) )
    | (?P<time> {TIME} )
    """,
    re.VERBOSE | re.DOTALL,
)


Timed = Callable[[str, float], str]
"""What to show for a time, from its text and its seconds."""


def _span(timed: Timed | None, match: re.Match[str]) -> str:
    if match["time"] and timed:
        return timed(match[0], seconds_of(match[0]))
    if match["unsafe"]:
        return "".join(f"&#{ord(character)};" for character in match[0])
    if formula := match["inline"] or (match["maths"] or "")[2:-2]:
        opening = _INLINE if match["inline"] or match[0].startswith("\\(") else _DISPLAY
        return opening + html.escape(formula, quote=False) + _END
    return match[0]


def _is_open_formula(text: str) -> bool:
    return "`" not in text and (text.count("$$") % 2 == 1 or text.count("\\[") > text.count("\\]")) and len(text) < 2000


def for_display(text: str, timed: Timed | None = None) -> str:
    """Markdown in which code and maths render, and all that could be HTML or an image shows as typed."""
    text = re.sub(f"[{_DISPLAY}{_INLINE}{_END}]", "\ufffd", _MERMAID.sub("```mermaid text", text))
    lines = re.split(r"(?<=\n)", re.sub(r"\r\n?", "\n", text))
    blocks = [(block.type, block.map[0], block.map[1]) for block in _BLOCKS.parse("".join(lines)) if block.map]
    code = {start for kind, start, _ in blocks if kind in ("fence", "code_block")}
    rows = {start for kind, start, _ in blocks if kind == "tr_open"}
    # A backtick pairs only inside its own paragraph, item or cell. A formula's lines may look like list items.
    cuts = {0, len(lines), *(edge for kind, start, stop in blocks if kind in _LEAVES for edge in (start, stop))}
    pieces, piece, span = [], "", partial(_span, timed)
    for start, stop in pairwise(sorted(cuts)):
        piece += "".join(lines[start:stop])
        if start in code:
            pieces.append(piece)
        elif start in rows:
            pieces += [
                _SPAN.sub(span, cell) for cell in (re.split(r"(?<=[^\\]\|)", piece) if "`" in piece else [piece])
            ]
        elif _is_open_formula(piece) and stop not in code | rows | {len(lines)}:
            continue
        else:
            pieces.append(_SPAN.sub(span, piece))
        piece = ""
    return "<!-- -->\n" + "".join(pieces)  # Gradio would strip the first line's indentation
