"""Prepare a model's text for Gradio's Markdown, which would otherwise run its HTML, fetch its images and lose `a<b`.

Only the display is changed. Prompts and the clipboard get the text as it was written.
"""

import html
import re

from markdown_it import MarkdownIt

LATEX_DELIMITERS: list[dict[str, str | bool]] = [
    {"left": "$$", "right": "$$", "display": True},
    {"left": "\\[", "right": "\\]", "display": True},
    {"left": "\\(", "right": "\\)", "display": False},
]
_BLOCKS = MarkdownIt("commonmark", {"html": False}).disable("inline")
_WITHIN = r"(?:(?!\n\s*\n).){1,2000}?"  # a span stays inside one paragraph
_SPAN = re.compile(
    rf"""
      (?P<code> (?<!`)(?P<ticks>`+)(?!`) {_WITHIN} (?<!`)(?P=ticks)(?!`) )
    | (?P<maths> \$\$ {_WITHIN} \$\$ | \\\[ {_WITHIN} \\\] | \\\( {_WITHIN} \\\) )
    | (?<![\w$]) \$ (?P<inline> [^\s$`] (?:[^$`\n]{{0,500}} [^\s$`\\])? ) \$ (?![\w$])  # so "$5 or $6" stays prices
    | (?P<escaped> \\[`$\\] )
    | \\?(?P<unsafe> [<&] | !(?=\[) )
    """,
    re.VERBOSE | re.DOTALL,
)


def _maths(source: str) -> str:
    """Gradio puts a formula back into the page as HTML."""
    return html.escape(source, quote=False)


def _span(match: re.Match[str]) -> str:
    if match["unsafe"]:
        return "".join(f"&#{ord(character)};" for character in match[0])
    if match["inline"]:
        return _maths(rf"\({match['inline']}\)")
    return _maths(match[0]) if match["maths"] else match[0]


def for_display(text: str) -> str:
    """Markdown in which code and maths render, and all that could be HTML or an image shows as typed."""
    lines = re.split(r"(?<=\n)", re.sub(r"\r\n?", "\n", text))
    pieces, done = [], 0
    for block in _BLOCKS.parse("".join(lines)):
        if block.type in ("fence", "code_block") and block.map:
            start, stop = block.map
            pieces += [_SPAN.sub(_span, "".join(lines[done:start])), *lines[start:stop]]
            done = stop
    pieces.append(_SPAN.sub(_span, "".join(lines[done:])))
    return "<!-- -->\n" + "".join(pieces)  # Gradio would strip the first line's indentation


def literal(text: str) -> str:
    """Text for the inside of an HTML element, with nothing left that Markdown or maths would act on."""
    return re.sub(r"[^\w ,.]|_", lambda match: f"&#{ord(match[0])};" if match[0].isascii() else match[0], text)
